"""Runs through scripts/simulate.py in bf16 on the second device, also on a Ray cluster of two nodes."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.e2e.test_teachers import greedy_episodes
from tests.support import reference
from tests.support.exports import assert_exports
from tests.support.runs import ACTOR, ENDLESS, GREEDY, LOSS, RESPONSE_LENGTH, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import (
    CHAT_STOP,
    load_adapted,
    load_model,
    make_prompts,
    make_tokenizer,
    prompt_ids,
    save_gentle_model,
    save_prompts,
)
from verl_opd.report import write_report

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
MODEL = "actor_rollout_ref.model"
OFFLOAD = (f"{ACTOR}.fsdp_config.param_offload=true", f"{ACTOR}.fsdp_config.optimizer_offload=true")
BF16_TOLERANCE = 0.02


@pytest.fixture(scope="module")
def gentle(tmp_path_factory):
    root = tmp_path_factory.mktemp("gentle")
    student, teacher = save_gentle_model(root / "student", 1), save_gentle_model(root / "teacher", 3, hidden_size=96)
    return SimpleNamespace(
        student=student, teacher=teacher, paths=(f"{MODEL}.path={student}", f"{TEACHER}.model_path={teacher}")
    )


def assert_first_step(run, student, teachers, tail="sampled", **options):
    right = reference.distillation_step(load_model(student), teachers, run.first_episodes, tail=tail, **options)
    print("relative errors:", *(f"{abs(got / its - 1):.1e}" for got, its in zip(run.first_step, right, strict=True)))
    assert run.first_step == pytest.approx(right, rel=BF16_TOLERANCE)


@pytest.fixture(scope="module")
def two_nodes(train, tiny, gentle, tmp_path_factory):
    """Every path is relative. The nodes work in empty folders, and the run's processes in Ray's `working_dir`."""
    folder = tmp_path_factory.mktemp("launch")
    for name in ("student", "teacher"):
        shutil.copytree(getattr(gentle, name), folder / "models" / name)
    shutil.copy(SUPPORT / "run_extras.py", folder / "reward.py")
    save_prompts(folder / "prompts.parquet", tiny.prompts)
    (folder / "code").mkdir()
    (folder / "code" / "unused.py").touch()
    return train(
        "algorithm=opd",
        f"{MODEL}.path=models/student",
        f"{TEACHER}.model_path=./models/teacher",
        "data.train_files=[prompts.parquet]",
        "data.val_files=prompts.parquet",
        "reward.custom_reward_function.path=reward.py",
        "reward.custom_reward_function.name=low_words",
        "trainer.default_local_dir=run",
        "+ray_kwargs.ray_init.runtime_env.working_dir=code",
        *OFFLOAD,
        GREEDY,
        f"{ACTOR}.optim.lr=3e-3",
        "trainer.total_training_steps=2",
        "trainer.test_freq=2",
        folder=folder,
        env={"SPY_KEEP_LAST_PASS": "1"},
        simulate=["--nodes", "2", "--bf16", "--counts", "counts.jsonl"],
    ).in_subfolder("run")


def test_two_nodes_in_bf16_match_the_recomputation(two_nodes, gentle):
    assert len(two_nodes.first_episodes) == 8
    assert_first_step(two_nodes, gentle.student, load_model(gentle.teacher), tail="bucket")  # it samples greedily


def lead_of_the_greedy_token(model, episodes):
    """Over the token that was written, in logits, where it is largest."""
    logits = [(reference.response_logits(model, each.prompt, each.response), each.response) for each in episodes]
    return max((rows.amax(-1) - reference.at(rows, tokens)).max().item() for rows, tokens in logits)


def test_the_checkpoint_is_whole_in_the_launchs_folder_and_is_the_validated_student(two_nodes, gentle, tiny):
    actor = two_nodes.records / "global_step_2" / "actor"
    assert len(list(actor.glob("model_world_size_2_rank_*.pt"))) == 2
    assert not list(two_nodes.records.glob(".launch-*"))
    student = load_model(actor / "huggingface")
    # The run's own answers, since bf16 settles near ties differently on each kind of CPU.
    episodes = two_nodes.kept_episodes("last_pass")
    assert sorted(each.prompt for each in episodes) == sorted(map(prompt_ids, tiny.prompts))
    assert lead_of_the_greedy_token(student, episodes) < 0.02
    assert lead_of_the_greedy_token(load_model(gentle.student), episodes) > 0.1
    loss, _ = reference.distillation_step(student, load_model(gentle.teacher), episodes)
    assert two_nodes.curve("val-aux/teacher_kl") == pytest.approx([loss], rel=BF16_TOLERANCE)


def test_both_nodes_worked_on_the_second_device(two_nodes):
    passes = [json.loads(line) for line in (two_nodes.folder / "counts.jsonl").read_text().splitlines()]
    assert all(each["launches"] > 100 and each["bytes_to_device"] > 0 for each in passes)
    assert len({each["node"] for each in passes}) == 2
    step = [("teacher", False), ("student", True)]
    for rank in (0, 1):
        own = [(Path(each["model"]).name, each["trains"]) for each in passes if each["rank"] == rank]
        assert own == [*step, *step, ("teacher", False), ("student", False)]


def test_a_run_folder_that_a_node_cannot_see_stops_the_run(start):
    # Another folder for each process, as a local disk is on each node.
    run = start("algorithm=opd", "trainer.default_local_dir=/proc/self/cwd/run", simulate=["--nodes", "2"])
    run.wait(expect_success=False)
    assert "verl-opd stopped: The node" in run.log and "all nodes share" in run.log and "Traceback" not in run.log
    assert not (run.folder / "events.jsonl").exists()  # no model was built


def test_every_placement_in_an_async_run_until_its_agent_worker_crashes(start, tiny, gentle, tmp_path):
    routes = ["near", "pooled", "far", "averaged"] * 2
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=routes)
    with serve_model(gentle.teacher) as server:
        run = start(
            *("algorithm=opd", *gentle.paths, *OFFLOAD, *ENDLESS, f"data.train_files={data}"),
            "trainer.v1.trainer_mode=colocate_async",
            f"{TEACHER}.key=near",
            *added_teacher("pooled", model_path=gentle.teacher, placement="pool"),
            *added_teacher("far", model_path=gentle.teacher, url=server.url),
            *added_teacher("averaged", placement="self", ema=0.5),
            simulate=["--bf16"],
        )
        run.after_step(2).assert_a_crash_loses_no_step("AgentWorker")
    route_of = {tuple(prompt_ids(text)): route for text, route in zip(tiny.prompts, routes, strict=True)}
    is_self_taught = [route_of[tuple(row.prompt)] == "averaged" for row in run.first_episodes]
    teachers = [load_model(gentle.student if each else gentle.teacher) for each in is_self_taught]
    assert_first_step(run, gentle.student, teachers)
    assert all(max(run.curve(f"teacher/{name}/token_share")) > 0 for name in ("teacher_model", *routes[1:4]))


def test_a_separate_server_follows_an_adapter_that_learns_from_a_pool_and_from_its_base_with_a_hint(
    train, tiny, tmp_path
):
    """The trainer, the server and the pool have a node each."""
    routes, hints = ["pooled", "base"] * 4, make_prompts(8, seed=5)
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=routes, hint=hints)
    run = train(
        *("algorithm=opd", f"data.train_files={data}", f"data.val_files={data}"),
        *("trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false", "trainer.nnodes=1"),
        *("actor_rollout_ref.rollout.n_gpus_per_node=1", f"{TEACHER}.placement=pool", f"{TEACHER}.key=pooled"),
        *added_teacher("base", placement="self", prompt_key="hint"),
        *(f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=1e-2", GREEDY),
        *("trainer.test_freq=3", "trainer.total_training_steps=3"),
        simulate=["--nodes", "3"],
    )
    rows = [prompt_ids(text) for text in tiny.prompts]

    def recomputed(student, episodes):
        teachers = []
        for episode in episodes:
            row = rows.index(episode.prompt)
            episode.teacher_prompt = prompt_ids(hints[row]) if routes[row] == "base" else None
            teachers.append(load_model(tiny.student if routes[row] == "base" else tiny.teacher))
        return reference.distillation_step(student, teachers, episodes)[0]

    assert run.events.count(("build", "student")) == 1
    assert run.first_step[0] == pytest.approx(recomputed(load_model(tiny.student), run.first_episodes), rel=1e-4)
    assert run.curve("actor/kl_loss")[0] < 1e-4 < run.curve("actor/kl_loss")[-1]
    # The saved student has its adapter merged in, the server had it too, and the base has not moved.
    saved = load_model(run.folder / "global_step_3" / "actor" / "huggingface")
    right = recomputed(saved, greedy_episodes(saved, tiny.prompts))
    assert run.curve("val-aux/teacher_kl") == pytest.approx([right], rel=1e-4)


@pytest.fixture(scope="module")
def megatron_nodes(start, gentle):
    """Each node has half of every row, and a stage of the teacher. From the third update on, the gradient is NaN."""
    engine = ("param_offload=true", "optimizer_offload=true", "context_parallel_size=2")
    return start(
        *("algorithm=opd", "model_engine=megatron", *gentle.paths, *(f"{ACTOR}.megatron.{key}" for key in engine)),
        *(f"{LOSS}.support=full", f"{ACTOR}.optim.lr=1e-2", "trainer.total_training_steps=12"),
        *(
            f"{TEACHER}.placement=dedicated",
            "distillation.nnodes=2",
            "actor_rollout_ref.ref.megatron.context_parallel_size=1",
        ),
        "actor_rollout_ref.ref.megatron.pipeline_model_parallel_size=2",
        *("trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"),
        env={"SPY_NAN_FROM": "3"},
        simulate=["--nodes", "2", "--bf16"],
    ).wait(expect_success=False)


def test_megatron_on_two_nodes_in_bf16(megatron_nodes, gentle):
    assert_first_step(megatron_nodes, gentle.student, load_model(gentle.teacher), support="full")


def test_nan_gradients_are_counted_flagged_and_stop_the_run(megatron_nodes):
    run = megatron_nodes
    assert "verl-opd stopped: The last 3 step(s) learnt nothing. In 3 update(s) the gradient was NaN" in run.log
    assert run.curve("training/gradient_steps") == [1, 2, 2, 2, 2]
    assert run.curve("training/updates_not_finite") == [0, 0, 1, 1, 1]
    assert run.curve("training/skipped_updates") == [0, 0, 1, 2, 3]
    # Step 1 holds the last weights that gave a finite gradient.
    saved = sorted(path.parent.name for path in run.folder.glob("global_step_*/actor"))
    assert saved == [f"global_step_{step}" for step in range(1, 6)] and run.weights(5).equal(run.weights(2))
    page = write_report([run.folder]).read_text()
    assert "Gradient not finite" in page and "Those updates were skipped" in page and "Skipped updates" in page


def validated_episodes(dump):
    """The answers that the run gave. The dump leaves out special tokens."""
    episodes = []
    for row in map(json.loads, dump.read_text().splitlines()):
        response = [*make_tokenizer().encode(row["output"]), CHAT_STOP][:RESPONSE_LENGTH]
        episodes.append(reference.Episode(prompt_ids(" ".join(row["input"].split()[1:-1])), response))
    return episodes


def test_lora_on_megatron_saves_the_trained_adapter_and_says_so(train, gentle, tiny, tmp_path):
    lora = (f"{MODEL}.lora.rank=4", f"{MODEL}.lora.merge=true", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=1e-2")
    ranks = ("trainer.n_gpus_per_node=2", f"{ACTOR}.megatron.tensor_model_parallel_size=2")
    validation = (f"data.val_files={tiny.data}", "trainer.test_freq=1", "trainer.validation_data_dir=validation")
    overrides = ("algorithm=opd", "model_engine=megatron", "trainer.quiet=true", GREEDY, *lora, *ranks, *validation)
    run = train(*overrides, *gentle.paths, simulate=[])
    teacher = load_model(gentle.teacher)
    loss, _ = reference.distillation_step(load_model(gentle.student), teacher, run.first_episodes)
    assert run.first_step[0] == pytest.approx(loss, rel=1e-4)
    adapter = run.folder / "global_step_1" / "actor" / "model" / "huggingface" / "adapter"
    assert f"The student's adapter is saved in {adapter}" in run.log and "The student is saved" not in run.log
    episodes = validated_episodes(run.folder / "validation" / "1.jsonl")
    trained, _ = reference.distillation_step(load_adapted(gentle.student, adapter), teacher, episodes)
    untrained, _ = reference.distillation_step(load_model(gentle.student), teacher, episodes)
    (validated,) = run.curve("val-aux/teacher_kl")
    print(f"export {abs(validated / trained - 1):.1e}, base {abs(validated / untrained - 1):.1e}")
    assert validated == pytest.approx(trained, rel=1e-4)
    assert abs(validated - trained) < 0.2 * abs(validated - untrained)
    models = load_adapted(gentle.student, adapter), load_model(gentle.student)
    assert "The adapter is merged in" in assert_exports(run, tmp_path, *models, tiny.prompts, [CHAT_STOP])
