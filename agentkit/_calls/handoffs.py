"""A handoff ends its agent's run at once, so it waits here until the calls beside it are done."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.errors import ParentCommand
from langgraph.types import Command, Send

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
    # A sub-agent's own messages would come between its caller's call and the result.
    if not upstream.is_inside_a_tool(
        get_config()["configurable"]["checkpoint_ns"].split("|")[-2:-1]
    ):
        update = _with_turn(update, turn) | {key: state[key] for key in state.keys() & {"audit"}}
        carries = (
            isinstance(getattr(each, "arg", None), dict) and "messages" in each.arg for each in goto
        )
        goto = [
            Send(each.node, _with_turn(each.arg, turn)) if it else each
            for each, it in zip(goto, carries, strict=True)
        ]
    raise ParentCommand(Command(graph=Command.PARENT, goto=goto, update=update))


def _with_turn(values: dict[str, Any], turn: list[Any]) -> dict[str, Any]:
    """Its messages, with the reply and all the results in the place of those that it had."""
    given, call_ids = values.get("messages", []), {call["id"] for call in turn[0].tool_calls}
    given = convert_to_messages(given if isinstance(given, list) else [given])
    at = next((n for n, each in enumerate(given) if each.id == turn[0].id), -1)
    after = [m for m in given[at + 1 :] if getattr(m, "tool_call_id", None) not in call_ids]
    return values | {"messages": [*given[: max(at, 0)], *turn, *after]}


def _unmarked(message: Any) -> Any:
    metadata = {key: v for key, v in message.response_metadata.items() if key != marks.HANDOFF}
    return message.model_copy(update={"response_metadata": metadata})


def _serde() -> Any:
    return getattr(upstream.running_saver(), "serde", None) or JsonPlusSerializer()
