"""What a validation score depends on besides the weights, and so which checkpoints `keep_best` may rank and delete."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from verl_opd.config.changes import is_same_value, keys_under, settings_of
from verl_opd.config.fingerprints import fingerprint_in, names_files
from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.config.seeds import validation_seed
from verl_opd.config.spec import KeepBest
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger, Entry
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.resume import Checkpoint
from verl_opd.runs.scores import select
from verl_opd.secrecy import hide_secrets
from verl_opd.teachers.placements import choose_placement

Conditions = dict[str, Any]

# Stored with each launch, as `verl_opd.math_reward_version`. Raise it whenever that reward grades an answer otherwise.
MATH_REWARD_VERSION = 2
_MATH_REWARD = re.compile(r"verl_opd[./]rewards[./]math(\.py)?$")
_ROLLOUT = "actor_rollout_ref.rollout"
_OF_THE_ANSWERS = keys_under(
    "data.(val_files|val_max_samples|prompt_key|custom_cls|apply_chat_template_kwargs|mm_processor_kwargs)",
    "data.(max_prompt_length|max_response_length|filter_overlong_prompts|truncation|(image|video|audio)_key)",
    "actor_rollout_ref.model.custom_chat_template|distillation.merge_stop_tokens",
    f"{_ROLLOUT}.(val_kwargs|prompt_length|response_length|ignore_eos|multi_turn|quantization)",
    f"{_ROLLOUT}.agent.(default_agent_loop|agent_loop_config_path)",
)
_OF_A_SUBSET = keys_under("data.(shuffle|seed)")
_OF_AN_ENVIRONMENT = keys_under(
    "openenv.(app|reset_key|action_fn|observation_fn|max_turns|max_turn_tokens|show_errors)"
)
_OF_REWARDS = keys_under(
    "data.reward_fn_key",
    "reward.(custom_reward_function|reward_manager|reward_kwargs|reward_model.(enable|model_path))",
)
_OF_THE_TEACHERS_KL = keys_under(
    f"{_ROLLOUT}.temperature|distillation.(teacher_key|distillation_loss.(topk|support))",
    r"distillation.teacher_models.[^.]+.(key|weight|model_path|adapter_path|served_model_name|ema|alignment)",
    r"distillation.teacher_models.[^.]+.(prompt_key|images_key|system_prompt|prompt_fn|chat_template(_kwargs)?|placement)",
)
_READ_APART = keys_under("distillation.teacher_models.[^.]+.(alignment|chat_template|placement|weight)")


def conditions_of(config: Mapping[str, Any]) -> Conditions:
    """`config` is resolved and has been through the guards, of this release or of an earlier one."""
    settings = {key: value for key, value in settings_of(hide_secrets(config)) if not _READ_APART.fullmatch(key)}
    settings |= _how_teachers_are_compared(config)
    if _MATH_REWARD.search(str(settings.get("reward.custom_reward_function.path"))):
        settings["reward.custom_reward_function.version"] = select(config, "verl_opd.math_reward_version")
    groups = [_OF_THE_ANSWERS, _OF_REWARDS, _OF_THE_TEACHERS_KL]
    if (settings.get("data.val_max_samples") or 0) > 0:
        groups.append(_OF_A_SUBSET)
        settings["data.seed"] = validation_seed(settings.get("trainer.seed"), settings.get("data.seed"))
    if settings.get("openenv.url") or settings.get("openenv.app"):
        groups.append(_OF_AN_ENVIRONMENT)
    if not settings.get("openenv.app"):  # which is served at another port each time
        groups.append(keys_under("openenv.url"))
    return {
        key: _as_a_condition(key, settings)
        for key, value in settings.items()
        if value is not None and not key.endswith("_target_") and any(group.fullmatch(key) for group in groups)
    }


def _as_a_condition(key: str, settings: Mapping[str, Any]) -> Any:
    if names_files(key):
        return {"path": settings[key], "fingerprint": fingerprint_in(settings, key)}
    return settings[key]


def _how_teachers_are_compared(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What became of the keys that may say `auto`, and the weights that earlier releases did not have."""
    internal = config.get("verl_opd") or {}
    for name, summary in (select(internal, "facts.teachers") or {}).items():
        key, entry = f"distillation.teacher_models.{name}", config["distillation"]["teacher_models"][name]
        by_bytes, asked = summary.get("by_bytes"), entry.get("chat_template")
        # The releases that stored no `verl_opd.tail` had another method across tokenizers.
        yield f"{key}.alignment", "ids" if not by_bytes else "cells" if "tail" in internal else "chunks"
        chose_teachers = summary.get("reads_own_template", by_bytes and summary.get("has_template"))
        yield f"{key}.chat_template", "own" if asked == "own" or (asked == "auto" and chose_teachers) else "student"
        if (weight := entry.get("weight", 1)) != 1:
            yield f"{key}.weight", weight
        if select(config, f"{_ROLLOUT}.temperature") not in (0, 1):  # a server's log-probs are not tempered
            placement = choose_placement(entry["placement"], bool(entry["url"]), config["distillation"]["nnodes"] > 0)
            yield f"{key}.placement", "in the trainer" if placement.on_engine else "on a server"


def differences(before: Conditions, now: Conditions, metric: str) -> list[str]:
    """The keys for which two scores of `metric` cannot be compared."""
    keys = [key for key in now | before if not _is_same(before.get(key), now.get(key))]
    if metric != TEACHER_KL_METRIC:
        return [key for key in keys if not _OF_THE_TEACHERS_KL.fullmatch(key)]
    reads_rewards = any(key.endswith(".prompt_fn") for key in now)
    return [key for key in keys if reads_rewards or not _OF_REWARDS.fullmatch(key)]


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        part = "fingerprint" if before["fingerprint"] and now["fingerprint"] else "path"
        return is_same_value(before[part], now[part])
    return is_same_value(before, now)


def why_not_comparable(ledger: CheckpointLedger, entry: Entry, now: Conditions, metric: str) -> list[str]:
    """The keys in which its validation differs from one of this launch."""
    if entry.conditions is not None:
        return differences(entry.conditions, now, metric)
    if not (config := _config_of(ledger, entry)):
        return ["settings that were not stored"]
    # A launch that resumed from it may have validated it again.
    resumes = [launch.config for launch in RunFolder(ledger.folder).launches() if launch.step == entry.step]
    configs = [config, *(each for each in resumes if select(each, "trainer.val_before_train"))]
    return list(dict.fromkeys(key for each in configs for key in differences(conditions_of(each), now, metric)))


def _config_of(ledger: CheckpointLedger, entry: Entry) -> dict[str, Any] | None:
    with suppress(UserError):
        if origin := Checkpoint(ledger.path(entry.step)).origin():
            return origin.config
    return None


def best_first(ledger: CheckpointLedger, keep: KeepBest, now: Conditions) -> list[Entry]:
    """The checkpoints that have a score under the present conditions. Of equals, the later one wins."""
    ranked = [
        entry
        for entry in ledger.entries
        if keep.metric in entry.metrics
        and (ledger.path(entry.step) / "actor").exists()
        and not why_not_comparable(ledger, entry, now, keep.metric)
    ]
    return sorted(ranked, key=lambda entry: (entry.metrics[keep.metric] * (1 if keep.lowest else -1), -entry.step))


def spare_steps(ledger: CheckpointLedger, keep: KeepBest, now: Conditions) -> list[int]:
    """Those that `keep.count` others have beaten under the present conditions, and saves that were never candidates."""
    validated = [entry for entry in ledger.entries if entry.metrics or entry.conditions is not None]
    spare = best_first(ledger, keep, now)[keep.count :]
    if not validated or keep.metric in validated[-1].metrics:  # while the metric fails, nothing else takes their place
        spare += [entry for entry in ledger.entries if entry not in validated and _is_only_for_resuming(ledger, entry)]
    return [entry.step for entry in spare]


def _is_only_for_resuming(ledger: CheckpointLedger, entry: Entry) -> bool:
    """Saved between two validations by a launch that had `keep_best`, which so never meant to keep it."""
    config = _config_of(ledger, entry)
    if not select(config, "trainer.keep_best.count"):
        return False
    is_last = entry.step == select(config, "trainer.total_training_steps")
    return bool(entry.step % select(config, "trainer.test_freq")) and not is_last
