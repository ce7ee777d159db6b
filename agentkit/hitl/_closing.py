"""Close what an abandoned turn left open, so that its history is valid."""

from uuid import uuid4

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.pregel import Pregel
from langgraph.types import PregelTask

from agentkit._calls.call import CANCELLED_OPEN, CANCELLED_UNRUN, EXPIRED
from agentkit._messages import OUTCOME_KEY, error_message, latest_calls
from agentkit._text import plain
from agentkit._upstream import TOOLS_NODE, Writes, comes_before_tools
from agentkit.hitl._question import Level
from agentkit.hitl._view import ThreadView


def needs_middleware(view: ThreadView) -> bool:
    """Whether open calls must pass through the tools node: for the audit, or for a result."""
    audited = any(
        "audit" in level.graph.channels
        and any(task.name == TOOLS_NODE for task in level.open_tasks)
        for level in view.top.walk()
    )
    answered = (q for q in view.questions if q.id in view.accepted or q.follows_an_approval)
    return audited or any(question.task.name == TOOLS_NODE for question in answered)


def last_writes(view: ThreadView, level: Level) -> dict[str, Writes]:
    """What to store as the results of a level's open tasks, by task id. Inner levels go first."""
    handed_up = {task.id: _handed_up(level, task, child) for task, child in level.children}
    if any(handed_up.values()):
        return {task_id: writes for task_id, writes in handed_up.items() if writes}
    reply = next((m for m in reversed(level.messages) if isinstance(m, AIMessage)), None)
    tasks = level.snapshot.tasks
    if reply and [task.name for task in tasks] == [TOOLS_NODE] * len(reply.tool_calls):
        # An agent has a task for each call, which tells apart even calls that share an id.
        return {
            task.id: [("messages", [_cancelled(view, level, call, task)])]
            for task, call in zip(tasks, reply.tool_calls, strict=True)
            if task.result is None
        }
    results = cancelled_results(view, level)
    return {task.id: [("messages", results)] for task in level.open_tasks[:1] if results}


def cancelled_results(view: ThreadView, level: Level) -> list[ToolMessage]:
    open_calls = (call for call, result in latest_calls(level.messages) if result is None)
    return [_cancelled(view, level, call) for call in open_calls]


def _handed_up(level: Level, task: PregelTask, child: Level) -> Writes:
    """What a nested graph would have returned, had it finished."""
    keys = [key for key in child.graph.output_channels if key in level.graph.channels]
    if not isinstance(level.graph.nodes[task.name].bound, Pregel):
        # A function calls the graph, and might have done anything with its result.
        ours, theirs = ({m.id for m in each.messages} for each in (level, child))
        keys = [key for key in keys if key == "audit" or (key == "messages" and ours & theirs)]
    return [(key, child.values[key]) for key in keys if key in child.values]


def _cancelled(
    view: ThreadView, level: Level, call: ToolCall, task: PregelTask | None = None
) -> ToolMessage:
    before_tools = any(comes_before_tools(task.name) for task in level.snapshot.tasks)
    awaiting_approval = (
        question
        for question in view.waiting
        if question.call.kind == "approval"
        and question.task.error is None
        and (question.call.tool_call_id, question.call.name) == (call["id"], call["name"])
        and (task is None or question.task.id == task.id)
    )
    question = next(awaiting_approval, None)
    unrun = before_tools or question is not None
    status, text = "cancelled", CANCELLED_UNRUN if unrun else CANCELLED_OPEN
    if question and question.is_expired:
        status, text = "expired", EXPIRED
    message = error_message(call, text)
    message.response_metadata[OUTCOME_KEY] = {
        "status": status,
        "executed_args": None if unrun else plain(call["args"]),
    }
    message.id = str(uuid4())  # stored as it is, with no reducer to name it
    return message
