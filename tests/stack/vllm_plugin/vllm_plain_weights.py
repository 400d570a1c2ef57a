"""A vLLM plugin, since only a plugin runs inside the worker processes that vLLM starts."""


def disable_onednn() -> None:
    """Keep linear weights as plain tensors: oneDNN packs them at load time, out of reach of verl's weight sync."""
    from vllm import _custom_ops

    _custom_ops._supports_onednn = False
