import asyncio
import copy

import pytest

from tests.support.runs import SUPPORT
from verl_opd.integration.rollout.teacher_prompts import Groups
from verl_opd.teachers.prompts import TeacherPromptSpec

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
HINT = "Here is a correct answer:\n\nSo.\n\nNow answer the question yourself."


def answers(*rewards):
    return [{"text": "So." if reward == max(rewards) else "No.", "reward": reward} for reward in rewards]


@pytest.mark.parametrize("prompt", [[QUESTION], [SYSTEM, QUESTION]])
def test_the_system_prompt_replaces_the_rows(prompt):
    assert TeacherPromptSpec(system_prompt="Think.").messages({"raw_prompt": prompt}) == [
        SYSTEM | {"content": "Think."},
        QUESTION,
    ]


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (QUESTION, [QUESTION | {"content": f"Why?\n\n{HINT}"}]),
        (QUESTION | {"content": []}, [QUESTION | {"content": [{"type": "text", "text": f"\n\n{HINT}"}]}]),
        (QUESTION | {"role": "tool"}, [QUESTION | {"role": "tool"}, QUESTION | {"content": HINT}]),
    ],
)
def test_successful_sibling_appends_the_best_right_answer(last, ending):
    prompt_spec, row = TeacherPromptSpec(prompt_fn="successful_sibling"), {"raw_prompt": [SYSTEM, last]}
    assert prompt_spec.messages(row, group=answers(1, 2, 0)) == [SYSTEM, *ending]
    assert prompt_spec.messages(row, group=answers(0.5, -1)) is None and prompt_spec.messages(row) is None


@pytest.mark.parametrize(
    "prompt_spec", [TeacherPromptSpec(prompt_fn="successful_sibling"), TeacherPromptSpec(prompt_key="hint")]
)
def test_the_students_first_words_stay_last(prompt_spec):
    begun = {"role": "assistant", "content": "Well,"}
    row = {"raw_prompt": [QUESTION, begun], "hint": f"Why?\n\n{HINT}"}
    assert prompt_spec.messages(row, group=answers(1)) == [QUESTION | {"content": row["hint"]}, begun]


def test_a_function_that_works_in_place_leaves_the_row_alone():
    row = {"raw_prompt": [dict(QUESTION)], "hint": "Hm."}
    before, prompt_spec = copy.deepcopy(row), TeacherPromptSpec(prompt_fn=f"{SUPPORT}/own_prompts.py:with_first_other")
    assert prompt_spec.messages(row, group=answers(1))[0]["content"] == "Why? Hm. So. 2" and row == before


def test_a_group_holds_the_other_answers_in_order_without_those_that_failed():
    groups = Groups()

    async def episode(uid, number):
        row = {"uid": uid, "session_id": number}
        with groups.playing(row):
            await asyncio.sleep(0.01 * (4 - number))
            if number == 1:
                raise ValueError
            return [other["text"] for other in await groups.others(row, {"text": f"{uid}{number}"})]

    async def run():
        return await asyncio.gather(*(episode(uid, n) for uid in "ab" for n in range(4)), return_exceptions=True)

    seen = asyncio.run(run())
    assert (seen[0], seen[2], seen[7]) == (["a2", "a3"], ["a0", "a3"], ["b0", "b2"]) and not groups._answers
