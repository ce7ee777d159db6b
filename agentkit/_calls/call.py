"""The record of one tool call: what was decided, what ran, and how it ended."""

import hashlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.runtime import ExecutionInfo
from langgraph.types import Command

from agentkit._calls.arguments import Arguments
from agentkit._calls.decisions import Decision
from agentkit._calls.run import Attempt, CallHistory, Run
from agentkit._errors import HookMistakeError
from agentkit._messages import OUTCOME_KEY, ToolResult, error_message
from agentkit._text import plain
from agentkit._upstream import TaskResult, pause

Check: TypeAlias = Callable[[str, dict[str, Any]], ToolResult | None]

CANCELLED_UNRUN = "This call was cancelled before it ran."
CANCELLED_OPEN = "This call was cancelled before its result arrived. It may have taken effect."
EXPIRED = "This call expired: nobody approved it before its deadline. It did not run."
_NOT_AGAIN = "It was not run again, because one approval allows one attempt."
_UNKNOWN = (
    "The outcome of this call is unknown: {}, and may have taken effect. "
    f"{_NOT_AGAIN} Tell the user that it has to be checked; say neither that it happened nor "
    "that it did not."
)
_WHY_UNKNOWN = {
    "started": "it was cut off as it ran",
    "paused": "it paused midway",
    "unknown": "it got no clear answer",
}
IN_REVIEW = "in_review"


def idempotency_key(thread_id: object, attempt_key: str) -> str:
    return hashlib.sha256(ascii((str(thread_id), attempt_key)).encode()).hexdigest()[:32]


class Call:
    """Shared by all the middleware around one call, so that their order does not matter."""

    def __init__(self, task: ExecutionInfo, proposed: ToolCall, run: Run | None) -> None:
        self.task, self.proposed, self.run = task, proposed, run
        self.history = run.history(task, proposed) if run else CallHistory()
        self.decisions = self.history.decisions
        self.key = self.history.attempt_key or task.task_id
        self.attempted_earlier = self.history.attempt is not None
        self.honoured: list[Decision] = []
        """The decisions whose asker this run has come through."""
        self.arguments: Arguments | None = None
        """The latest reading, kept so that nothing is validated to another value."""
        self.checks: list[Check] = []
        self.cached: Callable[[Arguments], ToolMessage | None] | None = None
        self.safe_to_repeat = False
        self.in_browser = False
        self.has_run = False
        self.executed_args: dict[str, Any] | None = None
        self.status: str | None = None
        self.output: ToolMessage | None = None

    @property
    def closing(self) -> bool:
        return self.run is not None and self.run.closing

    @property
    def approval(self) -> Decision | None:
        """The last word given to one of the pack's approval layers."""
        return next((d for d in reversed(self.decisions) if d.asker), None)

    @property
    def staff_decision(self) -> Decision | None:
        return next((d for d in reversed(self.decisions) if d.votes is not None), None)

    @property
    def is_refused(self) -> bool:
        return self.history.is_expired or any(d.refused_as for d in self.decisions)

    @property
    def is_over(self) -> bool:
        """Whether its tool may not start, whatever any middleware says."""
        return self.is_refused or (self.closing and not self.history.has_result)

    @property
    def started_earlier(self) -> bool:
        return self.attempted_earlier or self.history.stopped_at == "midway"

    def refusal(self) -> ToolResult | None:
        """The result of a call that was rejected, responded to or left to expire."""
        if not self.is_refused:
            return None
        if decision := next((d for d in self.decisions if d.refused_as), None):
            self.status = decision.refused_as
            self.executed_args = (decision.question or {})["args"] if self.status == "ok" else None
            message = self.sign(decision.message(self.proposed))
        else:
            message = self.close("expired", EXPIRED)
        return message if self.status == "responded" else self.for_the_model(message)

    def for_the_model(self, message: ToolMessage) -> ToolResult:
        """A result that is not the tool's own, and so must not end a `return_direct` run."""
        if self.history.model_node and not self.closing:
            return Command(update={"messages": [message]}, goto=self.history.model_node)
        return message

    def ending(self) -> ToolResult | None:
        """The result that stands in the tool's place, if the tool must not start."""
        if refusal := self.refusal():
            return refusal
        if attempt := self.history.attempt:
            finished_earlier = attempt["status"] == "finished" and not self.has_run
            is_final = finished_earlier or attempt["status"] == "unknown"
            if is_final or self.closing or not self.safe_to_repeat:
                return self.result_of(attempt)
        return self._cancelled() if self.is_over else None

    def result_of(self, attempt: Attempt) -> ToolResult:
        self.executed_args = attempt["args"]
        if attempt["status"] == "finished":
            result: ToolResult = attempt["result"]
            return result
        if attempt["status"] == "failed":
            return self.close("error", f"The tool failed: {attempt['error']}\n{_NOT_AGAIN}")
        return self.close("unknown", _UNKNOWN.format(_WHY_UNKNOWN[attempt["status"]]))

    def _cancelled(self) -> ToolMessage:
        history = self.history
        # An approved tool's start would be on record; that of any other would not.
        if history.stopped_at == "approval" and (history.is_waiting or self.approval):
            return self.close("cancelled", CANCELLED_UNRUN)
        args = self.arguments.shown if self.arguments else plain(self.proposed["args"])
        self.executed_args = args
        return self.close("cancelled" if history.is_waiting else "unknown", CANCELLED_OPEN)

    def refuse(self, status: str, reason: str) -> ToolResult:
        """End the call for a guard, without denying what has already happened to it."""
        if ending := self.ending():
            return ending
        if self.has_run or self.started_earlier or self.history.stopped_at == "unknown":
            status, reason = "unknown", f"{reason} An earlier try may have taken effect."
        return self.for_the_model(self.close(status, reason))

    def reopen(self, obstacle: str) -> NoReturn:
        """Run nothing and take the approval back, so that its question can be answered again."""
        reason = f"The call to {self.proposed['name']!r} cannot run as decided: {obstacle}."
        if self.history.attempt_key and not self.history.questions:
            message = self.close(IN_REVIEW, f"{reason} It has not run, and is back with staff.")
            raise TaskResult(self.task, message)
        if not self.history.questions:
            raise HookMistakeError(reason)
        self.history.obstacle = reason
        pause(self.history.questions)

    def close(self, status: str, text: str, *, failed: bool = True) -> ToolMessage:
        """End the call in the pack's own words."""
        self.status, message = status, error_message(self.proposed, text)
        message.status = "error" if failed else "success"
        return self.sign(message)

    def sign(self, message: ToolMessage) -> ToolMessage:
        """Put the outcome on a message, for an audit that sits too far in to see it."""
        message.response_metadata[OUTCOME_KEY] = self.outcome()
        return message

    def outcome(self) -> dict[str, Any]:
        decisions = [each for decision in self.decisions for each in decision.for_the_record()]
        # The last decision that changed the call speaks for it, or else the last approval.
        changes = [each for each in decisions if each["decision"] != "approve"]
        main, staffs = (changes or decisions or [{}])[-1], self.staff_decision
        return {
            "status": self.status
            or next(filter(None, (d.refused_as for d in self.decisions)), None),
            "executed_args": self.executed_args,
            "decision": main.get("decision"),
            "by": main.get("by"),
            "decisions": decisions,
            **({"review_id": staffs.question["id"]} if staffs and staffs.question else {}),
        }
