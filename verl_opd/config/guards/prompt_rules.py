"""Tries each teacher's own prompt on the data, shows it, and learns how long it can be."""

import inspect
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NoReturn

from omegaconf import DictConfig

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import CannotCarry, Rendering, prompt_text
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT, Caution, Findings, Note, Refusal
from verl_opd.config.lookups import SINGLE_TURN, agent_loop_of, has_colocated_reward_model, uses_openenv
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.routing import EVERY_ROW
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import both_ends
from verl_opd.data.given_answers import read_prompt, tools_of
from verl_opd.errors import first_line, nearest
from verl_opd.teachers.images import Sight, UnreadableImage, parts_of
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING, TeacherPromptSpec, text_before_answer

_ROWS_TRIED = 32
_SHOWN_AT_EACH_END = 400  # characters
_MADE_UP_ANSWER = "[another answer]"


class _OnlyTheRewardKnows(KeyError):
    pass


class _MadeUpAnswer(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _OnlyTheRewardKnows(key)


def prompt_functions_can_work(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if not (name := teacher.prompt_spec.prompt_fn):
            continue
        named = f"{teacher.setting('prompt_fn')}={name}"
        try:
            inspect.signature(teacher.prompt_spec.load_prompt_fn())
        except Exception as error:
            yield Refusal(
                f"{named} cannot be loaded ({first_line(error)}). Set it to file.py:function or module:function."
            )
            facts.unloadable_prompt_fns.add(name)
        if has_colocated_reward_model(config):
            yield Refusal(
                f"{named} is called once rewards are known, and a reward model on the student's devices gives them too "
                "late. Set reward.reward_model.enable_resource_pool=true."
            )
        if name == SUCCESSFUL_SIBLING and config.actor_rollout_ref.rollout.n < 2:
            yield Refusal(f"{named} needs other answers to the same prompt. Set {ROLLOUT}.n=8.")


def teacher_prompts_can_be_made(config: DictConfig, facts: Facts) -> Findings:
    for teacher, teacher_files, student in facts.teachers_with_files():
        prompt_spec = teacher.prompt_spec
        files = teacher_files if prompt_spec.has_teacher_template else student
        if (
            not prompt_spec.keys_in_use
            or not student.chat_template
            or prompt_spec.prompt_fn in facts.unloadable_prompt_fns
        ):
            continue
        if not files.chat_template:
            key = teacher.setting("chat_template")
            yield Refusal(f"{key}=own, but {teacher.model_path} has no chat template. Set {key}=student.")
            continue
        yield from _options_have_an_effect(teacher, files)
        is_forced = config.distillation.teacher_models[teacher.name].chat_template == "own"
        if (
            is_forced
            and not teacher.by_bytes
            and (uses_openenv(config) or config.actor_rollout_ref.rollout.multi_turn.enable)
        ):
            yield Caution(f"{teacher.setting('chat_template')}=own covers the prompt; later turns are the student's.")
        try:
            yield from _tried(teacher, teacher_files, student, config, facts)
        except Exception as error:
            group = ", and made-up answers for its group" if prompt_spec.prompt_fn else ""
            undone = (
                f"set {teacher.setting('chat_template')}=student"
                if prompt_spec.has_teacher_template
                else "do not set it"
            )
            yield Refusal(
                f"With a row of the data{group}, no prompt can be made from {teacher.keys_in_use} "
                f"({type(error).__name__}: {first_line(error)}). Correct that, or {undone}."
            )


def _options_have_an_effect(teacher: Teacher, files: ModelFiles) -> Findings:
    key, words = teacher.setting("chat_template_kwargs"), set(re.findall(r"\w+", str(files.chat_template)))
    for option in teacher.prompt_spec.chat_template_kwargs.keys() - words - {"chat_template"}:
        if meant := nearest(option, words, cutoff=0.85):
            yield Refusal(f"{key}.{option} is no option of the chat template. Did you mean {key}.{meant}?")
        else:
            whose = "its own" if teacher.prompt_spec.has_teacher_template else "the student's"
            yield Caution(
                f"{key}.{option} has no effect: the teacher reads {whose} chat template, which never uses it. "
                f"Correct its name, or {teacher.setting('chat_template')}."
            )


def _tried(teacher: Teacher, files: ModelFiles, student: ModelFiles, config: DictConfig, facts: Facts) -> Findings:
    prompt_spec, rollout = teacher.prompt_spec, config.actor_rollout_ref.rollout
    students = student.template(config)
    group = [{"text": _MADE_UP_ANSWER, "reward": float(number == 0)} for number in range(rollout.n - 1)]
    template = prompt_spec.template(files.tokenizer, students, files.processor)
    if students.dialect.answer_header not in ("", template.dialect.answer_header):
        yield Refusal(
            f"The student begins an answer with {students.dialect.answer_header!r}, which {teacher.model_path} would "
            f"score as text, since its chat template has no such header. Choose a teacher of the student's family."
        )
    growth, quoted, first, lost, unreadable = 0, 0, None, None, None
    answers = [_MadeUpAnswer(text=_MADE_UP_ANSWER, reward=reward) for reward in (0.0, 1.0)]
    for row, answer in product(first_rows_of(teacher, config, facts), answers[: 1 + prompt_spec.reads_answer]):
        tools = tools_of(row) if agent_loop_of(row, config) == SINGLE_TURN else []
        try:
            if (messages := prompt_spec.messages(row, group=group, answer=answer)) is None:
                continue
            if parts_of(messages) and not files.processor:
                continue  # the rules for images name the cause
            text = text_before_answer(template, students, messages, tools)
            seen = facts.sight_of(files, config).see(text, messages) if parts_of(messages) else None
        except _OnlyTheRewardKnows:
            quoted = max(quoted, 1)  # room for the answer, or for feedback as long
            continue
        except UnreadableImage as error:  # the run masks such a row
            unreadable = error
            continue
        length = len(seen.ids if seen else prompt_spec.ids(files.tokenizer, template, text))
        growth = max(
            growth, length - _students_length(row, prompt_spec, students, tools, facts.sight_of(student, config))
        )
        quoted = max(quoted, text.count(_MADE_UP_ANSWER))
        others = [message for message in messages if not (prompt_spec.system_prompt and message["role"] == "system")]
        if not uses_openenv(config):  # whose prompts are whole only with their first observation
            lost = lost or _left_out(template, others, tools)
        if not first:
            without_system = text_before_answer(template, students, others, tools)
            first = text, prompt_text(students, read_prompt(row["raw_prompt"]), tools), without_system
    if unreadable and not first:
        raise unreadable
    if lost and prompt_spec.has_teacher_template:
        key = teacher.setting("chat_template")
        text = f"The chat template of {teacher.model_path} {lost}. To show it all, set {key}=student"
        if config.distillation.teacher_models[teacher.name].chat_template == "own":
            yield Caution(f"{text}.")
        else:
            yield Refusal(f"{text}. If it is meant to score without that, set {key}=own.")
    longest = max(rollout.prompt_length, _longest_in_column(prompt_spec, students, facts)) + growth
    facts.teacher_prompt_lengths[teacher.name] = longest, longest + quoted * rollout.response_length
    if first and first[0] != first[1]:
        yield Note("reads", f"{teacher.name}: {both_ends(first[0], _SHOWN_AT_EACH_END)!r}")
    if (
        first
        and prompt_spec.system_prompt
        and not prompt_spec.prompt_fn
        and prompt_spec.system_prompt.strip() not in first[0]
    ):
        key = teacher.setting("system_prompt")
        if first[0] == first[2]:
            yield Refusal(f"The chat template leaves out {key}. Set it to null, and add its text with a prompt_fn.")
        else:
            yield Caution(f"The chat template changes {key}.")


def _students_length(
    row: dict[str, Any], prompt_spec: TeacherPromptSpec, students: ChatTemplate, tools: list[Any], sight: Sight
) -> int:
    """Of the prompt from which the teacher's is made, as far as the run's limits bound it."""
    column = prompt_spec.prompt_key or "raw_prompt"
    messages = TeacherPromptSpec(prompt_spec.prompt_key).messages({column: row[column]}) or []
    text = prompt_text(students, messages, tools)
    return len(sight.see(text, messages).ids if parts_of(messages) else students.encode(text))


def _left_out(template: ChatTemplate, messages: list[dict[str, Any]], tools: list[Any]) -> str | None:
    try:
        Rendering(template, messages, tools, is_unfinished=True).require_whole()
    except CannotCarry as error:
        return str(error)
    return None


def first_rows_of(teacher: Teacher, config: DictConfig, facts: Facts) -> Iterator[dict[str, Any]]:
    """Its training rows, as its `prompt_fn` will get them. Other rules refuse those that are left out."""
    dataset, table = facts.datasets.get("data.train_files", ()), facts.tables.get("data.train_files")
    column = config.distillation.teacher_key
    numbers: Any = range(len(dataset))
    if table is not None and not (len(table) and isinstance(table[0].get(config.data.prompt_key), list)):
        return
    if table is not None and teacher.key != EVERY_ROW and column in table.column_names:
        numbers = (number for number, value in enumerate(table[column]) if teacher.fits(value))
    failed = facts.prompt_counts["data.train_files"].failed if "data.train_files" in facts.prompt_counts else {}
    for row in map(dataset.__getitem__, islice((number for number in numbers if number not in failed), _ROWS_TRIED)):
        prompt = row.get(teacher.prompt_spec.prompt_key or "raw_prompt")
        if teacher.fits(row.get(column)) and prompt and isinstance(prompt, str | list):
            yield row


def _longest_in_column(prompt_spec: TeacherPromptSpec, students: ChatTemplate, facts: Facts) -> int:
    """No filter bounds these, as one does the student's prompts."""
    plain, column = TeacherPromptSpec(prompt_spec.prompt_key), prompt_spec.prompt_key or ""
    prompts = (prompt for table in facts.tables.values() if column in table.column_names for prompt in table[column])
    chats = (plain.messages({column: prompt}) or [] for prompt in prompts if prompt and isinstance(prompt, str | list))
    return max((len(students.encode(prompt_text(students, chat))) for chat in chats), default=0)
