"""Close what an abandoned turn left open, so that its history is valid."""

from uuid import uuid4

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.pregel import Pregel
from langgraph.types import PregelTask

from agentkit._calls.call import CANCELLED_OPEN, CANCELLED_UNRUN
from agentkit._messages import OUTCOME_KEY, error_message, latest_calls
from agentkit._text import plain
from agentkit._upstream import Writes, comes_before_tools
from agentkit.hitl._view import GraphState


def last_writes(state: GraphState) -> dict[str, Writes]:
    """What to store as the results of a graph's open tasks, by task id. Inner graphs go first."""
    handed_up = {task.id: _handed_up(state, task, child) for task, child in state.children}
    if any(handed_up.values()):
        return {task_id: writes for task_id, writes in handed_up.items() if writes}
    results = cancelled_results(state)
    return {task.id: [("messages", results)] for task in state.open_tasks[:1] if results}


def cancelled_results(state: GraphState) -> list[ToolMessage]:
    """For the calls that no task of the tools node has answered."""
    unrun = any(comes_before_tools(task.name) for task in state.snapshot.tasks)
    return [_cancelled(call, unrun) for call, result in latest_calls(state.messages) if not result]


def _handed_up(state: GraphState, task: PregelTask, child: GraphState) -> Writes:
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
    message.response_metadata[OUTCOME_KEY] = {"status": "cancelled", "executed_args": executed_args}
    message.id = str(uuid4())  # stored as it is, with no reducer to name it
    return message
