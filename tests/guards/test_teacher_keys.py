"""The keys that say what a teacher reads, and how its server is reached."""

import re
import shlex

import numpy as np
import pytest

from tests.support.runs import ROLLOUT, SUPPORT, TEACHER
from tests.support.teacher_server import serve_teacher
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.teachers.connection import API_KEY_VARIABLE

SIBLING = f"{TEACHER}.prompt_fn=successful_sibling {ROLLOUT}.n=4"
OWN = f"{TEACHER}.prompt_fn={SUPPORT}/own_prompts.py"
SECOND = "+distillation.teacher_models.second"
REFUSED = {
    f"{TEACHER}.chat_template=teacher": "must be one of auto, student, own",
    f"{TEACHER}.chat_template_kwargs=false": "must be a group of keys",
    f"{TEACHER}.chat_template=own {TEACHER}.model_path={{base_student}}": "has no chat template. Set",
    f"{TEACHER}.prompt_fn=successful_siblings": f"Did you mean {TEACHER}.prompt_fn=successful_sibling?",
    f"{TEACHER}.prompt_fn=successful_sibling": f"needs other answers to the same prompt. Set {ROLLOUT}.n=8",
    f"{SIBLING} data.train_files={{data}}": "without an answer",
    f"{SIBLING} reward.reward_model.enable=true": "Set reward.reward_model.enable_resource_pool=true",
    f"{OWN}:as_txt": "the nearest is as_text",
    f"{OWN}:as_text": "neither None nor a list of {role, content} dicts",
    f"{OWN}:with_first_other {ROLLOUT}.n=2": "(KeyError: 'hint')",
    f"{TEACHER}.system_prompt=w1 {TEACHER}.model_path={{short}} data.max_response_length=6": "it must read 42",
    f"{TEACHER}.served_model_name=a": f"is for a server, but {TEACHER}.url is not set",
    f"{TEACHER}.api_key_env=A": f"is for a server, but {TEACHER}.url is not set",
    "openenv.url=http://127.0.0.1:9 +openenv.headers_from_env.X-Api-Key=UNSET": "X-Api-Key must be the name of an",
    "trainer.max_outage_seconds=0": "Try trainer.max_outage_seconds=600",
}
SAID = {
    f"{TEACHER}.system_prompt=w1": "reads      teacher_model: '<start> system w1 <end> <start> user w",
    f"{TEACHER}.chat_template=own {TEACHER}.model_path={{other_template}}": "teacher_model: 'w1 <start> user w",
    f"{TEACHER}.model_path={{other_template}}": "teacher_model: 'w1 <start> user w",
    f"+{TEACHER}.chat_template_kwargs.enable_thinking=false": "enable_thinking has no effect",
    SIBLING: r"\n\nHere is a correct answer:\n\n[another answer]\n\nNow",
    # The prompt's 32, 3 × 4 tokens around the answers, and 6 × 10 for them.
    f"{OWN}:twice_each_answer {ROLLOUT}.n=4 {TEACHER}.placement=pool": "inference.prompt_length=110",
    f"{OWN}:twice_each_answer {ROLLOUT}.n=16": "the teacher can read 256. Longer ones will count as failures",
    "distillation.teacher_requests.timeout=3600": "trainer.max_outage_seconds=7200: twice the time-out",
}


@pytest.mark.parametrize("mistake", REFUSED)
def test_a_mistake_is_refused_by_name(guard, mistake):
    with pytest.raises(Refused) as refused:
        guard(*mistake.split())
    assert REFUSED[mistake] in str(refused.value)


@pytest.mark.parametrize("overrides", SAID)
def test_the_plan_says(guard, overrides):
    assert SAID[overrides] in guard(*overrides.split()).plan


def test_a_prompt_that_equals_the_students_is_not_shown(guard):
    assert "  reads " not in guard(f"{TEACHER}.chat_template=own").plan


def server_of(model, **options):
    return serve_teacher(lambda ids: np.full((len(ids), 96), -5.0), model=model, **options)


def test_the_plan_names_the_route_and_a_model_that_is_known_by_name_alone(guard, tiny):
    with server_of(tiny.teacher, release="locked") as same, server_of("/else where/teacher") as alike:
        plans = [guard(f"{TEACHER}.url={server.url}").plan for server in (same, alike)]
        (remedy,) = shlex.split(re.search(r"by its name alone.* say so with (.*)\.", plans[1])[1])
        assert "warning" not in guard(f"{TEACHER}.url={alike.url}", remedy).plan
    assert "(vllm, by /v1/completions)" in plans[0] and "warning" not in plans[0]
    assert "(vllm, by /inference/v1/generate)" in plans[1]


@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        (API_KEY_VARIABLE, API_KEY_VARIABLE, ["shared", "shared"]),
        ("null", "OWN", ["shared", "own"]),
        (API_KEY_VARIABLE, "null", ["shared", None]),
    ],
)
def test_which_key_goes_where(guard, tiny, monkeypatch, first, second, keys):
    monkeypatch.setenv(API_KEY_VARIABLE, "shared")
    monkeypatch.setenv("OWN", "own")
    with server_of(tiny.teacher) as one, server_of(tiny.teacher) as other:
        guarded = guard(
            "data.train_files={routed}",
            *f"{TEACHER}.key=a {TEACHER}.url={one.url} {TEACHER}.api_key_env={first}".split(),
            *f"{SECOND}.key=b {SECOND}.url={other.url} {SECOND}.api_key_env={second}".split(),
            f"{SECOND}.model_path={{teacher}}",
        )
    assert [one.keys, other.keys] == [{key and f"Bearer {key}"} for key in keys]
    assert "shared" not in repr(spec_of(guarded.config).teachers)


def test_a_key_that_no_teacher_claims_goes_to_neither_of_two_servers(guard, tiny, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "shared")
    with server_of(tiny.teacher) as one, server_of(tiny.teacher) as other:
        both = f"{TEACHER}.key=a {TEACHER}.url={one.url} {SECOND}.key=b {SECOND}.url={other.url}".split()
        both += ["data.train_files={routed}", f"{SECOND}.model_path={{teacher}}"]
        with pytest.raises(Refused, match="would go to the servers of teacher_model and second") as refused:
            guard(*both)
        assert one.paths == other.paths == []
        guard(*both, re.search(r"such as (\S+);", str(refused.value))[1])
    assert [one.keys, other.keys] == [{"Bearer shared"}, {None}]
