"""A handoff ends its agent's run at once, so it waits here until the calls beside it are done."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import ParentCommand
from langgraph.types import Command, Send

from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.call import Call
from agentkit._messages import latest_turn, message_in, result_for


def held_back(command: Command[Any], call: Call) -> Any:
    """An ordinary result that carries the command. A lone handoff goes at once."""
    if not (reply := call.origin.reply) or len(reply.tool_calls) == 1:
        return command
    message = message_in(command, call.proposed["id"])
    message = (message or result_for(call.proposed, "Handed off.", "success")).model_copy(deep=True)
    goto = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
    update = dict(command.update or {})
    encoding, data = _serde().dumps_typed([list(goto), update])
    held = [upstream.top_checkpoint_id(), encoding, b64encode(data).decode()]
    message.response_metadata[marks.HANDOFF] = held
    call.is_held_back = True
    # Its entry stays in this agent's trail, which goes with the command.
    return Command(update={"messages": [message], "audit": update.get("audit", [])[-1:]})


def hand_off_if_due(state: Mapping[str, Any]) -> None:
    """Before a model turn. The workflow gets the reply with all its results, and the trail."""
    turn = latest_turn(state["messages"])
    held = filter(None, (each.response_metadata.get(marks.HANDOFF) for each in turn))
    # One that was cancelled with its turn has another checkpoint.
    if not (due := [stored for at, *stored in held if at == upstream.top_checkpoint_id()]):
        return
    goto, update = list[Any](), dict[str, Any]()
    for encoding, data in due:
        targets, more = _serde().loads_typed((encoding, b64decode(data)))
        goto, update = goto + targets, update | more
    # A sub-agent's own messages would come between its caller's call and the result.
    if not upstream.is_inside_a_tool(upstream.running_namespaces()[-2:-1]):
        turn = list(map(_unmarked, turn))
        update = _with_turn(update, turn) | {key: state[key] for key in state.keys() & {"audit"}}
        for n, target in enumerate(goto):
            match target:
                case Send(arg={"messages": _}):
                    goto[n] = Send(target.node, _with_turn(target.arg, turn))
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
