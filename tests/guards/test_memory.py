"""The memory estimate in the plan, and the GPU recipes against their cards."""

import functools
import re

import pytest
from omegaconf import OmegaConf
from transformers import AutoConfig

from tests.support.configs import config_with
from tests.support.runs import ACTOR, ROLLOUT, TEACHER
from verl_opd.config.guards.findings import Caution
from verl_opd.config.guards.memory_rules import findings_on_memory
from verl_opd.config.memory.cards import GIB, usable_in_share
from verl_opd.config.memory.estimate import estimate
from verl_opd.config.memory.shapes import shape_of
from verl_opd.config.memory.widths import tensor_parallel_size
from verl_opd.config.objective import objective_of
from verl_opd.config.spec import ModelSummary
from verl_opd.config.teachers import teachers_of
from verl_opd.models.skeleton import build_skeleton
from verl_opd.paths import CONFIGS

# From each model's config.json: layers, width, the MLP's width, heads, KV heads, vocabulary, and whether it is tied.
MODELS = {
    "Qwen3-1.7B": (28, 2048, 6144, 16, 8, 151936, True),
    "Qwen3-4B": (36, 2560, 9728, 32, 8, 151936, True),
    "Qwen3-8B": (36, 4096, 12288, 32, 8, 151936, False),
    "Qwen3-32B": (64, 5120, 25600, 64, 8, 151936, False),
    "Qwen2.5-1.5B": (28, 1536, 8960, 12, 2, 151936, True),
    "Qwen2.5-7B": (28, 3584, 18944, 28, 4, 152064, False),
}
KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
NO_RECOMPUTING = "actor_rollout_ref.model.enable_gradient_checkpointing=false"
RECIPES = sorted(path.stem for path in (CONFIGS / "recipe").glob("*.yaml") if not path.stem.startswith("demo"))


@functools.cache
def model(path):
    name = re.sub("Qwen/|-Base|-Math", "", path)
    sizes = dict(zip([*KEYS.split(), "tie_word_embeddings"], MODELS[name], strict=True))
    hf_config = AutoConfig.for_model("qwen3" if name.startswith("Qwen3") else "qwen2", **sizes)
    return shape_of(build_skeleton(hf_config, False)), ModelSummary(sizes["vocab_size"], [])


def estimate_of(config):
    teachers = {each.name: model(each.model_path) for each in teachers_of(config)}
    return estimate(
        config, objective_of(config), teachers_of(config), model(config.actor_rollout_ref.model.path), teachers
    )


def warnings_of(*overrides):
    findings = list(findings_on_memory(config := config_with(*overrides), teachers_of(config), estimate_of))
    print(findings[0].text)
    return [finding.text for finding in findings if isinstance(finding, Caution)]


def test_teachers_on_one_row_add_their_scores_and_routed_ones_do_not():
    def on_host(first, second):
        keys = f"{TEACHER}.key='{first}'", f"+distillation.teacher_models.b.key='{second}'"
        config = config_with("recipe=nemo_qwen3_4b", *keys, "distillation.distillation_loss.topk=16384")
        teachers = config.distillation.teacher_models
        teachers.b = OmegaConf.to_container(teachers.teacher_model) | dict(teachers.b)
        found = estimate_of(config)
        assert list(found.passes) == ["teacher_model", "b"]
        return found.host

    assert on_host("a", "b") < on_host("a", "a") == on_host("*", "b")


def test_the_sizes_are_those_of_the_model_cards():
    counts = [model(name)[0].parameters / 1e9 for name in ("Qwen3-4B", "Qwen3-8B", "Qwen3-32B", "Qwen2.5-7B")]
    assert counts == pytest.approx([4.0, 8.2, 32.8, 7.61], abs=0.05)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_gpu_recipe_fits_cards_of_80_gb(recipe):
    assert warnings_of(f"recipe={recipe}", "trainer.gpu_memory_gb=80") == []


def test_a_student_at_rest_takes_12_bytes_a_parameter_over_its_ranks():
    found = estimate_of(config_with("recipe=dr_grpo_math_7b"))
    assert found.rollout.beside == pytest.approx(7.61e9 * 12 / 8, rel=0.01) and found.teacher is None


def test_the_teachers_hidden_states_count_towards_the_host():
    """256 answers of 19,456 tokens on each host, at 5,120 numbers in bf16, are 47.5 GiB."""
    launch = "recipe=nemo_qwen3_4b", f"{TEACHER}.model_path=Qwen/Qwen3-32B", "data.train_batch_size=2048"
    full, larger = (
        estimate_of(
            config_with(*launch, "distillation.distillation_loss.support=full", f"data.train_batch_size={size}")
        )
        for size in (2048, 2560)
    )
    assert (larger.host - full.host) / GIB == pytest.approx(47.5, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "phase", "key"),
    [
        (f"recipe=qwen3_1p7b {ROLLOUT}.gpu_memory_utilization=0.9", "the rollout", "gpu_memory_utilization"),
        (f"recipe=qwen3_1p7b {NO_RECOMPUTING} "
         f"{ACTOR}.ppo_max_token_len_per_gpu=32768", "the update", "ppo_max_token_len_per_gpu"),
        (f"recipe=nemo_qwen3_4b {NO_RECOMPUTING}", "the update", "checkpointing"),
        (f"recipe=nemo_qwen3_4b {ROLLOUT}.free_cache_engine=false", "the teacher's pass", "free_cache_engine"),
        (f"recipe=nemo_qwen3_4b +{ROLLOUT}.enable_sleep_mode=false", "the teacher's pass", "enable_sleep_mode"),
        (f"recipe=nemo_qwen3_4b {ROLLOUT}.max_model_len=1000000", "the rollout", "max_model_len"),
        (f"recipe=nemo_qwen3_4b {TEACHER}.max_token_len_per_gpu=600000", "the teacher's pass", "max_token_len_per_gpu"),
        ("recipe=nemo_qwen3_4b distillation.nnodes=1 distillation.n_gpus_per_node=8 "
         f"{TEACHER}.inference.tensor_model_parallel_size=1", "the server of the teacher teacher_model", "inference"),
    ],
)  # fmt: skip
def test_the_warning_names_the_phase_and_an_override_that_ends_it(overrides, phase, key):
    launch = *overrides.split(), "trainer.gpu_memory_gb=80"
    (warning,) = warnings_of(*launch)
    (remedy,) = re.fullmatch(f"By the estimate, {phase} does not fit a card of 80 GiB. Set (.*).", warning).groups()
    assert key in remedy and warnings_of(*launch, *remedy.split()) == []


APART = f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1"
AWAKE = f"{ROLLOUT}.free_cache_engine=false"


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [
        ("", 0),
        (AWAKE, 56),
        (f"+{ROLLOUT}.enable_sleep_mode=false", 56),
        (f"+{ROLLOUT}.enable_sleep_mode=false {ROLLOUT}.name=sglang", 0),  # it does not read that key
        (f"{AWAKE} {ROLLOUT}.name=transformers", 7.5),
        (f"{AWAKE} {APART}", 56),
        (f"{AWAKE} {APART} actor_rollout_ref.hybrid_engine=false", 0),
        (f"{TEACHER}.placement=pool {TEACHER}.inference.free_cache_engine=false", 0),
    ],
)
def test_an_engine_that_stays_awake_on_the_trainers_cards_is_counted(overrides, gib):
    found = estimate_of(config_with("recipe=nemo_qwen3_4b", *overrides.split()))
    assert found.kept(80 * GIB) / GIB == pytest.approx(gib, abs=0.05)


def test_the_transformers_rollout_takes_what_its_batch_needs_up_to_its_share_and_sleeps_on_the_host():
    launch = "recipe=nemo_qwen3_4b", f"{ROLLOUT}.name=transformers"
    found, one_row = (estimate_of(config_with(*launch, f"{ROLLOUT}.max_num_seqs={rows}")) for rows in (1024, 1))
    assert found.rollout.serving(80 * GIB) == pytest.approx(56 * GIB)
    # 7.5 GiB of weights, and 20,480 tokens of 144 KiB in the cache and 20 KiB in one layer's copies.
    assert one_row.rollout.serving(80 * GIB) / GIB == pytest.approx(7.5 + 3.2, abs=0.15)
    assert (found.host - estimate_of(config_with(launch[0])).host) / GIB == pytest.approx(8 * 7.5, abs=0.1)


@pytest.mark.parametrize(
    ("name", "card", "per_node", "nodes", "width"),
    [
        ("Qwen3-4B", 80, 8, 2, 1),
        ("Qwen3-32B", 80, 8, 2, 2),
        ("Qwen3-32B", 40, 8, 2, 4),
        ("Qwen3-32B", 40, 3, 1, 2),  # it does not fit, and there is no more
        ("Qwen3-32B", 80, 1, 4, 2),
        ("Qwen3-32B", 141, 1, 4, 1),  # a small cache is better than a server across nodes
        ("Qwen2.5-7B", 8, 8, 1, 4),  # 8 does not divide its 28 heads
    ],
)
def test_a_lone_models_tensor_parallel_size(name, card, per_node, nodes, width):
    room = usable_in_share(card * GIB, 0.85)
    assert tensor_parallel_size(model(name)[0], 2, 20_480, room, per_node, nodes) == width


def test_where_no_override_is_enough_the_warning_says_so():
    (warning,) = warnings_of("recipe=sdpo", "trainer.n_gpus_per_node=1", "trainer.gpu_memory_gb=16")
    assert "helps most, but is not enough alone" in warning


def test_the_plan_has_the_estimate_and_a_small_card_is_only_a_warning(guard):
    assert re.search(r"memory .* in rollout, [\d.]+ in the teacher's pass, [\d.]+ in the update", guard().plan)
    plan = guard("trainer.gpu_memory_gb=2", hardware=None, launching=False).plan
    assert "for each host; a card has 2" in plan and "does not fit a card of 2 GiB" in plan
