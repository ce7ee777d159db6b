"""Agent state whose growing lists are stored as deltas."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Annotated, Any, NotRequired, Required, Self
from uuid import NAMESPACE_OID, uuid5

from langchain.agents.middleware import AgentState
from langchain_core.messages import AnyMessage, BaseMessage, RemoveMessage, convert_to_messages
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.graph.message import add_messages

from agentkit._errors import history_lost
from agentkit._upstream import PRIVATE, is_a_summary
from agentkit.middlewares.audit import append_writes, bound_of

_FEWEST_UPDATES_PER_SNAPSHOT = 100


class Deltas(DeltaChannel[Any]):
    _has_snapshot = False

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel._has_snapshot = checkpoint is not self.checkpoint()  # which is always "missing"
        return channel

    def replay_writes(self, writes: Sequence[Any]) -> None:
        """LangGraph asks this only of a key that has been written."""
        if not writes and not self._has_snapshot:
            raise history_lost(self.key)
        super().replay_writes(writes)

    @property
    def snapshot_frequency(self) -> int:
        return self._interval(self.get() if self.is_available() else [])

    @snapshot_frequency.setter
    def snapshot_frequency(self, _: int) -> None:
        pass

    def _interval(self, items: list[Any]) -> int:
        """A read replays each update since a snapshot, but any fixed interval is quadratic."""
        if items and isinstance(items[0], BaseMessage) and is_a_summary(items[0]):
            return max(16, len(items) // 6)  # a summary bounds them, so snapshots do not grow
        if len(items) < _FEWEST_UPDATES_PER_SNAPSHOT:
            return _FEWEST_UPDATES_PER_SNAPSHOT // 4
        return max(_FEWEST_UPDATES_PER_SNAPSHOT, len(items) // 3)

    def __eq__(self, other: object) -> bool:
        # A middleware's ordinary declaration of the key still puts it in the agent's output.
        return isinstance(other, BinaryOperatorAggregate) or super().__eq__(other)


class _TrailDeltas(Deltas):
    def _interval(self, items: list[Any]) -> int:
        """Summarizing does not shorten the trail, whose replay would then be most of a turn."""
        if bound_of(items):
            return max(8, len(items) // 12)  # with `keep`, its snapshots do not grow either
        capped = min(super()._interval(items), _FEWEST_UPDATES_PER_SNAPSHOT)
        return max(capped, len(items) // 30)


def _add_writes(messages: list[Any], writes: Sequence[Any]) -> list[Any]:
    """`add_messages` for each write in turn. Those that remove nothing can go in as one."""
    lists = [convert_to_messages(_as_list(write)) for write in writes]
    merged: Any = messages
    for removes, group in groupby(lists, lambda w: any(isinstance(m, RemoveMessage) for m in w)):
        for write in group if removes else [list(chain.from_iterable(group))]:
            merged = add_messages(merged, _with_lasting_ids(merged, write))
    return list(merged)


def _as_list(write: Any) -> list[Any]:
    match write:
        # A lone (role, content) pair comes back from storage as a list.
        case ["user" | "human" | "assistant" | "ai" | "system" | "developer", str() | list()]:
            return [write]
    return write if isinstance(write, list) else [write]


def _with_lasting_ids(history: list[Any], new: list[BaseMessage]) -> list[Any]:
    """LangGraph stores bare text with no id, and a random one would differ on every replay."""
    if all(message.id is not None for message in new):
        return new
    history = convert_to_messages(history)
    taken = {message.id for message in history}
    last = history[-1].id if history else None
    for message in new:
        if message.id is None:
            while message.id is None or message.id in taken:
                message.id = str(uuid5(NAMESPACE_OID, ascii([message.id or last, message.text])))
        if message.id not in taken:
            taken.add(last := message.id)
    return new


def _extend(items: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
    return list(chain(items, *writes))


class CompactState(AgentState[Any]):
    """Stores what each step adds to the messages and the audit, and not both lists every time.

    It rests on LangGraph's `DeltaChannel`, which is in beta. A checkpoint is rebuilt from those
    before it, so delete a thread whole and never prune it: one that has lost its history raises
    `AgentConfigError`. Subclass it to add keys of your own.

    Example:
        ```python
        create_agent(model, tools, state_schema=CompactState, checkpointer=saver)
        ```
    """

    messages: Required[Annotated[list[AnyMessage], Deltas(_add_writes)]]
    audit: NotRequired[Annotated[list[dict[str, Any]], PRIVATE, _TrailDeltas(append_writes)]]
    hook_trace: NotRequired[Annotated[list[dict[str, Any]], PRIVATE, Deltas(_extend)]]
