"""A file for `function_tool_path`: a tool, and a parser by which a random model calls it in every turn."""

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


@ToolParser.register("always")
class AlwaysCalling(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        return "", [FunctionCall(name="add", arguments='{"first": 1}')]


@function_tool
def add(first: int) -> str:
    """Adds.

    Args:
        first: A number.
    """
    return f"It is {first + 1}"
