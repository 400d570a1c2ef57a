import base64
import json
import math
from pathlib import Path

import numpy as np
import pytest

from verl_opd.teachers.decoding import decode_sglang, decode_vllm
from verl_opd.teachers.reply import TeacherError, checked_reply

# Recorded from vLLM 0.24.0 serving SmolLM2-135M-Instruct.
RECORDED = Path(__file__).parent / "vllm_replies"


def recorded(name):
    ids = json.loads((RECORDED / f"{name}.request.json").read_text())["body"]["prompt"]
    return json.loads((RECORDED / f"{name}.reply.200.json").read_text()), ids


def parse_vllm_reply(body, prompt, response, topk):
    return decode_vllm(json.dumps(body).encode(), len(prompt), response, topk)


def parse_sglang_reply(body, response, topk, vocab_size):
    return decode_sglang(json.dumps(body).encode(), response, topk, vocab_size)


def parse_vllm(entry, topk=2):
    """A one-token response, id 7, whose entry is given as {id: log-prob}. All ranks tie."""
    items = entry and {str(token): {"logprob": value, "rank": 2} for token, value in entry.items()}
    return parse_vllm_reply({"choices": [{"prompt_logprobs": [None, items]}]}, [1], [7], topk=topk)


def parse_sglang(actual, top, topk=2, vocab_size=10):
    scores = {"input_token_logprobs": [[None, 1, None], actual], "input_top_logprobs": [None, top]}
    return parse_sglang_reply({"meta_info": scores}, [7], topk=topk, vocab_size=vocab_size)


def test_real_vllm_reply_gives_the_top_k_and_the_actual_token():
    body, ids = recorded("k4")
    reply = parse_vllm_reply(body, ids[:1], ids[1:], topk=4)

    # The actual token is outside the top 4, then first, then fourth.
    assert reply.top_ids[:3].tolist() == [[28, 198, 260, 30], [198, 48, 9690, 30], [2, 1, 9690, 2683]]
    np.testing.assert_allclose(reply.top_log_probs[2], [-0.358938, -3.305803, -3.439889, -3.570676], atol=1e-6)
    np.testing.assert_allclose(reply.token_log_probs[:3], [-6.514379, -0.280937, -3.570676], atol=1e-6)
    assert reply.top_ids.shape == reply.top_log_probs.shape == (len(ids) - 1, 4)
    assert (reply.top_ids.dtype, reply.top_log_probs.dtype, reply.token_log_probs.dtype) == ("i4", "f4", "f4")


def test_real_vllm_reply_without_top_k_covers_the_response_only():
    body, ids = recorded("k0")
    reply = parse_vllm_reply(body, ids[:4], ids[4:], topk=0)

    assert reply.top_ids.shape == (len(ids) - 4, 0)
    np.testing.assert_allclose(reply.token_log_probs[:2], [-0.571335, -1.871312], atol=1e-6)


def test_real_vllm_reply_for_shifted_tokens_is_refused():
    body, ids = recorded("k4")
    with pytest.raises(TeacherError, match=r"scores id \d+ at response token \d, where id \d+ was sent"):
        parse_vllm_reply(body, ids[:1], [*ids[2:], 5], topk=4)


def test_a_gateway_may_sort_the_keys_and_the_prompts_positions_are_not_read():
    body, ids = recorded("k4")
    body["choices"][0]["prompt_logprobs"][0] = "anything"
    reply = decode_vllm(json.dumps(body, sort_keys=True, indent=2).encode(), 1, ids[1:], 4)

    assert reply.top_ids[:3].tolist() == [[28, 198, 260, 30], [198, 48, 9690, 30], [2, 1, 9690, 2683]]
    np.testing.assert_allclose(reply.token_log_probs[:3], [-6.514379, -0.280937, -3.570676], atol=1e-6)


def test_actual_token_that_ties_with_the_last_of_the_top_k_is_not_counted_twice():
    assert parse_vllm({7: -2.0, 3: -1.0, 4: -2.0}).top_ids.tolist() == [[3, 4]]
    assert parse_vllm({7: -2.0, 3: -1.0}).top_ids.tolist() == [[3, 7]]


@pytest.mark.parametrize("value", [-9999.0, -math.inf])
def test_impossible_token_is_minus_9999(value):
    assert parse_vllm({7: value, 3: -1.0, 4: -2.0}).token_log_probs.tolist() == [-9999.0]


def test_rounding_above_zero_becomes_zero():
    assert parse_vllm({7: 1e-6, 3: -20.0}).top_log_probs.tolist() == [[0.0, -20.0]]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (None, "null, empty or malformed"),
        ({}, "null, empty or malformed"),
        ({7: None, 3: -1.0}, "NaN"),
        ({7: "-1", 3: -1.0}, "null, empty or malformed"),
        ({7: -1.0, "word": -1.0}, "null, empty or malformed"),
        ({3: -1.0, 4: -2.0}, "scores id 3"),
        ({5: -4.0, 7: -1.0, 3: -2.0}, "log-prob -1, but its own top 2 says at most -4"),
        ({7: -1.0, 2**63: -2.0}, "null, empty or malformed"),
        ({7: -1.0}, "lists 1 tokens"),
        ({7: -3.0, 1: -2.0, 2: -2.0, 3: -2.0}, "lists 4 tokens"),
        ({7: -1.0, -3: -2.0}, "not distinct token ids"),
        ({7: math.nan, 3: -1.0}, "NaN"),
        ({7: 12.5, 3: -1.0}, "--logprobs-mode"),
        ({7: 0.0, 3: 0.0}, "add up to 2"),
        ({7: -0.9, 3: -0.9, 4: -0.9}, "add up to 1.22"),
    ],
)
def test_bad_vllm_entry_is_refused(entry, cause):
    with pytest.raises(TeacherError, match=cause):
        parse_vllm(entry)


@pytest.mark.parametrize("body", [None, [], {}, {"choices": []}, {"choices": [{"prompt_logprobs": None}]}])
def test_reply_without_scores_is_refused(body):
    with pytest.raises(TeacherError, match=r"has no (prompt_logprobs|scores)"):
        parse_vllm_reply(body, [1], [7], topk=2)
    with pytest.raises(TeacherError, match=r"has no (input_token_logprobs|scores)"):
        parse_sglang_reply(body, [7], topk=2, vocab_size=10)


def test_sglang_null_beside_a_real_score_is_an_impossible_token():
    reply = parse_sglang([None, 7, None], [[0.0, 3, None], [None, 4, None]])

    assert reply.token_log_probs.tolist() == [-9999.0]
    assert reply.top_log_probs.tolist() == [[0.0, -9999.0]]


def test_sglang_may_echo_only_the_last_id_as_zero():
    top = [[-1.0, 3, None], [-2.0, 4, None]]
    assert parse_sglang([-3.0, 0, None], top, vocab_size=8).token_log_probs.tolist() == [-3.0]
    with pytest.raises(TeacherError, match="scores id 0"):
        parse_sglang([-3.0, 0, None], top, vocab_size=9)


@pytest.mark.parametrize(
    ("top", "cause"),
    [
        (None, "null, empty or malformed"),
        ([[-1.0, 3, None]], "lists 1 tokens"),
        ([[None, 3, None], [None, 4, None]], "NaN"),
        ([[-1.0, 3, None], [-1.0, 3, None]], "not distinct token ids"),
    ],
)
def test_bad_sglang_entry_is_refused(top, cause):
    with pytest.raises(TeacherError, match=cause):
        parse_sglang([None, 7, None], top)


def by_nested(sampled, top, topk):
    return parse_sglang([sampled, 7, None], [[value, token, None] for token, value in top.items()], topk)


def by_flat(sampled, top, topk):
    arrays = {"idx": np.array(list(top), "<i4"), "val": np.array(list(top.values()), "<f4")}
    scores = {f"input_top_logprobs_{name}_flat_b64": base64.b64encode(arrays[name]).decode() for name in arrays}
    scores |= {"input_top_logprobs_shape": [1, len(top)], "input_token_logprobs": [[None, 1], [sampled, 7]]}
    return parse_sglang_reply({"meta_info": scores}, [7], topk, vocab_size=10)


@pytest.mark.parametrize("parse", [by_nested, by_flat])
@pytest.mark.parametrize(
    ("sampled", "top", "topk", "cause"),
    [
        (0.0, {3: -1.0, 7: -3.0}, 2, "log-prob 0, but its own top 2 says -3"),
        (-5.0, {3: -1.0, 7: -3.0}, 2, "log-prob -5, but its own top 2 says -3"),
        (None, {3: -1.0, 7: -3.0}, 2, "its own top 2 says -3"),
        (0.0, {3: -1.0, 4: -3.0}, 2, "log-prob 0, but its own top 2 says at most -3"),
        (0.0, {3: -3.0}, 0, "its own top 1 says at most -3"),
        (-0.9, {3: -0.9, 4: -0.9}, 2, "add up to 1.22"),
    ],
)
def test_an_sglang_reply_that_contradicts_itself_is_refused(parse, sampled, top, topk, cause):
    with pytest.raises(TeacherError, match=cause):
        parse(sampled, top, topk)


def test_two_passes_may_differ_by_rounding_and_are_then_made_to_agree():
    top = [[7, 3], [3, 4], [3, 4]], [[-0.5, -2.0]] * 3
    reply = checked_reply(*top, [-0.75, -1.75, -4.0], [7, 7, 7], 2, from_two_passes=True)
    assert reply.token_log_probs.tolist() == [-0.5, -2.0, -4.0]
    with pytest.raises(TeacherError, match="response token 1 the log-prob 0, but its own top 2 says at most -2"):
        checked_reply(*top, [0.0, 0.0, -4.0], [7, 7, 7], 2, from_two_passes=True)


@pytest.mark.parametrize("route", ["flat", "nested"])
def test_real_sglang_replies(route):
    """Recorded from SGLang 1.0.1 serving a tiny model of 96 ids, for the prompt 4, 5, 6."""
    reply = decode_sglang((RECORDED.parent / "sglang_replies" / f"{route}.json").read_bytes(), [7, 95, 8], 2, 96)

    assert reply.top_ids.tolist() == [[59, 57], [19, 57], [19, 57]]
    np.testing.assert_allclose(reply.top_log_probs[:, 1], [-2.31798, -1.40120, -2.03363], atol=1e-5)
    np.testing.assert_allclose(reply.token_log_probs, [-6.34682, -8.72824, -7.16922], atol=1e-5)


def parse_flat(**changes):
    arrays = {"idx": np.array([3, 4], "<i4"), "val": np.array([0.0, -np.inf], "<f4")}
    fields = {f"{name}_flat_b64": base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
    fields |= {"shape": [1, 2], "null_prefix": 1} | changes
    scores = {f"input_top_logprobs_{name}": value for name, value in fields.items()}
    scores["input_token_logprobs"] = [[None, 1, None], [None, 7, None]]
    return parse_sglang_reply({"meta_info": scores}, [7], topk=2, vocab_size=10)


def test_sglangs_flat_arrays():
    assert (parse_flat().top_ids.tolist(), parse_flat().top_log_probs.tolist()) == ([[3, 4]], [[0.0, -9999.0]])


@pytest.mark.parametrize(
    "changes", [{"shape": [2, 1]}, {"null_prefix": 0}, {"val_flat_b64_dtype": "float16"}, {"idx_flat_b64": "AAAA"}]
)
def test_flat_arrays_of_another_layout_are_refused(changes):
    with pytest.raises(TeacherError, match="arrays are not those of 1 tokens and the top 2"):
        parse_flat(**changes)
