"""Tries the student's template on the data's own prompts, and refuses those of which it would lose a part."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.thoughts import leading_thought
from verl_opd.chat.turns import CannotCarry, Rendering, prompt_text
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Findings, Note, Refusal, Rewrite
from verl_opd.config.lookups import SINGLE_TURN, TOOL_LOOP, uses_openenv, validates
from verl_opd.data.given_answers import conversation_of, is_begun, read_prompt, tools_of
from verl_opd.data.messages import ROLES, BadConversation, Message
from verl_opd.data.records import TOOLS_COLUMN

FIRST_ROWS = 32
ANOTHER_TEMPLATE = f"Set {MODEL}.custom_chat_template to one that can carry such rows, or remove them"
_ROWS_AT_A_TIME = 256
_CONTINUE = "data.apply_chat_template_kwargs.continue_final_message"


class Novelty:
    """Picks the rows to try: the first ones, and each later one that has something which none before it had."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def picks(self, number: int, messages: Sequence[Message], *more: Hashable) -> bool:
        kinds = [_kind_of(message) for message in messages]
        traits = {*pairwise(["start", *kinds, "end"]), (*kinds[:1], len(kinds) > 2, *more)}
        is_new = not traits <= self._seen
        self._seen |= traits
        return is_new or number < FIRST_ROWS


def _kind_of(message: Message) -> Hashable:
    content, calls = message["content"], len(message.get("tool_calls", ()))
    thought = leading_thought(content) if isinstance(content, str) else None
    state = thought and (thought.answer is None, bool((thought.answer or "").strip()))
    return message["role"], bool(content), min(calls, 2), state, "reasoning_content" in message, "loss" in message


class Faults:
    """Of each kind, the first row's, and how many more there are."""

    def __init__(self) -> None:
        self._by_remedy: dict[str, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_remedy)

    def add(self, text: str, remedy: str) -> None:
        self._by_remedy.setdefault(remedy, [text, 0])[1] += 1

    def refusals(self) -> Iterator[Refusal]:
        for remedy, (text, count) in self._by_remedy.items():
            at_least = "at least " if remedy == ANOTHER_TEMPLATE else ""
            others = f"; {at_least}{count - 1:,} more row(s) cannot be used either" if count > 1 else ""
            yield Refusal(f"{text}{others}. {remedy}.")


def named_row(key: str, number: int, prompt: Sequence[Message]) -> str:
    last = prompt[-1] if len(prompt) else ""
    ending = str(last.get("content") if isinstance(last, dict) else last)[-40:]
    return f"row {number + 1:,} of {key}, whose prompt ends with {ending!r}"


def students_template(config: DictConfig, facts: Facts) -> ChatTemplate | None:
    student = facts.student
    if not (student and student.chat_template):
        return None
    return student.template(config)


def rows_of(
    config: DictConfig, facts: Facts, key: str, columns: set[str], numbers: list[int] | None = None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each row's prompt, and at least these columns. Of a custom data set, only the first rows."""
    dataset, table, prompt_key = facts.datasets[key], facts.tables.get(key), config.data.prompt_key
    if table is None:
        chosen = islice(range(len(dataset)), FIRST_ROWS) if numbers is None else numbers
        yield from ((row.get("raw_prompt", []), row) for row in map(dataset.__getitem__, chosen))
        return
    if not (len(table) and isinstance(table[0].get(prompt_key), list)):
        return  # another rule refuses that
    table = table.select_columns([name for name in table.column_names if name in {prompt_key, *columns}])
    for batch in (table if numbers is None else table.select(numbers)).iter(_ROWS_AT_A_TIME):
        rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
        yield from ((row[prompt_key] or [], row) for row in rows)


def prompts_continue_by_themselves(config: DictConfig, facts: Facts) -> Findings:
    if OmegaConf.select(config, _CONTINUE):
        yield Rewrite(_CONTINUE, False, "each prompt that ends with the assistant's words is continued, and no other")


def prompts_are_rendered_whole(config: DictConfig, facts: Facts) -> Findings:
    if not (template := students_template(config, facts)):
        return
    default_loop = config.actor_rollout_ref.rollout.agent.default_agent_loop
    for key in facts.tables:
        if key == "data.val_files" and (config.data.val_files == config.data.train_files or not validates(config)):
            continue
        faults, novelty, begun = Faults(), Novelty(), 0
        failed = facts.prompt_counts[key].failed if key in facts.prompt_counts else {}
        for number, (raw, row) in enumerate(rows_of(config, facts, key, {TOOLS_COLUMN, "agent_name"})):
            loop = row.get("agent_name") or default_loop
            if not (raw and all(isinstance(message, dict) for message in raw)):
                if number in failed or loop == SINGLE_TURN:
                    faults.add(f"Row {number + 1:,} of {key} has no chat messages", "Correct or remove such rows")
                continue
            try:
                prompt, tools = read_prompt(raw), tools_of(row) if loop == SINGLE_TURN else []
                if loop == SINGLE_TURN and (role := _unknown_role(prompt, facts)):
                    text = f"The conversation in {named_row(key, number, raw)}, has the unknown role {role!r:.40}"
                    faults.add(text, "Rename it, or set a custom_chat_template that names that role")
                elif is_begun(prompt) and (obstacle := _obstacle_to_continuing(config, facts, loop)):
                    text = f"The assistant has the last words in {named_row(key, number, raw)}, and {obstacle}"
                    faults.add(text, "End such prompts with the user's turn")
                elif number in failed and facts.has_media(config):
                    text = f"verl cannot read {named_row(key, number, raw)}, or its media: {failed[number]}"
                    faults.add(text, "Correct or remove such rows. Images and videos need the package qwen-vl-utils")
                elif number in failed:
                    raise CannotCarry(failed[number])
                elif loop == SINGLE_TURN and novelty.picks(number, prompt, bool(tools)):
                    prompt_text(template, prompt, tools)
                    Rendering(template, prompt, tools, is_unfinished=True).require_whole()
                begun += is_begun(prompt) and loop == SINGLE_TURN
            except BadConversation as error:
                remedy = f"Use `verl-opd prepare`, or rename a column {TOOLS_COLUMN} that is for your own code"
                faults.add(f"The conversation in {named_row(key, number, raw)}, {error}", remedy)
            except CannotCarry as error:
                faults.add(f"In {named_row(key, number, raw)}, the student's chat template {error}", ANOTHER_TEMPLATE)
        yield from faults.refusals()
        if begun and not faults:
            yield Note("continues", f"{begun:,} prompts of {key}, which end with the assistant's first words")


def _unknown_role(prompt: list[Message], facts: Facts) -> str | None:
    """Many templates write whatever role they are given, and the model has never read it."""
    template = str(facts.student and facts.student.chat_template)
    roles = (message["role"] for message in prompt if message["role"] not in ROLES)
    return next((role for role in roles if f"'{role}'" not in template and f'"{role}"' not in template), None)


def _obstacle_to_continuing(config: DictConfig, facts: Facts, loop: str) -> str | None:
    if loop == TOOL_LOOP or uses_openenv(config):
        return f"the agent loop {loop} would open another turn after them"
    return "a prompt with images cannot be continued" if loop == SINGLE_TURN and facts.has_media(config) else None


def has_given_turns(config: DictConfig, facts: Facts, column: str | None) -> bool:
    """Whether some given answer has several trained turns."""
    table = facts.tables.get("data.train_files")
    if not (column and table and isinstance(table[0].get(column), list)):
        return False
    for prompt, row in rows_of(config, facts, "data.train_files", {column}):
        with suppress(BadConversation):  # the rules for given answers name the cause
            if len(conversation_of(prompt, row, column).turns) > 1:
                return True
    return False
