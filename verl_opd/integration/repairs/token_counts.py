"""Megatron's `calculate_per_token_loss` divides the gradient by the sum of the token counts that the ranks report."""

from typing import Any


def count_every_token(engine: Any) -> None:
    """Under context parallelism each rank reports its share rounded down. The first ranks here add what is left."""
    from megatron.core.parallel_state import get_context_parallel_rank

    finish, ranks = engine.postprocess_micro_batch_func, engine.engine_config.context_parallel_size

    def finish_with_exact_count(output: Any, data: Any, **options: Any) -> Any:
        loss, *count, results = finish(output, data, **options)
        if not count:
            return loss, results
        return loss, count[0] + (get_context_parallel_rank() < engine._routed_num_tokens(data) % ranks), results

    engine.postprocess_micro_batch_func = finish_with_exact_count
