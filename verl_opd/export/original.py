"""The model that the run started from. An adapter needs its weights, and any export is the better for its config."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_opd.config.fingerprints import STUDENT, stored_name
from verl_opd.errors import UserError, first_line
from verl_opd.export.privacy import hub_name
from verl_opd.models.weights import BadFiles, find_file, find_json, weight_files
from verl_opd.runs.fingerprint import fingerprint
from verl_opd.runs.scores import select

_REMEDY = "Pass --base with the folder or the hub name of that model."


@dataclass(frozen=True)
class Original:
    location: str
    weights: list[str]  # none, if they are not on this machine
    config_location: str
    config: dict[str, Any] | None


def original_of(config: dict[str, Any], base: str | None, needs_weights: bool) -> Original:
    """Weights are downloaded only where they are needed."""
    location = base or str(select(config, STUDENT))
    named = f"--base {base}" if base else f"{STUDENT}={location}"
    try:
        weights, fault = weight_files(location, download=needs_weights), "has no weights on this machine"
    except (BadFiles, OSError, ValueError) as error:
        weights, fault = [], str(error) if isinstance(error, BadFiles) else f"cannot be read ({first_line(error)})"
    stored = select(config, f"verl_opd.fingerprints.{stored_name(STUDENT)}")
    is_another = bool(weights and stored and fingerprint(weights) != stored)
    if is_another:
        weights, fault = [], "has other weights than those that the run started from"
    if needs_weights and not weights:
        raise UserError(f"The checkpoint holds only an adapter, and {named} {fault}. {_REMEDY}")
    config_location = str(select(config, "actor_rollout_ref.model.hf_config_path") or location)
    if base and not find_json(config_location, "config.json"):
        config_location = base
    if hub_name(config_location) and not find_json(config_location, "config.json"):
        with suppress(OSError, ValueError):
            find_file(config_location, "config.json", download=True)
    found = None if is_another else find_json(config_location, "config.json")
    if base and not found:
        raise UserError(f"{named} {fault}. {_REMEDY}")
    return Original(location, weights, config_location, found)
