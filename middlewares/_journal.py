"""What middleware may ask of the `Conversation` that started the run."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from langgraph.config import get_config
from langgraph.runtime import ExecutionInfo

from ._client_definitions import Definition
from ._steps import Steps

JOURNAL_KEY = "__agentkit_journal"
# In the metadata of a model call that a wrap hook makes for itself.
ASIDE_KEY = "agentkit_aside"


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

    paused_midway: Collection[str]
    """The calls whose tool, in the browser or here, had started and then asked a question."""

    cut_off: Collection[str]
    """The calls that an earlier run left with neither a result nor a question."""

    under_review: Mapping[str, Mapping[str, Any]]
    """The calls that a person has been asked to approve, each with its question as stored."""

    reviews_under_way: set[str]
    """The thread and namespace of each async call that is now inside its approval."""

    client_tools: list[Definition] | None
    """Replaces the thread's client tools at the next model call, once open calls are done."""

    def reviewer(self, call: ExecutionInfo) -> Steps[str | None]:
        """Who decided on the call."""

    def read_attempt(self, task_id: str) -> Attempt | None: ...

    def start_attempt(self, task_id: str, attempt: Attempt, *, first: bool) -> None:
        """Store the attempt durably, or raise."""

    def end_attempt(self, task_id: str, attempt: Attempt) -> None:
        """Never raises, because the tool's result must still reach the checkpoint."""

    def stop_after_step(self) -> None: ...


def current_journal() -> Journal | None:
    journal: Journal | None = get_config()["configurable"].get(JOURNAL_KEY)
    return journal


def mark_model_calls(*, aside: bool) -> None:
    """Tell a `Conversation`'s stream whether this task's next model calls are the answer."""
    if current_journal():
        get_config()["metadata"][ASIDE_KEY] = aside
