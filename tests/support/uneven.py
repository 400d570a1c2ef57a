"""Work on a batch whose rows have given lengths, for the tests and the benchmark of what padding costs.

Each function makes the inputs, and returns the work as a function.
"""

import pickle
from functools import partial
from types import SimpleNamespace

import torch
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import get_tensordict

from tests.support.batches import fill_table, training_loss
from tests.support.configs import config_with
from tests.support.recorder import Recorder
from tests.support.runs import LOSS
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.symbols import top_symbols
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import as_fields
from verl_opd.integration.driver import whole_batch
from verl_opd.integration.driver.reward_advantages import advantage_fields
from verl_opd.integration.driver.row_fields import row_fields
from verl_opd.integration.driver.scored_batch import ScoredBatch
from verl_opd.integration.worker.report import RankReport
from verl_opd.runs.states import FunctionStates
from verl_opd.training.functions import Functions
from verl_opd.training.host import UpdateInfo

VOCAB, WIDTH, TOPK = 128, 32, 64
TOKEN_LOSS = f"algorithm.token_loss.fn={__file__}:top_k_gap"
WEIGHTS = "algorithm.rollout_correction.rollout_is=token"
TOKENIZER = SimpleNamespace(decode=lambda ids, **_: "a" * len(ids))


def top_k_gap(student_dist, teacher_dist):
    return (student_dist.exp() * (student_dist - teacher_dist)).sum(dim=-1)


def evened(lengths):
    """As many rows and tokens."""
    size, longer = divmod(sum(lengths), len(lengths))
    return [size + (row < longer) for row in range(len(lengths))]


def peak_bytes(work):
    with Recorder() as recorder:
        work()
    return recorder.peak


def rollouts(lengths):
    """As TransferQueue hands them over, in groups of four, and their keys."""
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    sampler, rewards = -torch.rand(tokens, generator=generator), torch.zeros(tokens)
    rewards[torch.tensor(lengths).cumsum(0) - 1] = torch.rand(len(lengths), generator=generator)
    fields = {
        "responses": torch.randint(VOCAB, (tokens,), generator=generator),
        "loss_mask": torch.ones(tokens, dtype=torch.long),
        "response_mask": torch.ones(tokens, dtype=torch.long),
        "rm_scores": rewards,
        "rollout_log_probs": sampler,
        "old_log_probs": sampler + 0.01 * torch.randn(tokens, generator=generator),
    }
    fields = {name: nested(values.split(lengths)) for name, values in fields.items()}
    uids = [f"prompt{row // 4}" for row in range(len(lengths))]
    data = get_tensordict(fields | {"prompts": nested(torch.arange(len(lengths))[:, None]), "uid": uids})
    return data, [f"{uid}_{row % 4}_0" for row, uid in enumerate(uids)]


def metrics_on_driver(lengths):
    """All that the trainer asks of a batch after its update."""
    (data, keys), spec = rollouts(lengths), training_loss(f"data.max_response_length={max(lengths)}").spec
    records = [log_probs[:, None].repeat(1, 3) for log_probs in data["old_log_probs"].unbind()]

    def work():
        batch = ScoredBatch(data, keys, [RankReport(records=dict(zip(keys, records, strict=True)))], spec)
        metrics = batch.sampler_mismatch_metrics() | batch.metrics_by_teacher() | batch.alignment_metrics()
        return metrics, batch.position_kl(), batch.samples("train", 2, TOKENIZER)

    return work


def advantages_on_driver(lengths):
    overrides = "algorithm=opd_grpo", "algorithm.force_on_policy_ratio=false", WEIGHTS
    algorithm, spec = config_with(*overrides).algorithm, training_loss(*overrides).spec
    data, keys = rollouts(lengths)
    return lambda: advantage_fields(data, keys, algorithm, spec, None)


def above_the_batch(entropy, teacher_log_prob, log_prob, reward, group, mask, state):
    state["entropy"] = entropy[mask].quantile(0.8)
    return (entropy > state["entropy"]) * (teacher_log_prob - log_prob) * (1 - reward)[:, None]


def batch_function_on_driver(lengths):
    """From the ranks' pickled reports to the fields that are stored."""
    named = f"algorithm.token_weight.fn={__file__}:above_the_batch", "algorithm.token_weight.scope=batch"
    spec, (data, keys) = training_loss(*named).spec, rollouts(lengths)
    rows = zip(keys, data["old_log_probs"].unbind(), strict=True)
    fields = {key: {"entropy": -x, "teacher_log_prob": 2 * x, "log_prob": 1 * x, "mask": x < 1} for key, x in rows}
    sent, batch = pickle.dumps(RankReport(fields=fields)), KVBatchMeta(keys=keys, tags=[{}] * len(keys))
    call = partial(Functions(FunctionStates(), 0).on_whole_batch, update=UpdateInfo())

    def work():
        data.update(row_fields(data, batch, spec))
        return whole_batch.results(data, keys, pickle.loads(sent).fields, spec, call)

    return work


def loss_in_worker(lengths, *overrides, with_head=True):
    """One micro-batch, from the student's hidden states to their gradient, or else from the head's outputs."""
    loss, (data, keys) = training_loss(f"{LOSS}.topk={TOPK}", *overrides, vocab_size=VOCAB), rollouts(lengths)
    generator, tokens = torch.Generator().manual_seed(1), sum(lengths)
    hidden, teachers = torch.randn(2, tokens, WIDTH, generator=generator)
    weight = torch.randn(VOCAB, WIDTH, generator=generator) / WIDTH**0.5
    scores = top_symbols(LinearHead(teachers, weight), TOPK, data["responses"].values(), loss.spec.vocabulary)
    fields = {name: nested(values.split(lengths)) for name, values in as_fields(scores).items()}
    fields |= {name: data[name] for name in ("prompts", "responses", "loss_mask", "response_mask", "rollout_log_probs")}
    fields["advantages"] = data["rm_scores"]
    fields["input_ids"] = nested([torch.nn.functional.pad(row, (1, 0)) for row in data["responses"].unbind()])
    totals = {"batch_num_tokens": tokens, "global_batch_size": len(lengths), "dp_size": 1}
    data = get_tensordict(fields | {batch_layout.ROW_ID: keys}, totals)
    fill_table(loss, data)
    hidden.requires_grad_()

    def head():
        index = loss.last_index = ResponseIndex(data)
        outputs = loss.at_tokens(LinearHead(hidden, weight), index, torch.arange(tokens))
        return {name: index.to_sequences(outputs.pop(name)) for name in list(outputs)}

    def differentiate(outputs, inputs):
        value, _ = loss(outputs, data)
        return value.detach(), torch.autograd.grad(value, inputs, allow_unused=True)

    if with_head:
        return lambda: differentiate(head(), hidden)
    outputs = head()
    packed = {name: each.values().detach().requires_grad_(each.requires_grad) for name, each in outputs.items()}
    leaves, index = [values for values in packed.values() if values.requires_grad], ResponseIndex(data)
    return lambda: differentiate({name: index.as_sequences(values) for name, values in packed.items()}, leaves)
