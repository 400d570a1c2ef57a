"""Groups runs into arms, and names each arm by the settings in which the arms differ."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from verl_opd.comparison.settings import PRESET, START, Settings, Value
from verl_opd.config.changes import settings_of
from verl_opd.config.fingerprints import names_files
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.experiment_rules import is_of_the_launch
from verl_opd.config.wording import shown
from verl_opd.paths import CONFIGS

_UNSET = (Value(None),)
_ENGINE = "model_engine"
_IS_SELDOM_DERIVED = re.compile(r"trainer\..*|data\.val_.*|.*\.val_kwargs\..*")
_MAY_BE_SECRET = re.compile(r"(?i).*(\.env_vars\.|header|auth|cookie|_kwargs\..*key).*")
_URL = re.compile(r"((?:http|ws)s?://)(?:[^/\s]*@)?([^/?#\s'\"]*)[^\s'\"]*")
_LONGEST_VALUE = 80


def arms_of(runs: Sequence[Settings]) -> dict[str, list[int]]:
    """By each arm's name, the places of its runs."""
    keys = dict.fromkeys(key for run in runs for key in run.ran)
    differing = {key: each for key in keys if len(set(each := _identities(key, runs))) > 1 and _counts(key, runs)}
    arms = defaultdict(list)
    for place in range(len(runs)):
        arms[tuple(each[place] for each in differing.values())].append(place)
    firsts = [places[0] for places in arms.values()]

    def told_apart(keys: Sequence[str]) -> int:
        return len({tuple(differing[key][place] for key in keys) for place in firsts})

    # What follows from the user's choices is named only where two arms would otherwise have one name.
    chosen = [key for key in differing if _was_chosen(key, runs) and not _repeats_another(key, differing, runs)]
    named = sorted(chosen, key=lambda key: key != PRESET)
    for key in sorted(differing, key=lambda key: not names_files(key)):
        if told_apart([*named, key]) > told_apart(named):
            named.append(key)
    columns = [
        [f"{_short_key(key, keys)}={text}" for text in _texts(key, runs, differing[key], firsts)] for key in named
    ]
    names = [", ".join(parts) for parts in zip(*columns, strict=True)] or ["all runs"]
    return dict(zip(names, arms.values(), strict=True))


def _identities(key: str, runs: Sequence[Settings]) -> list[str]:
    histories = [run.ran.get(key, _UNSET) for run in runs]
    known = {str(each.value): each.fingerprint for values in histories for each in values if each.fingerprint}
    return [" ".join(each.identity(key, known) for each in values) for values in histories]


def _counts(key: str, runs: Sequence[Settings]) -> bool:
    """How a run is launched counts where the user had a say, and not where a guard or a release settled it."""
    if not is_of_the_launch(key) or names_files(key) or key == START or any(run.has_typed(key) for run in runs):
        return True
    if _IS_SELDOM_DERIVED.fullmatch(key) and any(run.asked is None for run in runs):
        return True
    return len({str(run.asked.get(key)) for run in runs if run.asked is not None}) > 1


def _was_chosen(key: str, runs: Sequence[Settings]) -> bool:
    if key in (PRESET, START) or any(run.has_typed(key) for run in runs):
        return True
    if len(engines := {run.ran.get(_ENGINE) for run in runs}) > 1 and key != _ENGINE:  # each has defaults of its own
        alike = ([run for run in runs if run.ran.get(_ENGINE) == engine] for engine in engines)
        return any(len(set(_identities(key, some))) > 1 and _was_chosen(key, some) for some in alike)
    asked = [(run.ran.get(key, _UNSET)[-1].value if run.asked is None else run.asked.get(key)) for run in runs]
    if any(asked) and any(run.ran.get(key, _UNSET)[-1].fingerprint for run in runs):
        return True  # one path may have named other files
    as_stored = [str(run.asked.get(key)) for run in runs if run.asked is not None]
    if len(set(as_stored)) == 1 and "${" in as_stored[0]:
        return False  # it follows another key
    presets = [_settings_of_preset(str(run.ran[PRESET][-1].value)) for run in runs]
    is_the_presets = len({str(preset.get(key)) for preset in presets}) > 1 and all(
        preset.get(key, value) == value for preset, value in zip(presets, asked, strict=True)
    )
    return len(set(map(str, asked))) > 1 and not is_the_presets


def _repeats_another(key: str, differing: Mapping[str, list[str]], runs: Sequence[Settings]) -> bool:
    """An earlier release stored no `${...}`. verl's copies of a key, such as of a length, have longer names."""
    is_a_switch = any(isinstance(run.ran.get(key, _UNSET)[-1].value, bool) for run in runs)
    if is_a_switch or all(run.asked is not None for run in runs) or any(run.has_typed(key) for run in runs):
        return False
    return any(len(other) < len(key) and values == differing[key] for other, values in differing.items())


@functools.cache
def _settings_of_preset(preset: str) -> dict[str, Any]:
    files = [file for file in CONFIGS.rglob("*.yaml") if file.stem in (preset, f"{preset}_dp")]
    trees: Any = (OmegaConf.to_container(OmegaConf.load(file)) for file in files)
    return {key: value for tree in (base_defaults(), *trees) for key, value in settings_of(tree)}


def _short_key(key: str, keys: Collection[str]) -> str:
    """As many of its last parts as no other key ends with."""
    if key == PRESET:
        return "algorithm"
    endings = (".".join(key.split(".")[-depth:]) for depth in range(1, key.count(".") + 1))
    return next((end for end in endings if sum(f".{each}".endswith(f".{end}") for each in keys) == 1), key)


def _texts(key: str, runs: Sequence[Settings], identities: Sequence[str], firsts: Sequence[int]) -> list[str]:
    """Values that differ and read alike, such as a file before and after an edit, get numbers."""
    histories = {identities[place]: runs[place].ran.get(key, _UNSET) for place in firsts}
    texts = {identity: _history_text(key, values) for identity, values in histories.items()}
    numbered = {}
    for identity, text in texts.items():
        alike = [other for other in texts if texts[other] == text]
        numbered[identity] = text if len(alike) == 1 else f"{text} (version {alike.index(identity) + 1})"
    return [numbered[identities[place]] for place in firsts]


def _history_text(key: str, values: Sequence[Value]) -> str:
    return " then ".join(
        _text(key, each.value) + (f" from step {each.from_step:,}" if each.from_step else "") for each in values
    )


def _text(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(_text(key, each) for each in value)}]"
    if value is not None and _MAY_BE_SECRET.fullmatch(key):
        return "…"
    text = _URL.sub(r"\1\2", shown(value))  # a key may stand anywhere in a URL but its host
    if os.path.isabs(text):
        text = "/".join(text.rstrip("/").split("/")[-2:])
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
