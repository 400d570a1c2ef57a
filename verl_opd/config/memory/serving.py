"""The bytes that an inference engine needs for a model."""

from verl_opd.config.memory.shapes import FP32, Shape

# The transformers rollout scores prompts in batches of about the first, and holds the second in fp32.
SCORED_PER_BATCH, SCORED_AT_ONCE = 4096, 1024  # tokens
_SAMPLER_BYTES = 10 * FP32  # for each logit: its copies, the noise, and the sort of top_p


def batch_on_transformers(
    shape: Shape, size: int, rows: int, prompt: int, total: int, scores: bool = False, is_eager: bool = False
) -> float:
    """Beside the weights. Each row is padded to the longest prompt, and grows to `total` tokens."""
    # One layer's cache is copied as it grows, and repeated for every head.
    cache = total * (shape.cached(size) + 2 * (shape.keys + shape.queries) * size)
    per_pair = shape.heads * (FP32 + size) if is_eager else (1 + size) * (rows > 1)  # one row needs no mask
    prefill = prompt * (shape.passing_through_layer(size) + prompt * per_pair)
    logits = shape.vocab * (_SAMPLER_BYTES + scores * prompt * size)
    scoring = scores * min(prompt, SCORED_AT_ONCE) * shape.vocab * 2 * FP32
    return rows * (cache + max(prefill, logits)) + scoring


def on_each_card(shape: Shape, size: int, width: int, tokens: int) -> tuple[float, float]:
    """In vLLM or SGLang: the weights, and the cache of one sequence. A KV head is not split, but copied."""
    weights = shape.parameters * (1 if shape.is_quantized else size)
    return weights / width, tokens * shape.cached(size) / min(width, shape.key_heads)
