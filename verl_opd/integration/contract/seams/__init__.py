"""Each seam of verl that we lean on, by the kind of process that does. Tests hold these lists to our source."""

from verl_opd.integration.contract.seams import config_keys, driver, later_features, launch, repairs, rollout, worker

CLAUSES = tuple(
    clause
    for part in (launch, driver, rollout, worker, repairs, config_keys, later_features)
    for clause in part.CLAUSES
)
