"""Weights and activations that go to the host and back: the real actor worker on two ranks of the second device."""

import weakref
from dataclasses import dataclass

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import workers
from tests.support.families import FAMILIES, save_family
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_model, save_model, save_prompts

MODEL = "actor_rollout_ref.model"
ACTIVATIONS, RECOMPUTED = f"{MODEL}.enable_activation_offload=true", f"{MODEL}.enable_gradient_checkpointing=true"
WEIGHTS = f"{ACTOR}.fsdp_config.param_offload=true {ACTOR}.fsdp_config.optimizer_offload=true"
FSDP1 = f"{ACTOR}.strategy=fsdp {ACTOR}.fsdp_config.use_orig_params=true"
EAGER, LOGITS = f"{MODEL}.override_config.attn_implementation=eager", f"{LOSS}.logit_free=false"
LORA, KL = f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_coef=1"
SELF = f"{TEACHER}.placement=self {TEACHER}.model_path=null {TEACHER}.prompt_key=hint"
# No dimension of these weights divides among two ranks, as 151,936 ids do not among three.
UNEVEN = {"vocab_size": 97, "intermediate_size": 33}


@dataclass
class Case:
    overrides: str
    student: str = "untied"
    teacher: str = "teacher"


CASES = {
    "activations, untied": Case(ACTIVATIONS),
    "uneven, and all of it": Case(f"{ACTIVATIONS} {RECOMPUTED} {WEIGHTS} {KL}", "uneven", "uneven teacher"),
}
SLOW_CASES = {
    "activations, tied": Case(ACTIVATIONS, "tied"),
    "activations, recomputed, self-teacher": Case(f"{ACTIVATIONS} {RECOMPUTED} {SELF}", teacher="untied"),
    "uneven teacher": Case("", "tied", "uneven teacher"),
    "activations, recomputed, tied": Case(f"{ACTIVATIONS} {RECOMPUTED}", "tied"),
    "activations, eager, logits": Case(f"{ACTIVATIONS} {EAGER} {LOGITS}"),
    "activations, recomputed, logits": Case(f"{ACTIVATIONS} {RECOMPUTED} {LOGITS}", "tied"),
    "activations, padded, and weights": Case(f"{ACTIVATIONS} {WEIGHTS} {MODEL}.use_remove_padding=false"),
    "activations, fsdp1": Case(f"{ACTIVATIONS} {FSDP1} {WEIGHTS}"),
    "activations, fsdp1, recomputed, tied": Case(f"{ACTIVATIONS} {FSDP1} {RECOMPUTED}", "tied"),
    "activations, lora": Case(f"{ACTIVATIONS} {LORA} {KL}"),
    "activations, lora, recomputed, adapter off": Case(f"{ACTIVATIONS} {LORA} {RECOMPUTED} {SELF}", teacher="untied"),
    "activations, lora, recomputed, fsdp1": Case(f"{ACTIVATIONS} {LORA} {RECOMPUTED} {FSDP1}"),
    "uneven, averaged": Case(f"{WEIGHTS} {SELF} {TEACHER}.ema=0.1", "uneven", "uneven"),
    "uneven, always on the host": Case(f"{ACTOR}.fsdp_config.offload_policy=true", "uneven", "uneven teacher"),
    "uneven, lora": Case(f"{WEIGHTS} {LORA} {KL}", "uneven", "uneven teacher"),
    **{f"activations, {name}": Case(ACTIVATIONS, name) for name in ("Qwen3-Next", "GPT-OSS", "DeepSeek-V3", "GPT-2")},
}
ALL_CASES = CASES | SLOW_CASES
EACH_CASE = pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
)


def episodes(name):
    rows = workers.random_episodes()
    for row in rows if SELF in ALL_CASES[name].overrides else []:
        row.teacher_prompt = [7, *row.prompt]
    return rows


def compute_on_rank(names, folders):
    results = {}
    for name in names:
        case = ALL_CASES[name]
        config = from_first_rank(
            workers.guarded_config,
            folders[case.student],
            folders[case.teacher],
            folders["data"],
            *case.overrides.split(),
        )
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16
        worker = workers.build_worker(config)
        is_freed = watch_a_layers_input(worker.actor.engine.module)
        results[name] = *workers.take_step(worker, workers.share_of(worker, episodes(name))), is_freed
    return results


def watch_a_layers_input(model):
    """For each micro-batch of the update: whether the second layer's input has left the device by the head's turn."""
    layers, inputs, is_freed = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), [], []
    layers[0].register_forward_hook(lambda _, __, hidden: inputs.append(weakref.ref(hidden.untyped_storage())))
    model.get_output_embeddings().register_forward_pre_hook(
        lambda head, _: is_freed.append(inputs[-1]() is None) if head.training else None
    )
    return is_freed


@pytest.fixture(scope="module")
def folders(request, tiny, tmp_path_factory):
    root, deep = tmp_path_factory.mktemp("models"), {"num_hidden_layers": 3}  # verl leaves fewer layers alone
    families = {ALL_CASES[name].student for name in selected_cases(request)} & FAMILIES.keys()
    return {
        "untied": save_model(root / "untied", seed=1, **deep),
        "tied": save_model(root / "tied", seed=2, tie_word_embeddings=True, **deep),
        "uneven": save_model(root / "uneven", seed=3, **UNEVEN),
        "uneven teacher": save_model(root / "uneven_teacher", seed=4, **UNEVEN),
        "teacher": tiny.teacher,
        "data": save_prompts(root / "data.parquet", tiny.prompts, hint=["w1"] * 8),
    } | {name: save_family(root / name, name) for name in families}


@pytest.fixture(scope="module")
def results(request, warm, folders, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("offloading"), environment.variables(megatron=False)
    return on_two_ranks(warm, compute_on_rank, folder, selected_cases(request), folders, variables=variables)[0]


@EACH_CASE
def test_loss_and_every_gradient_match_plain_transformers(results, folders, name):
    case = ALL_CASES[name]
    student, teacher = load_model(folders[case.student]), load_model(folders[case.teacher])
    expected, _ = workers.reference_step(student, teacher, episodes(name))
    loss, gradients, _ = results[name]
    assert loss == pytest.approx(expected, rel=1e-4)
    if LORA in case.overrides:
        workers.assert_new_adapters_gradients(gradients, student, 1e-4)
    else:
        workers.assert_gradients(gradients, student, 1e-4)


@EACH_CASE
def test_activations_leave_the_device_if_asked(results, name):
    is_freed = results[name][2]
    assert len(is_freed) > 1 and set(is_freed) == {ACTIVATIONS in ALL_CASES[name].overrides}
