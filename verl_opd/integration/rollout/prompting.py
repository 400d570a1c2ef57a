"""Gives the agent loops a row's prompt in the form that its template takes, with its tools and its first words."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, AgentLoopWorker, register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import prompt_text
from verl_opd.config.lookups import OPENENV_LOOP, SINGLE_TURN, TOOL_LOOP, template_options
from verl_opd.data.given_answers import is_begun, read_prompt, tools_of

_WHOLE_PROMPT = "opd_single_turn"
# verl's logger, since ours would forward a warning to the trainer for each row.
_LOGGER = logging.getLogger(SingleTurnAgentLoop.__module__)


@register(_WHOLE_PROMPT)
class WholePromptLoop(SingleTurnAgentLoop):
    """verl's single turn shows no tools, and always opens a new turn. It makes a loop anew for each row."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        self._tools = tools_of(row)
        return await super().run(sampling_params, **row)

    async def ct_build_initial_tokens(self, messages: list[Any], **media: Any) -> list[int]:
        return await self._prompt_ids(super().ct_build_initial_tokens, messages, media)

    async def apply_chat_template(self, messages: list[Any], **media: Any) -> list[int]:
        """verl 0.9.0 asks here instead."""
        return await self._prompt_ids(super().apply_chat_template, messages, media)

    async def _prompt_ids(
        self, render: Callable[..., Awaitable[list[int]]], messages: list[Any], media: dict[str, Any]
    ) -> list[int]:
        template, prompt = student_template(self), read_prompt(messages)
        if is_begun(prompt):
            return cut_to_fit(template.encode(prompt_text(template, prompt, self._tools)), self)
        return list(await render(template.for_others(prompt), self._tools or None, **media))


def student_template(owner: AgentLoopBase | AgentLoopWorker) -> ChatTemplate:
    return ChatTemplate(owner.tokenizer, template_options(owner.config), owner.processor)


def tool_schemas(worker: AgentLoopWorker) -> list[Any]:
    return [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in worker.tools]


def tools_shown(row: dict[str, Any], configured: list[Any]) -> list[Any]:
    """Those that the student sees, and so its teachers."""
    if row["agent_name"] == SINGLE_TURN:
        return tools_of(row)
    if row["agent_name"] == OPENENV_LOOP:
        return []
    by_name = {schema["function"]["name"]: schema for schema in configured}
    selection = (row.get("extra_info") or {}).get("tool_selection") if row["agent_name"] == TOOL_LOOP else None
    return [by_name[name] for name in selection if name in by_name] if selection else configured


def cut_to_fit(prompt_ids: list[int], loop: AgentLoopBase) -> list[int]:
    """A prompt that no filter has dropped loses its start, as in verl's own loops."""
    limit = loop.rollout_config.prompt_length
    if len(prompt_ids) > limit:
        _LOGGER.warning("A prompt of %d tokens loses its start, to fit prompt_length=%d.", len(prompt_ids), limit)
    return list(prompt_ids[-limit:])


def row_for_its_loop(row: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    prompt = list(row.get("raw_prompt", ()))
    if row["agent_name"] == SINGLE_TURN:
        if is_begun(prompt) or tools_of(row) or template.for_others(read_prompt(prompt)) != prompt:
            return row | {"agent_name": _WHOLE_PROMPT}
    elif any(isinstance(message, dict) and "tool_calls" in message for message in prompt):
        return row | {"raw_prompt": template.for_others(read_prompt(prompt))}  # a file holds their arguments as text
    return row
