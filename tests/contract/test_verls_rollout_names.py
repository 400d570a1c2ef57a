"""What the transformers rollout and the engines' contexts rely on in verl, beyond its public classes."""

import pytest

from tests.contract.test_verl_names import verl_file

SOURCE = {
    "workers/engine_workers.py": [
        'await self.rollout.resume(tags=["weights"])',
        'await self.rollout.resume(tags=["kv_cache"])',
        "backend, is_master=(torch.distributed.get_rank() == 0), bucket_size=bucket_size",
    ],
    "checkpoint_engine/base.py": ["backend, bucket_size=bucket_size, **engine_kwargs"],
    "single_controller/ray/base.py": [
        "local_world_size = resource_pool.store[0]",
        "pgs[resource_pool.start_bundle_index // local_world_size]",
    ],
    "workers/rollout/vllm_rollout/vllm_async_server.py": [
        "if self.config.max_model_len > max_position_embeddings:",
        "self.config.max_num_batched_tokens = self.config.max_model_len",
    ],
}


@pytest.mark.parametrize("file", SOURCE)
def test_source(file):
    assert [text for text in SOURCE[file] if text not in verl_file(file).read_text()] == []
