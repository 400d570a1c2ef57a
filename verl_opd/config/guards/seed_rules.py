"""`trainer.seed` sets each seed that the user has not."""

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Note, Rewrite
from verl_opd.config.seeds import DATA_SEED, SEED_KEYS, derived_seed
from verl_opd.config.wording import shown

_VERLS_DEFAULT = 42


def seeds_follow_the_runs(config: DictConfig, facts: Facts) -> Findings:
    if (seed := config.trainer.seed) is None:
        return
    kept = []
    for key in SEED_KEYS:
        path, _, name = key.rpartition(".")
        group = OmegaConf.select(config, path)
        if group is None or name not in group.keys():  # noqa: SIM118  (`in` takes a null for no key)
            continue
        default = config.verl_opd.get("recipes_data_seed") if key == DATA_SEED else _VERLS_DEFAULT
        if OmegaConf.is_interpolation(group, name):  # it goes on following that key
            continue
        if group[name] is None or facts.is_left_at(key, default):
            yield Rewrite(key, derived_seed(seed, key), None)
        else:
            kept.append(f"{key}={shown(group[name])}")
    yield Note("seed", f"{seed}, but for your own {' and '.join(kept)}" if kept else str(seed))
