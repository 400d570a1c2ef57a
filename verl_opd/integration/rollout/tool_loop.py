"""verl's tool loop, with a record of each turn's calls and their results. verl returns only their tokens."""

import json
from contextlib import suppress
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, register
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop

from verl_opd.teachers.transcripts import Exchange
from verl_opd.training.reports import EXCHANGES

RECORDED_TOOL_LOOP = "opd_tool_agent"


@register(RECORDED_TOOL_LOOP)
class RecordedToolLoop(ToolAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        self._exchanges: list[Exchange] = []
        output = await super().run(sampling_params, **row)
        output.extra_fields[EXCHANGES] = [*self._exchanges, Exchange()]
        return output

    async def _handle_processing_tools_state(self, agent_data: Any) -> Any:
        calls, known = (
            list(map(_as_in_a_message, agent_data.tool_calls[: self.max_parallel_calls])),
            len(agent_data.messages),
        )
        state = await super()._handle_processing_tools_state(agent_data)
        # Each template gets ids in the form that it needs.
        replies = [{"role": each["role"], "content": each["content"]} for each in agent_data.messages[known:]]
        self._exchanges.append(Exchange(calls, replies))
        return state


def _as_in_a_message(call: Any) -> dict[str, Any]:
    """The tool's result tells of arguments that are no JSON object."""
    arguments = None
    with suppress(ValueError):
        arguments = json.loads(call.arguments)
    function = {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"type": "function", "function": function}
