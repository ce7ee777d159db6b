"""Give each call in the history one result, and each result a call."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    ToolCall,
    ToolMessage,
)

from ..._messages import error_message, pair_calls, with_call_ids

_NO_RESULT = "No result was recorded for this call. Whether it ran is unknown."
_MALFORMED = "This call was malformed, and did not run."
# The keys of the id and of the arguments, in OpenAI's, Anthropic's and LangChain's blocks.
_CALL_BLOCKS = {
    "function_call": ("call_id", "arguments"),
    "tool_use": ("id", "input"),
    "tool_call": ("id", "args"),
}


def _with_ids(message: AnyMessage) -> AnyMessage:
    if isinstance(message, AIMessage) and any(call["id"] is None for call in message.tool_calls):
        message = message.model_copy(deep=True)
        with_call_ids(ModelResponse([message]))
    return message


def _with_calls_in_blocks(message: AnyMessage) -> AnyMessage:
    """Integrations also send a call that is only a content block, so it too needs a result."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    known = {call["id"] for call in _calls_of(message)}
    calls = [call for call in map(_call_in, message.content) if call and call["id"] not in known]
    if not calls:
        return message
    return message.model_copy(update={"tool_calls": [*message.tool_calls, *calls]})


def _call_in(block: Any) -> ToolCall | None:
    if not isinstance(block, dict) or block.get("type") not in _CALL_BLOCKS:
        return None
    call_id, args = map(block.get, _CALL_BLOCKS[block["type"]])
    if not call_id or not block.get("name"):
        return None
    if isinstance(args, str):
        with suppress(ValueError, RecursionError):
            args = json.loads(args)
    args = args if isinstance(args, dict) else {}
    return ToolCall(name=block["name"], args=args, id=call_id, type="tool_call")


def _paired(history: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Each reply, then one result for each of its calls, then whatever else followed it."""
    starts = [position for position, m in enumerate(history) if isinstance(m, AIMessage)]
    turns = [history[start:end] for start, end in pairwise([0, *starts, len(history)]) if end]
    mended: list[list[AnyMessage]] = []
    strays: list[ToolMessage] = []
    for turn in reversed(turns):  # so that a result which came turns late finds its call
        results = [m for m in turn if isinstance(m, ToolMessage)] + strays
        others: list[AnyMessage] = [m for m in turn if not isinstance(m, ToolMessage)]
        pairs = pair_calls(_calls_of(turn[0]), results)
        used = {id(result) for _, result in pairs}
        strays = [result for result in results if id(result) not in used]
        answers: list[AnyMessage] = [result for result in results if id(result) in used]
        answers += [
            error_message(call, _MALFORMED if "error" in call else _NO_RESULT)
            for call, result in pairs
            if result is None
        ]
        mended.append([*others[:1], *answers, *others[1:]])
    return [message for turn in reversed(mended) for message in turn]


def _calls_of(message: AnyMessage) -> list[ToolCall]:
    if not isinstance(message, AIMessage):
        return []
    malformed: list[Any] = [call for call in message.invalid_tool_calls if call["id"]]
    return [*message.tool_calls, *malformed]


def mended_history(history: Sequence[AnyMessage]) -> list[AnyMessage]:
    return _paired([_with_calls_in_blocks(_with_ids(message)) for message in history])
