"""Rollouts are sampled without dropout, so the student trains without it too, unless the user sets a rate."""

from collections.abc import Generator, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL, Caution, Findings, Rewrite
from verl_opd.config.lookups import is_megatron
from verl_opd.config.megatron import DROPOUTS, config_overrides, overrides_of
from verl_opd.config.model_files import ModelFiles, noise_rates

_WHY = "rollouts are sampled without it"
# Its router reads this rate as a threshold, also when it samples.
_PART_OF_THE_MODEL = {("phimoe", "router_jitter_noise")}
_Remains = Generator[Rewrite | Caution, None, bool]  # returns whether any dropout remains


def dropout_is_off_unless_asked(config: DictConfig, facts: Facts) -> Findings:
    if not (student := facts.student):
        return
    remains = yield from (_on_megatron if is_megatron(config) else _on_fsdp)(config, student)
    # The workers give a continued adapter the rate of `lora.dropout`.
    has_layer = facts.continued_adapter and facts.continued_adapter.lora_dropout
    in_adapter = has_layer and config.actor_rollout_ref.model.lora.dropout
    student.learn(dropout=bool(remains or in_adapter))


def _on_fsdp(config: DictConfig, student: ModelFiles) -> _Remains:
    remains = False
    for prefix, part in _parts(student.hf_config):
        for name in (name for name, rate in noise_rates(part).items() if rate):
            if OmegaConf.select(config_overrides(config), prefix + name) is not None:
                remains = True
            elif (part.model_type, name) in _PART_OF_THE_MODEL:
                remains = True
                yield Caution(f"The student trains with its {name}, which also shapes what it samples.")
            else:
                nested = "model_config." if "model_config" in config.actor_rollout_ref.model.override_config else ""
                yield Rewrite(f"{MODEL}.override_config.{nested}{prefix}{name}", 0.0, _WHY)
    return remains


def _parts(hf_config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config, and those of its text and vision models."""
    yield prefix, hf_config
    for name in getattr(hf_config, "sub_configs", ()):
        if hasattr(part := getattr(hf_config, name, None), "to_dict"):
            yield from _parts(part, f"{prefix}{name}.")


def _on_megatron(config: DictConfig, student: ModelFiles) -> _Remains:
    section, asked = config.actor_rollout_ref, config_overrides(config)
    rates, key = noise_rates(student.text_config), f"{ACTOR}.megatron.override_transformer_config"
    for name in (name for name in DROPOUTS if name not in overrides_of(section.actor.megatron)):
        if name in asked:
            yield Rewrite(f"{key}.{name}", asked[name], "this is where Megatron reads it")
        elif rates.get(name):
            yield Rewrite(f"{key}.{name}", 0.0, _WHY)
    rates |= {name: rate for name, rate in overrides_of(section.actor.megatron).items() if name in DROPOUTS}
    return any(rates.values()) or bool(section.model.lora.rank and section.model.lora.dropout)
