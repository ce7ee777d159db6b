"""Human approval of tool calls."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    InterruptOnConfig,
    ModelCallResult,
    ModelRequest,
    ToolCallRequest,
)
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.base.id import UUID
from langgraph.errors import GraphInterrupt

from ._approval_rules import DECISIONS, ApprovalRule, ApprovalTarget, read_rules
from ._call_record import CANCELLED_UNRUN, EXPIRED, CallRecord, call_or_cancel
from ._messages import with_call_ids
from ._run_once import RunOnce
from ._siblings import sparing_approved_calls
from ._steps import AsyncToolHandler, Steps, ToolHandler, ToolResult, WrapsModelCalls, arun, run
from .client_tool import client_definition

logger = logging.getLogger("agentkit")

_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


class ApprovalMiddleware(WrapsModelCalls):
    """Pauses before the named tools until a person approves, edits, rejects or responds.

    LangChain's `HumanInTheLoopMiddleware` asks the question, in `per_call` mode. This adds the
    reviewer's name, deadlines and at most one attempt for each approval, and takes no graph step.

    Args:
        *tool_names: Tool names, tools, or dicts of rules by name. A rule may hold LangChain's
            `allowed_decisions` (default: all), `description` and `when`, and also
            `expires_after` (a `timedelta`) and `safe_to_repeat`.

    Example:
        ```python
        ApprovalMiddleware(
            "send_email",
            {"pay": {"when": lambda request: request.tool_call["args"]["amount"] > 100}},
        )
        ```
    """

    def __init__(self, *tool_names: ApprovalTarget) -> None:
        self._rules = read_rules(tool_names)

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        return with_call_ids((yield request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        if (review := self._review(request)) is None:
            return handler(request)
        ask = review.protocol.wrap_tool_call
        return run(review.decide(), lambda r: ask(r, lambda r: run(review.execute(r), handler)))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        review = self._review(request)
        async with sparing_approved_calls(CallRecord.of(request), reviewed=review is not None):
            if review is None:
                return await handler(request)
            ask = review.protocol.awrap_tool_call
            return await arun(
                review.decide(), lambda r: ask(r, lambda r: arun(review.execute(r), handler))
            )

    def _review(self, request: ToolCallRequest) -> "_Review | None":
        record = CallRecord.of(request)
        # A question once asked stands, even if a deploy or the context has changed the rule.
        asked = record.journal and record.journal.under_review.get(record.execution.task_id)
        if asked and asked["middleware"] == self.name:
            request = _as_asked(request, asked)
            return _Review(request, record, self._rules.get(asked["name"], {}), self.name)
        rule = self._rules.get(request.tool_call["name"])
        if rule is not None and _applies(rule, request):
            return _Review(request, record, rule, self.name)
        return None


def _as_asked(request: ToolCallRequest, asked: Mapping[str, Any]) -> ToolCallRequest:
    """The call that the reviewer saw, whatever an outer wrapper makes of it this time."""
    call = request.tool_call
    if call["name"] != asked["name"]:
        tool: Any = next((t for t in request.runtime.tools if t.name == asked["name"]), None)
        request = request.override(tool=tool)
    return request.override(tool_call={**call, "name": asked["name"], "args": asked["args"]})


def _applies(rule: ApprovalRule, request: ToolCallRequest) -> bool:
    try:
        return "when" not in rule or rule["when"](request)
    except Exception as error:
        # The arguments are unchecked model output; a condition that trips on them must not let
        # the call through.
        name, kind = request.tool_call["name"], type(error).__name__
        logger.warning("The `when` condition for %r raised %s; asking for approval.", name, kind)
        return True


class _Review:
    """One pass of one call through approval."""

    def __init__(
        self, request: ToolCallRequest, record: CallRecord, rule: ApprovalRule, asker: str
    ) -> None:
        self._request, self._record, self._rule, self._asker = request, record, rule, asker
        self._approved = False
        # An outer retry comes through here again; the first decision still holds.
        self._earlier = record.approved.get(asker)
        config = {"allowed_decisions": DECISIONS, **rule, "when": None}
        asks = {} if self._earlier else {request.tool_call["name"]: config}
        self.protocol: HumanInTheLoopMiddleware[Any, Any, Any] = HumanInTheLoopMiddleware(
            cast("dict[str, bool | InterruptOnConfig]", asks), interrupt_mode="per_call"
        )

    def decide(self) -> Steps[ToolResult]:
        request, record = self._request, self._record
        if request.tool and isinstance(request.tool.args_schema, dict):
            # LangChain cannot build its answer schema around one that has a $ref.
            request = request.override(tool=cast("Any", None))
        try:
            result: ToolResult = yield request
        except GraphInterrupt as pause:
            if not self._approved and (closed := self._close_or_label(pause)):
                return closed
            raise
        if not self._approved and isinstance(result, ToolMessage):
            rejected = result.status == "error"
            yield from self._note("reject" if rejected else "respond")
            record.status = "rejected" if rejected else "responded"
            record.sign(result)
        return result

    def execute(self, approved: ToolCallRequest) -> Steps[ToolResult]:
        record = self._record
        self._approved = True
        call = record.approved.setdefault(self._asker, approved.tool_call)
        request = self._request.override(tool_call=call)
        if not self._earlier:
            yield from self._note("approve" if call is self._request.tool_call else "edit")
        if client_definition(request):
            # The browser runs it, and replaying the pause does not repeat that.
            return (yield from call_or_cancel(request, record))
        # A Conversation judges the deadline as it accepts the answer, which a replay must respect.
        if record.journal is None and not self._earlier and self._is_late():
            return record.close("expired", EXPIRED)
        repeatable = self._rule.get("safe_to_repeat", False)
        gate = record.gate if isinstance(record.gate, RunOnce) else RunOnce(record, repeatable)
        return (yield from gate.steps(request))

    def _note(self, decision: str) -> Steps[None]:
        record = self._record
        # With two approval layers, an edit in the first outranks a plain approval in the second.
        if (record.decision, decision) != ("edit", "approve"):
            record.decision = decision
        if record.journal:
            record.by = yield from record.journal.reviewer(record.execution)

    def _close_or_label(self, pause: GraphInterrupt) -> ToolMessage | None:
        record = self._record
        if record.journal and record.closing:
            record.journal.stop_after_step()
        if not record.awaits_delivery(pause):
            if self._is_late():
                return record.close("expired", EXPIRED)
            if record.closing:
                return record.close("cancelled", CANCELLED_UNRUN)
        deadline = self._deadline()
        (question,) = pause.args[0]
        question.value.update(
            task_id=record.execution.task_id,
            middleware=self._asker,
            expires_at=deadline.isoformat() if deadline else None,
        )
        return None

    def _deadline(self) -> datetime | None:
        if "expires_after" not in self._rule:
            return None
        # The checkpoint that scheduled the call dates it, so no replay moves the deadline.
        ticks = UUID(self._record.execution.checkpoint_id).time
        return _UUID_EPOCH + timedelta(microseconds=ticks // 10) + self._rule["expires_after"]

    def _is_late(self) -> bool:
        deadline = self._deadline()
        return deadline is not None and datetime.now(UTC) >= deadline
