"""Gives the agent loops a row's prompt in the form that its template takes, with its tools and its first words."""

from functools import cached_property
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import prompt_text
from verl_opd.config.lookups import SINGLE_TURN, template_options
from verl_opd.data.given_answers import is_begun, read_prompt, tools_of

_WHOLE_PROMPT = "opd_single_turn"


@register(_WHOLE_PROMPT)
class WholePromptLoop(SingleTurnAgentLoop):
    """verl's single turn shows no tools, and always opens a new turn. It makes a loop anew for each row."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        self._tools = tools_of(row)
        return await super().run(sampling_params, **row)

    async def ct_build_initial_tokens(self, messages: list[Any], **media: Any) -> list[int]:
        template = ChatTemplate(self.tokenizer, template_options(self.config), self.processor)
        prompt = read_prompt(messages)
        if is_begun(prompt):
            return list(self._cap_text_prompt_length(template.encode(prompt_text(template, prompt, self._tools))))
        return list(await super().ct_build_initial_tokens(template.for_others(prompt), self._tools or None, **media))


class Prompting:
    """For verl's agent workers."""

    config: Any
    tokenizer: Any
    processor: Any

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, template_options(self.config), self.processor)

    async def _run_agent_loop(self, sampling_params: Any, trajectory: Any, *, agent_name: str, **row: Any) -> Any:
        prompt = list(row.get("raw_prompt", ()))
        if agent_name == SINGLE_TURN:
            if is_begun(prompt) or tools_of(row) or self.template.for_others(read_prompt(prompt)) != prompt:
                agent_name = _WHOLE_PROMPT
        elif any(isinstance(message, dict) and "tool_calls" in message for message in prompt):
            row["raw_prompt"] = self.template.for_others(read_prompt(prompt))  # a file holds their arguments as text
        return await super()._run_agent_loop(sampling_params, trajectory, agent_name=agent_name, **row)  # type: ignore[misc]
