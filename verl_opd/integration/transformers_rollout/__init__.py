"""A rollout backend on plain transformers, for any device. It needs neither vLLM nor flash-attn."""
