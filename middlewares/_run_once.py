"""One approval, at most one effect."""

import logging
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from ._call_record import CANCELLED_OPEN, CANCELLED_UNRUN, CallRecord, Withheld, call_or_cancel
from ._journal import Attempt
from ._stand_in_tool import StandInTool
from ._steps import Steps, ToolResult, Wait
from ._text import describe, shorten

logger = logging.getLogger("agentkit")

_NOT_AGAIN = "It was not run again, because one approval allows one attempt."
_UNKNOWN = "The outcome of this call is unknown: {}, and may have taken effect. " + _NOT_AGAIN
_MAX_ERROR_CHARACTERS = 2_000


class RunOnce:
    """Runs an approved call, noting in the journal when the tool starts and how it ends."""

    def __init__(self, record: CallRecord, repeatable: bool) -> None:
        self._record = record
        self._task_id = record.execution.task_id
        self._repeatable = repeatable and not record.closing
        self._attempt: Attempt | None = None
        record.guard(self)

    def steps(self, request: ToolCallRequest) -> Steps[ToolResult]:
        record, journal = self._record, self._record.journal
        finished_before = False
        if journal and self._attempt is None:
            self._attempt = yield Wait(lambda: journal.read_attempt(self._task_id))
            record.attempted = self._attempt is not None
            finished_before = self._attempt is not None and self._attempt["status"] == "finished"
        if self._attempt and (finished_before or not self._repeatable):
            result = self._result_of(self._attempt)
            if request.tool is None:
                return result
            # Inner middleware still gets its turn, as it did around the real tool.
            request = request.override(tool=StandInTool.of(request.tool, lambda _: result))
        try:
            return (yield from call_or_cancel(request, record))
        except Withheld:
            return self._result_of(self._attempt) if self._attempt else self._cancelled(request)
        except GraphInterrupt:
            if self._repeatable or not self._attempt or self._attempt["status"] != "paused":
                raise
            logger.warning(
                "The approved tool %r paused itself, and resuming would run it again from the "
                "top. If that is harmless, give its approval rule 'safe_to_repeat': True.",
                request.tool_call["name"],
            )
            return self._result_of(self._attempt)

    def before_tool(self, args: dict[str, Any]) -> None:
        if self._record.closing or (self._attempt and not self._repeatable):
            raise Withheld
        attempt = Attempt(status="started", name=self._record.call["name"], args=args)
        if journal := self._record.journal:
            journal.start_attempt(self._task_id, attempt, first=self._attempt is None)
        self._attempt = attempt

    def after_tool(self, result: Any, error: BaseException | None) -> None:
        if self._attempt is None:
            return
        if error is None:
            self._attempt.update({"status": "finished", "result": result})
        elif isinstance(error, GraphInterrupt):
            self._attempt["status"] = "paused"
        elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            text = shorten(describe(error), _MAX_ERROR_CHARACTERS)
            self._attempt.update({"status": "failed", "error": text})
        if journal := self._record.journal:
            journal.end_attempt(self._task_id, self._attempt)

    def _result_of(self, attempt: Attempt) -> ToolResult:
        self._record.executed_args = attempt["args"]
        if attempt["status"] == "finished":
            result: ToolResult = attempt["result"]
            return result
        if attempt["status"] == "failed":
            return self._record.close("error", f"The tool failed: {attempt['error']}\n{_NOT_AGAIN}")
        why = "it paused midway" if attempt["status"] == "paused" else "it was cut off as it ran"
        return self._record.close("unknown", _UNKNOWN.format(why))

    def _cancelled(self, request: ToolCallRequest) -> ToolResult:
        record = self._record
        # Only a journal that accepted the approval can vouch that the tool never started.
        if record.journal and self._task_id in record.journal.under_review:
            return record.close("cancelled", CANCELLED_UNRUN)
        record.executed_args = request.tool_call["args"]
        return record.close("unknown", CANCELLED_OPEN)
