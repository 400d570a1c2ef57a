"""Runs through scripts/simulate.py in bf16 on the second device, also on a Ray cluster of two nodes."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, LOSS, RESPONSE_LENGTH, SUPPORT, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import (
    CHAT_STOP,
    load_adapted,
    load_model,
    make_tokenizer,
    prompt_ids,
    save_gentle_model,
    save_prompts,
)

pytestmark = pytest.mark.e2e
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


def assert_first_step(run, student, teachers, tail="sampled"):
    right = reference.distillation_step(load_model(student), teachers, run.first_episodes, tail=tail)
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
        simulate=["--nodes", "2", "--bf16", "--counts", "counts.jsonl"],
    ).in_subfolder("run")


def test_two_nodes_in_bf16_match_the_recomputation(two_nodes, gentle):
    assert len(two_nodes.first_episodes) == 8
    assert_first_step(two_nodes, gentle.student, load_model(gentle.teacher), tail="bucket")  # it samples greedily


def test_the_checkpoint_is_whole_in_the_launchs_folder_and_is_the_validated_student(two_nodes, gentle, tiny):
    actor = two_nodes.records / "global_step_2" / "actor"
    assert len(list(actor.glob("model_world_size_2_rank_*.pt"))) == 2
    assert not list(two_nodes.records.glob(".launch-*"))
    student = load_model(actor / "huggingface")
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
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


@pytest.mark.slow
def test_an_environment_on_loopback_stops_a_run_on_a_larger_cluster(start):
    overrides = ("algorithm=opd", "openenv.app=verl_opd.demo.game:app", "trainer.nnodes=1")
    run = start(*overrides, simulate=["--nodes", "2"]).wait(expect_success=False)
    assert "verl-opd stopped: openenv.app is served on one machine's loopback" in run.log


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async", "separate_async"])
def test_every_placement_in_every_mode(train, tiny, gentle, tmp_path, mode):
    routes = ["near", "pooled", "far", "own"] * 2
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=routes)
    added = "+distillation.teacher_models"
    with serve_model(gentle.teacher) as server:
        run = train(
            "algorithm=opd",
            *gentle.paths,
            f"trainer.v1.trainer_mode={mode}",
            f"data.train_files={data}",
            f"{TEACHER}.key=near",
            *(f"{added}.pooled.{key}" for key in (f"model_path={gentle.teacher}", "placement=pool")),
            *(f"{added}.far.{key}" for key in (f"model_path={gentle.teacher}", f"url={server.url}")),
            *(f"{added}.own.{key}" for key in ("placement=self", "ema=0.5")),
            *OFFLOAD,
            "trainer.total_training_steps=2",
            simulate=["--bf16"],
        )
    route_of = {tuple(prompt_ids(text)): route for text, route in zip(tiny.prompts, routes, strict=True)}
    folders = [gentle.student if route_of[tuple(row.prompt)] == "own" else gentle.teacher for row in run.first_episodes]
    assert_first_step(run, gentle.student, [load_model(folder) for folder in folders])
    assert all(max(run.curve(f"teacher/{name}/token_share")) > 0 for name in ("teacher_model", "pooled", "far", "own"))


@pytest.mark.slow
def test_a_separate_server_on_another_node_follows_the_trainer_beside_a_pool(train, tiny):
    """Each of the three has a node to itself."""
    apart = ("trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false", "trainer.nnodes=1")
    apart += ("actor_rollout_ref.rollout.n_gpus_per_node=1", f"{TEACHER}.placement=pool")
    steps = (f"data.val_files={tiny.data}", "trainer.test_freq=2", "trainer.total_training_steps=2")
    run = train("algorithm=opd", *apart, *steps, f"{ACTOR}.optim.lr=1e-2", simulate=["--nodes", "3"])
    student = load_model(run.folder / "global_step_2" / "actor" / "huggingface")
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
    right, _ = reference.distillation_step(student, load_model(tiny.teacher), episodes)
    assert run.curve("val-aux/teacher_kl") == pytest.approx([right], rel=1e-4)


@pytest.mark.slow
def test_lora_with_a_reference_on_the_whole_vocabulary(train, gentle):
    overrides = (f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true", f"{LOSS}.support=full", f"{ACTOR}.optim.lr=1e-2")
    run = train("algorithm=opd", *gentle.paths, *overrides, "trainer.total_training_steps=3", simulate=["--bf16"])
    models = load_model(gentle.student), load_model(gentle.teacher)
    loss, _ = reference.distillation_step(*models, run.first_episodes, support="full")
    assert run.first_step[0] == pytest.approx(loss, rel=BF16_TOLERANCE)
    assert run.curve("actor/kl_loss")[0] < 1e-4 < run.curve("actor/kl_loss")[-1]


@pytest.mark.slow
def test_megatron_on_two_nodes_in_bf16(train, gentle):
    layout = [f"{ACTOR}.megatron.{key}" for key in ("param_offload=true", "optimizer_offload=true")]
    overrides = ("algorithm=opd", "model_engine=megatron", *gentle.paths, *layout, "trainer.total_training_steps=2")
    assert_first_step(
        train(*overrides, simulate=["--nodes", "2", "--bf16"]), gentle.student, load_model(gentle.teacher)
    )


def validated_episodes(dump):
    """The answers that the run gave, since bf16 may tip a greedy choice. The dump leaves out special tokens."""
    episodes = []
    for row in map(json.loads, dump.read_text().splitlines()):
        response = [*make_tokenizer().encode(row["output"]), CHAT_STOP][:RESPONSE_LENGTH]
        episodes.append(reference.Episode(prompt_ids(" ".join(row["input"].split()[1:-1])), response))
    return episodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "ranks", "tolerance"), [([], 1, 1e-4), ([], 2, 1e-4), (["--bf16"], 1, BF16_TOLERANCE)], ids=str
)
def test_lora_on_megatron_saves_the_trained_adapter_and_says_so(train, gentle, tiny, flags, ranks, tolerance):
    lora = (f"{MODEL}.lora.rank=4", f"{MODEL}.lora.merge=true", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=1e-2")
    layout = (f"trainer.n_gpus_per_node={ranks}", f"{ACTOR}.megatron.tensor_model_parallel_size={ranks}")
    validation = (f"data.val_files={tiny.data}", "trainer.test_freq=1", "trainer.validation_data_dir=validation")
    overrides = ("algorithm=opd", "model_engine=megatron", "trainer.quiet=true", GREEDY, *lora, *layout, *validation)
    run = train(*overrides, *gentle.paths, simulate=flags)
    teacher = load_model(gentle.teacher)
    loss, _ = reference.distillation_step(load_model(gentle.student), teacher, run.first_episodes)
    assert run.first_step[0] == pytest.approx(loss, rel=tolerance)
    adapter = run.folder / "global_step_1" / "actor" / "model" / "huggingface" / "adapter"
    assert f"The student's adapter is saved in {adapter}" in run.log and "The student is saved" not in run.log
    episodes = validated_episodes(run.folder / "validation" / "1.jsonl")
    trained, _ = reference.distillation_step(load_adapted(gentle.student, adapter), teacher, episodes)
    untrained, _ = reference.distillation_step(load_model(gentle.student), teacher, episodes)
    (validated,) = run.curve("val-aux/teacher_kl")
    print(f"export {abs(validated / trained - 1):.1e}, base {abs(validated / untrained - 1):.1e}")
    assert validated == pytest.approx(trained, rel=tolerance)
    assert abs(validated - trained) < 0.2 * abs(validated - untrained)
