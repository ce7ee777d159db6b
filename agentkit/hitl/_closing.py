"""Close what an abandoned turn left open, so that its history is valid."""

from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.constants import END, START
from langgraph.pregel import Pregel
from langgraph.types import StateUpdate

from agentkit.hitl._view import Level, ThreadView
from agentkit.middlewares._call_record import CANCELLED_OPEN, CANCELLED_UNRUN, EXPIRED, OUTCOME_KEY
from agentkit.middlewares._messages import error_message, latest_calls
from agentkit.middlewares._text import plain


def needs_middleware(view: ThreadView) -> bool:
    """Whether open calls must pass through the tools node: for the audit, or for a result."""
    audited = any(
        "audit" in level.graph.channels and any(task.name == "tools" for task in level.open_tasks)
        for level in view.top.walk()
    )
    return audited or bool(accepted_for_tools(view))


def accepted_for_tools(view: ThreadView) -> dict[str, Any]:
    asked = (question.id for question in view.questions if question.task.name == "tools")
    return {key: view.accepted[key] for key in asked if key in view.accepted}


def closing_updates(view: ThreadView) -> list[list[StateUpdate]]:
    """The state updates that answer the remaining calls and leave nothing scheduled."""
    # Ending a step this way keeps the writes of the tasks in it that have finished.
    end_step = [StateUpdate(None, END)]
    updates = [end_step] if view.top.snapshot.tasks else []
    for values in _leftovers(view, view.top):
        updates += [[StateUpdate(values, START)], end_step]
    return updates


def _leftovers(view: ThreadView, level: Level) -> list[dict[str, Any]]:
    leftovers = []
    for task, child in level.children:
        if isinstance(level.graph.nodes[task.name].bound, Pregel):
            # Hand up what the nested agent would have, had it finished.
            shared = (key for key in ("messages", "audit") if key in child.values)
            leftovers += [{key: child.values[key] for key in shared}, *_leftovers(view, child)]
    open_calls = [call for call, result in latest_calls(level.messages) if result is None]
    if open_calls and not leftovers:
        return [{"messages": [_cancelled(view, level, call) for call in open_calls]}]
    return [values for values in leftovers if values]


def _cancelled(view: ThreadView, level: Level, call: ToolCall) -> ToolMessage:
    before_tools = any(
        task.name == "model" or task.name.endswith(".after_model") for task in level.snapshot.tasks
    )
    awaiting_approval = (
        question
        for question in view.unanswered
        if question.call.kind == "approval"
        and question.task.error is None
        and (question.call.tool_call_id, question.call.name, question.call.args)
        == (call["id"], call["name"], call["args"])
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
    return message
