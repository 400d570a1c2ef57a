"""Episodes of several turns and tool calls, for teachers with another tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import CannotCarry, Rendering
from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.alignment_rules import byte_teachers
from verl_opd.config.guards.conversation_rules import has_given_turns, rows_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT, Findings, Refusal
from verl_opd.config.guards.routing_rules import route_values
from verl_opd.config.guards.sampler_rules import KNOWN_LOOPS
from verl_opd.config.lookups import SINGLE_TURN, TOOL_LOOP, given_column, uses_openenv
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import Teacher
from verl_opd.data.records import TOOLS_COLUMN
from verl_opd.objectives.needs import Input
from verl_opd.teachers.alignment.calls import opener_of
from verl_opd.teachers.prompts import Messages, text_before_answer

_ASKED: Messages = [{"role": "user", "content": "Why?"}]
_DIALOGUE: Messages = [*_ASKED, {"role": "assistant", "content": "Because."}, {"role": "user", "content": "And then?"}]
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"first": "one"}}}
_CALLING: Messages = [
    *_ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "It is two."},
]
_PARAMETERS = {
    "type": "object",
    "properties": {"first": {"type": "string", "description": "A number."}},
    "required": [],
}
_TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": _PARAMETERS}}]


def has_turns(config: DictConfig, facts: Facts) -> bool:
    rollout = config.actor_rollout_ref.rollout
    is_a_loop = rollout.agent.default_agent_loop != SINGLE_TURN or facts.has_column("agent_name")
    is_episode = uses_openenv(config) or rollout.multi_turn.enable or is_a_loop
    return bool(is_episode or has_given_turns(config, facts, given_column(config)))


def has_tool_loop(config: DictConfig, facts: Facts) -> bool:
    named = (table["agent_name"] for table in facts.tables.values() if "agent_name" in table.column_names)
    return config.actor_rollout_ref.rollout.agent.default_agent_loop == TOOL_LOOP or any(
        TOOL_LOOP in each for each in named
    )


def has_calls(config: DictConfig, facts: Facts) -> bool:
    """Whether some row is known to have tools, or an answer with a call."""
    return facts.has_column(TOOLS_COLUMN) or has_tool_loop(config, facts) or bool(_rows_with_given_calls(config, facts))


def _rows_with_given_calls(config: DictConfig, facts: Facts) -> set[int]:
    """It reads every training row, so only once, and only if a rule asks."""
    column, table = given_column(config), facts.tables.get("data.train_files")
    if not (column and table and isinstance(table[0].get(column), list)):
        return set()
    if facts.rows_with_given_calls is None:
        rows = enumerate(rows_of(config, facts, "data.train_files", {column}))
        facts.rows_with_given_calls = {number for number, (_, row) in rows if _has_a_call(row[column])}
    return facts.rows_with_given_calls


def _has_a_call(answer: Any) -> bool:
    return isinstance(answer, list) and any(isinstance(turn, dict) and turn.get("tool_calls") for turn in answer)


def _with_own_templates(
    config: DictConfig, facts: Facts
) -> Iterator[tuple[Teacher, ModelFiles, ChatTemplate, ChatTemplate]]:
    """Each teacher by bytes that reads its own, with its files, the student's template and that one."""
    for teacher, files, student in byte_teachers(facts):
        if student.chat_template and teacher.prompt_spec.has_teacher_template and files.chat_template:
            students = student.template(config)
            yield teacher, files, students, teacher.prompt_spec.template(files.tokenizer, students, files.processor)


def call_formats_are_compared(config: DictConfig, facts: Facts) -> Findings:
    for teacher, files, students, template in _with_own_templates(config, facts):
        are_called = has_calls(config, facts)
        if not (are_called or facts.may_hide_columns):
            return
        if not template.dialect.writes_calls_unlike(students.dialect):
            continue
        remedy = f"Set {teacher.setting('chat_template')}=student, or choose another teacher"
        if students.dialect.sample_call and not template.dialect.answer_header:
            files.learn(call_openers=[asdict(opener_of(each)) for each in (students, template)])
        elif not are_called:
            continue
        elif students.dialect.sample_call:
            yield Refusal(
                f"{teacher.named} chooses between a tool call and an answer in a header that the student does not "
                f"write, so it would teach the student never to call. {remedy}."
            )
        else:
            yield Refusal(
                f"The student's chat template has no format for tool calls, so {teacher.named} would teach its own. "
                f"{remedy}."
            )


def calls_are_held_in_shape(config: DictConfig, facts: Facts) -> Findings:
    objective, given = facts.objective, given_answers_of(config, facts.objective)
    are_copied = given and given.nll_coef and given.steps is None
    if config.trainer.val_only or objective.task_rewards or objective.need_of(Input.REFERENCE) or are_copied:
        return
    teachers = [(teacher, files) for teacher, files, _ in facts.teachers_with_files() if teacher.weight]
    if not (any(files.summary.call_openers for _, files in teachers) and has_calls(config, facts)):
        return
    for value in _routes_with_calls(config, facts):
        routed = [(teacher, files) for teacher, files in teachers if value is None or teacher.fits(value)]
        if routed and all(files.summary.call_openers for _, files in routed):
            rows = f" of the rows with {config.distillation.teacher_key}={value}" * (len(routed) < len(teachers))
            yield Refusal(
                f"No teacher{rows} writes tool calls as the student does, so nothing would train their text, and it "
                "can decay. Add rewards with algorithm=opd_grpo, or set "
                f"{routed[0][0].setting('chat_template')}=student."
            )
            return


def _routes_with_calls(config: DictConfig, facts: Facts) -> Sequence[str | None]:
    """The values that choose the teachers of training rows with tools or calls. None stands for any."""
    table = facts.tables.get("data.train_files")
    if table is None or not (values := route_values(table, config, facts.teachers)):
        return [None]
    default_loop = config.actor_rollout_ref.rollout.agent.default_agent_loop  # too slow to look up for each row
    rows = enumerate(rows_of(config, facts, "data.train_files", {"agent_name", TOOLS_COLUMN}))
    with_tools = {
        number
        for number, (_, row) in rows
        if row.get(TOOLS_COLUMN) not in (None, "", "[]", []) or (row.get("agent_name") or default_loop) == TOOL_LOOP
    }
    return sorted({values[number] for number in with_tools | _rows_with_given_calls(config, facts)})


def loops_can_be_followed(config: DictConfig, facts: Facts) -> Findings:
    for teacher, _, _ in byte_teachers(facts):
        if cause := _unknown_loop(teacher, config, facts):
            yield Refusal(
                f"{teacher.named} is compared by bytes, which follows only verl's single turn, its tool loop and "
                f"OpenEnv, but {cause}. Change that, or set {teacher.setting('model_path')} to a model with the "
                "student's tokenizer."
            )


def _unknown_loop(teacher: Teacher, config: DictConfig, facts: Facts) -> str | None:
    agent = config.actor_rollout_ref.rollout.agent
    if agent.default_agent_loop not in KNOWN_LOOPS:
        return f"{ROLLOUT}.agent.default_agent_loop={agent.default_agent_loop}"
    if agent.agent_loop_config_path and has_tool_loop(config, facts):
        return f"{ROLLOUT}.agent.agent_loop_config_path may replace {TOOL_LOOP}"
    for key, table in facts.tables.items():
        if "agent_name" in table.column_names:
            values = route_values(table, config, facts.teachers) or [teacher.key] * len(table)
            for value, loop in zip(values, table["agent_name"], strict=True):
                if teacher.fits(value) and loop and loop not in KNOWN_LOOPS:
                    return f"its rows of {key} have agent_name={loop}"
    return None


def templates_carry_the_turns(config: DictConfig, facts: Facts) -> Findings:
    for teacher, _, students, template in _with_own_templates(config, facts):
        if not has_turns(config, facts):
            return
        for chat, tools in [(_DIALOGUE, []), *[(_CALLING, _TOOLS)] * has_calls(config, facts)]:
            if (fault := _fault(template, students, chat, tools)) and fault != _fault(students, students, chat, tools):
                yield Refusal(
                    f"The run has episodes of several turns, and the chat template of {teacher.model_path} {fault}. "
                    f"Set {teacher.setting('chat_template')}=student, or choose another teacher."
                )
                break


def _fault(template: ChatTemplate, students: ChatTemplate, chat: Messages, tools: list[Any]) -> str | None:
    try:
        Rendering(template, chat, tools).require_whole()
        text_before_answer(template, students, chat, tools, after_turn=1)
    except CannotCarry as error:
        return str(error)
    return None


RULES = (calls_are_held_in_shape, loops_can_be_followed, templates_carry_the_turns)
