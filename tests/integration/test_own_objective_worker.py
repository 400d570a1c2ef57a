"""Users' functions and the built-ins in the real actor worker, on two ranks of each engine, without Ray."""

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import own_reference, reference, workers
from tests.support.ranks import from_first_rank, on_two_ranks
from tests.support.runs import ACTOR, LOSS, REWARD
from tests.support.tiny_models import load_model, save_gentle_model
from verl_opd.errors import UserError

MODEL, LAYOUT = "actor_rollout_ref.model", f"{ACTOR}.megatron"
ADVANTAGES = [0.5, -1.0, 0.25, 1.5, -0.5, 9.0]
FOUR = own_reference.four_slots()
FSDP = {
    "fsdp": FOUR,
    "padded rows, logits": (*FOUR, f"{MODEL}.use_remove_padding=false", f"{LOSS}.logit_free=false"),
}
BF16 = [f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")]
ON_DEVICE = {"bf16": (*FOUR, *BF16)}
MEGATRON = {
    kind: (*FOUR, "model_engine=megatron", f"{LAYOUT}.{kind}_parallel_size=2")
    for kind in ("tensor_model", "context", "pipeline_model")
}


def adaptive_kl(q, p):
    in_tail = (p[..., None, :] * (p[..., None, :] <= p[..., None])).sum(-1) <= 0.5
    gaps = (p - q).abs().detach()
    return ((gaps * ~in_tail).sum(-1) * reference.kl(p, q) + (gaps * in_tail).sum(-1) * reference.kl(q, p)) / gaps.sum(
        -1
    )


# Each by its name, and its loss on one answer's live tokens.
DIVERGENCES = {
    "skew_forward_kl": ("teacher_topk", lambda q, p: reference.kl(p, 0.1 * p + 0.9 * q)),
    "skew_reverse_kl": ("student_topk", lambda q, p: reference.kl(q, 0.9 * p + 0.1 * q)),
    "adaptive_kl": ("full", adaptive_kl),
    "total_variation": ("full", lambda q, p: (p - q).abs().sum(-1) / 2),
    "clipped_forward_kl": ("teacher_topk", lambda q, p: (p * (p / q).log()).clamp(max=0.05).sum(-1)),
}
ON_TOKENS = {
    "exopd": ("advantage", lambda d, reward: 1.25 * d),  # the reference is still the student
    "rlsd": ("advantage", lambda d, reward: reward * (0.5 + 0.5 * (d if reward > 0 else -d).exp().clamp(0.8, 1.2))),
    "iw_opd": ("advantage", lambda d, reward: d * (1 + 0.5 * d.abs().flip(0).cumsum(0).flip(0) / d.abs().sum())),
    "sdar": ("loss", lambda d, reward: reward),
}
BUILT_INS = {
    name: (f"{LOSS}.loss_mode={name}", f"{LOSS}.support={support}") for name, (support, _) in DIVERGENCES.items()
}
for _name, (_slot, _) in ON_TOKENS.items():
    _no_term = "algorithm.teacher_advantage.enabled=false"
    BUILT_INS[_name] = ("algorithm=opd_grpo", _no_term, f"algorithm.token_{_slot}.fn={_name}")


def weights_of(worker):
    return torch.cat([weight.full_tensor().detach().flatten() for weight in worker.actor.engine.module.parameters()])


def compute_on_rank(cases, folders):
    from verl.utils.tensordict_utils import assign_non_tensor

    from verl_opd.integration.worker.actor import UPDATE_INFO
    from verl_opd.training.host import UpdateInfo

    results = {}
    for name, overrides in cases.items():
        if name in MEGATRON:
            from megatron.core import parallel_state

            parallel_state.destroy_model_parallel()
        config = from_first_rank(
            workers.guarded_config, folders["student"], folders["teacher"], folders["data"], *REWARD, *overrides
        )
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 20
        if name == "failing":  # after the guards, which would refuse it on this rank
            config.algorithm.token_weight.options.fail_from = 0.2
        worker = workers.build_worker(config)
        batch = workers.share_of(worker, workers.random_episodes(), advantages=ADVANTAGES)
        assign_non_tensor(batch, **{UPDATE_INFO: UpdateInfo(progress=0.25)})
        before = None if name in MEGATRON else weights_of(worker)
        try:
            results[name] = {"gradients": workers.take_step(worker, batch)[1]}
        except UserError as error:
            results[name] = {"error": str(error)}
        results[name]["moved"] = before is None or not torch.equal(before, weights_of(worker))
    return results


@pytest.fixture(scope="module")
def on_fsdp(warm, tiny, tmp_path_factory):
    failing = {"failing": (*FOUR, "+algorithm.token_weight.options.fail_from=2")}
    return on_two_ranks(warm, compute_on_rank, tmp_path_factory.mktemp("fsdp"), failing | FSDP | BUILT_INS, vars(tiny))


@pytest.fixture(scope="module")
def on_megatron(warm_megatron, tiny, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("megatron"), environment.variables(megatron=True)
    return on_two_ranks(warm_megatron, compute_on_rank, folder, MEGATRON, vars(tiny), variables=variables)


def assert_four_slots(gradients, student, teacher, tolerance):
    student = load_model(student)
    own_reference.first_step(student, load_model(teacher), workers.random_episodes(), ADVANTAGES, progress=0.25)
    workers.assert_gradients(workers.under_transformers_names(gradients, student), student, tolerance)


@pytest.mark.parametrize("name", FSDP)
def test_the_four_slots_on_fsdp(on_fsdp, tiny, name):
    assert_four_slots(on_fsdp[0][name]["gradients"], tiny.student, tiny.teacher, 2e-5)


@pytest.mark.parametrize("name", MEGATRON)
def test_the_four_slots_on_megatron(on_megatron, tiny, name):
    assert_four_slots(on_megatron[0][name]["gradients"], tiny.student, tiny.teacher, 2e-5)


def test_the_four_slots_in_bf16_on_the_second_device(warm, tiny, tmp_path):
    folders = {"student": save_gentle_model(tmp_path / "s", 1), "teacher": save_gentle_model(tmp_path / "t", 3)}
    variables = environment.variables(megatron=False, bf16=True)
    results = on_two_ranks(
        warm, compute_on_rank, tmp_path, ON_DEVICE, folders | {"data": tiny.data}, variables=variables
    )
    assert_four_slots(results[0]["bf16"]["gradients"], *folders.values(), 0.1)


def test_infinity_on_one_rank_stops_both_before_the_update(on_fsdp):
    for rank in on_fsdp:
        assert "own_objectives.py:sure_teacher returns NaN or infinity" in rank["failing"]["error"]
        assert not rank["failing"]["moved"]


def built_in_loss(name, q, p, response, reward):
    if name in DIVERGENCES:
        support, function = DIVERGENCES[name]
        if support != "full":
            top = (p if support == "teacher_topk" else q).topk(8).indices
            q, p = (torch.cat([x.gather(-1, top), 1 - x.gather(-1, top).sum(-1, keepdim=True)], -1) for x in (q, p))
        return function(q, p)
    log_q, log_p = (side[range(len(response)), response].log() for side in (q, p))
    d = log_p - log_q
    loss = -ON_TOKENS[name][1](d.detach(), reward) * log_q
    return loss + d / (1 + (-5 * d.detach()).exp()) if name == "sdar" else loss


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_takes_the_right_step_when_selected_by_its_name(on_fsdp, tiny, name):
    student, teacher, losses = load_model(tiny.student), load_model(tiny.teacher).requires_grad_(False), []
    for row, reward in zip(workers.random_episodes()[:-1], ADVANTAGES, strict=False):
        live = torch.tensor(row.mask).bool()
        logits = (reference.response_logits(model, row.prompt, row.response)[live] for model in (student, teacher))
        losses.append(
            built_in_loss(name, *map(reference.symbol_probs, logits), torch.tensor(row.response)[live], reward)
        )
    torch.cat(losses).mean().backward()
    workers.assert_gradients(on_fsdp[0][name]["gradients"], student, 2e-5)
    assert on_fsdp[0][name]["moved"]
