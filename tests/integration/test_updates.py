"""Updates that must not be applied, and the optimizer's settings after a resume: the real worker on two ranks."""

import math
from unittest.mock import patch

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.nan_gradient import with_nan_gradient
from tests.support.ranks import from_first_rank, on_two_ranks
from tests.support.runs import ACTOR
from verl_opd.integration.worker.loss import _Terms
from verl_opd.runs.learning import RuinedWeights, Updates

MEGATRON, LAYOUT = "model_engine=megatron", f"{ACTOR}.megatron"
ENGINES = {
    "fsdp2": (),
    "fsdp2, lora": ("actor_rollout_ref.model.lora_rank=4",),
    "megatron, dp": (MEGATRON,),
    "megatron, pp": (MEGATRON, f"{LAYOUT}.pipeline_model_parallel_size=2"),
}
FIRST = (f"{ACTOR}.optim.lr=1e-2", f"{ACTOR}.optim.lr_warmup_steps=9", f"{ACTOR}.optim.weight_decay=0.1")
FIRST += ("trainer.total_training_steps=10",)
RESUMED = (f"{ACTOR}.optim.lr=1e-4", f"{ACTOR}.optim.weight_decay=0.3", f"{ACTOR}.optim.betas=[0.8,0.9]")


def weights_of(worker):
    groups = worker.actor.engine.optimizer.param_groups
    local = [each.to_local() if hasattr(each, "to_local") else each for group in groups for each in group["params"]]
    return torch.cat([each.detach().flatten().cpu() for each in local])


def moments_of(worker):
    optimizer = worker.actor.engine.optimizer
    states = [state for each in getattr(optimizer, "chained_optimizers", [optimizer]) for state in each.state.values()]
    moments = [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]
    return torch.cat([(each.to_local() if hasattr(each, "to_local") else each).flatten().cpu() for each in moments])


def update(worker, rows, nan_on_rank=None, weightless_on=()):
    """What the worker reported, and the most that a weight moved."""
    engine, before = worker.actor.engine, weights_of(worker)
    stock = engine.forward_backward_batch

    def spoilt(data, loss_function, forward_only):
        if torch.distributed.get_rank() == nan_on_rank:
            loss_function = with_nan_gradient(loss_function)
        return stock(data, loss_function, forward_only=forward_only)

    batch = workers.share_of(worker, rows)
    worker.score_with_teachers(batch.copy())
    engine.forward_backward_batch = spoilt
    weights = torch.zeros_like if torch.distributed.get_rank() in weightless_on else torch.ones_like
    try:
        with patch.object(_Terms, "_token_weight", property(lambda terms: weights(terms._batch.log_probs))):
            worker.update_actor(batch)
    except RuinedWeights as symptom:
        return str(symptom), None
    finally:
        del engine.forward_backward_batch
    return worker.opd.learner.report.updates, float((weights_of(worker) - before).abs().max())


def compute_on_rank(names, folders, scratch):
    from megatron.core import parallel_state

    def build(*overrides):
        parallel_state.destroy_model_parallel()
        return workers.build_worker(
            from_first_rank(workers.guarded_config, folders["student"], folders["teacher"], folders["data"], *overrides)
        )

    rows, results = workers.random_episodes(), {}
    masked = [reference.Episode(row.prompt, row.response, [0] * len(row.mask)) for row in rows]
    for name in names:
        worker, checkpoint = build(*ENGINES[name], *FIRST), f"{scratch}/{name}/global_step_8/actor"
        update(worker, rows)
        result = results[name] = {"sound": update(worker, rows), "masked": update(worker, masked)}
        result["masked on one rank"] = update(worker, rows[:3] + masked[3:])
        result["nan"], result["after"] = update(worker, rows, nan_on_rank=1), update(worker, rows)
        moments = moments_of(worker)
        result["weightless"] = *update(worker, rows, weightless_on=(0, 1)), moments.equal(moments_of(worker))
        result["weightless on one rank"] = update(worker, rows, weightless_on=(0,))
        worker.save_checkpoint(checkpoint, None, 8)

        worker = build(*ENGINES[name], *FIRST, *RESUMED)
        worker.load_checkpoint(checkpoint)
        groups = worker.actor.engine.optimizer.param_groups
        result["settings"] = max(group["weight_decay"] for group in groups), {tuple(group["betas"]) for group in groups}
        result["rates"] = [groups[0]["lr"]]
        result["resumed"] = update(worker, rows)
        result["rates"].append(groups[0]["lr"])
        if torch.distributed.get_rank() == 1:
            for group in groups:
                group["lr"] = 1e12
        result["diverged"] = update(worker, rows)
        modules = worker.actor.engine.module
        for module in modules if isinstance(modules, list) else [modules]:
            for parameter in module.parameters():
                parameter.detach().mul_(math.nan)
        result["broken"] = update(worker, rows)
    return results


@pytest.fixture(scope="module")
def results(warm, warm_megatron, tiny, tmp_path_factory):
    merged = [{}, {}]
    for python, is_megatron in ((warm, False), (warm_megatron, True)):
        names = [name for name, overrides in ENGINES.items() if (MEGATRON in overrides) == is_megatron]
        folder, variables = tmp_path_factory.mktemp("updates"), is_megatron and environment.variables(megatron=True)
        ranks = on_two_ranks(python, compute_on_rank, folder, names, vars(tiny), folder, variables=variables)
        merged = [so_far | rank for so_far, rank in zip(merged, ranks, strict=True)]
    return merged


@pytest.fixture(params=ENGINES)
def ranks(request, results):
    return [rank[request.param] for rank in results]


def test_a_masked_or_nan_update_is_counted_and_moves_no_weight_on_any_rank(ranks):
    for rank in ranks:
        assert rank["masked"] == (Updates(all_masked=1), 0.0) and rank["nan"] == (Updates(not_finite=1), 0.0)
        for case in ("sound", "masked on one rank", "after"):
            assert rank[case][0] == Updates(applied=1) and 1e-4 < rank[case][1] < 0.1, case


def test_a_gradient_of_0_moves_neither_weights_nor_momentum_on_any_rank(ranks):
    for rank in ranks:
        assert rank["weightless"] == (Updates(zero_gradient=1), 0.0, True)
        assert rank["weightless on one rank"][0] == Updates(applied=1) and rank["weightless on one rank"][1] > 1e-4


def test_a_resume_takes_the_new_settings_at_the_old_place_in_the_schedule(ranks):
    for rank in ranks:
        assert rank["rates"] == pytest.approx([1e-4 * 8 / 9, 1e-4])
        assert rank["settings"] == (pytest.approx(0.3), {(0.8, 0.9)})
        assert 1e-5 < rank["resumed"][1] < 1e-3  # Adam's step is about the rate


def test_ruined_weights_on_one_rank_stop_both(ranks):
    for rank in ranks:
        assert "NaN or above 65,504" in rank["diverged"][0] and "log-probs are NaN" in rank["broken"][0]
