"""The real actor worker on two ranks, when the rows are shuffled between the teachers' scoring and the update."""

import pytest
import torch

from tests.support import workers
from tests.support.ranks import on_two_ranks
from tests.support.runs import LOSS
from tests.support.tiny_models import load_model

# name: the order of the update, and how many rows each rank's teacher must score again. The last row has no live token.
ORDERS = {"within ranks": ([2, 0, 1, 4, 5, 3], [0, 0]), "across ranks": ([5, 1, 0, 4, 2, 3], [0, 1])}


def compute_on_rank(student, teacher, data):
    from unittest.mock import patch

    from verl_opd.integration.worker.local_teachers import LocalTeacher

    results, rows = {}, workers.random_episodes()
    for name, (order, _) in ORDERS.items():
        worker = workers.build_worker(workers.guarded_config(student, teacher, data, f"{LOSS}.support=full"))
        scored, shuffled = workers.share_of(worker, rows), workers.share_of(worker, rows, order=order)
        with patch.object(LocalTeacher, "score", autospec=True, side_effect=LocalTeacher.score) as score:
            loss, gradients = workers.take_step(worker, shuffled, scored_as=scored)
        results[name] = loss, gradients, worker.take_report().records, len(score.call_args.args[2])
    return results


@pytest.fixture(scope="module")
def results(warm, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reordered")
    return on_two_ranks(warm, compute_on_rank, folder, tiny.student, tiny.teacher, tiny.data)


@pytest.mark.parametrize("name", ORDERS)
def test_every_row_meets_its_scores_and_keeps_its_record(results, tiny, name):
    student, rows = load_model(tiny.student), workers.random_episodes()
    expected, _ = workers.reference_step(student, load_model(tiny.teacher), rows, support="full")
    loss, gradients, _, _ = results[0][name]
    assert loss == pytest.approx(expected, rel=1e-5)
    workers.assert_gradients(gradients, student, 2e-5)
    assert [rank[name][3] for rank in results] == ORDERS[name][1]
    records = results[0][name][2] | results[1][name][2]
    for place, row in enumerate(rows[:-1]):
        logits = student(torch.tensor([row.prompt + row.response])).logits[0, len(row.prompt) - 1 : -1]
        log_probs = logits.log_softmax(-1)[range(len(row.response)), row.response][torch.tensor(row.mask).bool()]
        torch.testing.assert_close(records[f"row {place}"][:, 0], log_probs.detach().float(), atol=1e-5, rtol=0)
