"""What `head.py` measures: one forward and backward pass from hidden states to a loss, in each implementation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from verl_opd.core import divergence, head_log_probs
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TeacherStates, compare
from verl_opd.core.divergences import Divergence, jsd, reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import FullTeacher
from verl_opd.core.log_probs import log_remaining_mass
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, top_symbols
from verl_opd.objectives.watched import WatchedFunction

TOPK = 64
_STOP_IDS = (0, 1)
CPU_FLOOR_BLOCK = 1024, 1056  # positions, ids
_AS_A_USERS_OWN = WatchedFunction("reverse_kl", reverse_kl).of_distributions  # by autograd


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor  # [T, H]
    weight: Tensor  # [V, H]
    teacher_hidden: Tensor  # [T, H]
    teacher_weight: Tensor  # [V, H]
    ids: Tensor  # [T, 65]: the teacher's top k, and the sampled token
    teacher_log_probs: Tensor  # [T, 64]


def make_inputs(positions: int, width: int, vocab: int, dtype: torch.dtype, device: str) -> Inputs:
    """Seeded, so that every process sees the same. Logits have a standard deviation of 3, much as a real model's."""
    torch.manual_seed(0)
    with torch.device(device):
        hidden, teacher_hidden = (torch.randn(positions, width, dtype=dtype) for _ in range(2))
        weight, teacher_weight = (torch.empty(vocab, width, dtype=dtype).normal_(std=3 / width**0.5) for _ in range(2))
        count = TOPK + 1
        ids = torch.randint(vocab // count, (positions, count)) + torch.arange(count) * (vocab // count)  # distinct
        ids = ids.clamp(min=len(_STOP_IDS))
        log_probs = torch.randn(positions, TOPK + 1).mul_(3).log_softmax(dim=1)[:, :TOPK].contiguous()
    return Inputs(hidden.requires_grad_(), weight.requires_grad_(), teacher_hidden, teacher_weight, ids, log_probs)


# Does its imports and set-up, and returns the pass to be timed, which returns the loss if there is one.
Pass = Callable[[], Tensor | None]


def _backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def floor(inputs: Inputs, *, teacher: bool) -> Pass:
    """Only the products that no method can avoid, into memory that is ready, in blocks that stay in cache."""
    hidden, weight = inputs.hidden.detach(), inputs.weight.detach()
    rows, columns = CPU_FLOOR_BLOCK if hidden.device.type == "cpu" else (8192, 32768)
    memory, grad_hidden, grad_weight = hidden.new_zeros(rows * columns), hidden.clone(), weight.clone()

    def run() -> None:
        for weights in zip(*(w.split(columns) for w in (weight, inputs.teacher_weight, grad_weight)), strict=True):
            for states in zip(*(h.split(rows) for h in (hidden, inputs.teacher_hidden, grad_hidden)), strict=True):
                logits = memory[: len(states[0]) * len(weights[0])].view(len(states[0]), -1)
                if teacher:
                    torch.mm(states[1], weights[1].T, out=logits)
                torch.mm(states[0], weights[0].T, out=logits)
                states[2].addmm_(logits, weights[0])
                weights[2].addmm_(logits.T, states[0])

    return run


def ours_topk(inputs: Inputs, *, kernel: str) -> Pass:
    def run() -> Tensor:
        log_probs = head_log_probs(inputs.hidden, inputs.weight, inputs.ids[:, :TOPK], kernel=kernel)
        return _backward(divergence(log_probs, inputs.teacher_log_probs, kind="reverse_kl").mean())

    return run


def ours_full(inputs: Inputs, *, function: Divergence, kernel: str) -> Pass:
    def run() -> Tensor:
        teacher = FullTeacher(inputs.teacher_hidden, inputs.teacher_weight, function)
        scores = LinearHead(inputs.hidden, inputs.weight, kernel).score(inputs.ids[:, :0], teacher=teacher)
        assert scores.divergence is not None
        return _backward(scores.divergence.mean())

    return run


def ours_in_training(inputs: Inputs, *, choice: DivergenceChoice, kernel: str) -> Pass:
    """The call that training makes, with all its diagnostics."""
    size, sampled, tail = len(inputs.weight), inputs.ids[:, -1], log_remaining_mass(inputs.teacher_log_probs)
    teacher = SymbolScores(inputs.ids[:, :TOPK], inputs.teacher_log_probs, tail, tail - math.log(size), tail, tail)
    views = SamplingSpec(1.0, size), SharedVocabulary(size, _STOP_IDS, merge_stops=True)
    states = TeacherStates(inputs.teacher_hidden, inputs.teacher_weight)

    def run() -> Tensor:
        outputs = compare(LinearHead(inputs.hidden, inputs.weight, kernel), sampled, teacher, *views, choice, states)
        return _backward((outputs["divergence"] + outputs.get("tail_term", 0)).mean())

    return run


def ours_teacher(inputs: Inputs, *, kernel: str) -> Pass:
    """A teacher's pass. It needs one of the floor's three products."""
    head = LinearHead(inputs.teacher_hidden, inputs.teacher_weight, kernel)
    vocabulary = SharedVocabulary(len(inputs.weight), _STOP_IDS, merge_stops=True)
    return lambda: -top_symbols(head, TOPK, inputs.ids[:, -1], vocabulary).sampled.mean()


def plain_topk(inputs: Inputs) -> Pass:
    """One product that builds all the logits, and torch's fused softmax over them."""

    def run() -> Tensor:
        log_probs = (inputs.hidden @ inputs.weight.T).log_softmax(dim=1, dtype=torch.float32)
        picked = log_probs.gather(1, inputs.ids[:, :TOPK])
        return _backward(divergence(picked, inputs.teacher_log_probs, kind="reverse_kl").mean())

    return run


def verl_topk(inputs: Inputs) -> Pass:
    """verl's only top-k loss: a truncated forward KL, which also finds the student's own top k."""
    from verl.trainer.distillation.fsdp.losses import compute_forward_kl_topk

    log_probs, ids = (
        torch.nested.nested_tensor([field], layout=torch.jagged)
        for field in (inputs.teacher_log_probs, inputs.ids[:, :TOPK])
    )
    config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=None))

    def run() -> Tensor:
        outputs = compute_forward_kl_topk((inputs.hidden @ inputs.weight.T)[None], log_probs, ids, config, "thd")
        return _backward(outputs["distillation_losses"].mean())

    return run


def trl_full(inputs: Inputs, *, beta: float) -> Pass:
    """The loss of TRL's DistillationTrainer, which also works by tiles and also finds the entropy."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    live = torch.ones_like(inputs.ids[None, :, 0])

    def run() -> Tensor:
        states = inputs.hidden[None], inputs.teacher_hidden[None]
        return _backward(_chunked_divergence_loss(*states, inputs.weight, inputs.teacher_weight, live, beta)[0])

    return run


def liger_full(inputs: Inputs, *, beta: float) -> Pass:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta, compiled=True)
    layers = inputs.hidden, inputs.weight, inputs.teacher_hidden, inputs.teacher_weight
    return lambda: _backward(loss(*layers, inputs.ids[:, -1].contiguous()))


@dataclass(frozen=True)
class Case:
    prepare: Callable[[Inputs], Pass]
    floor: str  # the case that its time is divided by
    package: str = "torch"  # the distribution that it measures or needs
    compiles: bool = False  # so it must warm up at the full size
    needs_gpu: bool = False


def _ours(name: str, prepare: Callable[..., Pass], floor: str, **options: object) -> dict[str, Case]:
    return {
        f"ours-{name}": Case(partial(prepare, kernel="torch", **options), floor),
        f"triton-{name}": Case(partial(prepare, kernel="triton", **options), floor, "triton", needs_gpu=True),
    }


# In running order: each floor sits among the cases that it is compared with, and rivals are neighbours.
CASES = {
    "plain-top64": Case(plain_topk, "floor"),
    "verl-top64": Case(verl_topk, "floor", "verl"),
    **_ours("top64-diagnostics", ours_in_training, "floor", choice=DivergenceChoice(reverse_kl, tail="sampled")),
    "floor": Case(partial(floor, teacher=False), "floor"),
    **_ours("top64", ours_topk, "floor"),
    **_ours("teacher-top64", ours_teacher, "floor"),
    "trl-reverse-kl": Case(partial(trl_full, beta=1.0), "floor-teacher", "trl"),
    "liger-reverse-kl": Case(partial(liger_full, beta=1.0), "floor-teacher", "liger-kernel", compiles=True),
    **_ours("reverse-kl", ours_full, "floor-teacher", function=reverse_kl),
    "ours-own-reverse-kl": Case(partial(ours_full, function=_AS_A_USERS_OWN, kernel="torch"), "floor-teacher"),
    "floor-teacher": Case(partial(floor, teacher=True), "floor-teacher"),
    **_ours("jsd", ours_full, "floor-teacher", function=jsd),
    "liger-jsd": Case(partial(liger_full, beta=0.5), "floor-teacher", "liger-kernel", compiles=True),
    "trl-jsd": Case(partial(trl_full, beta=0.5), "floor-teacher", "trl"),
    **_ours("jsd-diagnostics", ours_in_training, "floor-teacher", choice=DivergenceChoice(jsd, "full")),
}
