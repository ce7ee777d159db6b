"""Bring the ending of a detached question to its thread, as a call that the ledger answers for.

The messages say nothing of the ending. Only the call's result does, which no user can write.
"""

from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage, ToolCall, add_notification_metadata
from langgraph.runtime import ExecutionInfo

from agentkit._calls.call import IN_REVIEW, Call, Origin
from agentkit._ledger.record import CallRecord
from agentkit._messages import DELIVERY_SOURCE
from agentkit._steps import Steps
from agentkit._upstream import Graph, is_an_agent, layers_in, tool_node, with_subgraphs
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.audit import AuditMiddleware, entries_outside_a_run

_NOTES = {
    "review": "The review of an earlier call to `{}` has ended.",
    "unknown": "Staff have checked an earlier call to `{}`, whose outcome was unknown.",
}


def takes_deliveries(agent: Graph) -> bool:
    return tool_node(agent) is not None and bool(is_an_agent(agent) or layers_in(agent.channels))


def delivery_messages(record: CallRecord) -> list[Any]:
    question = record.detached
    assert question is not None
    text = f"{_NOTES[question.kind].format(record.name)} Its result follows. Tell the user."
    note = add_notification_metadata(HumanMessage(text, id=str(uuid4())), source=DELIVERY_SOURCE)
    is_proposed = question.kind == "review" and record.proposed_args is not None
    args: Any = record.proposed_args if is_proposed else question.args
    call = ToolCall(name=record.name, args=args, id=question.delivery_id, type="tool_call")
    marks = {DELIVERY_SOURCE: record.key}
    return [note, AIMessage("", tool_calls=[call], id=str(uuid4()), response_metadata=marks)]


def told_without_a_run(record: CallRecord, view: ThreadView) -> Steps[dict[str, Any]]:
    """The state update for a workflow, which has no turn of the model to start."""
    messages, graph = delivery_messages(record), view.top.graph
    origin = Origin.of(record.thread_id, messages, messages[-1].tool_calls)
    call = Call(ExecutionInfo("", "", ""), messages[-1].tool_calls[0], origin, None, view.store)
    result: Any = call.refusal() or call.close(IN_REVIEW, "This agent cannot run the call.")
    result.id = str(uuid4())
    layers = (
        each for inner in with_subgraphs(graph) for each in layers_in(inner.channels).values()
    )
    audit = next((each for each in layers if isinstance(each, AuditMiddleware)), None)
    entries = yield from entries_outside_a_run(audit, call, result, view.top.values)
    return {
        "messages": [*messages, result],
        **({"audit": entries} if "audit" in graph.channels else {}),
    }
