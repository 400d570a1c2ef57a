"""Which chat template the student and each teacher read, and whether they agree on thinking."""

import json
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.chat.thoughts import open_thinking
from verl_opd.chat.turns import prompt_text
from verl_opd.config.changes import is_same_value
from verl_opd.config.guards.conversation_rules import has_given_turns
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.guards.sampler_rules import custom_loop
from verl_opd.config.lookups import SINGLE_TURN, given_column, uses_openenv
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import entries_in_use, setting_of
from verl_opd.config.wording import shown
from verl_opd.data.records import TOOLS_COLUMN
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
        elif not student.chat_template or templates.are_alike(with_tools=_has_tools(config, facts)):
            continue
        elif _was_trained_on_the_students(name, entry.model_path, facts):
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
        self._tokenizer = teacher.tokenizer
        self._teachers: Any = OmegaConf.to_container(entry.chat_template_kwargs or OmegaConf.create(), resolve=True)

    def render(self, chat: Messages, tools: Any = (), with_teachers_options: bool = True) -> list[str | None]:
        """In the student's template, and in the teacher's. None where a template takes no such chat."""
        options = self._teachers if with_teachers_options else {}
        prompt_specs = [
            TeacherPromptSpec(has_teacher_template=is_teachers, chat_template_kwargs=options)
            for is_teachers in (False, True)
        ]
        texts: list[str | None] = [None, None]
        for side, prompt_spec in enumerate(prompt_specs):
            with suppress(Exception):
                texts[side] = prompt_text(prompt_spec.template(self._tokenizer, self._students), chat, tools)
        return texts

    def are_alike(self, with_tools: bool) -> bool:
        tried = [*_TRIED, (_QUESTION, [_TOOL])] if with_tools else _TRIED
        return all(len(set(self.render(chat, tools))) == 1 for chat, tools in tried)

    def write_later_turns_alike(self) -> bool:
        return len({str(text).partition(_ANSWER)[2] for text in self.render(_DIALOGUE)}) == 1


def _has_turns(config: DictConfig, facts: Facts) -> bool:
    rollout = config.actor_rollout_ref.rollout
    is_named_by_rows = any("agent_name" in table.column_names for table in facts.tables.values())
    is_a_loop = rollout.agent.default_agent_loop != SINGLE_TURN
    is_episode = uses_openenv(config) or rollout.multi_turn.enable or is_a_loop or is_named_by_rows
    return bool(is_episode or has_given_turns(config, facts, given_column(config)))


def _has_tools(config: DictConfig, facts: Facts) -> bool:
    return any(TOOLS_COLUMN in table.column_names for table in facts.tables.values()) or _has_turns(config, facts)


def _was_trained_on_the_students(name: str, model_path: str, facts: Facts) -> bool:
    stored = facts.origin.config if facts.origin else {}
    summary = (((stored.get("verl_opd") or {}).get("facts") or {}).get("teachers") or {}).get(name)
    if not summary or "reads_own_template" in summary or summary.get("by_bytes"):
        return False
    entry = stored["distillation"]["teacher_models"][name]
    return entry.get("chat_template") != "own" and is_same_value(entry["model_path"], model_path)


def _why_not_the_teachers(config: DictConfig, facts: Facts, templates: _Templates) -> str | None:
    hides_images = facts.student and facts.student.processor and len(facts.tables) < len(facts.datasets)
    if facts.has_media(config) or hides_images:
        return "its own could not carry the data's images"
    if loop := custom_loop(config, facts):
        return f"your agent loop ({loop}) may make prompts of its own"
    if _has_turns(config, facts) and not templates.write_later_turns_alike():
        return "later turns are in the student's, and its own writes them otherwise"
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
