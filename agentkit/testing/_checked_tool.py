"""A tool that `check_middleware` calls, and the arguments to call it with."""

from collections.abc import Callable
from typing import Any, TypeAlias

from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from agentkit import AgentConfigError
from agentkit._calls.arguments import InvalidArguments, Parameters

_Tool: TypeAlias = BaseTool | Callable[..., Any]
GivenTool: TypeAlias = _Tool | tuple[_Tool, dict[str, Any]]


class CheckedTool:
    def __init__(self, given: GivenTool) -> None:
        function, self._given = given if isinstance(given, tuple) else (given, {})
        self.tool = function if isinstance(function, BaseTool) else tool(function)
        self.name = self.tool.name
        self.runs_sync = getattr(self.tool, "func", True) is not None  # those from MCP do not
        try:
            Parameters(self.tool).check(self.args("apples"))
        except InvalidArguments as error:
            raise AgentConfigError(
                f"check_middleware has no valid arguments for {self.name!r}: {error}. Give them "
                f"with the tool, as in tools=[({self.name}, {{name: value}})]."
            ) from None

    def args(self, text: str) -> Any:
        """Those that were given, and the required rest made up, with `text` for each string."""
        schema = convert_to_openai_tool(self.tool)["function"]["parameters"]
        return _made_up({**schema, "type": "object"}, text) | self._given


def _made_up(schema: Any, text: str) -> Any:
    match schema:
        case {"examples": [value, *_]} | {"enum": [value, *_]} | {"const": value}:
            return value
        case {"type": "object"}:
            parts = schema.get("properties", {})
            return {name: _made_up(parts.get(name), text) for name in schema.get("required", ())}
        case {"type": "array"}:
            return [_made_up(schema.get("items"), text)]
        case {"type": "integer" | "number" | "boolean" as kind}:
            return True if kind == "boolean" else schema.get("minimum", 1)
    return text
