from functools import partial

from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from verl_opd.integration.rollout.scoring import UNSCORED, metrics_of_the_scored


def test_only_scored_rows_count_and_a_source_without_any_has_no_metric():
    sources, uids = ["sums", "sums", "sums", "chat"], list("abcd")
    values = {"reward": [1, 0, 0, 0], "acc": [1, 0, None, None], UNSCORED: [None, None, 1, 1]}
    expected = dict.fromkeys(zip(sources, uids, strict=True), 1)
    verls = partial(PPOTrainer._val_metrics_update, None)
    metrics = metrics_of_the_scored(verls, sources, uids, values, [2] * 4, expected_acc_counts=expected)
    assert {name: value for name, value in metrics.items() if "core" in name} == {"val-core/sums/acc/mean@1": 0.5}
    assert not [name for name in metrics if "chat" in name or UNSCORED in name]
