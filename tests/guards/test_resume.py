"""What the plan says of a resume, and which ones it refuses. tests/e2e/test_resumes.py shows the changes at work."""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf, open_dict

from tests.support.byte_models import texts
from tests.support.checkpoints import COMMAND_OF_B0331F3, files_in, write_checkpoint, write_engine, write_queue
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.tiny_models import make_prompts, save_model, save_prompts
from verl_opd.config.code_files import keep_copies
from verl_opd.config.comparable_scores import conditions_of
from verl_opd.config.fingerprints import settings_naming_files
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.integration.launch.composing import compose
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.history import open_run
from verl_opd.runs.lock import locked
from verl_opd.runs.resume import Checkpoint, Origin
from verl_opd.runs.states import RunState

MODEL = "actor_rollout_ref.model"
APPLIED, NEW_DATA, UNKNOWN = "applied", "the data starts at its beginning", "not checked against the checkpoint"
REFUSED = None
KL, ACCURACY = "val-aux/teacher_kl", "val-core/openai/gsm8k/acc/mean@1"
AVERAGED = f"{TEACHER}.placement=self {TEACHER}.model_path=null {TEACHER}.ema=0.1"
REWARD = f"reward.custom_reward_function.path={SUPPORT}/run_extras.py reward.custom_reward_function.name=low_words"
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


def saved_by(config, step=2):
    """With all that such a run saves, and a score."""
    trainer, tree = config.trainer, OmegaConf.to_container(config, resolve=True)
    folder, strategy = Path(trainer.default_local_dir), config.actor_rollout_ref.actor.strategy
    path = write_checkpoint(folder, step, strategy, trainer.n_gpus_per_node)
    Origin(tree).save(path)
    RunState().save(path)
    write_engine(path / "critic", strategy, trainer.n_gpus_per_node)
    write_queue(path)
    if config.distillation.teacher_models.teacher_model.ema:
        torch.save({}, path / "actor" / "ema_teacher_model_world_size_1_rank_0.pt")
    CheckpointLedger(folder).note_validation(step, {KL: 0.1, ACCURACY: 0.5}, conditions_of(tree))
    return path


@pytest.fixture
def save(launch):
    return lambda *overrides, step=2: saved_by(launch(*overrides).config, step)


def pasted(text, after):
    """The overrides that end a line of a message, as a shell hands them over."""
    return shlex.split(re.search(f"{after} (.*)", text)[1])


def refusal(launch, *overrides, **options):
    with pytest.raises(Refused) as refused:
        launch(*overrides, **options)
    assert len(refused.value.refusals) == 1, refused.value
    return str(refused.value).partition("\n- ")[2]


def test_every_group_of_keys_has_a_case():
    always_refused = {"custom_reward_function", "reward_model", "sandbox_fusion"}
    groups = set(config_with("algorithm=opd")) - always_refused
    assert {re.split(r"[.=]", change)[0] for change, _, _ in CHANGES} >= groups


@pytest.mark.parametrize(("change", "effect", "shared"), CHANGES)
def test_a_change_is_applied_or_refused(launch, save, files, change, effect, shared):
    checkpoint, key = save(*shared.split()), change.lstrip("+").split("=")[0]
    if effect is REFUSED:
        text = refusal(launch, *shared.split(), change)
        assert key in text and f"{checkpoint} cannot be resumed" in text
        assert (
            f"trainer.default_local_dir={checkpoint.parent}_2" in text and f"{MODEL}.path={checkpoint}/actor/" in text
        )
        return
    resumed = launch(*shared.split(), change)
    (line,) = [line for line in resumed.plan.splitlines() if line.startswith(f"  changed    {key}=")]
    assert line.startswith(f"  changed    {change.lstrip('+').format(**files)} was ") and f": {effect}" in line
    assert resumed.config.verl_opd.resume == {"step": 2, "data_is_new": effect == NEW_DATA}


def test_the_cpus_that_a_launch_counted_for_its_ray_are_no_change(launch, save):
    save("GPU", "ray_kwargs.ray_init.num_cpus=17")
    assert "no setting has changed" in launch("GPU").plan


def test_the_plan_names_the_step_and_a_fresh_folder_has_no_such_line(launch, save, tmp_path):
    assert "resumes" not in launch().plan and list(tmp_path.iterdir()) == []
    assert f"  resumes    from step 2, in {save()}; no setting has changed" in launch().plan


@pytest.mark.parametrize("lengths", [[], ["data.max_response_length=30"]])
def test_the_engines_contexts_follow_the_lengths_and_are_no_change_of_their_own(launch, lengths):
    pool = f"{TEACHER}.placement=pool"
    released = OmegaConf.to_container(launch(pool).config)
    released["actor_rollout_ref"]["rollout"]["max_model_len"] = None
    released["distillation"]["teacher_models"]["teacher_model"]["inference"]["max_model_len"] = None
    saved_by(OmegaConf.create(released))
    resumed = launch(pool, *lengths)
    rollout = resumed.config.actor_rollout_ref.rollout
    assert "resumes    from step 2" in resumed.plan and "max_model_len" not in resumed.plan
    assert rollout.max_model_len == rollout.prompt_length + rollout.response_length + 1


def test_a_secret_is_not_printed(launch, save):
    save()
    plan = launch("+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=hunter2").plan
    assert "env_vars.WANDB_API_KEY: applied" in plan and "hunter2" not in plan


def test_files_count_and_not_their_paths(launch, save, tiny, tmp_path):
    student, data = shutil.copytree(tiny.student, tmp_path / "copy"), shutil.copy(tiny.data, tmp_path / "data.parquet")
    moved = f"{MODEL}.path={student}", f"data.train_files={data}"
    save(f"data.train_files={tiny.data}")
    resumed = launch(*moved)
    assert all(re.search(f"{each} was .*: the same files", resumed.plan) for each in moved)
    assert not resumed.config.verl_opd.resume.data_is_new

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


def test_the_plan_says_what_moves(launch, save, tmp_path):
    earlier, _ = save(step=2), save(step=4)
    assert "  moves " not in launch().plan
    plan = launch("trainer.resume_mode=disable").plan
    assert f"moves      2 checkpoints, global_step_2 to global_step_4, to {tmp_path}/earlier" in plan
    plan = launch("trainer.resume_mode=resume_path", f"trainer.resume_from_path={earlier}").plan
    assert f"moves      global_step_4 to {tmp_path}/earlier" in plan
    open_run(tmp_path, None)
    (aside,) = (tmp_path / "earlier").iterdir()
    assert f"from step 4, in {aside}" in launch(f"trainer.default_local_dir={aside}").plan


@pytest.mark.parametrize("key", [f"{MODEL}.path", f"{TEACHER}.model_path"])
def test_a_model_in_a_checkpoint_that_would_move_is_refused(launch, save, tiny, tmp_path, key):
    inside = shutil.copytree(tiny.student, save() / "actor" / "huggingface", dirs_exist_ok=True)
    (tmp_path / "link").symlink_to(inside)
    for path in (inside, tmp_path / "link"):
        overrides = f"{key}={path}", "trainer.resume_mode=disable"
        text = refusal(launch, *overrides)
        assert text.startswith(f"{key}={path} lies in {tmp_path}/global_step_2")
    assert "moves" not in launch(*overrides, *pasted(text, "folder, with")).plan
    assert "from step 2" in launch(overrides[0]).plan


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("data.pt", ""),
        ("opd_progress.json", ""),
        ("opd_origin.json", ""),
        ("actor/ema_teacher_model_world_size_1_rank_0.pt", AVERAGED),
        ("critic/optim_world_size_2_rank_1.pt", f"GPU trainer.n_gpus_per_node=2 {CRITIC}"),
        ("critic/fsdp_config.json", f"GPU {CRITIC}"),
        ("transfer_queue/metadata.json", ASYNC),
        ("transfer_queue/controller_state.pkl", ASYNC),
        ("transfer_queue/simple_storage/su_0_a.pkl", ASYNC),
    ],
)
def test_a_checkpoint_with_a_damaged_file_is_passed_over_and_kept(launch, tmp_path, name, overrides):
    config = launch(*overrides.split()).config
    older, newer = saved_by(config, 2), saved_by(config, 4)
    file, whole = newer / name, (newer / name).read_bytes()
    for size in (0, len(whole) // 2, None)[: 2 if name.startswith("opd_") else 3]:
        file.unlink() if size is None else file.write_bytes(whole[:size])
        plan = launch(*overrides.split()).plan
        assert "from step 2" in plan and re.search(f"warning +{newer} .*{name}", plan)
    damaged = files_in(newer)
    open_run(tmp_path, Checkpoint(older))
    assert files_in(next(tmp_path.glob("earlier/*/global_step_4"))) == damaged


def test_what_a_launch_does_not_load_may_be_damaged_and_a_named_checkpoint_may_lack_its_place(launch, save):
    checkpoint = save(ASYNC)
    (checkpoint / "transfer_queue" / "controller_state.pkl").write_text("")
    (checkpoint / "critic" / "fsdp_config.json").unlink()
    assert "from step 2" in launch().plan
    (checkpoint / "data.pt").unlink()
    assert "has no data.pt" in refusal(launch)
    assert NEW_DATA in launch("trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}").plan


@pytest.mark.parametrize(
    "name", ["checkpoints.json", "global_step_2/opd_progress.json", "global_step_2/opd_origin.json"]
)
@pytest.mark.parametrize("content", ["", '{"version": 1, "check', "[]", '{"version": 1, "tokens": "x"}', "\0\xff"])
def test_a_damaged_file_is_named_and_deleting_it_helps(launch, save, tmp_path, name, content):
    save()
    (tmp_path / name).write_text(content, encoding="latin-1")
    assert f"{tmp_path / name} is damaged" in refusal(launch)
    (tmp_path / name).unlink()
    assert "from step 2" in launch().plan


def test_a_checkpoint_of_a_later_release_is_not_passed_over(launch, save):
    save()
    (save(step=4) / "opd_progress.json").write_text('{"version": 2}')
    assert "format version 2" in refusal(launch)


@pytest.mark.parametrize(
    ("change", "shared", "metrics"),
    [
        ("data.val_files={hinted}", "", [KL]),
        ("data.val_max_samples=4", "", [KL, ACCURACY]),
        ("data.seed=1", "data.val_max_samples=4 data.shuffle=true", [KL, ACCURACY]),
        ("data.max_response_length=8", "", [KL, ACCURACY]),
        (f"{ROLLOUT}.val_kwargs.top_p=0.5", "", [KL, ACCURACY]),
        ("reward.custom_reward_function.name=letters", REWARD, [ACCURACY]),
        (f"{TEACHER}.model_path={{steady_teacher}}", "", [KL]),
        (f"{TEACHER}.system_prompt=w1", "", [KL]),
        (f"{TEACHER}.weight=2", "", [KL]),
        (f"{TEACHER}.chat_template=student", f"{TEACHER}.model_path={{other_template}}", [KL]),
        (f"{LOSS}.topk=4", "", [KL]),
        (f"{ROLLOUT}.temperature=0.5", "", [KL]),
        (f"{TEACHER}.chat_template=student", "", []),
        (f"{ACTOR}.optim.lr=0.001", "", []),
        ("data.train_files={data}", "", []),
    ],
)
def test_the_plan_names_the_scores_that_keep_best_cannot_rank(launch, save, change, shared, metrics):
    shared = "data.val_files={answered}", "trainer.test_freq=1", "trainer.keep_best.count=1", *shared.split()
    save(*shared, f"trainer.keep_best.metric={KL}")
    for metric in [KL] if "val_files" in change else [KL, ACCURACY]:  # that file has no answers
        plan = launch(*shared, f"trainer.keep_best.metric={metric}", change).plan
        assert bool(re.search(f"Those of step 2 differ in .*{change.split('=')[0]}", plan)) == (metric in metrics)
        assert ("Those of step" in plan) == (metric in metrics)


@pytest.mark.parametrize("is_older", [False, True])
def test_scores_of_an_earlier_math_reward_are_not_ranked(launch, save, monkeypatch, is_older):
    shared = "data.val_files={answered}", "trainer.test_freq=1", "trainer.keep_best.count=1"
    shared += (f"trainer.keep_best.metric={ACCURACY}", "reward.custom_reward_function.name=compute_score")
    shared += ("reward.custom_reward_function.path=pkg://verl_opd.rewards.math",)
    with monkeypatch.context() as earlier:
        if is_older:  # such a release stored none
            earlier.setattr("verl_opd.config.guards.MATH_REWARD_VERSION", None)
        save(*shared)
    assert ("Those of step 2 differ in reward.custom_reward_function.version" in launch(*shared).plan) == is_older


@pytest.fixture
def unnamed(guard, tmp_path, monkeypatch):
    """Guards a launch with the default name and folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: guard("trainer.total_training_steps=9", *overrides)


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        (f"{TEACHER}.model_path={{steady_teacher}}", ""),
        (f"{LOSS}.loss_mode=jsd", ""),
        (f"{LOSS}.tail=bucket", ""),
        ("data.train_files={data}", ""),
        ("data.train_batch_size=4", ""),
        ("trainer.seed=2", "trainer.seed=1"),
        ("reward.custom_reward_function.name=letters", REWARD),
        (f"{ACTOR}.optim.lr=0.001", ""),
        (f"{ROLLOUT}.temperature=0.7", ""),
        (f"+{MODEL}.override_config.attention_dropout=0.1", f"{MODEL}.path={{dropout}}"),
        ("+my_section.knob=3", ""),
    ],
)
def test_under_the_default_name_another_experiment_is_refused_with_both_ways_on(unnamed, tmp_path, change, shared):
    saved_by(unnamed(*shared.split()).config)
    overrides, before = (*shared.split(), change), files_in(tmp_path)
    text = refusal(unnamed, *overrides)
    assert f"holds another experiment: {change.lstrip('+').split('=')[0]}=" in text and files_in(tmp_path) == before
    anew, on = pasted(text, "new run, add"), pasted(text, "changes, add")
    assert unnamed(*overrides, *anew).config.verl_opd.resume is None
    assert "from step 2" in unnamed(*overrides, *on).plan


def test_a_new_seed_is_one_change_and_the_scores_still_rank(launch, save):
    shared = ("data.shuffle=true", "data.val_files={answered}", "data.val_max_samples=4", "trainer.test_freq=2")
    shared += ("trainer.keep_best.count=1", f"trainer.keep_best.metric={KL}")
    save(*shared)
    plan = launch(*shared, "trainer.seed=2").plan
    assert re.findall(r"changed +([\w.]+)", plan) == ["data.seed", "trainer.seed"] and "Those of step" not in plan


def test_undoing_a_setting_is_another_experiment_too(unnamed):
    saved_by(unnamed(f"{ACTOR}.optim.lr=0.001", f"+{MODEL}.override_config.attention_dropout=0.1").config)
    assert re.search("optim.lr=1e-05 was 0.001.*attention_dropout=null was 0.1", refusal(unnamed))


def test_the_same_experiment_may_run_longer_elsewhere_and_be_watched_otherwise(unnamed, tiny, tmp_path):
    saved_by(unnamed("data.shuffle=true").config)
    resumed = unnamed(
        "data.shuffle=true",
        *["trainer.total_training_steps=20", "trainer.total_epochs=99", "trainer.save_freq=3", "trainer.quiet=true"],
        *["trainer.logger=[console,file]", "trainer.max_actor_ckpt_to_keep=1", "ray_kwargs.ray_init.num_cpus=99"],
        *["data.val_files={answered}", "data.val_max_samples=4", "trainer.test_freq=2"],
        *f"{ROLLOUT}.val_kwargs.n=2 {ROLLOUT}.gpu_memory_utilization=0.3 {ROLLOUT}.agent.num_workers=2".split(),
        *f"{ACTOR}.ppo_max_token_len_per_gpu=512 {MODEL}.enable_gradient_checkpointing=true".split(),
        f"{TEACHER}.model_path={shutil.copytree(tiny.teacher, tmp_path / 'copy')}",
        f"{TEACHER}.chat_template=student",
    )
    assert resumed.config.verl_opd.resume == {"step": 2, "data_is_new": False}


def test_other_files_at_the_same_paths_are_another_experiment(unnamed, tmp_path):
    teacher, reward = save_model(tmp_path / "teacher", seed=3), tmp_path / "reward.py"
    reward.write_text("def compute_score(**_): return 0.0")
    overrides = f"{TEACHER}.model_path={teacher}", f"reward.custom_reward_function.path={reward}"
    saved_by(unnamed(*overrides).config)
    save_model(teacher, seed=4)
    reward.write_text("def compute_score(**_): return 1.0")
    assert re.search("teacher now holds other files; reward.*reward.py has been edited", refusal(unnamed, *overrides))


@pytest.mark.parametrize("name", ["{folder}/edited.py:mine", "edited:mine"])
def test_a_resume_names_an_edited_function_and_the_copy_of_its_earlier_code(launch, tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited.py").write_text("def mine(mask): return mask")
    function = f"algorithm.token_weight.fn={name.format(folder=tmp_path)}"
    config = launch(function).config
    config.verl_opd.code = [copy] = keep_copies(settings_naming_files(config), tmp_path)
    saved_by(config)
    assert "no setting has changed" in launch(function).plan
    file.write_text("def mine(mask): return 2 * mask")
    assert (
        f"mine has been edited: applied; the earlier code is in its run folder, as {copy['copy']}"
        in launch(function).plan
    )
    assert keep_copies(settings_naming_files(config), tmp_path) != [copy]
    assert (tmp_path / copy["copy"]).read_text() == "def mine(mask): return mask"


def test_a_function_that_cannot_go_on_from_the_checkpoints_state_is_refused(launch, save, tmp_path):
    source = "def mine(mask, state, step):\n    if step == 1: state['first'] = 1\n    return mask * state['first']"
    (tmp_path / "mine.py").write_text(source)
    function = f"algorithm.token_weight.fn={tmp_path}/mine.py:mine", "algorithm.token_weight.scope=batch"
    save(*function)
    assert re.search("at step=3, .* raises KeyError: 'first'", refusal(launch, *function))


def test_a_checkpoint_from_before_the_teachers_had_weights_is_the_same_experiment(unnamed):
    routed = ("data.train_files={routed}", f"{TEACHER}.key=a", *added_teacher("b", model_path="{teacher}"))
    routed += (
        "data.val_files={routed}",
        "trainer.test_freq=2",
        "trainer.keep_best.count=1",
        f"trainer.keep_best.metric={KL}",
    )
    config = unnamed(*routed).config
    for teacher, key in itertools.product(
        config.distillation.teacher_models.values(), ("weight", "loss_mode", "options")
    ):
        with open_dict(teacher):
            del teacher[key]
    saved_by(config)
    plan = unnamed(*routed).plan
    assert "no setting has changed" in plan and "ranks only" not in plan


def test_a_recipes_name_is_a_default_and_a_chosen_name_or_folder_is_not(unnamed, inspector):
    asked, faster = unnamed().asked, f"{ACTOR}.optim.lr=0.001"

    def from_a_file(name, *overrides):
        config = OmegaConf.merge(asked, {"trainer": {"experiment_name": name}}, OmegaConf.from_dotlist(list(overrides)))
        return apply_guards(config, inspector, launching=False)

    for name in ("qwen3_1p7b", "mine"):
        saved_by(from_a_file(name).config)
    assert "trainer.experiment_name=qwen3_1p7b_2" in refusal(from_a_file, "qwen3_1p7b", faster)
    assert "from step 2" in from_a_file("mine", faster).plan
    assert "from step 2" in unnamed("trainer.default_local_dir=checkpoints/verl_opd/qwen3_1p7b", faster).plan


def test_a_suggested_folder_is_unused_and_stays_text(launch, inspector, tmp_path):
    folder = tmp_path / "a b,$(c)='d'"
    config = launch().asked
    config.trainer.default_local_dir = str(folder)
    saved_by(apply_guards(config, inspector, launching=False).config)
    Path(f"{folder}_2").mkdir()
    config.trainer.n_gpus_per_node = 2
    overrides = pasted(refusal(apply_guards, config, inspector, False), "new run with")
    assert compose(["algorithm=opd", *overrides]).trainer.default_local_dir == f"{folder}_3"


def test_what_this_release_derives_is_no_other_experiment(unnamed):
    overrides = f"{MODEL}.path={{dropout}}", f"{TEACHER}.model_path={{other_template}}", "data.shuffle=true"
    overrides += "data.val_files={answered}", "data.val_max_samples=4"
    config = unnamed(*overrides).config
    OmegaConf.set_struct(config, False)
    del config.actor_rollout_ref.model.override_config["attention_dropout"]
    del config.verl_opd.facts.teachers.teacher_model["reads_own_template"]
    config.data.seed = None
    saved_by(config)
    resumed = unnamed(*overrides)
    assert set(re.findall(r"changed +([\w.]+)", resumed.plan)) == {
        f"{MODEL}.override_config.attention_dropout",
        "data.seed",
    }
    assert resumed.config.verl_opd.resume == {"step": 2, "data_is_new": False}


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


def test_the_default_rate_of_an_earlier_release_is_kept_also_on_a_second_resume(launch):
    earlier = launch(f"{ACTOR}.optim.lr=1e-6").config
    earlier.verl_opd.typed = []
    saved_by(earlier)
    for step in (4, 6):
        resumed = launch()
        assert resumed.config.actor_rollout_ref.actor.optim.lr == 1e-6 and "no setting has changed" in resumed.plan
        saved_by(resumed.config, step)
    assert launch("trainer.resume_mode=disable").config.actor_rollout_ref.actor.optim.lr == 1e-5


def test_the_automatic_rate_resumes_its_own_choice_and_takes_over_no_typed_one(launch, save):
    save()
    assert "no setting has changed" in launch().plan
    save(f"{ACTOR}.optim.lr=1e-6", step=4)
    assert f"changed    {ACTOR}.optim.lr=1e-05 was 1e-06" in launch().plan


def test_a_folder_that_is_named_after_the_automatic_rate_is_found_again(launch, save, tmp_path):
    named = f"trainer.default_local_dir={tmp_path}/" + "${{" + f"{ACTOR}.optim.lr" + "}}"
    assert save(named) == tmp_path / "auto" / "global_step_2"
    assert "resumes    from step 2" in launch(named).plan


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
    overrides = *pair, f"data.train_files={data}", f"data.val_files={data}", "data.max_prompt_length=64"
    as_released(save(*overrides))
    CheckpointLedger(tmp_path).note_validation(2, {KL: 0.1}, None)
    best = "trainer.keep_best.count=1", f"trainer.keep_best.metric={KL}", "trainer.test_freq=1"
    assert f"Those of step 2 differ in {TEACHER}.alignment, and" in launch(*overrides, *best).plan
    (line,) = re.findall(r"changed +(.*)", launch(*overrides).plan)
    assert line.startswith("the method across tokenizers, for teacher_model") and "not comparable" in line
    save(*overrides, step=4)
    assert "changed   " not in launch(*overrides).plan


def unpack(archive, folder):
    shutil.unpack_archive(Path(__file__).parents[1] / "e2e" / "released" / archive, folder)


def guarding_stored(inspector):
    def guarded(*overrides, launching=False):
        config = OmegaConf.load("run/config.yaml")
        config.merge_with_dotlist(["trainer.default_local_dir=run", "trainer.total_training_steps=4", *overrides])
        return apply_guards(config, inspector, launching).plan

    return guarded


@pytest.fixture
def released(inspector, tmp_path, monkeypatch):
    """Guards the stored config of a real run folder of format 1, which has no fingerprints."""
    unpack("format_1.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return guarding_stored(inspector)


def test_shards_that_this_torch_cannot_read_are_refused_with_two_remedies(inspector, tmp_path, monkeypatch):
    other, archive = ("2.11", "format_1_torch_2.11") if torch.__version__ >= "2.13" else ("2.13", "format_1")
    unpack(f"{archive}.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    guarded, before = guarding_stored(inspector), files_in(tmp_path / "run")
    text = refusal(guarded, launching=True)
    assert f"Install torch=={other}.0, which saved it" in text and files_in(tmp_path / "run") == before
    plan = guarded(*pasted(text, "weights, add"), launching=True)
    assert "run/global_step_2/actor/huggingface" in plan and "resumes" not in plan and "moves" not in plan
    assert "warning    run/global_step_2 cannot be resumed" in guarded()  # `check` may run on another machine


def test_the_command_of_release_b0331f3_is_still_the_same_experiment(inspector, tmp_path, monkeypatch):
    unpack("b0331f3.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)

    def guarded(*overrides):
        return apply_guards(config_with(*COMMAND_OF_B0331F3, *overrides), inspector, launching=False).plan

    plan = guarded("trainer.total_training_steps=4")
    assert re.findall(r"changed +([\w.]+)", plan) == ["trainer.total_training_steps"] and "Those of step" not in plan
    assert "Those of step 1, 2 differ in data.val_files," in guarded("data.val_files=train.parquet")
    assert "holds another experiment" in refusal(guarded, f"{TEACHER}.model_path=student")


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
