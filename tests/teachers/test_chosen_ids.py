"""Asking a server for chosen ids at each token."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

from tests.teachers.test_teacher_server import BIGRAMS, MODEL, PROMPT, RESPONSE, client_of, teacher
from verl_opd.services import service
from verl_opd.teachers.connection import ApiKey
from verl_opd.teachers.decoding import decode_vllm_chosen
from verl_opd.teachers.probe import probe
from verl_opd.teachers.reply import IMPOSSIBLE, TeacherError, checked_chosen

CHOSEN = np.array([[3, 7, 7, -1], [-1, -1, -1, -1], [11, 0, 1, 2]])
RECORDED = Path(__file__).with_name("vllm_replies")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE_SECONDS", 0.001)


def ask(server, prompt=PROMPT, response=RESPONSE, chosen=CHOSEN):
    async def once(client):
        try:
            return await client.score_chosen(prompt, response, chosen)
        finally:
            await client.close()

    return asyncio.run(once(client_of(server)))


def test_each_row_scores_its_own_ids_before_its_token():
    with teacher("vllm latest", misbehave=lambda ids, attempt: None if attempt else "short") as server:
        found = ask(server)
    right = np.take_along_axis(BIGRAMS[[PROMPT[-1], *RESPONSE[:-1]]], CHOSEN, axis=1)
    assert found == pytest.approx(np.where(CHOSEN < 0, IMPOSSIBLE, right)) and len(server.requests) == 2


def test_a_request_grows_with_tokens_times_k():
    rng = np.random.default_rng(0)
    with teacher("vllm latest") as server:
        for tokens, k in ((500, 16), (2000, 16), (2000, 64)):
            ask(server, response=rng.integers(0, 12, tokens), chosen=rng.integers(0, 12, (tokens, k)))
            assert server.request_bytes[-1] < 3 * tokens * (k + 1) + 300


def test_an_id_beyond_the_vocabulary_is_never_sent():
    with teacher("vllm latest") as server, pytest.raises(TeacherError, match="id 12 is outside"):
        ask(server, chosen=CHOSEN + (CHOSEN == 11))
    assert not server.requests


@pytest.mark.parametrize(
    ("kind", "most", "cause"),
    [
        ("vllm pinned", 128, "has no prompt_token_id_logprobs"),
        ("vllm locked", 128, "HTTP 403"),
        ("vllm latest", 9, "greater than max allowed: 9"),
        ("sglang latest", 128, "only one list for all positions"),
    ],
)
def test_the_probe_refuses_a_server_that_cannot(kind, most, cause):
    options = {"model_path": MODEL, "context_length": 8, "topk": 8, "timeout": 60}
    with teacher(kind, max_logprobs=most) as server:
        probe(server.url, ApiKey(), **options)
        with pytest.raises(TeacherError, match=rf"{cause}.*--enable-scale-out --max-logprobs 10; or set support="):
            probe(server.url, ApiKey(), chosen_ids=10, **options)


@pytest.mark.parametrize(
    ("row", "cause"), [([np.nan, -1, 0], "NaN"), ([2.0, -1, 0], "returns logits"), ([-0.1, -0.2, 0], "add up to 1.7")]
)
def test_scores_that_cannot_be_are_refused(row, cause):
    with pytest.raises(TeacherError, match=cause):
        checked_chosen([row], np.array([[4, 5, -1]]))
    assert checked_chosen([[-0.1, -0.1, np.nan]], np.array([[4, 4, -1]]))[0] == pytest.approx([-0.1, -0.1, IMPOSSIBLE])


def test_a_reply_of_vllm_0_32():
    """Beside the request, the file has what transformers gives for the same model."""
    asked = json.loads((RECORDED / "chosen.request.json").read_text())
    ids = np.array(asked["request"]["sampling_params"]["prompt_logprob_token_ids"])
    found = decode_vllm_chosen((RECORDED / "chosen.reply.200.json").read_bytes(), ids)
    assert found == pytest.approx(np.where(ids < 0, IMPOSSIBLE, asked["transformers"]), abs=1e-4)
