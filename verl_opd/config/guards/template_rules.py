"""Which chat template the student and each teacher read, and whether they agree on thinking."""

import json
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.thoughts import open_thinking
from verl_opd.chat.turns import prompt_text
from verl_opd.config.changes import is_same_value
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.guards.sampler_rules import custom_loop
from verl_opd.config.guards.turn_rules import has_calls, has_turns
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import entries_in_use, setting_of
from verl_opd.config.wording import shown
from verl_opd.teachers.prompts import Messages, TeacherPromptSpec

_QUESTION: Messages = [{"role": "user", "content": "Why?"}]
_ANSWER = "Because."
_DIALOGUE: Messages = [*_QUESTION, {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": "And then?"}]
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}
_TRIED = ((_QUESTION, ()), ([{"role": "system", "content": "Be brief."}, *_QUESTION], ()), (_DIALOGUE, ()))


def student_has_a_template(config: DictConfig, facts: Facts) -> Findings:
    student, template = facts.student, config.actor_rollout_ref.model.custom_chat_template
    if not student:
        return
    lenders = [name for name, files in facts.teacher_files.items() if files.chat_template]
    name = min(lenders, key=lambda name: facts.teacher_files[name].summary.by_bytes, default=None)
    if not (template or student.chat_template):
        if name is None:
            if len(facts.teacher_files) == len(entries_in_use(config)):
                yield Refusal(
                    f"{MODEL}.path has no chat template, and no teacher can lend one. "
                    f"Set {MODEL}.custom_chat_template, or {MODEL}.tokenizer_path to an instruct model."
                )
            return
        lender = facts.teacher_files[name]
        template = _with_lenders_tokens(lender, student)
        if "${" not in template:  # in a config, that would start an interpolation
            facts.borrowed_template = "custom_chat_template", template
        elif not lender.summary.by_bytes:
            facts.borrowed_template = "tokenizer_path", config.distillation.teacher_models[name].model_path
        else:
            yield Refusal(
                f"{MODEL}.path has no chat template, and its teacher's cannot be lent. "
                f"Set {MODEL}.custom_chat_template."
            )
            return
    if template:
        (student.processor or student.tokenizer).chat_template = student.tokenizer.chat_template = template


def _with_lenders_tokens(lender: ModelFiles, student: ModelFiles) -> str:
    """A template's `eos_token` and the like are those of whichever tokenizer renders it."""
    template, students = str(lender.chat_template), student.tokenizer.special_tokens_map
    lenders = dict.fromkeys(students, "") | lender.tokenizer.special_tokens_map
    differing = {name: token for name, token in lenders.items() if name in template and token != students.get(name)}
    settings = (f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}" for name, token in differing.items())
    # Jinja drops a line break that follows a tag, and the template may begin with one.
    return "".join(f"{setting}\n" for setting in settings) + template


def borrowed_template_is_set(config: DictConfig, facts: Facts) -> Findings:
    if facts.borrowed_template:
        key, value = facts.borrowed_template
        yield Rewrite(f"{MODEL}.{key}", value, "the student has no chat template, so it uses the teacher's")


def teachers_templates_are_compared(config: DictConfig, facts: Facts) -> Findings:
    """Under `chat_template=auto` a teacher reads its own, wherever that differs and the run can give it."""
    if not (student := facts.student):
        return
    for name, teacher_files in facts.teacher_files.items():
        entry, key = config.distillation.teacher_models[name], setting_of(name, "chat_template")
        if teacher_files is student or entry.chat_template != "auto" or not teacher_files.chat_template:
            continue
        templates = _Templates(config, entry, student, teacher_files)
        if teacher_files.summary.by_bytes:
            teacher_files.learn(reads_own_template=True)
        elif not student.chat_template or templates.are_alike(
            with_tools=has_calls(config, facts) or has_turns(config, facts)
        ):
            continue
        elif _was_trained_on_the_students(name, entry.model_path, config, facts):
            yield Caution(
                f"The chat templates differ, and {entry.model_path} reads the student's, as it did for the checkpoint. "
                f"Set {key}=own for its own, or {key}=student to keep that."
            )
            continue
        elif why := _why_not_the_teachers(config, facts, templates):
            yield Caution(f"The chat templates differ, and {entry.model_path} must read the student's, since {why}.")
        else:
            teacher_files.learn(reads_own_template=True)
        yield from _both_think_or_neither(name, entry, templates)


class _Templates:
    def __init__(self, config: DictConfig, entry: DictConfig, student: ModelFiles, teacher: ModelFiles) -> None:
        self._students = student.template(config)
        self._tokenizer, self._processor = teacher.tokenizer, teacher.processor
        self._teachers: Any = OmegaConf.to_container(entry.chat_template_kwargs or OmegaConf.create(), resolve=True)

    def render(self, chat: Messages, tools: Any = (), with_teachers_options: bool = True) -> list[str | None]:
        """In the student's template, and in the teacher's. None where a template takes no such chat."""
        options = self._teachers if with_teachers_options else {}
        texts: list[str | None] = [None, None]
        for side, is_teachers in enumerate((False, True)):
            with suppress(Exception):
                texts[side] = prompt_text(self._template(is_teachers, options), chat, tools)
        return texts

    def _template(self, is_teachers: bool, options: Any) -> ChatTemplate:
        prompt_spec = TeacherPromptSpec(has_teacher_template=is_teachers, chat_template_kwargs=options)
        return prompt_spec.template(self._tokenizer, self._students, self._processor)

    def write_calls_otherwise(self) -> bool:
        return self._template(True, self._teachers).dialect.writes_calls_unlike(self._students.dialect)

    def are_alike(self, with_tools: bool) -> bool:
        tried = [*_TRIED, (_QUESTION, [_TOOL])] if with_tools else _TRIED
        return all(len(set(self.render(chat, tools))) == 1 for chat, tools in tried)

    def write_later_turns_alike(self) -> bool:
        return len({str(text).partition(_ANSWER)[2] for text in self.render(_DIALOGUE)}) == 1


def _was_trained_on_the_students(name: str, model_path: str, config: DictConfig, facts: Facts) -> bool:
    stored = facts.origin.config if facts.origin else {}
    summary = (((stored.get("verl_opd") or {}).get("facts") or {}).get("teachers") or {}).get(name)
    if not summary or summary.get("by_bytes"):
        return False
    # The releases that stored no `image_token_id` could not carry images in a teacher's template.
    had_no_choice = "image_token_id" not in summary and (facts.has_media(config) or facts.may_hide_media)
    entry = stored["distillation"]["teacher_models"][name]
    read_students = "reads_own_template" not in summary or had_no_choice
    return read_students and entry.get("chat_template") != "own" and is_same_value(entry["model_path"], model_path)


def _why_not_the_teachers(config: DictConfig, facts: Facts, templates: _Templates) -> str | None:
    if facts.has_column(config.data.video_key, config.data.audio_key) or facts.may_hide_media:
        return "its own could not carry a video or a sound"
    if loop := custom_loop(config, facts):
        return f"your agent loop ({loop}) may make prompts of its own"
    if has_turns(config, facts) and not templates.write_later_turns_alike():
        return "later turns are in the student's, and its own writes them otherwise"
    if has_calls(config, facts) and templates.write_calls_otherwise():
        return "its own would have it teach another format of tool calls"
    return None


def _both_think_or_neither(name: str, entry: DictConfig, templates: _Templates) -> Findings:
    students, unset = templates.render(_QUESTION, with_teachers_options=False)
    teachers = templates.render(_QUESTION)[1]
    if students is None or teachers is None:  # the rules for prompts name the cause
        return
    thinks = bool(open_thinking(teachers))
    is_the_users_doing = thinks != bool(open_thinking(unset or ""))
    if thinks != bool(open_thinking(students)) and not is_the_users_doing:
        key = setting_of(name, "chat_template")
        yield Refusal(
            f"Only the {'teacher' if thinks else 'student'}'s prompt ends with an open <think>, so {entry.model_path} "
            f"would take thoughts for an answer, or the reverse. Make them agree with "
            f"+{key}_kwargs.enable_thinking={shown(not thinks)} or the like, or set {key}=student. "
            f"If they are meant to differ, set {key}=own."
        )
