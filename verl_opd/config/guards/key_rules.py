"""Hydra takes any key that is typed with `+`. These rules refuse those that nothing would read."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT, Findings, Refusal, Removal
from verl_opd.config.schema.keys import Settings
from verl_opd.config.schema.kinds import groups_of
from verl_opd.config.spelling import TEACHERS, merged, nearest_key
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import override
from verl_opd.errors import nearest
from verl_opd.secrecy import HIDDEN
from verl_opd.teachers.placements import PLACEMENTS

_OUR_GROUPS = dict(groups_of(Settings))
_BUILT_BY_VERL = ("actor_rollout_ref.", "algorithm.", "distillation.")  # a dataclass there takes no other key
_HYDRAS_GROUPS = ("hardware", "recipe", "model_engine", "algorithm")
_READ_BUT_UNDECLARED = ("trainer.wandb_proxy", "model_engine")
_REMEDIES = {
    "actor_rollout_ref.ref.model": "The reference is the student as it started. For another model, add a teacher",
    f"{ROLLOUT}.val_kwargs.max_tokens": "Validation has the length of training: set data.max_response_length",
    "trainer.remove_previous_ckpt_in_save": "Set trainer.max_actor_ckpt_to_keep=1 instead",
}
# main_ppo still declares these, and no longer reads them.
_MOVED = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.name",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model": "reward.reward_model",
    "sandbox_fusion": "reward.sandbox_fusion",
}


def keys_are_known(config: DictConfig, facts: Facts) -> Findings:
    tree: Any = OmegaConf.to_container(config)
    known = merged(facts.inspector.verls_defaults("megatron" in config.actor_rollout_ref.actor), base_defaults())
    linked = " ".join(str(value) for _, value in settings_of(tree) if "${" in str(value))
    for key, value in _unknown(tree, known, "", facts):
        if key in _READ_BUT_UNDECLARED or any(f"{start}{key}" in linked for start in ("${", "${oc.select:")):
            continue
        first = next(iter(settings_of(value, f"{key}.")), (key, value))[0] if isinstance(value, dict) else key
        yield Refusal(f"{first} is not a key, so nothing would read it. {_remedy(key, first, known, tree)}")
        yield Removal(key)  # so that the other rules can still speak


def _unknown(group: dict[str, Any], known: Mapping[str, Any], path: str, facts: Facts) -> Iterator[tuple[str, Any]]:
    is_teachers = path == f"{TEACHERS}."
    declared = _declared(group, known, path, facts)
    for name, value in group.items():
        if is_teachers and _is_a_misspelt_teacher(name, group):
            yield f"{path}{name}", value
        elif is_teachers or name in known:
            if isinstance(value, dict) and isinstance(inner := known[DEFAULT_NAME if is_teachers else name], dict):
                yield from _unknown(value, inner, f"{path}{name}.", facts)
        elif _is_a_slip(str(name), value, known, path) if declared is None else name not in declared:
            yield f"{path}{name}", value


def _declared(group: dict[str, Any], known: Mapping[str, Any], path: str, facts: Facts) -> frozenset[str] | None:
    """The keys that it takes besides those with a default. None if users may add their own."""
    if path.startswith(_BUILT_BY_VERL) and (target := group.get("_target_") or known.get("_target_")):
        return facts.inspector.fields_of(target)
    return frozenset() if path and path in _OUR_GROUPS else None


def _is_a_slip(name: str, value: Any, known: Mapping[str, Any], path: str) -> bool:
    """A user's own keys may stand at the top, and beside the data's."""
    if path == "data.":
        return bool(nearest(name, known, cutoff=0.9))
    if path:
        return False
    if not isinstance(value, dict):
        return bool(nearest(name, _HYDRAS_GROUPS, cutoff=0.8))
    meant = known.get(nearest(name, known, cutoff=0.7) or "")
    return isinstance(meant, dict) and all(nearest(each, meant, cutoff=0.8) for each in value)


def _is_a_misspelt_teacher(name: str, teachers: dict[str, Any]) -> bool:
    def names_a_model(entry: Any) -> bool:
        return not isinstance(entry, dict) or bool(entry.get("model_path") or _is_the_student(entry))

    if name == DEFAULT_NAME or not isinstance(entry := teachers[name], dict):
        return False
    meant = nearest(name, [each for each in teachers if each != name and names_a_model(teachers[each])], cutoff=0.8)
    is_unroutable = meant == DEFAULT_NAME and teachers[DEFAULT_NAME].get("key") is None
    return bool(meant) and (is_unroutable or not names_a_model(entry))


def _is_the_student(entry: dict[str, Any]) -> bool:
    return any(each.is_student and name == entry.get("placement") for name, each in PLACEMENTS.items())


def _remedy(key: str, first: str, known: dict[str, Any], tree: dict[str, Any]) -> str:
    if key in _REMEDIES:
        return f"{_REMEDIES[key]}."
    teachers = tree["distillation"]["teacher_models"]
    added: dict[str, Any] = {name: {} for name in teachers if name != DEFAULT_NAME and f"{TEACHERS}.{name}" != key}
    with_teachers = merged(known, {"distillation": {"teacher_models": added}} | dict.fromkeys(("hardware", "recipe")))
    group = key.rpartition(".")[0]
    as_option = f" For its function, an option is +{group}.options.{key.rpartition('.')[2]}."
    has_options = f"{group}." in _OUR_GROUPS and "options" in _OUR_GROUPS[f"{group}."].model_fields
    meant, _ = nearest_key(first, with_teachers)
    return (f"Did you mean {meant}?" if meant else "Remove it.") + (as_option if has_options else "")


def secrets_are_given(config: DictConfig, facts: Facts) -> Findings:
    tree: Any = OmegaConf.to_container(config)
    for key in (key for key, value in settings_of(tree) if HIDDEN in str(value)):
        yield Refusal(
            f"{key} held a secret, which a run folder does not store. Set it again, or remove it with '~{key}'."
        )


def moved_keys_are_unset(config: DictConfig, facts: Facts) -> Findings:
    sections = {old: OmegaConf.to_container(config[old]) for old in _MOVED if config.get(old)}
    for key, value in settings_of(sections):
        old = next(old for old in _MOVED if f"{key}.".startswith(f"{old}."))
        moved = _MOVED[old] + key.removeprefix(old)
        if value is not None and value != OmegaConf.select(config, moved):
            yield Refusal(f"verl no longer reads {key}. Remove it, and set {override(f'++{moved}', value)}.")
