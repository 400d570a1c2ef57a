"""Four updates on one scored batch, by the real worker on two ranks, against a plain loop."""

from itertools import product
from unittest.mock import Mock

import pytest
import torch

from tests.support import several_updates as plain
from tests.support import workers
from tests.support.ranks import on_two_ranks
from tests.support.runs import ACTOR
from tests.support.tiny_models import load_model

ROWS = workers.random_episodes([(3, 9), (6, 2), (2, 5), (4, 7), (7, 8), (3, 4), (5, 6), (2, 9), (1, 1)])[:8]
# The rows of a mini-batch, and the epochs.
SPLITS = {"four epochs": (8, 4), "four mini-batches": (2, 1)}
CASES = list(product(plain.OBJECTIVES, SPLITS))


def with_earlier_log_probs(worker, batch, student):
    """What the sampler and, if it runs, the old-log-prob pass would have left."""
    from verl_opd.integration.batch.batch_layout import OLD_SYMBOL_LOG_PROBS, nested

    rank = torch.distributed.get_rank()
    with torch.no_grad():
        batch["rollout_log_probs"] = nested([plain.log_probs(student, row).float() for row in ROWS[4 * rank :][:4]])
    if worker.spec.runs_old_log_prob_pass:
        output = worker.compute_log_prob(batch.copy())
        pairs = zip(output["log_probs"].unbind(), batch["responses"].unbind(), strict=True)
        batch["old_log_probs"] = nested([row[-len(response) - 1 : -1] for row, response in pairs])
        batch.update({name: output[name] for name in output.keys() & {OLD_SYMBOL_LOG_PROBS}})
    return batch


def train_each(student, teacher, data):
    from verl.utils.tensordict_utils import assign_non_tensor

    from verl_opd.integration.batch.batch_layout import ROW_ID
    from verl_opd.integration.driver.scored_batch import ScoredBatch

    results = {}
    for objective, split in CASES:
        size, epochs = SPLITS[split]
        sizes = f"{ACTOR}.ppo_mini_batch_size={size}", f"{ACTOR}.ppo_epochs={epochs}"
        config = workers.guarded_config(student, teacher, data, *plain.OPTIMIZER, *plain.OBJECTIVES[objective], *sizes)
        worker = workers.build_worker(config)
        batch = with_earlier_log_probs(worker, workers.share_of(worker, ROWS), load_model(student))
        rows, (local,) = batch.copy(), worker.opd.learner._scoring._local.values()
        local.score = Mock(wraps=local.score)
        worker.score_with_teachers(batch.copy())
        assign_non_tensor(batch, mini_batch_size=size, epochs=epochs, dataloader_kwargs={"shuffle": False})
        worker.update_actor(batch)
        weights = {name: each.full_tensor().detach() for name, each in worker.actor.engine.module.named_parameters()}
        scored = ScoredBatch(rows, list(rows[ROW_ID]), [report := worker.take_report()], worker.spec)
        drift = scored.answer_metrics()["training/drift_kl"], scored.tokens
        results[objective, split] = (
            weights,
            drift,
            sum(len(call.args[1]) for call in local.score.call_args_list),
            report.updates.applied,
        )
    return results


@pytest.fixture(scope="module")
def results(tiny, warm, tmp_path_factory):
    return on_two_ranks(warm, train_each, tmp_path_factory.mktemp("ranks"), tiny.student, tiny.teacher, tiny.data)


@pytest.mark.parametrize(("objective", "split"), CASES)
def test_the_weights_and_the_drift_match_a_plain_loop_and_the_teacher_scores_once(results, tiny, objective, split):
    student, mini_batches = load_model(tiny.student), [ROWS] * 4 if split == "four epochs" else None
    drift = plain.train(student, load_model(tiny.teacher), mini_batches or [ROWS[n::4] for n in range(4)], objective)
    weights, drifts, scored, updates = zip(*(rank[objective, split] for rank in results), strict=True)
    print(error := plain.worst_error(weights[0], student, load_model(tiny.student)))
    assert error < 1e-4 and scored == updates == (4, 4)
    assert sum(mean * tokens for mean, tokens in drifts) / sum(tokens for _, tokens in drifts) == pytest.approx(
        drift, 1e-3
    )


def test_taking_the_term_anew_changes_the_result(results):
    stale, fresh = (results[0][objective, "four epochs"][0]["lm_head.weight"] for objective in ("term", "fresh term"))
    assert (stale - fresh).abs().max() > 1e-4


def test_the_update_sheds_the_rows_own_columns_unless_a_registered_loss_may_read_them(monkeypatch):
    from verl.trainer.distillation.losses import DISTILLATION_LOSS_REGISTRY
    from verl.utils.tensordict_utils import get_tensordict

    from verl_opd.integration.batch.batch_layout import ROW_ID, unread_columns
    from verl_opd.integration.registries.loss_modes import shows_the_batch

    columns = {"responses": torch.ones(2), ROW_ID: ["a", "b"], "multi_modal_inputs": [{}, {}], "hint": ["c", "d"]}
    assert unread_columns(get_tensordict(columns, {"temperature": 1.0})) == ["hint"]
    monkeypatch.setitem(DISTILLATION_LOSS_REGISTRY, "mine", print)
    assert [shows_the_batch(mode) for mode in (None, "reverse_kl", "mine.py:f", "mine")] == [False, False, False, True]
