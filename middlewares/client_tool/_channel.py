"""The state channel behind `client_tools`, which stores only definitions that pass the checks."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

from langgraph.channels import LastValue

from ..._errors import AgentConfigError
from ..._upstream import Graph, backend_tools
from ._definitions import Definition, read_definitions


class JustDeclared(list[Definition]):
    """The tools in force during the run that declared some. It is checkpointed as a plain list."""

    def __init__(self, tools: Iterable[Definition] = (), refusal: str | None = None) -> None:
        super().__init__(tools)
        self.refusal = refusal


class ClientToolsChannel(LastValue[Any]):
    """Checks definitions as they are written, which takes no graph step.

    Raising here would break `get_state`, which replays the write. So a refused write leaves the
    old tools in place, and the middleware raises the refusal before the model is called.
    """

    backend_names: Collection[str] = ()

    def copy(self) -> Self:
        return self._share(super().copy())

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return self._share(super().from_checkpoint(checkpoint))

    def _share(self, other: Self) -> Self:
        other.backend_names = self.backend_names
        return other

    def update(self, values: Sequence[Any]) -> bool:
        if not values or values[-1] is None:
            return False
        try:
            self.value = JustDeclared(read_definitions(values[-1], self.backend_names))
        except AgentConfigError as refusal:
            self.value = JustDeclared(self.get() if self.is_available() else (), str(refusal))
        return True


def reserve_backend_names(agent: Graph) -> None:
    """Have the agent refuse a client tool with a backend tool's name before storing it."""
    if isinstance(channel := agent.channels.get("client_tools"), ClientToolsChannel):
        channel.backend_names = frozenset(backend_tools(agent))
