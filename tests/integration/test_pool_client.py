"""Replies from verl's pool: retried when they fail, and asked again only when the sampled token is missing."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.integration.test_transformers_server import make_server
from verl_opd.integration.rollout.pool_client import PoolClient
from verl_opd.integration.rollout.pool_replies import SAMPLED_LOG_PROBS, keep_sampled_tokens_vllm
from verl_opd.teachers.client import Limits
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.trials import PROBE_IDS


class Unreliable:
    def __init__(self, folder, *spoilers):
        self.server, self.spoilers, self.requests = make_server(folder), list(spoilers), 0

    async def generate(self, request_id, **request):
        is_check = request["prompt_ids"] == PROBE_IDS
        self.requests += not is_check
        output = await self.server.generate(request_id=request_id, **request)
        if self.spoilers and not is_check:
            self.spoilers.pop(0)(output.extra_fields)
        return output


def score(server, engine="transformers", topk=4):
    client = PoolClient("it", server, engine, 96, topk, Limits(requests=8, tokens=100, timeout=60, retries=1))
    reply = asyncio.run(client.score([5, 6, 7], [8, 9]))
    return reply.top_ids.tolist(), reply.top_log_probs.tolist(), reply.token_log_probs.tolist()


def shorten(fields):
    fields["prompt_logprobs"].pop()


@pytest.mark.parametrize("spoiler", [shorten, lambda fields: fields.pop(SAMPLED_LOG_PROBS)])
def test_a_second_request_gives_the_same_reply(tiny, spoiler):
    sound, spoilt = Unreliable(tiny.teacher), Unreliable(tiny.teacher, spoiler)
    assert score(spoilt) == score(sound) and (sound.requests, spoilt.requests) == (1, 2)


def test_the_retries_end_in_a_named_error(tiny):
    with pytest.raises(TeacherError, match="failed 2 times in a row: 4 scores for 5 tokens"):
        score(Unreliable(tiny.teacher, shorten, shorten))


class FlatLogprobs(SimpleNamespace):
    def __len__(self):
        return len(self.start_indices)


def test_vllms_flat_lists_become_arrays():
    """Laid out as vLLM 0.24 does it: nothing for the first token, then the actual token and the top k for each."""
    flat = FlatLogprobs(
        start_indices=[0, 0, 3, 6, 9],
        token_ids=[6, 1, 2, 7, 1, 2, 8, 8, 3, 9, 4, 5],
        logprobs=[-9, -1, -2, -9, -1, -2, -0.5, -0.5, -3, -6, -1.5, -2.5],
    )
    utils = SimpleNamespace(extract_prompt_logprobs=lambda *arguments: None)
    keep_sampled_tokens_vllm(utils)

    async def generate(request_id, prompt_ids, sampling_params):
        assert sampling_params["flat_logprobs"] and not sampling_params["detokenize"]
        output = SimpleNamespace(extra_fields={})
        utils.extract_prompt_logprobs(SimpleNamespace(prompt_logprobs=flat), 2, output.extra_fields)
        return output

    reply = score(SimpleNamespace(generate=generate), "vllm", topk=2)
    assert reply == ([[8, 3], [4, 5]], [[-0.5, -3], [-1.5, -2.5]], [-0.5, -6])
