"""How many tokens an inference engine is started for. vLLM wants cache for that many before it serves any."""

from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT
from verl_opd.config.model_files import ModelFiles
from verl_opd.teachers.probe import RESERVED_TOKENS


def served_context(engine: str, files: ModelFiles) -> int | None:
    """The most that it can be started for. verl's servers know nothing of a RoPE that is stretched further."""
    if engine == TRANSFORMERS_ROLLOUT:
        return files.context_length
    return getattr(files.text_config, "max_position_embeddings", None)


def reserved_tokens(engine: str) -> int:
    """The part of its context that it keeps from a prompt."""
    return RESERVED_TOKENS.get(engine, 1)


def context_for(tokens: int, engine: str, files: ModelFiles) -> int:
    """A `max_model_len` for a prompt and an answer of that many tokens together."""
    wanted = tokens + reserved_tokens(engine)
    return min(wanted, served_context(engine, files) or wanted)
