import asyncio
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

from tests.support.clocks import skippable_clock
from tests.support.teacher_server import serve_teacher
from verl_opd.errors import UserError
from verl_opd.services import service
from verl_opd.teachers import connection
from verl_opd.teachers.client import Limits, UrlClient
from verl_opd.teachers.connection import ApiKey
from verl_opd.teachers.probe import ORDINARY_IDS, probe
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.trials import PROBE_IDS

MODEL = "org/teacher"
VOCAB_SIZE = 12
KEY = "sk-made-up-for-this-test"
PROMPT, RESPONSE = [4, 5, 6], [7, 0, 11]
BIGRAMS = np.log(np.random.default_rng(0).dirichlet(np.ones(VOCAB_SIZE), size=VOCAB_SIZE))

TRANSIENT_FAULTS = {
    "503": "HTTP 503",
    "429": "HTTP 429",
    "404": "HTTP 404",
    "hang_up": "connection failed",
    "null": "null, empty or malformed",
    "empty": "has 0 entries",
    "short": r"has \d entries for \d tokens",
    "nan": "NaN",
    "not_json": "not JSON",
}


SERVERS = {
    "vllm locked": "completions",
    "vllm pinned": "tokens",
    "vllm latest": "response_tokens",
    "sglang pinned": "nested",
    "sglang latest": "flat",
}


@pytest.fixture(autouse=True)
def quick_retries_and_no_key(monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.delenv(connection.API_KEY_VARIABLE, raising=False)


@pytest.fixture(params=SERVERS)
def kind(request):
    return request.param


def teacher(kind="vllm pinned", model=MODEL, misbehave=None, table=BIGRAMS, **options):
    """It answers the probe and the checks rightly."""

    def fault(ids, attempt):
        return misbehave(ids, attempt) if misbehave and ids != PROBE_IDS else None

    kind, release = kind.split()
    return serve_teacher(lambda ids: table[ids], model=model, kind=kind, release=release, misbehave=fault, **options)


def client_of(server, topk=3, url=None, key=None, served_model_name=None, **limits):
    url, key = url or server.url, key or ApiKey()
    info = probe_of(url, key, topk=topk, served_model_name=served_model_name)
    server.requests.clear()
    limits = Limits(**{"requests": 4, "tokens": 1000, "timeout": 60, "retries": 2} | limits)
    return UrlClient("it", url, key, info, VOCAB_SIZE, topk, limits)


def score_all(client, responses, prompt=PROMPT):
    async def run():
        try:
            return await asyncio.gather(*(client.score(prompt, response) for response in responses))
        finally:
            await client.close()

    return asyncio.run(run())


def probe_of(url, key=None, **options):
    defaults = {"model_path": MODEL, "context_length": 32, "topk": 3, "timeout": 10}
    return probe(url, key or ApiKey(), **defaults | options)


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
        client = client_of(server)
        replies = score_all(client, responses)
    for reply, response in zip(replies, responses, strict=True):
        assert_right(reply, response)
    assert client.service.retried == len(responses) // 3


@pytest.mark.parametrize(("fault", "cause"), TRANSIENT_FAULTS.items())
def test_lasting_fault_ends_in_an_error_that_names_it(kind, fault, cause):
    with teacher(kind, misbehave=lambda ids, attempt: fault) as server:
        client = client_of(server)
        with pytest.raises(TeacherError, match=f"{server.url} failed 3 times in a row: .*{cause}"):
            score_all(client, [RESPONSE])
    assert client.service.retried == 2


def test_a_stalled_request_is_sent_again_and_a_lasting_stall_is_named(kind, monkeypatch):
    skip = skippable_clock(monkeypatch)

    def misbehave(ids, attempt):
        if attempt == 0 or ids[-1] == 0:
            skip(61)
            return "stall"

    with teacher(kind, misbehave=misbehave) as server:
        once, always = client_of(server), client_of(server)
        assert_right(score_all(once, [RESPONSE])[0], RESPONSE)
        with pytest.raises(TeacherError, match=f"{server.url} failed 3 times in a row: timed out after 60 s"):
            score_all(always, [[7, 0]])
    assert (once.service.retried, always.service.retried) == (1, 2)


def test_sglang_nan_is_recognized_without_top_k():
    with (
        teacher("sglang pinned", misbehave=lambda ids, attempt: "nan") as server,
        pytest.raises(TeacherError, match="NaN"),
    ):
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


@pytest.mark.parametrize(("limits", "peak"), [({"requests": 2}, 2), ({"tokens": 20}, 3), ({"tokens": 1}, 1)])
def test_requests_and_tokens_in_flight_are_bounded(limits, peak):
    def linger(ids, attempt):
        """Until the client has had the time to reach its limit, and to pass it."""
        deadline = time.monotonic() + 30
        while server.peak_in_flight < peak and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)

    with teacher(misbehave=linger) as server:
        replies = score_all(client_of(server, retries=0, **limits), [RESPONSE] * 9)
    assert (len(replies), server.peak_in_flight) == (9, peak)


def test_a_gateway_that_sorts_keys_changes_nothing(kind):
    with teacher(kind, sorts_keys=True) as server:
        assert_right(score_all(client_of(server), [RESPONSE])[0], RESPONSE)


def test_a_huge_reply_is_refused_unread_and_not_asked_for_again():
    with teacher(misbehave=lambda ids, attempt: "huge") as server, pytest.raises(TeacherError, match="more than 4 MiB"):
        score_all(client_of(server), [RESPONSE])
    assert len(server.requests) == 1


def test_an_image_is_a_failure_of_its_sample():
    with teacher() as server, pytest.raises(TeacherError, match=r"an image that the launch did not foresee.*or pool"):
        asyncio.run(client_of(server).score(PROMPT, RESPONSE, image_data=["an image"]))


def test_a_restart_costs_no_retry_and_other_weights_at_the_address_are_not_used():
    async def until_the_cause_is(words):
        while words not in (client.service.status().cause or ""):
            await asyncio.sleep(0.01)

    async def run():
        scoring = asyncio.create_task(client.score(PROMPT, RESPONSE))
        await until_the_cause_is("connection failed")
        with teacher("sglang latest", root="org/other", table=BIGRAMS[::-1], port=server.server_port):
            await until_the_cause_is("it now serves org/other, not org/teacher")
        with teacher("sglang latest", port=server.server_port):
            reply = await scoring
        await client.close()
        return reply

    with teacher("sglang latest") as server:
        client = client_of(server, retries=0)
    assert_right(asyncio.run(asyncio.wait_for(run(), 60)), RESPONSE)


def swap(server, table, root=MODEL):
    server.score_fn, server.root = (lambda ids: table[ids]), root


@pytest.mark.parametrize(
    ("root", "cause"), [("org/other", "serves org/other, not org/teacher"), (MODEL, "other weights under the name")]
)
def test_no_reply_of_a_model_that_is_swapped_in_between_two_requests_is_used(kind, root, cause):
    responses = [[first, 0] for first in range(10)]

    async def run():
        assert_right(await client.score(PROMPT, RESPONSE), RESPONSE)
        swap(server, BIGRAMS[::-1], root)
        scoring = [asyncio.create_task(client.score(PROMPT, response)) for response in responses]
        while not ((status := client.service.status()).is_away and cause in (status.cause or "")):
            await asyncio.sleep(0.01)
        assert not any(each.done() for each in scoring)
        swap(server, BIGRAMS)
        replies = await asyncio.gather(*scoring)
        await client.close()
        return replies

    with teacher(kind) as server:
        client = client_of(server, retries=0)
        replies = asyncio.run(asyncio.wait_for(run(), 60))
    for reply, response in zip(replies, responses, strict=True):
        assert_right(reply, response)


def test_no_reply_to_a_request_that_was_sent_while_another_model_was_known_to_be_there_is_used(kind):
    def score(ids):
        swap(server, BIGRAMS)  # the right one is back before the check of this reply
        return BIGRAMS[::-1][ids]

    async def run():
        server.score_fn, server.root = score, "org/other"
        with pytest.raises(service.Transient):
            await client._watch.check()
        reply = await client.score(PROMPT, RESPONSE)
        await client.close()
        return reply

    with teacher(kind) as server:
        client = client_of(server, retries=0)
        assert_right(asyncio.run(asyncio.wait_for(run(), 60)), RESPONSE)


def test_a_model_that_keeps_coming_and_going_fails_the_sample():
    def score(ids):
        """The other one answers each sample and the check after it."""
        asked.append(ids)
        return (BIGRAMS[::-1] if any(each != PROBE_IDS for each in asked[-2:]) else BIGRAMS)[ids]

    with teacher() as server:
        client, asked, server.score_fn = client_of(server), [], score
        with pytest.raises(TeacherError, match="each time another model was seen"):
            score_all(client, [RESPONSE])


def test_rounding_is_no_swap_and_replies_share_their_checks():
    rng = np.random.default_rng(0)

    def rounded(ids):
        """Twice the noise that bf16 has, and one token far off, as where a router's choice flips."""
        logits = BIGRAMS[ids] + 0.1 * rng.standard_normal((len(ids), VOCAB_SIZE))
        logits[3] = logits[3, ::-1]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    with teacher() as server:
        client = client_of(server, requests=16)
        server.score_fn, server.probes = rounded, 0
        score_all(client, [RESPONSE] * 64)
    assert (len(server.requests), client.service.retried) == (64, 0) and 0 < server.probes < 32


@pytest.mark.parametrize(("vocab_size", "ids"), [(1990, PROBE_IDS), (4000, ORDINARY_IDS)])
def test_the_probe_takes_ordinary_tokens_only_where_the_server_has_them(kind, vocab_size, ids):
    row = np.log(np.random.default_rng(0).dirichlet(np.ones(vocab_size)))
    with teacher(kind, table=np.broadcast_to(row, (vocab_size, vocab_size))) as server:
        info = probe_of(server.url)
    assert info.probe_ids == ids and info.probe_scores == pytest.approx(row[ids[2:]])


def test_a_server_that_allows_too_few_candidates_for_the_probe_still_scores():
    with teacher(max_logprobs=3) as server:
        assert_right(score_all(client_of(server), [RESPONSE])[0], RESPONSE)


def test_each_teacher_gets_its_own_key_alone(monkeypatch):
    for variable, key in ((connection.API_KEY_VARIABLE, "shared"), ("FIRST", KEY + "\n"), ("SECOND", "other")):
        monkeypatch.setenv(variable, key)
    for variable, key in (("FIRST", KEY), ("SECOND", "other")):
        with teacher(api_key=key) as server:
            assert_right(score_all(client_of(server, key=ApiKey(variable, is_required=True)), [RESPONSE])[0], RESPONSE)
        assert server.keys == {f"Bearer {key}"}


def test_a_key_typed_in_place_of_its_variable_is_not_shown():
    with teacher() as server, pytest.raises(UserError, match="api_key_env must be the name of") as caught:
        probe_of(server.url, ApiKey(KEY, is_required=True))
    assert KEY not in str(caught.value) and not server.paths


def test_a_proxy_is_used_except_for_this_machine(monkeypatch):
    with teacher() as proxy, teacher() as near:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert_right(score_all(client_of(proxy, url="http://teacher.invalid:8000"), [RESPONSE])[0], RESPONSE)
        probe_of(near.url)
    assert all(path.startswith("http://teacher.invalid:8000/") for path in proxy.paths) and near.paths
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", f"//me:{KEY}@"))
    with pytest.raises(TeacherError, match=r"through http_proxy; no_proxy=teacher\.invalid") as caught:
        probe_of("http://teacher.invalid:8000")
    assert KEY not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setenv("no_proxy", "other,.invalid")
    assert connection.proxy_for("http://teacher.invalid:8000") is None


def test_a_served_adapter_is_asked_by_name(kind):
    with teacher(kind, table=BIGRAMS[::-1], adapters={"maths": lambda ids: BIGRAMS[ids]}) as server:
        assert_right(score_all(client_of(server, served_model_name="maths"), [RESPONSE])[0], RESPONSE)
        with pytest.raises(TeacherError, match=r"served_model_name is code, but .* serves org/teacher, maths"):
            probe_of(server.url, served_model_name="code")


@pytest.mark.parametrize(("key", "remedy"), [("", "--api-key"), (KEY, "--api-key"), (f"{KEY}\n2", "line break")])
def test_wrong_key_is_explained_but_not_shown(monkeypatch, key, remedy):
    monkeypatch.setenv(connection.API_KEY_VARIABLE, key)
    with teacher(api_key="another") as server, pytest.raises(UserError, match=remedy) as caught:
        probe_of(server.url)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_redirect_is_not_followed():
    with teacher(misbehave=lambda ids, attempt: "307") as server, pytest.raises(TeacherError, match="final URL"):
        score_all(client_of(server), [RESPONSE])
    assert "/moved" not in server.paths


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_probe_finds_the_kind_of_server_and_its_cheapest_route(kind, suffix):
    with teacher(kind) as server:
        info = probe_of(server.url + suffix)
    assert (info.kind, info.route, info.model) == (kind.split()[0], SERVERS[kind], MODEL)


@pytest.mark.parametrize(
    ("served", "root", "model_path"),
    [
        ("alias", MODEL, MODEL),
        ("/mnt/math/global_step_60/actor/huggingface", None, "runs/math/global_step_60/actor/huggingface"),
        ("/models/teacher/", None, MODEL),
        (MODEL, None, "/cache/models--org--teacher/snapshots/0abc"),
        ("alias", "/cache/models--org--teacher/snapshots/0abc", "/weights/teacher"),
    ],
)
def test_probe_recognizes_the_model_under_another_path(kind, served, root, model_path):
    with teacher(kind, model=served, root=root) as server:
        assert probe_of(server.url, model_path=model_path).model == served


@pytest.mark.parametrize(
    ("served", "model_path"),
    [
        ("org/teacher-base", MODEL),
        ("alice/teacher", MODEL),
        ("code/global_step_500/actor/huggingface", "math/global_step_60/actor/huggingface"),
        ("code/global_step_60/actor/huggingface", "math/global_step_60/actor/huggingface"),
        ("math/global_step_500/actor/huggingface", "math/global_step_60/actor/huggingface"),
        ("/runs/code/checkpoint-500", "/runs/math/checkpoint-500"),
        ("/runs/code/final_model/", "/runs/math/final_model"),
        ("huggingface", "math/global_step_60/actor/huggingface"),
    ],
)
def test_probe_refuses_another_model_unless_it_is_named(served, model_path):
    with teacher(model=served) as server:
        with pytest.raises(TeacherError, match=f"serves {served}.* served_model_name={served}"):
            probe_of(server.url, model_path=model_path)
        assert probe_of(server.url, model_path=model_path, served_model_name=served).model == served


def test_another_folder_of_this_machine_is_not_taken_for_the_model_by_its_name(tmp_path):
    served, named = (tmp_path / team / "sft" / "final" for team in "ab")
    for folder in (served, named):
        folder.mkdir(parents=True)
    with teacher(model=str(served)) as server, pytest.raises(TeacherError, match="served_model_name"):
        probe_of(server.url, model_path=str(named))


@pytest.mark.parametrize(
    ("kind", "flag", "needed"), [("vllm pinned", "--max-model-len", 33), ("sglang pinned", "--context-length", 39)]
)
def test_probe_names_the_context_length_that_is_enough(kind, flag, needed):
    with teacher(kind, max_model_len=needed - 1) as server, pytest.raises(TeacherError, match=f"{flag} {needed}"):
        probe_of(server.url)
    with teacher(kind, max_model_len=needed) as server:
        assert probe_of(server.url).most_tokens == 32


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
        connection.TeacherConnection(url, ApiKey())
    assert KEY not in str(caught.value)
