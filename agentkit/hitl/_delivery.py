"""Bring the ending of a detached case to its thread, as a call that the ledger answers for.

The messages say nothing of the ending. Only the call's result does, which no user can write.
"""

from copy import deepcopy
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolCall,
    add_notification_metadata,
)
from langgraph.runtime import ExecutionInfo

from agentkit._calls.call import IN_REVIEW, Call
from agentkit._calls.decisions import Decision
from agentkit._calls.run import Attempt, CallHistory
from agentkit._clock import timestamp
from agentkit._messages import DELIVERY_SOURCE
from agentkit._state import has_any_approval
from agentkit._upstream import Graph, is_an_agent, tool_node
from agentkit.hitl._case import Case
from agentkit.hitl._view import ThreadView

_NOTES = {
    "review": "The review of an earlier call to `{}` has ended.",
    "unknown": "Staff have checked an earlier call to `{}`, whose outcome was unknown.",
}


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def takes_deliveries(agent: Graph) -> bool:
    return tool_node(agent) is not None and (is_an_agent(agent) or has_any_approval(agent))


def delivery_messages(case: Case) -> list[BaseMessage]:
    text = f"{_NOTES[case.kind].format(case.name)} Its result follows. Tell the user."
    note = add_notification_metadata(HumanMessage(text, id=str(uuid4())), source=DELIVERY_SOURCE)
    marks = {DELIVERY_SOURCE: True}
    return [note, AIMessage("", tool_calls=[_call(case)], id=str(uuid4()), response_metadata=marks)]


def delivery_history(case: Case, attempt: Attempt | None) -> CallHistory:
    earlier = filter(None, map(Decision.stored_in, deepcopy(case.earlier_decisions)))
    return CallHistory(
        decisions=[*earlier, case.decision()],
        attempt=attempt,
        attempt_key=case.attempt_key,
        stopped_at="approval",
        approval=case.question,
    )


def told_without_a_run(case: Case, view: ThreadView) -> dict[str, Any]:
    """The state update for a workflow, which has no turn of the model to start."""
    call = Call(ExecutionInfo("", "", case.attempt_key), _call(case), None)
    call.decisions.append(case.decision())
    result: Any = call.refusal() or call.close(IN_REVIEW, "This agent cannot run the call.")
    result.id = str(uuid4())
    update: dict[str, Any] = {"messages": [*delivery_messages(case), result]}
    trail = view.top.values.get("audit") or ()
    if first := next((entry for entry in trail if entry["id"] == case.attempt_key), None):
        outcome = call.outcome()
        # The first entry's arguments are masked.
        outcome["executed_args"] = outcome["executed_args"] and first["executed_args"]
        words = {"result": None, "error": None}
        update["audit"] = [first | outcome | words | {"id": case.id, "time": timestamp()}]
    return update


def _call(case: Case) -> ToolCall:
    proposed = case.proposed or case.question
    return ToolCall(name=proposed["name"], args=proposed["args"], id=case.call_id, type="tool_call")
