"""Human approval of tool calls."""

from functools import cached_property, partial
from typing import Any

from langchain.agents.middleware import ModelCallResult, ModelRequest, ToolCallRequest

from ..._calls.call import Call
from ..._calls.decisions import Decision
from ..._calls.gate import NOT_AS_REVIEWED, Gate, WrapsToolCalls, decided_arguments
from ..._messages import ToolResult, with_call_ids
from ..._model_calls import WrapsModelCalls
from ..._state import approval_schema
from ..._steps import Steps
from ._consulting import consult, decision_for
from ._edit_notice import with_edit_notice
from ._request import parameters_of, to_the_tool_shown, with_args
from ._rules import ApprovalTarget, applies, read_rules
from ._staff import has_staffs_approval, seats_for
from ._unsigned import despite_unsigned_calls


class ApprovalMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Pauses before the named tools until a person approves, edits, rejects or responds.

    It speaks the `per_call` protocol of LangChain's `HumanInTheLoopMiddleware`, and takes no graph
    step. What runs is what was shown, at most once for each approval.

    Args:
        *tool_names: Tool names, tools, or dicts of `ApprovalRule`s by name.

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

    @cached_property
    def state_schema(self) -> type[Any]:  # type: ignore[override]
        return approval_schema(self)

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        return with_call_ids((yield from despite_unsigned_calls(request)))

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        call, rule = gate.call, self._rules.get(request.tool_call["name"])
        if rule is not None and (result := (yield from consult(self.name, rule, call, request))):
            return result
        if any("reviewers" in each for each in self._rules.values()):
            call.checks.append(partial(self._require_staff, call, request))
        if refusal := call.refusal():
            return refusal
        # In a cancellation, no wrapper further in gets a call that approval stands before.
        is_shielded = (rule is not None or call.approval) and not call.started_earlier
        if call.closing and is_shielded and (ending := call.ending()):
            return ending
        if decision := decision_for(self.name, call):
            return (yield from self._carry_out(gate, request, decision))
        return (yield from gate.through(request))

    def _require_staff(
        self, call: Call, request: ToolCallRequest, name: str, args: dict[str, Any]
    ) -> ToolResult | None:
        """At the tool, in case middleware further in has changed the call."""
        final = request.override(tool_call={**request.tool_call, "name": name, "args": args})
        if call.attempted_earlier or not (seats := seats_today(self, final, if_asked=True)):
            return None
        shown = call.arguments.shown if call.arguments else {}
        if has_staffs_approval(decision_for(self.name, call), seats, shown):
            return None
        return call.refuse("denied", NOT_AS_REVIEWED)

    def _carry_out(
        self, gate: Gate, request: ToolCallRequest, decision: Decision
    ) -> Steps[ToolResult]:
        call = gate.call
        call.honoured.append(decision)
        # Layers may have changed places, and no earlier decision may undo a later one.
        latest = max(call.honoured, key=call.decisions.index)
        request = to_the_tool_shown(request, latest)
        if decision is call.honoured[0]:
            rule = self._rules.get(request.tool_call["name"], {})
            call.safe_to_repeat = rule.get("safe_to_repeat", False)
        if (attempt := call.history.attempt) and call.ending():
            args, call.status = attempt["args"], None
        else:
            call.arguments = yield from decided_arguments(call, latest, parameters_of(request))
            args = call.arguments.shown
        result = yield from gate.through(with_args(request, args))
        is_edited = decision.kind == "edit" and call.status in (None, "cached")
        return with_edit_notice(result, call, args) if is_edited else result


def seats_today(
    layer: ApprovalMiddleware, request: ToolCallRequest, *, if_asked: bool
) -> list[str]:
    """The seats that a layer's rule gives a call. With `if_asked`, none unless `when` holds."""
    rule = layer._rules.get(request.tool_call["name"], {})
    is_needed = "reviewers" in rule and (not if_asked or applies(rule, request))
    return seats_for(rule, request) if is_needed else []
