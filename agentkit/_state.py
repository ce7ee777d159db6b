"""What the pack's state keys are annotated with."""

from typing import Annotated, Any, NotRequired, TypedDict, TypeVar
from weakref import WeakSet

from langchain.agents.middleware.types import OmitFromSchema
from langgraph.channels import UntrackedValue

from agentkit._upstream import LANGCHAIN_APPROVAL_KEY, Graph, Middleware, tool_node

T = TypeVar("T")

OUTPUT_ONLY = OmitFromSchema(output=False)
PRIVATE = OmitFromSchema()


def latest(_: T, new: T) -> T:
    """A reducer under which parallel writes are no error."""
    return new


_gated_first: WeakSet[Any] = WeakSet()


class _Mark(UntrackedValue[bool]):
    layer: Any = None


def approval_schema(layer: Middleware) -> type:
    """A state key that is never written. It is there to be found in the graph's channels."""
    channel = _Mark(bool)
    channel.layer = layer
    mark = NotRequired[Annotated[bool, PRIVATE, channel]]
    return TypedDict("ApprovalState", {_key(layer.name): mark})  # type: ignore[no-any-return,operator]


def approval_layer(agent: Graph, name: str) -> Middleware | None:
    return getattr(agent.channels.get(_key(name)), "layer", None)


def has_approval(agent: Graph, name: str | None) -> bool:
    """Whether it has the `ApprovalMiddleware` of this name, or with none LangChain's own."""
    return (_key(name) if name else LANGCHAIN_APPROVAL_KEY) in agent.channels


def has_any_approval(agent: Graph) -> bool:
    return any(isinstance(channel, _Mark) for channel in agent.channels.values())


def _key(name: str) -> str:
    return f"agentkit_approval[{name}]"


def note_gated_first(agent: Graph) -> None:
    """Its outermost tool wrapper is known to put the gate in place."""
    _gated_first.add(tool_node(agent))


def is_gated_first(agent: Graph) -> bool:
    return tool_node(agent) in _gated_first
