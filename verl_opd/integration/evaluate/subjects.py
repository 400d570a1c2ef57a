"""The models that `eval` validates, each with its prompts and the config of its engines."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_opd.chat.turns import prompt_text
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.resume_rules import is_another_students
from verl_opd.config.guards.turn_rules import has_tool_loop
from verl_opd.config.lookups import SINGLE_TURN, agent_loop_of, template_options
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.spec import spec_of
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import as_literal
from verl_opd.data.given_answers import tools_of
from verl_opd.errors import UserError, first_line, printable
from verl_opd.integration.standalone.authors import author_of
from verl_opd.integration.standalone.engines import engine_config, room_of
from verl_opd.models.adapters import CONFIG_FILE
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.resume import Checkpoint, finished_checkpoints
from verl_opd.runs.scores import BASE
from verl_opd.runs.snapshot import Snapshot

Row = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    name: str
    config: DictConfig
    files: ModelFiles  # of the model, or of the one that it was trained from
    stop_ids: list[int]
    rows: list[Row]
    adapter: str | None = None
    teacher: Teacher | None = None
    snapshot: Snapshot | None = None  # of a checkpoint, when it was listed

    @property
    def url(self) -> str | None:
        return self.teacher.url if self.teacher else None

    def has_vanished(self) -> bool:
        return bool(self.snapshot and not self.snapshot.is_current())


def vanished(name: str) -> str:
    return f"{name} is left out, since it was deleted or replaced before it was loaded."


def untrained_student(config: DictConfig, facts: Facts, rows: list[Row], overrides: Sequence[str]) -> Subject:
    assert facts.student
    model = config.actor_rollout_ref.model
    settings = engine_config(config, facts, None, config.actor_rollout_ref.rollout.prompt_length, overrides)
    settings.actor_rollout_ref.model.tokenizer_path = model.tokenizer_path or model.path
    stop_ids = list(spec_of(config).vocabulary.known_stop_ids)
    return Subject(BASE, settings, facts.student, stop_ids, rows, model.lora_adapter_path)


def checkpoints(config: DictConfig, facts: Facts, base: Subject) -> Iterator[Subject | str]:
    """Each one as a subject, or as the reason why it is left out."""
    for checkpoint in sorted(
        finished_checkpoints(CheckpointLedger(config.trainer.default_local_dir)), key=lambda c: c.step
    ):
        try:
            yield _checkpoint(config, facts, base, checkpoint)
        except FileNotFoundError:
            yield vanished(checkpoint.path.name)


def _checkpoint(config: DictConfig, facts: Facts, base: Subject, checkpoint: Checkpoint) -> Subject | str:
    name = checkpoint.path.name
    if is_another_students(config, facts, checkpoint):
        return f"{name} is left out, since it was trained from another actor_rollout_ref.model.path."
    if student := checkpoint.student:
        settings = with_weights(base.config, student)
        return replace(base, name=name, config=settings, adapter=None, snapshot=Snapshot.of(student))
    if adapter := next(checkpoint.actor.glob(f"**/huggingface/adapter/{CONFIG_FILE}"), None):
        return replace(base, name=name, adapter=str(adapter.parent), snapshot=Snapshot.of(adapter.parent))
    if not checkpoint.actor.exists():
        return vanished(name)
    return (
        f"{name} is left out, since it was saved without hf_model. Convert it with verl's model_merger, "
        f"into {checkpoint.actor / 'huggingface'}."
    )


def with_weights(config: DictConfig, folder: Path) -> DictConfig:
    settings = copy.deepcopy(config)
    model = settings.actor_rollout_ref.model
    model.tokenizer_path = model.tokenizer_path or model.path
    model.path, model.hf_config_path = as_literal(str(folder)), None
    return settings


def obstacle_for(config: DictConfig, facts: Facts, chosen: Teacher) -> str | None:
    """Why this teacher cannot answer by itself."""
    summary = facts.teacher_files[chosen.name].summary
    if chosen.url and summary.is_shown_images:
        return "a server takes images only for scoring"
    if summary.call_openers and has_tool_loop(config, facts):
        return "verl's tool loop would look for the student's format in its tool calls"
    return None


def teacher(config: DictConfig, facts: Facts, chosen: Teacher, base: Subject, overrides: Sequence[str]) -> Subject:
    """It answers the rows that are routed to it, and reads them as it does for `verl-opd generate`."""
    files = facts.teacher_files[chosen.name]
    rows = [row for row in base.rows if chosen.fits(row.get(config.distillation.teacher_key))]
    if chosen.placement.is_student and not chosen.prompt_spec.keys_in_use:
        return replace(
            base, name=chosen.name, rows=rows, adapter=None if chosen.is_adapter_off else base.adapter, teacher=chosen
        )
    author = author_of(config, chosen, files, base.files)
    options = template_options(config)
    try:
        rows = [row | {"raw_prompt": author.prompt_spec.messages_without_group(row)} for row in rows]
        tools = (tools_of(row) if agent_loop_of(row, config) == SINGLE_TURN else [] for row in rows)
        texts = (prompt_text(author.template, row["raw_prompt"], shown) for row, shown in zip(rows, tools, strict=True))
        longest = max((len(files.tokenizer.encode(text)) for text in texts), default=0)
    except Exception as error:
        raise UserError(
            f"No prompt for the teacher {chosen.name} can be made from data.val_files ({type(error).__name__}: "
            f"{printable(first_line(error))}). Correct the rows, or "
            f"{chosen.keys_in_use or chosen.setting('chat_template')}."
        ) from error
    room = _prompt_room(config, chosen, files, longest)
    settings = engine_config(config, facts, None if chosen.placement.is_student else chosen, room, overrides)
    if author.prompt_spec.has_teacher_template:
        options.pop("chat_template", None)
    elif not chosen.placement.is_student:
        settings.actor_rollout_ref.model.custom_chat_template = as_literal(str(base.files.chat_template))
    settings.data.apply_chat_template_kwargs = options | chosen.prompt_spec.chat_template_kwargs
    if chosen.placement.is_student:
        adapter = None if chosen.is_adapter_off else base.adapter
        return Subject(chosen.name, settings, files, base.stop_ids, rows, adapter, chosen)
    return Subject(chosen.name, settings, files, author.stop_ids, rows, chosen.adapter_path, chosen)


def _prompt_room(config: DictConfig, chosen: Teacher, files: ModelFiles, longest_text: int) -> int:
    """verl cuts a longer prompt without a word. Images, tools and a first observation come on top of the text."""
    rollout = config.actor_rollout_ref.rollout
    context = (files.summary.most_tokens or files.context_length) if chosen.url else room_of(config, chosen, files)
    wanted = longest_text + int(rollout.prompt_length)
    if context and longest_text + rollout.response_length > context:
        raise UserError(
            f"A prompt of data.val_files and its answer may have {longest_text + rollout.response_length:,} tokens, "
            f"and the teacher {chosen.name} has room for {context:,}. Lower data.max_response_length."
        )
    return min(wanted, context - rollout.response_length) if context else wanted
