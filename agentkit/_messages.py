"""Read tool calls and their results, whatever ids the provider gave them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from types import EllipsisType
from typing import Any, TypeAlias, cast
from uuid import uuid4

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    ToolCall,
    ToolMessage,
)
from langchain_core.messages.utils import convert_to_messages
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES
from langgraph.types import Command, Overwrite

from agentkit import _marks as marks
from agentkit._text import to_json
from agentkit._upstream import source_of

ToolResult: TypeAlias = ToolMessage | Command[Any]
Pairs: TypeAlias = list[tuple[ToolCall, ToolMessage | None]]


_NO_RESULT = "No result was recorded for this call. Whether it ran is unknown."
MALFORMED = "This call was malformed, and did not run."
MEDIA_BLOCKS = ("image", "audio", "video", "file")
# What a block may have beside its text or address. Any other key makes it a row of data.
_BLOCK_KEYS = {"type", "text", "url", "file_id", "file", "image_url", "mime_type", "filename"}
_BLOCK_KEYS |= {"index", "extras", "annotations", "citations", "cache_control", "detail"}
_SOURCE_KEYS = {"data", "url", "file_id", "content"}


def users_messages(messages: Sequence[BaseMessage]) -> list[HumanMessage]:
    """Without the summaries and notes that are written in the user's role."""
    return [m for m in messages if isinstance(m, HumanMessage) and not source_of(m)]


def turn_of(messages: Sequence[BaseMessage]) -> str | None:
    """Names the turn that a list of messages ends in."""
    return next((m.id for m in reversed(messages) if isinstance(m, HumanMessage)), None)


def has_acted(messages: Sequence[BaseMessage]) -> bool:
    """Whether a tool has been called since the user last spoke."""
    said = (m for m in reversed(messages) if isinstance(m, ToolMessage) or users_messages([m]))
    return isinstance(next(said, None), ToolMessage)


def latest_turn(messages: Sequence[BaseMessage]) -> Sequence[Any]:
    """The latest model reply, and all that follows it."""
    starts = (n for n in reversed(range(len(messages))) if isinstance(messages[n], AIMessage))
    return messages[next(starts, len(messages)) :]


def latest_calls(messages: Sequence[BaseMessage]) -> Pairs:
    """The calls of the latest model reply, each with its result if it has one."""
    turn = latest_turn(messages)
    results = [message for message in turn if isinstance(message, ToolMessage)]
    return pair_calls(turn[0].tool_calls, results) if turn else []


def every_call(messages: Sequence[BaseMessage]) -> Pairs:
    """The calls of every reply, each with its result if it has one."""
    return [pair for turn in _turns(messages) for pair in latest_calls(turn)]


def _turns(messages: Sequence[Any]) -> list[Sequence[Any]]:
    """Split before each model reply."""
    starts = [position for position, m in enumerate(messages) if isinstance(m, AIMessage)]
    return [messages[start:end] for start, end in pairwise([0, *starts, len(messages)]) if end]


def pair_calls(calls: list[ToolCall], results: list[ToolMessage]) -> Pairs:
    paired: dict[int, ToolMessage] = {}
    # Ids can repeat within a reply, so matches that agree on the name too go first.
    for by_name in (True, False):
        for index, call in enumerate(calls):
            for result in () if index in paired else results:
                same_id = result.tool_call_id == (call["id"] or "")
                if same_id and (result.name == call["name"] or not by_name):
                    paired[index] = result
                    results = [other for other in results if other is not result]
                    break
    return [(call, paired.get(index)) for index, call in enumerate(calls)]


def with_results(history: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Each reply, then one result for each of its calls, then whatever else followed it."""
    mended: list[list[AnyMessage]] = []
    strays: list[ToolMessage] = []
    for turn in reversed(_turns(history)):  # so that a result which came turns late finds its call
        results = [m for m in turn if isinstance(m, ToolMessage)] + strays
        others: list[AnyMessage] = [m for m in turn if not isinstance(m, ToolMessage)]
        pairs = pair_calls(calls_of(turn[0]), results)
        used = {id(result) for _, result in pairs}
        strays = [result for result in results if id(result) not in used]
        answers: list[AnyMessage] = [result for result in results if id(result) in used]
        unanswered = (call for call, result in pairs if result is None)
        answers += [error_message(c, MALFORMED if "error" in c else _NO_RESULT) for c in unanswered]
        mended.append([*others[:1], *answers, *others[1:]])
    return [message for turn in reversed(mended) for message in turn]


def calls_of(message: AnyMessage) -> list[ToolCall]:
    if not isinstance(message, AIMessage):
        return []
    malformed: list[Any] = [call for call in message.invalid_tool_calls if call["id"]]
    return [*message.tool_calls, *malformed]


def with_call_ids(response: ModelResponse[Any]) -> ModelResponse[Any]:
    """Name the calls that came with no id; LangChain cannot match a result to them."""
    for message in response.result:
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            if call["id"] is None:
                call["id"] = f"call_{uuid4().hex}"
    return response


def error_message(call: ToolCall, text: str) -> ToolMessage:
    message = result_for(call, text, "error")
    message.response_metadata[marks.OWN_WORDS] = True
    return message


def result_for(call: ToolCall, text: str, status: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call["id"] or "", name=call["name"], status=status)


def holds_data(message: BaseMessage) -> bool:
    """Whether a tool returned a list that LangChain took for content blocks, by `type` alone."""
    parts = message.content
    is_a_list = isinstance(message, ToolMessage) and isinstance(parts, list)
    return is_a_list and (not parts or any(map(_is_a_row, parts)))


def _is_a_row(part: Any) -> bool:
    match part:
        case {"type": "image" | "file", "url": str(url)} if not re.match(r"[\w+.-]{2,}:", url):
            return True  # a path, which no provider could fetch
        case {"source": {"type": _} as source} if source.keys() & _SOURCE_KEYS:
            return False
        case {"base64": str()} | {"source_type": "base64" | "url" | "id"}:
            return False
        case (
            {"type": "text", "text": str()}
            | {"type": "image" | "file", "url": str()}
            | {"type": "image" | "file", "file_id": str()}
            | {"type": "file", "file": dict()}
            | {"type": "image_url", "image_url": _}
        ):
            own_id = {"id"} if str(part.get("id") or "lc_").startswith("lc_") else set()
            return bool(part.keys() - _BLOCK_KEYS - own_id)
    return isinstance(part, dict) and part.get("type") in TOOL_MESSAGE_BLOCK_TYPES


def readable(message: BaseMessage) -> BaseMessage:
    """With a tool's data as JSON text, as LangChain writes any other list."""
    if not holds_data(message):
        return message
    return message.model_copy(update={"content": to_json(message.content)})


def media_in(message: BaseMessage) -> list[str]:
    return [b["type"] for b in readable(message).content_blocks if b["type"] in MEDIA_BLOCKS]


def reasoning_in(message: BaseMessage) -> str:
    blocks = (block for block in message.content_blocks if block["type"] == "reasoning")
    return "".join(block.get("reasoning") or "" for block in blocks)


def without_edit_notice(message: BaseMessage) -> str:
    """Its text for a person. The notice is known by its mark, as a tool could write its words."""
    text = str(readable(message).text)
    if marks.EDITED in message.response_metadata:
        return text.split("\n\nTool response:", 1)[-1].removeprefix("\n")
    return text


def signed_status(message: BaseMessage) -> str | None:
    """The status that the pack put on a message, if it wrote the message."""
    return cast("str | None", message.response_metadata.get(marks.OUTCOME, {}).get("status"))


def message_in(result: Any, call_id: str | EllipsisType | None) -> ToolMessage | None:
    """The message that answers a call (any, for `...`), in any shape of a tool's result."""
    if isinstance(result, dict) and "__overwrite__" in result:
        result = Overwrite(result["__overwrite__"])
    if isinstance(result, Overwrite):  # a whole history, where an older call may have the same id
        result = result.value[::-1] if isinstance(result.value, list) else result.value
    if isinstance(result, dict) and "tool_call_id" in result:
        (result,) = convert_to_messages([result])
    if isinstance(result, ToolMessage):
        return result if call_id in (result.tool_call_id, ...) else None
    if isinstance(result, Command):
        update = result.update
        pairs = update.items() if isinstance(update, dict) else update
        if isinstance(update, dict | list | tuple):
            result = [p[1] for p in pairs or () if isinstance(p, tuple) and p[0] == "messages"]
        else:
            result = [getattr(update, "messages", None)]
    if isinstance(result, list | tuple):
        return next(filter(None, (message_in(part, call_id) for part in result)), None)
    return None


def with_update(result: Any, update: dict[str, Any], goto: Any = ()) -> ToolResult:
    """A tool's result plus a state update. Lists and counts that both write are added up."""
    if isinstance(result, ToolMessage):
        return Command(update={"messages": [result], **update}, goto=goto)
    if isinstance(result, Command) and isinstance(result.update, dict | None):
        merged = dict(result.update or {})
        for key, value in update.items():
            adds_up = key in merged and isinstance(value, list | int)
            merged[key] = merged[key] + value if adds_up else value
        return replace(result, update=merged, goto=result.goto or goto)
    # LangGraph takes a list of results, though the hook's signature does not say so.
    parts = result if isinstance(result, list) else [result]
    return cast("ToolResult", [*parts, Command(update=update, goto=goto)])


def handoff_in(result: object) -> Command[Any] | None:
    """Of a list that holds one, LangGraph keeps nothing else."""
    parts = result if isinstance(result, list) else [result]
    found = [each for each in parts if isinstance(each, Command) and each.graph == Command.PARENT]
    return found[0] if len(found) == 1 else None
