"""What the guards say of conversations under the student's template."""

import json
from types import SimpleNamespace

import pytest

from tests.support import templates as own
from tests.support.runs import TEACHER
from tests.support.templates import LANE_STOPS, TOOLS, calling, save_model_with, save_rows, turn
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL, ALL = "actor_rollout_ref.model", "distillation.off_policy.share=1"
ASKED, ANSWERED = turn("user", "Q"), turn("assistant", "The Nile")
PLAIN_ROW = {"prompt": [ASKED], "response": [ANSWERED]}
CALLED = [calling(json.dumps({"a": 1})), turn("tool", "2")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")
    return SimpleNamespace(
        plain=save_model_with(root / "plain", own.PLAIN, 1),
        base=save_model_with(root / "base", own.PLAIN, 1, ("<eos>",)),
        lanes=save_model_with(root / "lanes", own.LANES, 2, LANE_STOPS),
        foreign=save_model_with(root / "foreign", own.PLAIN, 3, words="other words"),
    )


@pytest.fixture
def check(guard, models, tmp_path):
    def run(rows, *overrides, template=None, student=models.plain, teacher=None, **options):
        data = save_rows(tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet", rows)
        if template:
            student = save_model_with(tmp_path / f"student{len(list(tmp_path.iterdir()))}", template, 1)
        paths = (f"{MODEL}.path={student}", f"{TEACHER}.model_path={teacher or student}", f"data.train_files={data}")
        return guard(*paths, "data.max_prompt_length=60", "data.max_response_length=60", *overrides, **options)

    return run


def test_the_plan_shows_a_row_with_its_trained_parts(check, models):
    row = {"prompt": [ASKED], "response": [*CALLED, ANSWERED], "tools": json.dumps(TOOLS)}
    assert (
        "row 1, between ⟦ and ⟧: <start>tools:add<end><start>user<body>Q<end><start>assistant"
        '⟦<lane>call<body>[add {"a": 1}]<ask>⟧<start>tool<body>2<end><start>assistant⟦<lane>final<body>The Nile<done>⟧'
    ) in check([row] * 8, ALL, student=models.lanes).plan


@pytest.mark.parametrize(
    ("template", "row", "overrides", "cause"),
    [
        (own.NO_CALLS, PLAIN_ROW | {"response": [*CALLED, ANSWERED]}, [ALL], "leaves out a tool call"),
        (own.NO_SYSTEM, PLAIN_ROW | {"response": [turn("system", "S"), ASKED, ANSWERED]}, [ALL], "the system prompt"),
        (own.NO_SYSTEM, PLAIN_ROW | {"prompt": [turn("system", "S"), ASKED]}, [], "leaves out the system prompt"),
        (own.NO_TOOLS, PLAIN_ROW | {"tools": json.dumps(TOOLS)}, [], "leaves out the tools"),
        (
            "{{ raise_exception('No Z') if 'Z' in messages[0].content }}" + own.PLAIN,
            {"prompt": [turn("user", "Z")]},
            [],
            "No Z",
        ),
        (None, PLAIN_ROW | {"prompt": [turn("narrator", "x"), ASKED]}, [], "unknown role 'narrator'"),
        (None, PLAIN_ROW | {"prompt": [{"from": "human", "value": "Q"}]}, [ALL], 'no message with a "role"'),
        (None, PLAIN_ROW | {"response_stopped": "false"}, [ALL], "must be true, false or null"),
        (None, PLAIN_ROW | {"tools": "hammer"}, [], "tools that cannot be read"),
        (None, PLAIN_ROW | {"response": [turn("narrator", "x"), ANSWERED]}, [ALL], "unknown role 'narrator'"),
        (None, PLAIN_ROW | {"response": [turn("tool", "2"), ANSWERED]}, [ALL], "tool result without its call"),
        (None, PLAIN_ROW | {"response": [ANSWERED | {"weight": 0}]}, [ALL], "no turn of the assistant that is trained"),
    ],
)
def test_a_late_row_that_cannot_be_carried_is_refused_with_its_number(check, template, row, overrides, cause):
    with pytest.raises(Refused, match=f"row 100 of data.train_files.*{cause}"):
        check([PLAIN_ROW] * 99 + [row], *overrides, template=template)


def test_a_late_row_that_is_cut_within_its_thought_is_tried(check):
    closed, cut = (
        {"prompt": [ASKED], "response": text, "response_stopped": False} for text in ("<think>a</think>b", "<think>a")
    )
    with pytest.raises(Refused, match=r"row 100 of data.train_files.*is set not to think"):
        check([closed] * 99 + [cut], ALL, template=own.CLOSED)


def test_dropped_thoughts_are_counted(check):
    thinker = ANSWERED | {"reasoning_content": "Hm"}
    rows = [PLAIN_ROW | {"response": [thinker, ASKED, thinker]}] * 3 + [PLAIN_ROW] * 5
    plan = check(rows, ALL, template=own.FORGETFUL).plan
    assert "In 3 of 8 rows tried, the student's chat template leaves out thoughts" in plan


def test_the_length_filter_measures_a_conversations_own_prompt_and_a_rows_tools(check):
    many = [TOOLS[0] | {"function": {"name": "x" * 80}}]
    long_ones = [PLAIN_ROW | {"response": [turn("user", "x" * 80), ANSWERED]}] * 2
    rows = [PLAIN_ROW] * 8 + long_ones + [PLAIN_ROW | {"tools": json.dumps(many)}]
    assert "3 of the 11 prompts of data.train_files, which are longer" in check(rows, ALL).plan
    assert "1 of the 11 prompts of data.train_files, which are longer" in check(rows).plan


def test_first_words_are_continued_or_refused_with_the_cause(check):
    rows = [{"prompt": [ASKED, turn("assistant", "The")]}] * 8
    guarded = check(rows, "+data.apply_chat_template_kwargs.continue_final_message=true")
    assert "8 prompts of data.train_files, which end with the assistant's first words" in guarded.plan
    assert guarded.config.data.apply_chat_template_kwargs.continue_final_message is False
    with pytest.raises(Refused, match="the agent loop tool_agent would open another turn"):
        check([row | {"agent_name": "tool_agent"} for row in rows])


@pytest.mark.parametrize(
    ("overrides", "stop"),
    [
        ([], "<end>"),
        ([f"{MODEL}.lora_rank=4"], "<eos>"),
        ([f"{MODEL}.lora_rank=4", f"{MODEL}.tokenizer_path=TEACHER"], "<eos>"),
        ([f"{MODEL}.lora_rank=4", f"{MODEL}.target_modules=[q_proj,lm_head]"], "<end>"),
        ([f"{MODEL}.lora.rank=4", "model_engine=megatron", "actor_rollout_ref.rollout.name=sglang"], "<eos>"),
    ],
)
def test_a_base_student_with_a_frozen_head_ends_with_its_own_stop_token(check, models, overrides, stop):
    overrides = [each.replace("TEACHER", models.plain) for each in overrides]
    options = {"hardware": None, "launching": False} if "model_engine=megatron" in overrides else {}
    guarded = check([PLAIN_ROW] * 8, ALL, *overrides, student=models.base, teacher=models.plain, **options)
    assert f"⟦The Nile{stop}⟧" in guarded.plan and len(spec_of(guarded.config).vocabulary.known_stop_ids) == 2


def test_a_header_is_read_by_its_own_family_alone(check, models):
    plan = check([PLAIN_ROW] * 8, student=models.foreign, teacher=models.lanes).plan
    assert "<start>assistant<lane>final<body>'" in plan
    with pytest.raises(Refused, match=r"begins an answer with '<lane>final<body>', which .* would score as text"):
        check([PLAIN_ROW] * 8, student=models.lanes, teacher=models.foreign)


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (own.NO_TOOLS, PLAIN_ROW | {"tools": json.dumps(TOOLS)}, "the tools"),
        (own.NO_SYSTEM, {"prompt": [turn("system", "S"), ASKED]}, "the system prompt"),
    ],
)
def test_a_teacher_scores_without_a_part_of_the_prompt_only_if_asked_to(check, tmp_path, template, row, lost):
    teacher = save_model_with(tmp_path / "teacher", template, 2)
    with pytest.raises(Refused, match=f"leaves out {lost}.*chat_template=own"):
        check([row] * 8, teacher=teacher)
    assert f"leaves out {lost}" in check([row] * 8, f"{TEACHER}.chat_template=own", teacher=teacher).plan
    assert "leaves out" not in check([row] * 8, f"{TEACHER}.chat_template=student", teacher=teacher).plan


def test_several_given_turns_are_seen_under_any_name_of_the_assistant(check, tmp_path):
    teacher = save_model_with(tmp_path / "teacher", own.WRAPPED, 2)
    rows = [PLAIN_ROW | {"response": [turn("model", "The"), ASKED, turn("model", "Nile")]}] * 8
    assert "must read the student's, since later turns" in check(rows, ALL, teacher=teacher).plan
