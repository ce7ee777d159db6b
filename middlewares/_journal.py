"""What middleware may ask of the `Conversation` that started the run."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from langgraph.runtime import ExecutionInfo

from ._steps import Steps

JOURNAL_KEY = "__agentkit_journal"


class Attempt(TypedDict):
    """How far an approved tool got. Ledgers store this shape."""

    status: Literal["started", "finished", "failed", "paused"]
    name: str
    args: dict[str, Any]
    result: NotRequired[Any]
    error: NotRequired[str]


class Journal(Protocol):
    """Found under `JOURNAL_KEY` in `config["configurable"]`; absent from plain LangGraph runs.

    Calls are named by their LangGraph task id, which unlike a tool call id is unique and the same
    on every replay.
    """

    closing: bool
    """The run exists only to close open calls: no tool may start."""

    answered: Collection[str]
    """The questions whose accepted answer is still on its way into the graph."""

    paused: Collection[str]
    """The calls that were waiting for an answer when the run began."""

    under_review: Mapping[str, str]
    """The calls that a person has been asked to approve, and which middleware asked."""

    def reviewer(self, call: ExecutionInfo) -> Steps[str | None]:
        """Who decided on the call."""

    def read_attempt(self, task_id: str) -> Attempt | None: ...

    def start_attempt(self, task_id: str, attempt: Attempt, *, first: bool) -> None:
        """Store the attempt durably, or raise."""

    def end_attempt(self, task_id: str, attempt: Attempt) -> None:
        """Never raises, because the tool's result must still reach the checkpoint."""

    def stop_after_step(self) -> None: ...
