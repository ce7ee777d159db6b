"""Look inside a compiled agent."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

Graph: TypeAlias = Pregel[Any, Any, Any, Any]


def backend_tools(graph: object) -> Mapping[str, BaseTool]:
    node = graph.nodes.get("tools") if isinstance(graph, Pregel) else None
    return getattr(node.bound, "tools_by_name", {}) if node else {}
