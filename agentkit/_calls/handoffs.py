"""A handoff ends its agent's run at once, so it waits here until the calls beside it are done."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import ParentCommand
from langgraph.types import Command

from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.call import Call
from agentkit._messages import latest_calls, message_in, result_for


def held_back(command: Command[Any], call: Call) -> Any:
    """An ordinary result that carries the command. A lone handoff goes at once."""
    if not (reply := call.origin.reply) or len(reply.tool_calls) == 1:
        return command
    message = message_in(command, call.proposed["id"])
    message = (message or result_for(call.proposed, "Handed off.", "success")).model_copy(deep=True)
    goto = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
    update = dict(command.update or {})
    encoding, data = _serde().dumps_typed([list(goto), update])
    message.response_metadata[marks.HANDOFF] = [
        upstream.top_checkpoint_id(),
        encoding,
        b64encode(data).decode(),
    ]
    call.is_held_back = True
    # Its entry stays in this agent's trail, which goes with the command.
    return Command(update={"messages": [message], "audit": update.get("audit", [])[-1:]})


def hand_off_if_due(state: Mapping[str, Any]) -> None:
    """Before a model turn. The workflow gets the reply with all its results, and the trail."""
    results = [result for _, result in latest_calls(state["messages"]) if result]
    held = [
        r.response_metadata[marks.HANDOFF] for r in results if marks.HANDOFF in r.response_metadata
    ]
    # One that was cancelled with its turn has another checkpoint.
    due = [
        (encoding, b64decode(data))
        for at, encoding, data in held
        if at == upstream.top_checkpoint_id()
    ]
    if not due:
        return
    goto, update = list[Any](), dict[str, Any]()
    for targets, more in map(_serde().loads_typed, due):
        goto, update = goto + targets, update | more
    start = max(n for n, each in enumerate(state["messages"]) if isinstance(each, AIMessage))
    turn = [_unmarked(each) for each in state["messages"][start:]]
    given, call_ids = update.get("messages", []), {result.tool_call_id for result in results}
    given = convert_to_messages(given if isinstance(given, list) else [given])
    at = next((n for n, each in enumerate(given) if each.id == turn[0].id), -1)
    after = [m for m in given[at + 1 :] if getattr(m, "tool_call_id", None) not in call_ids]
    update["messages"] = [*given[: max(at, 0)], *turn, *after]
    if "audit" in state:
        update["audit"] = state["audit"]
    raise ParentCommand(Command(graph=Command.PARENT, goto=goto, update=update))


def _unmarked(message: Any) -> Any:
    metadata = {key: v for key, v in message.response_metadata.items() if key != marks.HANDOFF}
    return message.model_copy(update={"response_metadata": metadata})


def _serde() -> Any:
    return getattr(upstream.running_saver(), "serde", None) or JsonPlusSerializer()
