"""Reads what a model's config and tokenizer say about it, without touching its weights."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from omegaconf import DictConfig

from verl_opd.chat.template import ChatTemplate
from verl_opd.config.lookups import template_options
from verl_opd.config.spec import ModelSummary
from verl_opd.models.skeleton import build_skeleton

# Config keys that make a training pass random. Those of a classifier or a summary are for other heads.
_NOISE = re.compile(r"(?!.*(classifier|summary)).*(dropout|pdrop|layerdrop|drop_path|jitter)")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass
class ModelFiles:
    summary: ModelSummary
    tokenizer: Any
    processor: Any  # None for a text model
    context_length: int | None
    text_config: Any
    hf_config: Any
    location: str  # a folder, or a name on the hub
    trust_remote_code: bool
    trained_stop_ids: list[int]  # those that the model itself names, whichever tokenizer it is given

    def learn(self, **facts: Any) -> None:
        self.summary = replace(self.summary, **facts)

    def template(self, config: DictConfig) -> ChatTemplate:
        """As the run's options for the student set it."""
        return ChatTemplate(self.tokenizer, template_options(config), self.processor)

    def skeleton(self) -> Any:
        return build_skeleton(self.hf_config, self.trust_remote_code)

    @property
    def position_rows(self) -> int:
        """verl gives a model that places its images in space four rows of positions."""
        return 4 if hasattr(self.processor, "get_rope_index") else 1

    @property
    def chat_template(self) -> str | None:
        template = getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template


def stop_ids_of(tokenizer: Any, generation_config: Any) -> list[int]:
    """The ids at which an inference server ends this model's text."""
    return sorted({tokenizer.eos_token_id, *_listed_stops(generation_config)} - {None})


def _listed_stops(generation_config: Any) -> list[int]:
    listed = getattr(generation_config, "eos_token_id", None)
    return [] if listed is None else listed if isinstance(listed, list) else [listed]


def noise_rates(text_config: Any) -> dict[str, float]:
    return {
        key: rate for key, rate in text_config.to_dict().items() if _NOISE.match(key) and type(rate) in (int, float)
    }


def describe_model(loaded: Any) -> ModelFiles:
    """`loaded` is verl's `HFModelConfig`."""
    hf_config, text_config = loaded.hf_config, loaded.hf_config.get_text_config()
    stop_ids = stop_ids_of(loaded.tokenizer, loaded.generation_config)
    summary = ModelSummary(
        vocab_size=text_config.vocab_size,
        stop_ids=[token for token in stop_ids if token < text_config.vocab_size],
        logit_free_blocker=_logit_free_blocker(hf_config),
        layers=getattr(text_config, "num_hidden_layers", 0),
        experts=max(getattr(text_config, name, 0) or 0 for name in _EXPERT_COUNTS),
    )
    return ModelFiles(
        summary,
        loaded.tokenizer,
        loaded.processor,
        _context_length(text_config),
        text_config,
        hf_config,
        loaded.local_path,
        loaded.trust_remote_code,
        _listed_stops(loaded.generation_config),
    )


def _context_length(text_config: Any) -> int | None:
    length = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


class _BodyOutput:
    """Stands for a transformer's output: hidden states, and None for whatever else is asked."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _logit_free_blocker(hf_config: Any) -> str | None:
    """Runs the model's own code around its head, on the meta device, to see whether the head's output is final."""
    try:
        model = build_skeleton(hf_config, trust_remote_code=False)
    except Exception:
        return "its code is not part of transformers"
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its head has a bias, or is not one linear layer"
    marker: dict[str, torch.Tensor] = {}
    head.forward = lambda hidden: marker
    body = getattr(model.base_model, "decoder", model.base_model)
    body.forward = lambda *arguments, **options: _BodyOutput(torch.zeros(1, 1, head.in_features, device="meta"))
    with suppress(Exception):
        if model(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits is marker:
            return None
    return "it changes the logits after the head (a soft cap or a scale)"
