"""Look inside a compiled agent and its tools."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

Graph: TypeAlias = Pregel[Any, Any, Any, Any]


def backend_tools(graph: object) -> Mapping[str, BaseTool]:
    node = graph.nodes.get("tools") if isinstance(graph, Pregel) else None
    return getattr(node.bound, "tools_by_name", {}) if node else {}


def arguments_schema(tool: BaseTool) -> Any:
    """The Pydantic model or JSON Schema of the arguments that a model gives the tool."""
    shown, full = tool.tool_call_schema, tool.args_schema
    # Only the full schema has the tool's validators, but it may want injected arguments.
    fields = [set(getattr(schema, "model_fields", ())) for schema in (shown, full)]
    return full if fields[0] and fields[0] == fields[1] else shown
