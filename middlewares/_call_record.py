"""What really happened to one tool call, shared by the pack's middleware in any order."""

from collections.abc import Callable
from typing import Any, Protocol
from uuid import UUID

from langchain.agents.middleware import ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import ToolCall, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo
from pydantic import ValidationError

from ._journal import current_journal
from ._messages import error_message, latest_calls
from ._steps import Steps, ToolResult
from ._text import plain

# The key in a ToolMessage's response_metadata that says why the pack wrote the message.
OUTCOME_KEY = "agentkit"

CANCELLED_UNRUN = "This call was cancelled before it ran."
CANCELLED_OPEN = "This call was cancelled before its result arrived. It may have taken effect."
EXPIRED = "This call expired: nobody approved it before its deadline. It did not run."


class Withheld(BaseException):
    """Stops a tool from starting. Not an `Exception`, so that no retry loop catches it."""


class Denied(BaseException):
    """A policy's veto as a tool is about to start, with its reason. No retry loop catches it."""


class Gate(Protocol):
    """Consulted right before and after the tool itself, inside every wrapper. May block."""

    def before_tool(self, args: dict[str, Any]) -> None: ...

    def after_tool(self, result: Any, error: BaseException | None) -> None: ...


class CallRecord(BaseCallbackHandler):
    """Watches the tool through LangChain's callbacks, which no inner wrapper can misreport."""

    raise_error = True
    run_inline = True

    def __init__(self, request: ToolCallRequest) -> None:
        self.call = _as_proposed(request)
        self.execution = request.runtime.execution_info or ExecutionInfo("", "", "")
        self.journal = current_journal()
        self.executed_args: dict[str, Any] | None = None
        self.decision: str | None = None
        self.by: str | None = None
        self.status: str | None = None
        self.approved: dict[str, ToolCall] = {}
        self.in_browser = False
        self.attempted = False
        self.cache_has_it = False
        self.gate: Gate | None = None
        self.output: ToolMessage | None = None
        self._vetoes: list[Callable[[str, dict[str, Any]], None]] = []
        self._tool = request.tool
        self._tool_run: UUID | None = None
        self._ran_as_named = False

    @classmethod
    def of(cls, request: ToolCallRequest) -> "CallRecord":
        """The record of this call. LangGraph gives each call callback managers of its own."""
        # The second manager serves wrappers that invoke the tool themselves.
        found = (request.runtime.config.get("callbacks"), get_config().get("callbacks"))
        managers = [manager for manager in found if isinstance(manager, BaseCallbackManager)]
        for handler in managers[0].handlers:
            if isinstance(handler, cls):
                return handler
        record = cls(request)
        for manager in managers:
            manager.add_handler(record, inherit=False)
        return record

    @property
    def closing(self) -> bool:
        return self.journal is not None and self.journal.closing

    @property
    def admitted_before(self) -> bool:
        """Whether an earlier run let the call past this point, or this one only closes it."""
        if self.journal is None:
            return False
        review_is_ahead = self.execution.task_id in self.journal.under_review and not self.approved
        return self.closing or review_is_ahead or self.has_started

    @property
    def has_started(self) -> bool:
        """Whether the tool is known to have started in an earlier run."""
        midway = self.journal.paused_midway if self.journal else ()
        return self.attempted or self.execution.task_id in midway

    def awaits_delivery(self, pause: GraphInterrupt) -> bool:
        """Whether the question was answered before a crash, and so must stay open."""
        answered = self.journal.answered if self.journal else ()
        return any(question.id in answered for question in pause.args[0])

    def guard(self, gate: Gate) -> None:
        self.gate = gate
        self.run_inline = False  # LangChain now calls us off the event loop

    def add_veto(self, veto: Callable[[str, dict[str, Any]], None]) -> None:
        """Have a tool's name and final arguments judged. `veto` may block, and raises `Denied`."""
        self._vetoes.append(veto)
        self.run_inline = False

    def vet(self, name: str, args: dict[str, Any]) -> None:
        for veto in self._vetoes:
            veto(name, args)

    def refuse(self, status: str, reason: str) -> ToolMessage:
        """End the call for a guard, without denying what an earlier try may have done."""
        cut_off = self.journal is not None and self.execution.task_id in self.journal.cut_off
        if self.executed_args is None and not (self.has_started or cut_off):
            return self.close(status, reason)
        return self.close("unknown", f"{reason} An earlier try may have taken effect.")

    def close(self, status: str, text: str) -> ToolMessage:
        """End the call with an error of the pack's own."""
        self.status = status
        return self.sign(error_message(self.call, text))

    def sign(self, message: ToolMessage) -> ToolMessage:
        """Put the outcome on a message, for an audit that sits too far in to see it."""
        message.response_metadata[OUTCOME_KEY] = self.outcome()
        return message

    def outcome(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "executed_args": plain(self.executed_args),
            "decision": self.decision,
            "by": self.by,
        }

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        inputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        is_this_call = (
            serialized.get("name") == self.call["name"]
            or kwargs.get("tool_call_id") == self.call["id"]
        )
        if not is_this_call or self.in_browser:
            return
        args = plain(inputs or {})
        if not self.closing:
            self.vet(serialized["name"], args)
        if self.gate:
            self.gate.before_tool(args)
        self.executed_args = args
        if self.closing:
            raise Withheld
        self._tool_run, self._ran_as_named = run_id, serialized["name"] == self.call["name"]

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id != self._tool_run:
            return
        if isinstance(output, ToolMessage) and self._ran_as_named:
            self.output = output.model_copy()  # wrappers may rewrite the original
        if self.gate:
            self.gate.after_tool(output, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id != self._tool_run:
            return
        if self.gate:
            self.gate.after_tool(None, error)
        # LangChain reports a start before it checks the arguments.
        schema = self._tool.args_schema if self._tool else None
        if isinstance(error, ValidationError) and error.title == getattr(schema, "__name__", None):
            self.executed_args = None


def _as_proposed(request: ToolCallRequest) -> ToolCall:
    """The call as the model wrote it, before any outer wrapper changed it."""
    calls = [call for call, _ in latest_calls(request.state["messages"])]
    same_id = [call for call in calls if call["id"] == request.tool_call["id"]]
    return same_id[0] if len(same_id) == 1 else request.tool_call


def call_or_cancel(request: ToolCallRequest, record: CallRecord) -> Steps[ToolResult]:
    """Call the next handler; on a thread that is being closed, end the call as cancelled."""
    journal = record.journal
    if journal and journal.closing:
        journal.stop_after_step()
    try:
        result: ToolResult = yield request
    except GraphInterrupt as pause:
        if not record.closing or record.awaits_delivery(pause):
            raise
        unrun = record.executed_args is None
        return record.close("cancelled", CANCELLED_UNRUN if unrun else CANCELLED_OPEN)
    except Withheld:
        if record.gate or not journal:
            raise
        was_paused = record.execution.task_id in journal.paused
        return record.close("cancelled" if was_paused else "unknown", CANCELLED_OPEN)
    return result
