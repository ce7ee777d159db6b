"""The messages that end a call outside its own run: when it is cancelled, or staff have decided."""

from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.pregel import Pregel
from langgraph.runtime import ExecutionInfo
from langgraph.types import PregelTask

from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.call import CANCELLED_OPEN, CANCELLED_UNRUN, IN_REVIEW, Call, Origin
from agentkit._ledger.record import CallRecord
from agentkit._messages import error_message, latest_calls, message_in
from agentkit._steps import Steps
from agentkit._text import plain
from agentkit.hitl._view import GraphState, ThreadView
from agentkit.middlewares.audit import entries_outside_a_run

_NOTES = {
    "review": "The review of an earlier call to `{}` has ended.",
    "unknown": "Staff have checked an earlier call to `{}`, whose outcome was unknown.",
}


# Cancelling gives each open call a result, so that the history is valid.


def last_writes(state: GraphState) -> dict[str, upstream.Writes]:
    """What to store as the results of a graph's open tasks, by task id. Inner graphs go first."""
    handed_up = {task.id: _handed_up(state, task, child) for task, child in state.children}
    if any(handed_up.values()):
        return {task_id: writes for task_id, writes in handed_up.items() if writes}
    results = cancelled_results(state)
    return {task.id: [("messages", results)] for task in state.open_tasks[:1] if results}


def cancelled_results(state: GraphState) -> list[ToolMessage]:
    """For the calls that no task of the tools node has answered."""
    unrun = any(upstream.comes_before_tools(task.name) for task in state.snapshot.tasks)
    return [_cancelled(call, unrun) for call, result in latest_calls(state.messages) if not result]


def _handed_up(state: GraphState, task: PregelTask, child: GraphState) -> upstream.Writes:
    """What a nested graph would have returned, had it finished."""
    keys = [key for key in child.graph.output_channels if key in state.graph.channels]
    if not isinstance(state.graph.nodes[task.name].bound, Pregel):
        # A function calls the graph, and might have done anything with its result.
        ours, theirs = ({m.id for m in each.messages} for each in (state, child))
        keys = [key for key in keys if key == "audit" or (key == "messages" and ours & theirs)]
    return [(key, child.values[key]) for key in keys if key in child.values]


def _cancelled(call: ToolCall, unrun: bool) -> ToolMessage:
    message = error_message(call, CANCELLED_UNRUN if unrun else CANCELLED_OPEN)
    executed_args = None if unrun else plain(call["args"])
    outcome = {"status": "cancelled", "executed_args": executed_args}
    message.response_metadata[marks.OUTCOME] = outcome
    message.id = str(uuid4())  # stored as it is, with no reducer to name it
    return message


# A detached question's ending comes as a call that the ledger answers for. The messages say nothing
# of the ending. Only the call's result does, which no user can write.


def takes_deliveries(agent: upstream.Graph) -> bool:
    is_an_agent = upstream.is_an_agent(agent) or upstream.layers_in(agent.channels)
    return bool(is_an_agent and upstream.tool_node(agent))


def delivery_messages(record: CallRecord) -> list[Any]:
    question = record.detached
    assert question is not None
    text = f"{_NOTES[question.kind].format(record.name)} Its result follows. Tell the user."
    note = upstream.note_from(marks.DELIVERY, text, str(uuid4()))
    is_proposed = question.kind == "review" and record.proposed_args is not None
    args: Any = record.proposed_args if is_proposed else question.args
    call = ToolCall(name=record.name, args=args, id=question.delivery_id, type="tool_call")
    metadata = {marks.DELIVERY: record.key}
    return [note, AIMessage("", tool_calls=[call], id=str(uuid4()), response_metadata=metadata)]


def told_without_a_run(record: CallRecord, view: ThreadView) -> Steps[dict[str, Any]]:
    """The state update for a workflow, which has no turn of the model to start."""
    messages, graph = delivery_messages(record) if record.detached else [], view.top.graph
    if messages:
        origin = Origin.of(record.thread_id, messages, messages[-1].tool_calls)
    else:
        args = record.proposed_args or {}
        origin = Origin(record.key, ToolCall(name=record.name, args=args, id=record.tool_call_id))
    call = Call(ExecutionInfo("", "", ""), origin, None, view.store)
    call.agent = (graph.config or {}).get("metadata", {}).get("lc_agent_name")
    result: Any = call.ending() or call.close(IN_REVIEW, "This agent cannot run the call.")
    result = message_in(result, ...) or call.close("ok", "It ran.", failed=False)
    result.id = str(uuid4())
    entries = yield from entries_outside_a_run(layers_of(graph), call, result, view.top.values)
    update = {"messages": [*messages, result], "audit": entries}
    return {key: value for key, value in update.items() if key in graph.channels}


def layers_of(graph: upstream.Graph) -> list[Any]:
    graphs = upstream.with_subgraphs(graph)
    return [layer for each in graphs for layer in upstream.layers_in(each.channels).values()]
