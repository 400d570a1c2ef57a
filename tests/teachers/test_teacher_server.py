import asyncio
import pickle
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

from tests.support.teacher_server import serve_teacher
from verl_opd.teachers import connection
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.server import ServerInfo, TeacherClient, probe

MODEL = "org/teacher"
VOCAB_SIZE = 12
KEY = "sk-made-up-for-this-test"
PROMPT, RESPONSE = [4, 5, 6], [7, 0, 11]
BIGRAMS = np.log(np.random.default_rng(0).dirichlet(np.ones(VOCAB_SIZE), size=VOCAB_SIZE))

TRANSIENT_FAULTS = {
    "503": "HTTP 503",
    "429": "HTTP 429",
    "hang_up": "connection failed",
    "stall": "timed out",
    "null": "null, empty or malformed",
    "empty": "has 0 entries",
    "short": r"has \d entries for \d tokens",
    "nan": "NaN",
    "not_json": "not JSON",
}


@pytest.fixture(autouse=True)
def quick_retries_and_no_key(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_BACK_OFF_SECONDS", 0.001)
    monkeypatch.delenv(connection.API_KEY_VARIABLE, raising=False)


@pytest.fixture(params=["vllm", "sglang"])
def kind(request):
    return request.param


def teacher(kind="vllm", model=MODEL, **options):
    return serve_teacher(lambda ids: BIGRAMS[ids], model=model, kind=kind, **options)


def client_of(server, **options):
    defaults = {"vocab_size": VOCAB_SIZE, "topk": 3, "max_concurrency": 4, "timeout": 10, "retries": 2}
    return TeacherClient(server.url, ServerInfo(server.kind, MODEL), **defaults | options)


def score_all(client, responses, prompt=PROMPT):
    async def run():
        try:
            return await asyncio.gather(*(client.score(prompt, response) for response in responses))
        finally:
            await client.close()

    return asyncio.run(run())


def probe_of(url, **options):
    return probe(url, **{"model_path": MODEL, "context_length": 32, "topk": 3, "timeout": 10} | options)


def assert_right(reply, response, topk=3):
    rows = BIGRAMS[[PROMPT[-1], *response[:-1]]]
    np.testing.assert_array_equal(reply.top_ids, np.argsort(-rows)[:, :topk])
    np.testing.assert_allclose(reply.top_log_probs, -np.sort(-rows)[:, :topk], rtol=1e-6)
    np.testing.assert_allclose(reply.token_log_probs, rows[np.arange(len(response)), response], rtol=1e-6)


@pytest.mark.parametrize("topk", [0, 1, 3, VOCAB_SIZE])
def test_scores_are_the_teachers(kind, topk):
    with teacher(kind) as server:
        [reply] = score_all(client_of(server, topk=topk), [np.array(RESPONSE)])
    assert_right(reply, RESPONSE, topk)


def test_a_third_of_the_requests_failing_once_changes_nothing(kind):
    responses = [[first, second] for first in range(len(TRANSIENT_FAULTS)) for second in range(3)]

    def misbehave(ids, attempt):
        return list(TRANSIENT_FAULTS)[ids[-2]] if ids[-1] == 0 and attempt == 0 else None

    with teacher(kind, misbehave=misbehave) as server:
        client = client_of(server, timeout=1.5)
        replies = score_all(client, responses)
    for reply, response in zip(replies, responses, strict=True):
        assert_right(reply, response)
    assert client.retried == len(responses) // 3


@pytest.mark.parametrize(("fault", "cause"), TRANSIENT_FAULTS.items())
def test_lasting_fault_ends_in_an_error_that_names_it(kind, fault, cause):
    with teacher(kind, misbehave=lambda ids, attempt: fault) as server:
        client = client_of(server, timeout=0.1 if fault == "stall" else 10)
        with pytest.raises(TeacherError, match=f"{server.url} failed 3 times in a row: .*{cause}"):
            score_all(client, [RESPONSE])
    assert client.retried == 2


def test_sglang_nan_is_recognized_without_top_k():
    with teacher("sglang", misbehave=lambda ids, attempt: "nan") as server, pytest.raises(TeacherError, match="NaN"):
        score_all(client_of(server, topk=0), [RESPONSE])


def test_bad_request_is_not_retried(kind):
    with teacher(kind, misbehave=lambda ids, attempt: "400") as server, pytest.raises(TeacherError, match="HTTP 400"):
        score_all(client_of(server), [RESPONSE])
    assert len(server.requests) == 1


def test_impossible_token_and_uniform_scores_reach_the_caller(kind):
    with teacher(kind, misbehave=lambda ids, attempt: "minus_9999" if ids[-1] == 8 else "uniform") as server:
        impossible, uniform = score_all(client_of(server), [[7, 8], [7, 9]])
    np.testing.assert_allclose(impossible.token_log_probs, [BIGRAMS[6, 7], -9999], rtol=1e-6)
    np.testing.assert_allclose(uniform.top_log_probs, -np.log(VOCAB_SIZE), rtol=1e-6)


@pytest.mark.parametrize(
    ("prompt", "response", "cause"),
    [([1], [VOCAB_SIZE], "id 12 is outside"), ([-1], [1], "id -1 is outside"), ([], [1], "empty prompt")],
)
def test_bad_ids_are_never_sent(prompt, response, cause):
    with teacher() as server, pytest.raises(TeacherError, match=cause):
        score_all(client_of(server), [response], prompt)
    assert server.requests == []


def test_empty_response_needs_no_request():
    with teacher() as server:
        [reply] = score_all(client_of(server), [[]])
    assert (reply.top_ids.shape, reply.token_log_probs.shape, server.requests) == ((0, 3), (0,), [])


def test_concurrency_is_bounded_and_queueing_is_not_a_time_out():
    with teacher(misbehave=lambda ids, attempt: time.sleep(0.1)) as server:
        client = client_of(server, max_concurrency=2, timeout=1, retries=0)
        replies = score_all(client, [RESPONSE] * 24)
    assert (len(replies), server.peak_in_flight) == (24, 2)


def test_client_in_use_can_be_pickled_and_holds_no_key(monkeypatch):
    monkeypatch.setenv(connection.API_KEY_VARIABLE, KEY + "\n")

    async def pickle_while_open(client):
        await client.score(PROMPT, RESPONSE)
        pickled = pickle.dumps(client)
        await client.close()
        return pickled

    with teacher(api_key=KEY) as server:
        pickled = asyncio.run(pickle_while_open(client_of(server)))
        [reply] = score_all(pickle.loads(pickled), [RESPONSE])
    assert_right(reply, RESPONSE)
    assert KEY.encode() not in pickled


@pytest.mark.parametrize(("key", "remedy"), [("", "--api-key"), (KEY, "--api-key"), (f"{KEY}\n2", "line break")])
def test_wrong_key_is_explained_but_not_shown(monkeypatch, key, remedy):
    monkeypatch.setenv(connection.API_KEY_VARIABLE, key)
    with teacher(api_key="another") as server, pytest.raises(TeacherError, match=remedy) as caught:
        probe_of(server.url)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_redirect_is_not_followed():
    with teacher(misbehave=lambda ids, attempt: "307") as server, pytest.raises(TeacherError, match="final URL"):
        score_all(client_of(server), [RESPONSE])
    assert server.paths == ["/v1/completions"]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_probe_finds_the_kind_of_server(kind, suffix):
    with teacher(kind) as server:
        assert probe_of(server.url + suffix) == ServerInfo(kind, MODEL)


@pytest.mark.parametrize(
    ("served", "root", "model_path"),
    [
        ("alias", MODEL, MODEL),
        ("/models/teacher/", None, MODEL),
        (MODEL, None, "/cache/models--org--teacher/snapshots/0abc"),
        ("alias", "/cache/models--org--teacher/snapshots/0abc", "/weights/teacher"),
    ],
)
def test_probe_recognizes_the_model_under_another_path(kind, served, root, model_path):
    with teacher(kind, model=served, root=root) as server:
        assert probe_of(server.url, model_path=model_path).model == served


def test_probe_refuses_another_model(kind):
    with teacher(kind, model="org/teacher-base") as server, pytest.raises(TeacherError) as caught:
        probe_of(server.url)
    assert "serves org/teacher-base" in str(caught.value)
    assert "--served-model-name org/teacher" in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "flag", "needed"), [("vllm", "--max-model-len", 33), ("sglang", "--context-length", 39)]
)
def test_probe_names_the_context_length_that_is_enough(kind, flag, needed):
    with teacher(kind, max_model_len=needed - 1) as server, pytest.raises(TeacherError, match=f"{flag} {needed}"):
        probe_of(server.url)
    with teacher(kind, max_model_len=needed) as server:
        assert probe_of(server.url).kind == kind


def test_probe_names_the_flag_that_caps_k():
    with teacher(max_logprobs=2) as server, pytest.raises(TeacherError, match="--max-logprobs 3"):
        probe_of(server.url)


def test_real_vllm_refusal_is_reduced_to_its_message():
    body = (Path(__file__).parent / "vllm_replies/err_k_above_max.reply.400.json").read_bytes()
    assert connection._error_text(body).startswith("Requested prompt logprobs of 21, which is greater than max")


def test_probe_names_a_server_that_has_stopped():
    with teacher() as server:
        pass
    with pytest.raises(TeacherError, match=f"{server.url} failed .* connection failed"):
        probe_of(server.url)


def test_probe_works_inside_an_event_loop():
    async def run(url):
        return probe_of(url)

    with teacher() as server:
        assert asyncio.run(run(server.url)).model == MODEL


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://", "http://127.0.0.1:port", f"http://me:{KEY}@127.0.0.1"])
def test_unusable_url_is_refused_without_showing_a_password(url):
    with pytest.raises(TeacherError, match="url") as caught:
        connection.TeacherConnection(url, max_concurrency=1, timeout=1, retries=0)
    assert KEY not in str(caught.value)
