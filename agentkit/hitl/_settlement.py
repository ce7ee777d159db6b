"""Work out, from a thread's state and its attempts, what has come of a case."""

from dataclasses import dataclass

from langchain_core.messages import ToolMessage

from agentkit._calls.call import IN_REVIEW
from agentkit._calls.run import Attempt
from agentkit._messages import message_in, signed_status
from agentkit.hitl._case import Case
from agentkit.hitl._view import ThreadView


def is_final(attempt: Attempt, view: ThreadView) -> bool:
    may_run_again = attempt.get("safe_to_repeat") and bool(view.top.snapshot.tasks)
    return attempt["status"] in ("finished", "unknown") or not may_run_again


@dataclass(frozen=True)
class Settlement:
    """What the thread and the ledger show of one case's call."""

    view: ThreadView
    attempt: Attempt | None
    was_delivered: bool
    is_passed_on: bool
    unknown: Case | None
    """The case that asks what came of the same attempt."""

    def apply(self, case: Case) -> None:
        is_shown = any(question.id == case.id for question in self.view.questions)
        if case.is_overdue or not (case.is_detached or is_shown):
            case.close_unanswered()
        if case.is_open:
            case.due_at = case.expires_at
            return
        case.is_passed_on |= self.is_passed_on
        result, unknown = self._result(case), self.unknown
        if (
            result
            and signed_status(result) == IN_REVIEW
            and not (self.attempt or case.is_passed_on)
        ):
            case.reopen()
            return
        if case.outcome is None and self._is_over(case, result, is_shown):
            case.outcome = "passed_on" if case.is_passed_on else self._outcome()
        if case.outcome == "unknown" and unknown and not unknown.is_open:
            case.outcome = "ok" if unknown.votes[-1]["says"]["status"] == "ok" else "not_run"
        case.is_live = case.outcome in (None, "unknown")
        case.due_at = case.closed_at if case.is_owed and (case.is_detached or is_shown) else None

    def _result(self, case: Case) -> ToolMessage | None:
        answers = (m for m in reversed(self.view.top.messages) if isinstance(m, ToolMessage))
        return next((m for m in answers if m.tool_call_id == case.call_id), None)

    def _is_over(self, case: Case, result: ToolMessage | None, is_shown: bool) -> bool:
        is_idle = not self.view.top.snapshot.tasks
        has_run = case.kind == "review" and self.attempt and is_final(self.attempt, self.view)
        if case.is_detached:
            return bool(result or (is_idle and (has_run or self.was_delivered)))
        has_moved_on = case.is_passed_on or self.view.top.checkpoint_id != case.step
        return not is_shown and bool(has_run or is_idle or has_moved_on)

    def _outcome(self) -> str:
        if self.attempt is None:
            return "not_run"
        if self.attempt["status"] != "finished":
            return "error" if self.attempt["status"] == "failed" else "unknown"
        message = message_in(self.attempt["result"], ...)
        return "error" if message and message.status == "error" else "ok"
