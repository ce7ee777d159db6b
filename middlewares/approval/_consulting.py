"""Get a decision on a call, if its rule wants one."""

from functools import partial

from langchain.agents.middleware import ToolCallRequest

from ..._calls.arguments import InvalidArguments
from ..._calls.call import CANCELLED_UNRUN, EXPIRED, Call
from ..._calls.decisions import Decision, as_asked
from ..._clock import now
from ..._messages import ToolResult
from ..._steps import Steps, Wait
from ._question import ask, deadline, detach, question_on
from ._request import arguments_of, parameters_of, with_args
from ._rules import ApprovalRule, applies
from ._staff import for_staff, has_staffs_approval, require_an_inbox, seats_for


def decision_for(asker: str, call: Call) -> Decision | None:
    return next((each for each in reversed(call.decisions) if each.asker == asker), None)


def consult(
    asker: str, rule: ApprovalRule, call: Call, request: ToolCallRequest
) -> Steps[ToolResult | None]:
    """Pauses, or adds to `call.decisions`. Returns the result, if the call ends here."""
    name, earlier, remembered = request.tool_call["name"], decision_for(asker, call), None
    # A decision stands though the rule has changed since, unless today's calls for staff.
    if earlier and "reviewers" not in rule:
        return None
    if rule.get("remember") and call.run:
        remembered = yield Wait(partial(call.run.recall, call, asker, name))
    if not _is_yet_to_run(call, may_repeat=bool(remembered)):
        return None
    try:
        arguments = yield from arguments_of(call, request)
    except InvalidArguments as error:
        text = f"Error: Invalid arguments for {name}: {error}"
        return call.for_the_model(call.close("error", text))

    judged = with_args(request, arguments.for_rules())
    if not applies(rule, judged):
        return None
    if call.closing:
        return call.close("cancelled", CANCELLED_UNRUN)
    seats = seats_for(rule, judged)
    if has_staffs_approval(earlier, seats, arguments.shown):
        return None

    parameters = parameters_of(request)
    question = question_on(call, request, rule, asker, parameters, arguments)
    if remembered:
        answer = {"type": "approve", "by": remembered["by"], "remembered": True}
        call.decisions.append(Decision(answer, remembered["time"], as_asked(question)))
        return None
    if (late := deadline(rule, call)) and now() >= late:
        return call.close("expired", EXPIRED)
    if seats:
        run = require_an_inbox(call, request, detach=rule.get("detach", False))
        question |= for_staff(call, request, earlier, arguments.shown)
        question |= {"reviewers": seats, "user": run.user}
        if rule.get("detach"):
            return (yield from detach(call, run, question, parameters))
    ask(call, question, parameters)
    return None


def _is_yet_to_run(call: Call, *, may_repeat: bool) -> bool:
    history = call.history
    if call.closing and call.started_earlier:
        return False
    has_run = history.has_result or (history.attempt and not may_repeat)
    return not (call.is_refused or history.is_waiting or has_run)
