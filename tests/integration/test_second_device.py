"""The real actor worker on two FSDP ranks as on GPUs: in bf16, on the second device, with verl's own offloading."""

import json
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_model, save_gentle_model, save_model

MODEL = "actor_rollout_ref.model"
BF16 = [f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")]
OFFLOAD = f"{ACTOR}.fsdp_config.param_offload=true {ACTOR}.fsdp_config.optimizer_offload=true"
FSDP1 = f"{ACTOR}.strategy=fsdp"
LORA = f"{MODEL}.lora_rank=4"
SELF = f"{TEACHER}.placement=self {TEACHER}.model_path=null"
KL = f"{ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_coef=0.1"
STUDENTS_TOP, BUCKET = f"{LOSS}.support=student_topk", f"{LOSS}.tail=bucket"
# bf16 keeps 8 bits. That makes 2% of a gradient, and 5% where it changes which tokens are among the top k.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.005, 0.1
STATES_WIDTH = 80


@dataclass
class Case:
    overrides: str = ""
    options: dict = field(default_factory=dict)
    student: str = "student"


CASES = {
    "offloaded": Case(OFFLOAD),
    "tied, logits": Case(f"{LOSS}.logit_free=false", student="tied_student"),
    "padded rows, activations offloaded": Case(
        f"{MODEL}.use_remove_padding=false {MODEL}.enable_activation_offload=true"
    ),
    "fixed micro-batches": Case(f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=1"),
    "full": Case(f"{LOSS}.support=full {OFFLOAD}", {"support": "full"}),
    "full, jsd": Case(f"{LOSS}.support=full {LOSS}.loss_mode=jsd", {"support": "full", "kind": "jsd"}),
    "student's top k": Case(STUDENTS_TOP, {"support": "student_topk"}),
    "bucket": Case(BUCKET, {"tail": "bucket"}),
    "student's top k, bucket": Case(f"{STUDENTS_TOP} {BUCKET}", {"support": "student_topk", "tail": "bucket"}),
    "partly taught": Case(" ".join([f"{LOSS}.support=full", *workers.PARTLY_TAUGHT]), {"support": "full"}),
    "reference": Case(KL),
    "fsdp1": Case(f"{FSDP1} {OFFLOAD} {ACTOR}.fsdp_config.use_orig_params=true"),
    "lora, reference": Case(f"{LORA} {KL} {OFFLOAD}"),
    "lora, reference, fsdp1": Case(f"{LORA} {KL} {FSDP1} {ACTOR}.fsdp_config.use_orig_params=true"),
}
SELF_TAUGHT = {
    "frozen": Case(SELF, student="long"),
    "averaged": Case(f"{SELF} {TEACHER}.ema=0.1 {OFFLOAD}"),
    "adapter off": Case(f"{SELF} {LORA}"),
    "adapter off, full": Case(f"{SELF} {LORA} {LOSS}.support=full"),
}
MANY_ROWS = [(10, 6)] * 32
BUDGETS = {"own budget": Case(), "student's budget": Case(f"{TEACHER}.max_token_len_per_gpu=16")}


def episodes(name):
    if name == "frozen":
        return workers.random_episodes([(8, 2040)] * 2 + [(1, 1)] * 2)
    return workers.random_episodes(MANY_ROWS) if name in BUDGETS else workers.random_episodes()


def compute_on_rank(names, folders):
    results = {}
    for name in names:
        case = (CASES | SELF_TAUGHT | BUDGETS)[name]
        overrides = case.overrides.split()
        config = from_first_rank(
            workers.guarded_config, folders[case.student], folders["teacher"], folders["data"], *BF16, *overrides
        )
        section = config.actor_rollout_ref
        section.actor.ppo_max_token_len_per_gpu = section.ref.log_prob_max_token_len_per_gpu = (
            2048 if name == "frozen" else 16
        )
        counts = Path(folders["counts"]) / f"{name} {os.environ['RANK']}"
        os.environ[environment.COUNTS] = str(counts)
        worker = workers.build_worker(config)
        routes = workers.PARTLY_TAUGHT_ROUTES if name == "partly taught" else None
        loss, gradients = workers.take_step(worker, workers.share_of(worker, episodes(name), routes))
        passes = [json.loads(line) for line in counts.read_text().splitlines()]
        results[name] = loss, gradients, passes
    results |= {"mistakes": mistakes_that_raise(), "detour": detour_through_the_old_policy(folders)}
    return results | {"states": copies_of_the_hidden_states(folders)}


class StatesMeter(TorchDispatchMode):
    """Follows the memory of every tensor that is as wide as the teacher's hidden states."""

    def __init__(self):
        super().__init__()
        self.on_host, self.peak_on_host, self.largest_on_device = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = operation(*arguments, **(options or {}))
        if type(result) is torch.Tensor and result.dim() > 1 and result.shape[-1] == STATES_WIDTH:
            if result.device == torch.device("cpu"):
                self.on_host.add(result.untyped_storage())
                self.peak_on_host = max(self.peak_on_host, sum(storage.nbytes() for storage in self.on_host))
            else:
                self.largest_on_device = max(self.largest_on_device, result.numel() // STATES_WIDTH)
        return result


def copies_of_the_hidden_states(folders):
    """Each rank has one long row among 16 short ones. Gives the host's peak, and the device's longest tensor."""
    rows = [reference.Episode([5], [6] * length, [1] * length) for length in [200, *[4] * 16] * 2]
    overrides = (*BF16, f"{LOSS}.support=full")
    worker = workers.build_worker(
        from_first_rank(workers.guarded_config, folders["student"], folders["wide"], folders["data"], *overrides)
    )
    with StatesMeter() as meter:
        workers.take_step(worker, workers.share_of(worker, rows))
    return meter.peak_on_host / (264 * STATES_WIDTH * 2), meter.largest_on_device


def detour_through_the_old_policy(folders):
    """What separate_async does between the updates of a batch. Gives the log-probs at each stop."""
    from verl.experimental.separation.engine_workers import DetachActorWorker

    overrides = (*BF16, *OFFLOAD.split(), f"{ACTOR}.optim.lr=1e-2")
    config = from_first_rank(
        workers.guarded_config, folders["student"], folders["teacher"], folders["data"], *overrides
    )
    worker, stops = workers.build_worker(config, DetachActorWorker), []

    def note_log_probs():
        stops.append(worker.compute_log_prob(workers.share_of(worker, workers.random_episodes()))["log_probs"].values())

    worker.save_model_to_cpu(0)
    note_log_probs()
    workers.take_step(worker, workers.share_of(worker, workers.random_episodes()))
    note_log_probs()
    worker.save_model_to_cpu(1)
    for version in (0, 1):
        worker.restore_model_from_cpu(version)
        note_log_probs()
    return stops


def mistakes_that_raise():
    host = torch.ones(3)
    device = host.to("cpu:1")
    attempts = {
        "host operand": lambda: device + host,
        "factory without a device": lambda: device * torch.arange(3),
        "device index": lambda: host[device.long() - 1],
        "numpy": device.numpy,
        "host scalar": lambda: device * host.sum(),
        "host index": lambda: device[host.long()] + device.new_ones(3),
    }
    raised = set(attempts)
    for name, attempt in attempts.items():
        with suppress(RuntimeError):
            attempt()
            raised.remove(name)
    return raised


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "student": save_gentle_model(root / "student", seed=1),
        "tied_student": save_gentle_model(root / "tied_student", seed=2, tie_word_embeddings=True),
        "teacher": save_gentle_model(root / "teacher", seed=3, hidden_size=96),
        "wide": save_gentle_model(root / "wide", seed=3, hidden_size=STATES_WIDTH),
        "long": save_model(root / "long", seed=1, max_position_embeddings=4096),
        "data": tiny.data,
        "counts": root,
    }


@pytest.fixture(scope="module")
def results(request, warm, folders, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("device"), environment.variables(megatron=False, bf16=True)
    return on_two_ranks(warm, compute_on_rank, folder, selected_cases(request), folders, variables=variables)


@pytest.mark.parametrize("name", CASES | BUDGETS)
def test_loss_and_every_gradient_are_near_those_of_fp32(results, folders, name):
    case = (CASES | BUDGETS)[name]
    student, teacher = load_model(folders[case.student]), load_model(folders["teacher"])
    if name == "partly taught":
        expected = size = workers.partly_taught_step(student, teacher, episodes(name), **case.options)
    else:
        losses = reference.token_losses(student, teacher, episodes(name), **{"tail": "sampled"} | case.options)
        expected, _ = reference.loss_and_gradient_norm(losses.mean(), student)
        size = losses.abs().mean().item()  # the sampled tail's terms cancel in the mean, and their rounding does not
    loss, gradients, _ = results[0][name]
    assert loss == pytest.approx(expected, abs=LOSS_TOLERANCE * size)
    if LORA in case.overrides:
        workers.assert_new_adapters_gradients(gradients, student, GRADIENT_TOLERANCE)
    else:
        workers.assert_gradients(gradients, student, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("name", SELF_TAUGHT)
def test_a_student_has_nothing_to_learn_from_itself(results, name):
    loss, gradients, _ = results[0][name]
    # A gradient of exactly 0 never reaches the optimizer's step, where these are read.
    norm = sum(gradient.square().sum() for key, gradient in gradients.items() if "lora_A" not in key) ** 0.5
    assert abs(loss) < 1e-7 and norm < 1e-5


@pytest.mark.parametrize("name", BUDGETS)
def test_a_teachers_weights_cross_once_for_each_of_its_micro_batches(results, folders, name):
    weights = 2 * load_model(folders["teacher"]).num_parameters()
    (scoring,) = [each for each in results[0][name][2] if not each["trains"]]
    # A rank holds half of the weights, and has 16 rows of 16 tokens.
    assert round(scoring["bytes_to_device"] / (weights / 2)) == {"own budget": 2, "student's budget": 16}[name]
    assert scoring["launches"] > scoring["syncs"] > 0
    (update,) = [each for each in results[0][name][2] if each["trains"]]
    assert 0 < update["bytes_to_device"] < weights / 2  # only its rows: the student stays on the device


@pytest.mark.parametrize("name", ["own budget"])
def test_a_micro_batch_of_the_update_seldom_waits_for_the_device(results, name):
    """In each of these 16, verl waits 18 times, the torch head 3 times, and the layout and the results 9 times."""
    (update,) = [each for each in results[0][name][2] if each["trains"]]
    assert update["syncs"] // 16 <= 30


@pytest.mark.parametrize("name", ["offloaded"])
def test_the_second_device_refuses_what_a_gpu_would(results, name):
    assert results[0]["mistakes"] == {"host operand", "factory without a device", "device index", "numpy"}


@pytest.mark.parametrize("name", ["offloaded"])
def test_an_offloaded_student_comes_back_whole_from_its_old_policy(results, name):
    before, after, restored_before, restored_after = results[0]["detour"]
    assert not torch.equal(before, after)
    assert torch.equal(restored_before, before) and torch.equal(restored_after, after)


@pytest.mark.parametrize("name", ["offloaded"])
def test_the_teachers_hidden_states_are_held_once_and_never_padded(results, name):
    copies, most_positions = results[0]["states"]
    assert 1 <= copies <= 1.25 and most_positions == 264 + 17  # the answers and their prompts
