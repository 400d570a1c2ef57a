"""Vocab-parallel and context-parallel losses, on real Megatron parallel state and through verl's own forward step."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.support.batches import VOCAB, DenseBatch, fill_table, training_loss
from tests.support.dense_objectives import OBJECTIVES, dense_loss
from tests.support.ranks import on_two_ranks
from verl_opd.integration.batch.batch_layout import nested

NAMES = (
    "reverse_kl",
    "forward_kl renormalized",
    "mixed_kl with entropy and reference",
    "jsd with rewards",
    "k3",
    "opd_grpo with everything",
)
LAYOUTS = list(itertools.product(["tp", "cp"], ["thd", "bshd", "thd fp8", "bshd widened"]))
FIELDS = ("advantages", "ref_log_prob", "old_log_probs", "rollout_is_weights")
MEGATRON_PADDING = 4  # Megatron pads the vocabulary to a multiple of its own choosing


class LookUpModel(torch.nn.Module):
    """Each input id names a position of the batch, and the output is this rank's share of that position's logits."""

    pre_process = post_process = True

    def __init__(self, table, fp8):
        super().__init__()
        self.table, self.config = table, SimpleNamespace(fp8=fp8)

    def forward(self, input_ids, **_):
        return self.table[input_ids]


def compute_on_rank():
    from megatron.core import parallel_state
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

    from verl_opd.integration.worker.head_access import head_access_for

    results, losses = {}, {name: training_loss(*OBJECTIVES[name], "model_engine=megatron") for name in NAMES}
    for split, layout in LAYOUTS:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            **{"tensor_model_parallel_size" if split == "tp" else "context_parallel_size": 2}
        )
        for name, loss in losses.items():
            batch = DenseBatch.random(len(name))
            data = batch.as_nested(loss.spec, FIELDS)
            fill_table(loss, data)
            logits = batch.as_sequences(batch.student_logits)
            table = torch.nn.functional.pad(logits.values(), (0, MEGATRON_PADDING), value=5.0)
            table = table.chunk(2, dim=1)[dist.get_rank()] if split == "tp" else table
            data["input_ids"] = nested(torch.arange(len(table)).split(logits.offsets().diff().tolist()))
            assign_non_tensor(data, num_micro_batch=1, forced_max_seqlen=24 if "widened" in layout else None)

            # Building the whole engine needs CUDA.
            engine = object.__new__(MegatronEngineWithLMHead)
            engine.engine_config = loss.actor_config.engine
            engine.engine_config.use_remove_padding = layout.startswith("thd")
            engine.model_config = SimpleNamespace(
                hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
                tokenizer=SimpleNamespace(pad_token_id=0),
                mtp=SimpleNamespace(enable=False),
            )
            engine.module = [LookUpModel(table, "e4m3" if "fp8" in layout else None)]
            engine.enable_routing_replay, engine.tf_config = False, None
            access = head_access_for(engine, logit_free=False)
            access.set_flags(data)
            function = access.loss_function(loss)
            finish = partial(engine.postprocess_micro_batch_func, forward_only=False, loss_function=function)
            output, finish = engine.forward_step(iter([data]), engine.module[0], function, finish)
            value, _ = finish(output)
            (gradient,) = torch.autograd.grad(value, batch.student_logits)
            dist.all_reduce(gradient)  # each rank has the gradient of its own columns, or its own tokens
            results[split, layout, name] = value.detach(), gradient
    return results


@pytest.fixture(scope="module")
def results(warm, tmp_path_factory):
    return on_two_ranks(warm, compute_on_rank, tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("split", "layout"), LAYOUTS)
def test_two_ranks_match_plain_torch(results, split, layout, name):
    batch = DenseBatch.random(len(name))
    assert batch.student_logits.shape[-1] == VOCAB and len(set(batch.lengths)) > 2
    expected = dense_loss(name, batch, FIELDS)
    for rank in results:
        torch.testing.assert_close(rank[split, layout, name], expected, atol=1e-5, rtol=0)
