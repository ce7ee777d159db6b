"""Which calls staff must decide, and whether they have."""

from typing import Any

from langchain.agents.middleware import ToolCallRequest

from ..._calls.call import Call
from ..._calls.decisions import MAX_SEATS, Decision, empty_seats, standing
from ..._calls.run import Run
from ..._errors import HookMistakeError
from ..._upstream import graph_namespace
from ..client_tool import browser_tool
from ._rules import ApprovalRule, are_seats


def seats_for(rule: ApprovalRule, request: ToolCallRequest) -> list[str]:
    """A rule without `reviewers` has no seats."""
    if (seats := rule.get("reviewers")) is None:
        return []
    culprit = f"The `reviewers` function for {request.tool_call['name']!r}"
    try:
        seats = seats(request) if callable(seats) else seats
    except Exception as error:
        raise HookMistakeError(f"{culprit} raised {type(error).__name__}. Nothing ran.") from error
    if not are_seats(seats):
        raise HookMistakeError(
            f"{culprit} must return a list of 1 to {MAX_SEATS} roles. Nothing ran. To let a call "
            "through with no review, use `when`."
        )
    return [str.__str__(role) for role in seats]


def has_staffs_approval(decision: Decision | None, seats: list[str], args: dict[str, Any]) -> bool:
    """Whether people who fill these seats have approved exactly these arguments."""
    if decision is None or decision.votes is None or decision.shown != args:
        return False
    return not empty_seats(seats, decision.votes)


def require_an_inbox(call: Call, request: ToolCallRequest, *, detach: bool) -> Run:
    if call.run is None:
        lacks = "works only through a Conversation, not a plain invoke"
    elif not call.run.has_ledger:
        lacks = 'needs a ledger: pass ledger=Ledger("sqlite:///ledger.db")'
    elif call.run.user is None:
        lacks = "needs to know who asks: pass user= to Conversation"
    elif browser_tool(request):
        lacks = (
            "cannot guard a browser tool, which the user's own page runs: make it a backend tool"
        )
    elif detach and graph_namespace(call.task):
        lacks = "cannot be detached inside a workflow or a sub-agent: take `detach` off"
    else:
        return call.run
    name = request.tool_call["name"]
    raise HookMistakeError(f"The call to {name!r} did not run. A rule with `reviewers` {lacks}.")


def for_staff(
    call: Call, request: ToolCallRequest, earlier: Decision | None, args: dict[str, Any]
) -> dict[str, Any]:
    """What a question with `reviewers` also holds. Approvals of the same arguments carry over."""
    reviewed = (each.question for each in call.decisions if each.votes is not None)
    return {
        "attempt_key": call.key,
        "is_listed": any(tool.name == request.tool_call["name"] for tool in request.runtime.tools),
        "follows": [question["id"] for question in reviewed if question],
        "votes": standing(earlier.votes or ()) if earlier and earlier.shown == args else [],
    }
