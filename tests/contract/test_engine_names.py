"""What the repairs of offloading and of Megatron's token counts rely on, in verl and in torch."""

import inspect

import pytest
from torch.distributed.fsdp import FSDPModule

from tests.contract.test_verl_names import verl_file
from verl_opd.integration.repairs.host_copies import OFFLOADS

SOURCE = {
    "workers/engine/fsdp/transformer_impl.py": [
        "enable_activation_offloading(module, self.engine_config.strategy, enable_gradient_checkpointing)",
    ],
    "workers/engine/megatron/transformer_impl.py": [
        "partial(\n            self.postprocess_micro_batch_func,",
        "local_num_tokens = (self._routed_num_tokens(data) // cp_size).to(torch.int)",
        "return local_sum, local_num_tokens, output",
    ],
}


@pytest.mark.parametrize("file", SOURCE)
def test_source(file):
    assert [text for text in SOURCE[file] if text not in verl_file(file).read_text()] == []


@pytest.mark.parametrize("module", OFFLOADS)
def test_each_engine_imports_its_offloads_by_name(module):
    source = verl_file(module.removeprefix("verl.").replace(".", "/") + ".py").read_text()
    assert [name for name in OFFLOADS[module] if f"\n    {name},\n" not in source] == []


def test_fsdp2_pads_its_shards_inside_apply():
    assert "reset_sharded_param()" in inspect.getsource(FSDPModule._apply)
