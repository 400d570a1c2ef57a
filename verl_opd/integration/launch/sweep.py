"""Names each trial of Hydra's `-m`. The guards give it a folder of that name."""

import copy
import hashlib
import re
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

_LONGEST_NAME = 100


def is_sweeping() -> bool:
    return bool(HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN)


def as_a_trial(config: DictConfig) -> DictConfig:
    """It is named by the swept values and not by its number, so that a longer sweep resumes the same trials."""
    trial = copy.deepcopy(config)
    names = filter(None, [config.verl_opd.get("trial"), trial_name(_swept_values())])
    OmegaConf.update(trial, "verl_opd.trial", "_".join(names) or None, force_add=True)
    return trial


def _swept_values() -> dict[str, str]:
    hydra, parser = HydraConfig.get(), OverridesParser.create()
    # Only this file of Hydra's has the overrides as they were typed.
    typed = OmegaConf.load(Path(hydra.runtime.cwd) / hydra.sweep.dir / "multirun.yaml").hydra.overrides.task
    fixed = {each.key_or_group: not each.is_sweep_override() for each in parser.parse_overrides(list(typed))}
    trial = parser.parse_overrides(list(hydra.overrides.task))
    return {each.key_or_group: each.get_value_element_as_str() for each in trial if not fixed.get(each.key_or_group)}


def trial_name(swept: dict[str, str]) -> str:
    """It has no `=` or `,`, so that it can stand in a later override without quotes."""
    name = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in sorted(swept.items()))
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[-_LONGEST_NAME:]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
