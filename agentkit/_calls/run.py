"""What middleware may ask of the `Conversation` that started the run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypedDict

from langchain_core.messages import ToolCall
from langgraph.config import get_config
from langgraph.runtime import ExecutionInfo
from langgraph.types import Interrupt

from agentkit._calls.decisions import Decision
from agentkit._steps import Steps

if TYPE_CHECKING:
    from agentkit._calls.call import Call

RUN_KEY = "__agentkit_run"
# In the metadata of a model call that a wrap hook makes for itself.
ASIDE_KEY = "agentkit_aside"


class Attempt(TypedDict):
    """How far an approved tool got. Ledgers store this shape."""

    status: Literal["started", "finished", "failed", "paused", "unknown"]
    name: str
    args: dict[str, Any]
    result: NotRequired[Any]
    error: NotRequired[str]
    safe_to_repeat: NotRequired[bool]
    reviewers: NotRequired[list[str]]
    turn: NotRequired[str | None]


@dataclass
class CallHistory:
    """What is on record for a call. A new call, or one in a plain run, starts with nothing."""

    decisions: list[Decision] = field(default_factory=list)
    attempt: Attempt | None = None
    attempt_key: str | None = None
    """Set for a detached case, whose call has a new task each time that it is delivered."""
    questions: Sequence[Interrupt] = ()
    """Where it last paused."""
    answers: int = 0
    """How many of its questions, of any kind, have been answered."""
    stopped_at: Literal["approval", "midway", "unknown"] | None = None
    """At its own approval; at any other question; or cut off with no question."""
    approval: dict[str, Any] | None = None
    """The question, if it stopped at its own approval."""
    is_waiting: bool = False
    is_expired: bool = False
    has_result: bool = False
    """Whether the browser has answered it."""
    asker_is_gone: bool = False
    model_node: str | None = None
    """Where a `return_direct` call must go for the model to hear that it was refused."""
    is_watched: bool = False
    """Whether the pack's middleware has taken it over from the `Conversation`."""
    obstacle: str | None = None
    """Why the deployed agent cannot run it as decided."""


class Run(Protocol):
    """Found under `RUN_KEY` in `config["configurable"]`; absent from plain LangGraph runs."""

    closing: bool
    """The run exists only to close open calls: no tool may start."""

    page_context: str | None
    """For the model to see in this run. It is never stored."""

    client_tools: list[Any] | None
    """Replaces the thread's client tools at the next model call, once open calls are done."""

    @property
    def delivery_ids(self) -> Collection[str | None]:
        """The calls that bring a review's ending. No model made them."""

    @property
    def user(self) -> str | None: ...

    @property
    def has_ledger(self) -> bool: ...

    def detach(self, call: "Call", question_id: str, question: dict[str, Any], schema: Any) -> bool:
        """Open a review, or join the same call's. Returns whether that is over. It may block."""

    def recall(self, call: "Call", asker: str, name: str) -> dict[str, Any] | None:
        """Who let a tool run unasked, and when. Loads the call's attempt too. It may block."""

    def history(self, task: ExecutionInfo, call: ToolCall) -> CallHistory:
        """The same object each time. A task's id, unlike a call's, is unique."""

    def confirm_hold(self) -> Steps[None]:
        """Raise if another caller has taken the thread."""

    def start_attempt(self, key: str, attempt: Attempt, *, first: bool) -> None:
        """Store the attempt durably, or raise. It may block."""

    def end_attempt(self, key: str, attempt: Attempt) -> None:
        """May make the result storable. Never raises: the result must reach the checkpoint."""


def current_run() -> Run | None:
    run: Run | None = get_config()["configurable"].get(RUN_KEY)
    return run


def mark_model_calls(*, aside: bool) -> None:
    """Tell a `Conversation`'s stream whether this task's next model calls are the answer."""
    if current_run():
        get_config()["metadata"][ASIDE_KEY] = aside
