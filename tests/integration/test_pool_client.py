"""Replies from verl's pool: retried when they fail, and asked again only when the sampled token is missing."""

import asyncio

import pytest

from tests.integration.test_cpu_backend import make_server
from verl_opd.integration.rollout.pool_replies import SAMPLED_LOG_PROBS
from verl_opd.integration.rollout.server_teachers import PoolClient
from verl_opd.teachers.reply import TeacherError


class Unreliable:
    def __init__(self, folder, *spoilers):
        self.server, self.spoilers, self.requests = make_server(folder), list(spoilers), 0

    async def generate(self, request_id, **request):
        self.requests += 1
        output = await self.server.generate(request_id=request_id, **request)
        if self.spoilers:
            self.spoilers.pop(0)(output.extra_fields)
        return output


def score(server, retries=1):
    reply = asyncio.run(PoolClient(server, "vllm", topk=4, retries=retries).score([5, 6, 7], [8, 9]))
    return reply.top_ids.tolist(), reply.top_log_probs.tolist(), reply.token_log_probs.tolist()


def shorten(fields):
    fields["prompt_logprobs"].pop()


@pytest.mark.parametrize("spoiler", [shorten, lambda fields: fields.pop(SAMPLED_LOG_PROBS)])
def test_a_second_request_gives_the_same_reply(tiny, spoiler):
    sound, spoilt = Unreliable(tiny.teacher), Unreliable(tiny.teacher, spoiler)
    assert score(spoilt) == score(sound) and (sound.requests, spoilt.requests) == (1, 2)


def test_the_retries_end_in_a_named_error(tiny):
    with pytest.raises(TeacherError, match="failed 2 times, last with: 4 scores for 5 tokens"):
        score(Unreliable(tiny.teacher, shorten, shorten))
