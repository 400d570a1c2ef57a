"""The lengths in a config past which a model acts differently: windows, chunks, kernels and RoPE's switches."""

import copy
import re
from collections.abc import Callable
from typing import Any

_LENGTH = re.compile(
    r"(?!.*(layers|pattern|num_|feed_forward|lm_head))"
    r".*(window|chunk|kernel|d_conv|conv1d_width|conv_L_cache|block_size|compress_rate|index_topk"
    r"|floor_scale|original_max_position_embeddings|seq_length)"
)
# With a fixed RoPE these are only limits. Otherwise they may switch it, or be the size of a mask.
_CONTEXTS = {"max_position_embeddings", "n_positions", "max_seq_len"}


def with_lengths_changed(hf_config: Any, change: Callable[[int], int]) -> Any:
    """A copy of the config, or None if no length changes."""
    changed = copy.deepcopy(hf_config)
    settings = vars(changed.get_text_config())
    names = {name for name in settings if _LENGTH.match(name)}
    if not (rope := settings.get("rope_parameters")) or "'dynamic'" in str(rope):
        names |= _CONTEXTS
    new = {name: _changed(value, name in names, change) for name, value in settings.items()}
    if new == settings:
        return None
    settings.update(new)
    return changed


def _changed(value: Any, is_length: bool, change: Callable[[int], int]) -> Any:
    """A length may be given by layer, or by the kind of layer."""
    if type(value) is dict:
        return {key: _changed(each, is_length or bool(_LENGTH.match(str(key))), change) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_changed(each, is_length, change) for each in value)
    return change(value) if is_length and type(value) is int else value
