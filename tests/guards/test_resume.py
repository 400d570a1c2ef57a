"""What the plan says of a resume, and which ones it refuses. tests/e2e/test_resumes.py shows the changes at work."""

import re
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.support.byte_models import texts
from tests.support.checkpoints import write_checkpoint
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, ROLLOUT, SUPPORT, TEACHER
from tests.support.tiny_models import make_prompts, save_model, save_prompts
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.lock import locked
from verl_opd.runs.resume import Checkpoint, Origin

MODEL = "actor_rollout_ref.model"
APPLIED, NEW_DATA, UNKNOWN = "applied", "the data starts at its beginning", "not checked against the checkpoint"
REFUSED = None
ASYNC = "trainer.v1.trainer_mode=colocate_async"
MEGATRON = "model_engine=megatron trainer.n_gpus_per_node=2"
TP = f"{ACTOR}.megatron.tensor_model_parallel_size"
CRITIC = "algorithm.adv_estimator=gae critic.model.path={student} " + f"{ROLLOUT}.n=2"
# The change, what becomes of it, and what both launches have.
CHANGES = [
    ("model_engine=megatron", REFUSED, "trainer.n_gpus_per_node=2"),
    (f"{ACTOR}.optim.lr=0.001", APPLIED, ""),
    (f"{ROLLOUT}.temperature=0.7", APPLIED, ""),
    (f"{MODEL}.path={{tied_student}}", REFUSED, ""),
    (f"{MODEL}.lora_rank=4", REFUSED, ""),
    (f"{MODEL}.lora_rank=0", REFUSED, f"{MODEL}.lora_rank=4"),
    (f"{MODEL}.lora_alpha=64", REFUSED, f"{MODEL}.lora_rank=4"),
    (f"{MODEL}.lora_alpha=64", UNKNOWN, ""),
    (f"{ACTOR}.optim.optimizer=SGD", REFUSED, ""),
    (f"{ACTOR}.optim.optimizer=SGD", APPLIED, f"{ACTOR}.checkpoint.load_contents=[model,extra]"),
    (f"{ACTOR}.checkpoint.load_contents=[optimizer]", REFUSED, ""),
    (f"{ACTOR}.checkpoint.load_contents=[]", REFUSED, ""),
    (f"{ACTOR}.strategy=fsdp", REFUSED, "GPU"),
    (f"{ACTOR}.fsdp_config.fsdp_size=1", REFUSED, "trainer.n_gpus_per_node=2"),
    (f"{ACTOR}.fsdp_config.use_orig_params=true", REFUSED, f"GPU {ACTOR}.strategy=fsdp"),
    (f"{ACTOR}.fsdp_config.forward_prefetch=true", UNKNOWN, ""),
    (f"{TP}=2", REFUSED, MEGATRON),
    (f"{TP}=2", UNKNOWN, f"{MEGATRON} {ACTOR}.checkpoint.load_contents=[model]"),
    ("trainer.n_gpus_per_node=4", APPLIED, MEGATRON),
    (f"{ACTOR}.optim.lr=0.001", APPLIED, MEGATRON),
    (f"{ACTOR}.optim.lr=0.001", REFUSED, f"{MEGATRON} {ACTOR}.optim.use_checkpoint_opt_param_scheduler=true"),
    ("data.train_files={data}", NEW_DATA, ""),
    ("data.shuffle=true", NEW_DATA, ""),
    ("data.seed=3", NEW_DATA, "data.shuffle=true"),
    ("data.seed=3", APPLIED, ""),
    ("data.train_batch_size=4", APPLIED, ""),
    ("data.max_prompt_length=30", APPLIED, ""),
    ("critic.optim.lr=0.01", APPLIED, ""),
    ("critic.optim.lr=0.01", REFUSED, f"GPU {CRITIC}"),
    ("custom_reward_function.name=other", APPLIED, ""),
    ("reward_model.num_workers=3", APPLIED, ""),
    ("sandbox_fusion.max_concurrent=3", APPLIED, ""),
    (
        "reward.custom_reward_function.name=held_up",
        APPLIED,
        f"reward.custom_reward_function.path={SUPPORT}/run_extras.py reward.custom_reward_function.name=low_words",
    ),
    ("algorithm.teacher_advantage.discount=0.5", APPLIED, "algorithm=opd_pg"),
    (f"{LOSS}.loss_mode=jsd", APPLIED, ""),
    (f"{TEACHER}.model_path={{steady_teacher}}", APPLIED, ""),
    (f"{TEACHER}.ema=0.1", REFUSED, f"{TEACHER}.placement=self {TEACHER}.model_path=null"),
    ("transfer_queue.backend.SimpleStorage.num_data_storage_units=2", APPLIED, ""),
    ("transfer_queue.backend.SimpleStorage.num_data_storage_units=2", REFUSED, ASYNC),
    ("trainer.save_freq=7", APPLIED, ""),
    ("trainer.n_gpus_per_node=2", REFUSED, ""),
    ("global_profiler.save_path=elsewhere", APPLIED, ""),
    ("skip.rollout.action=repeat", APPLIED, ""),
    ("ray_kwargs.timeline_json_file=timeline.json", APPLIED, ""),
    ("verl_opd.preset=opd_pg", APPLIED, ""),
    ("openenv.max_turns=3", APPLIED, ""),
    ("+my_section.knob=3", UNKNOWN, ""),
]


@pytest.fixture
def launch(guard, tmp_path):
    """Guards a launch in one folder. `GPU` among the overrides stands for no hardware=cpu."""

    def guarded(*overrides, launching=False):
        settings = ["trainer.total_training_steps=9", f"trainer.default_local_dir={tmp_path}", *overrides]
        hardware = None if {"GPU", "model_engine=megatron"} & set(settings) else "cpu"
        return guard(*(each for each in settings if each != "GPU"), hardware=hardware, launching=launching)

    return guarded


@pytest.fixture
def save(launch, tmp_path):
    def saved(*overrides, step=2):
        config = launch(*overrides).config
        path = write_checkpoint(tmp_path, step, config.actor_rollout_ref.actor.strategy, config.trainer.n_gpus_per_node)
        Origin(OmegaConf.to_container(config, resolve=True)).save(path)
        (path / "critic").mkdir()
        (path / "transfer_queue").mkdir()
        return path

    return saved


def refusal(launch, *overrides, **options):
    with pytest.raises(Refused) as refused:
        launch(*overrides, **options)
    (text,) = refused.value.refusals
    return text


def test_every_group_of_keys_has_a_case():
    assert {re.split(r"[.=]", change)[0] for change, _, _ in CHANGES} >= set(config_with("algorithm=opd"))


@pytest.mark.parametrize(("change", "effect", "shared"), CHANGES)
def test_a_change_is_applied_or_refused(launch, save, files, change, effect, shared):
    checkpoint, key = save(*shared.split()), change.lstrip("+").split("=")[0]
    if effect is REFUSED:
        text = refusal(launch, *shared.split(), change)
        assert key in text and f"{checkpoint} cannot be resumed" in text
        assert "set another trainer.experiment_name" in text and f"{MODEL}.path={checkpoint}/actor/" in text
        return
    resumed = launch(*shared.split(), change)
    (line,) = [line for line in resumed.plan.splitlines() if line.startswith(f"  changed    {key}=")]
    assert line.startswith(f"  changed    {change.lstrip('+').format(**files)} was ") and f": {effect}" in line
    assert resumed.config.verl_opd.resume == {"step": 2, "data_is_new": effect == NEW_DATA}


def test_the_plan_names_the_step_and_a_fresh_folder_has_no_such_line(launch, save, tmp_path):
    assert "resumes" not in launch().plan and list(tmp_path.iterdir()) == []
    assert f"  resumes    from step 2, in {save()}; no setting has changed" in launch().plan


def test_a_secret_is_not_printed(launch, save):
    save()
    plan = launch("+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=hunter2").plan
    assert "env_vars.WANDB_API_KEY: applied" in plan and "hunter2" not in plan


def test_files_count_and_not_their_paths(launch, save, tiny, tmp_path):
    student, data = shutil.copytree(tiny.student, tmp_path / "copy"), shutil.copy(tiny.data, tmp_path / "data.parquet")
    moved = f"{MODEL}.path={student}", f"data.train_files={data}"
    save(f"data.train_files={tiny.data}")
    resumed = launch(*moved)
    assert resumed.plan.count(": the same files") == 2 and not resumed.config.verl_opd.resume.data_is_new

    save(*moved, step=3)
    save_prompts(data, make_prompts(8, seed=5))
    assert f"data.train_files={data} now holds other files: {NEW_DATA}" in launch(*moved).plan
    save_model(student, seed=9)
    assert f"{MODEL}.path={student} now holds other files" in refusal(launch, *moved)


def test_new_data_that_no_step_would_see_is_refused_and_a_finished_run_is_not(launch, save, tiny):
    save("trainer.total_epochs=2")
    assert "ends at step 2. Raise trainer.total_epochs to train on" in launch("trainer.total_epochs=2").plan
    assert "never sees the new data" in refusal(launch, "trainer.total_epochs=2", f"data.train_files={tiny.data}")


def test_a_deleted_or_cut_checkpoint_gives_way_to_an_older_one(launch, save):
    oldest, cut, deleted = (save(step=step) for step in (2, 4, 6))
    shutil.rmtree(deleted)
    assert "from step 4" in launch().plan
    shard = cut / "actor" / "optim_world_size_1_rank_0.pt"
    shard.write_bytes(shard.read_bytes()[:200])
    plan = launch().plan
    assert "from step 2" in plan and f"{cut} has a cut or damaged actor/{shard.name}" in plan
    assert "has a cut" in refusal(launch, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={cut}/")
    shutil.rmtree(oldest)
    assert "No checkpoint can be resumed" in refusal(launch)


def test_another_runs_checkpoint_is_neither_resumed_nor_overwritten_unasked(launch, save, tmp_path):
    write_checkpoint(tmp_path, 1, listed=False)
    shutil.rmtree(save(step=4))
    assert f"did not write {tmp_path}/global_step_1" in refusal(launch)


def test_starting_again_warns_of_what_it_overwrites(launch, save):
    earlier, _ = save(step=2), save(step=4)
    assert "starts at step 0, but" in launch("trainer.resume_mode=disable").plan
    plan = launch("trainer.resume_mode=resume_path", f"trainer.resume_from_path={earlier}").plan
    assert "starts at step 2, but" in plan and "checkpoints up to step 4" in plan


@pytest.mark.parametrize(
    "name", ["checkpoints.json", "global_step_2/opd_progress.json", "global_step_2/opd_origin.json"]
)
@pytest.mark.parametrize("content", ["", '{"version": 1, "check', "[]", '{"version": 1, "tokens": "x"}', "\0\xff"])
def test_a_damaged_file_is_named_and_deleting_it_helps(launch, save, tmp_path, name, content):
    save()
    (tmp_path / name).write_text(content, encoding="latin-1")
    assert refusal(launch).startswith(f"{tmp_path / name} is damaged")
    (tmp_path / name).unlink()
    assert "from step 2" in launch().plan


def test_a_checkpoint_of_stock_verl_resumes_on_its_own_ranks(launch, tmp_path):
    write_checkpoint(tmp_path, 3, ranks=2, listed=False)
    assert "has no stored config" in launch("trainer.n_gpus_per_node=2").plan
    assert "is 1, but its shards are for 2 rank(s)" in refusal(launch)


def test_a_folder_in_use_is_refused_but_can_be_checked_and_evaluated(launch, tmp_path):
    with locked(tmp_path):
        assert "Another run is using" in refusal(launch, launching=True)
        assert "warning    Another run is using" in launch().plan
        assert "Another run" not in launch("trainer.val_only=true", "data.val_files={data}", launching=True).plan
    launch(launching=True)


def test_val_only_takes_the_checkpoint_unless_another_model_is_named(launch, save):
    save()
    val_only = "trainer.val_only=true", "data.val_files={data}"
    own, other = launch(*val_only), launch(*val_only, f"{MODEL}.path={{teacher}}")
    assert "validates  step 2" in own.plan and own.config.verl_opd.resume.step == 2
    assert f"validates  {MODEL}.path as it is" in other.plan and other.config.verl_opd.resume is None
    assert own.config.trainer.val_before_train


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        (f"{ACTOR}.checkpoint.async_save=true", f"rewrote    {ACTOR}.checkpoint.async_save=false"),
        ("data.shuffle=true data.train_max_samples=8", "rewrote    data.seed=0"),
        ("trainer.save_freq=-1", "warning    trainer.save_freq=-1 saves nothing"),
        (f"{ACTOR}.optim.lr=1e12", f"warning    {ACTOR}.optim.lr=1e+12 is likely to ruin"),
    ],
)
def test_settings_that_would_lose_work(launch, overrides, line):
    assert line in launch(*overrides.split()).plan


def tail_line(plan):
    (line,) = re.findall(r"^  tail +(.*)", plan, re.MULTILINE)
    return line


@pytest.mark.parametrize("tail", ["bucket", "renormalize", "sampled"])
def test_auto_keeps_the_checkpoints_tail_also_on_a_second_resume(launch, save, tail):
    save(f"{LOSS}.tail={tail}")
    for step in (4, 6):
        resumed = launch()
        assert spec_of(resumed.config).objective.divergence.tail == tail
        assert tail_line(resumed.plan).startswith(f"{tail}: the checkpoint was trained with it")
        assert "no setting has changed" in resumed.plan
        save(step=step)
    assert tail_line(launch("trainer.resume_mode=disable").plan).startswith("sampled: answers")


def test_a_checkpoints_tail_gives_way_to_a_typed_one_or_where_it_is_not_valid(launch, save):
    save()
    assert f"changed    {LOSS}.tail=bucket was auto: applied" in launch(f"{LOSS}.tail=bucket").plan
    line = tail_line(launch(f"{ROLLOUT}.top_p=0.9").plan)
    assert line.startswith(f"bucket: {ROLLOUT}.top_p=0.9") and line.endswith("was trained with sampled")
    save(f"{LOSS}.tail=renormalize", step=4)
    assert tail_line(launch(f"{LOSS}.topk=1").plan).startswith("sampled: ")


def as_released(checkpoint, **loss):
    """Its config as the releases without `tail=auto` stored it."""
    config = Checkpoint(checkpoint).origin().config
    del config["verl_opd"]["tail"]
    config["distillation"]["distillation_loss"] |= {"tail": "bucket"} | loss
    Origin(config).save(checkpoint)


@pytest.mark.parametrize(
    ("loss", "tail"),
    [
        ({}, "bucket"),
        ({"tail": "renormalize"}, "renormalize"),
        ({"support": "full"}, "sampled"),
        ({"loss_mode": "k2"}, "sampled"),
    ],
)
def test_a_released_checkpoint_keeps_its_tail_if_it_had_one(launch, save, loss, tail):
    as_released(save(), **loss)
    plan = launch().plan
    assert tail_line(plan).startswith(f"{tail}: ") and ("no setting has changed" in plan) == (tail != "sampled")
    assert "across tokenizers" not in plan


def test_a_released_checkpoint_without_a_divergence_has_no_changed_setting(launch, save):
    as_released(save("algorithm=opd_pg"))
    assert "no setting has changed" in launch("algorithm=opd_pg").plan


def test_a_released_run_across_tokenizers_is_told_of_the_new_method_once(launch, save, spellers, tmp_path):
    data = save_prompts(tmp_path / "spelt.parquet", texts(8, seed=0))
    pair = f"{MODEL}.path={spellers['student']}", f"{TEACHER}.model_path={spellers['teacher']}"
    overrides = *pair, f"data.train_files={data}", "data.max_prompt_length=64"
    as_released(checkpoint := save(*overrides))
    ledger = CheckpointLedger(checkpoint.parent)
    ledger.note_validation(ledger.latest, {"val-aux/teacher_kl": 0.1})
    best = "trainer.keep_best.count=1", "trainer.keep_best.metric=val-aux/teacher_kl", "trainer.test_freq=1"
    assert "would delete checkpoints" in refusal(launch, *overrides, *best, f"data.val_files={data}")
    (line,) = re.findall(r"changed +(.*)", launch(*overrides).plan)
    assert line.startswith("the method across tokenizers, for teacher_model") and "not comparable" in line
    save(*overrides, step=4)
    assert "changed   " not in launch(*overrides).plan


@pytest.fixture
def released(inspector, tmp_path, monkeypatch):
    """Guards the stored config of a real run folder of format 1, which has no fingerprints."""
    shutil.unpack_archive(Path(__file__).parents[1] / "e2e" / "released" / "format_1.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)

    def guarded(*overrides, **options):
        config = OmegaConf.load("run/config.yaml")
        config.merge_with_dotlist(["trainer.default_local_dir=run", "trainer.total_training_steps=4", *overrides])
        return apply_guards(config, inspector, launching=False).plan

    return guarded


def test_a_released_folder_is_compared_with_its_launch(released):
    assert re.findall(r"changed +([\w.]+)", released()) == [f"{ROLLOUT}.logprobs_mode", "trainer.total_training_steps"]
    assert f"{MODEL}.path=teacher was student" in refusal(
        released, f"{MODEL}.path=teacher", f"{MODEL}.tokenizer_path=null"
    )
    assert "trainer.n_gpus_per_node is 2" in refusal(released, "trainer.n_gpus_per_node=2")
    Path("student").rename("moved")
    assert "is taken for the same model" in released(f"{MODEL}.path=moved")


def test_a_released_folder_keeps_its_bucket_under_auto(released):
    plan = released(f"{LOSS}.tail=auto", f"{LOSS}.loss_mode=reverse_kl", f"{ROLLOUT}.top_k=-1")
    assert tail_line(plan).startswith(f"bucket: the checkpoint was trained with it; {LOSS}.tail=sampled would")
    assert f"changed    {LOSS}.tail" not in plan
