"""The replies that `FakeDashScope` can play, and their form on the wire."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast
from uuid import uuid4

from langchain_core.messages import AIMessage, ToolCall

from agentkit._errors import AgentConfigError
from agentkit.testing._fake_dashscope_rules import RecordedRequest

STATUS_OF_CODE = {
    "InvalidParameter": 400,
    "DataInspectionFailed": 400,
    "Arrearage": 400,
    "InvalidApiKey": 401,
    "AccessDenied": 403,
    "Model.AccessDenied": 403,
    "AllocationQuota.FreeTierOnly": 403,
    "ModelNotFound": 404,
    "Throttling": 429,
    "CommodityNotPurchased": 429,
    "PrepaidBillOverdue": 429,
    "PostpaidBillOverdue": 429,
    "BudgetLimitExceeded": 429,
    "InternalError": 500,
    "RequestTimeOut": 500,
    "ModelUnavailable": 503,
    "ModelServingError": 503,
}
_CHARACTERS_PER_FRAME = 4


@dataclass(frozen=True)
class Failure:
    """An error of the service."""

    code: str
    message: str
    status: int


@dataclass(frozen=True)
class Cut:
    """A reply that stops short."""

    message: AIMessage
    after: int | None
    then: Literal["close", "drop", "stall"] | Failure


Answer: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | AIMessage
ReplyFunction: TypeAlias = Callable[[RecordedRequest], Answer | Failure | Cut]


def to_message(answer: object) -> AIMessage:
    """Return the message that a plain reply stands for."""
    if isinstance(answer, AIMessage):
        return answer
    parts: Sequence[Any] = answer if isinstance(answer, list | tuple) else [answer]
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [part for part in parts if not isinstance(part, str)]
    if all(isinstance(call, dict) and {"name", "args"} <= call.keys() for call in calls):
        return AIMessage(text, tool_calls=[cast(ToolCall, {"id": None} | call) for call in calls])
    raise AgentConfigError(
        f"FakeDashScope cannot play {answer!r}. A reply is text, a tool call, a list of those, "
        "an AIMessage, FakeDashScope.error(...), FakeDashScope.cut(...) or a function."
    )


def bodies(message: AIMessage, request: RecordedRequest, request_id: str) -> list[dict[str, Any]]:
    """Return the JSON body of a plain reply, or of each frame of a streamed one."""
    deltas = list(_deltas(message))
    if not request.stream:
        parts = [_join(deltas)]
    elif request.parameters.get("incremental_output"):
        parts = [*deltas, {}]
    else:
        parts = [*(_join(deltas[: end + 1]) for end in range(len(deltas))), _join(deltas)]
    has_calls = message.tool_calls or message.invalid_tool_calls
    reason = message.response_metadata.get("finish_reason", "tool_calls" if has_calls else "stop")
    usage = _usage(message, request, len(deltas))
    frames = []
    for count, part in enumerate(parts, start=1):
        text = part.get("content", "")
        content = ([{"text": text}] if text else []) if request.multimodal else text
        finished = count == len(parts)
        choice = {
            "finish_reason": reason if finished else "null",
            "message": {"role": "assistant", **part, "content": content},
        }
        written = usage["output_tokens"] if finished else min(count, usage["output_tokens"])
        so_far = {"output_tokens": written, "total_tokens": usage["input_tokens"] + written}
        output: dict[str, Any] = {"choices": [choice]}
        if sources := message.response_metadata.get("search_info"):
            output["search_info"] = sources if count == 1 else {"search_results": []}
        frames.append({"request_id": request_id, "output": output, "usage": usage | so_far})
    return frames


def _deltas(message: AIMessage) -> Iterator[dict[str, Any]]:
    for block in message.content_blocks:
        if block["type"] == "reasoning":
            yield from ({"reasoning_content": p} for p in _pieces(block.get("reasoning", "")))
    yield from ({"content": piece} for piece in _pieces(message.text))
    calls = [
        *(
            (c["id"], c["name"], json.dumps(c["args"], ensure_ascii=False))
            for c in message.tool_calls
        ),
        *((c["id"], c["name"] or "", c["args"] or "") for c in message.invalid_tool_calls),
    ]
    for index, (call_id, name, arguments) in enumerate(calls):
        call = {"index": index, "id": "", "type": "function"}
        opening = {"id": call_id or f"call_{uuid4().hex[:22]}"}
        yield {"tool_calls": [call | opening | {"function": {"name": name, "arguments": ""}}]}
        for piece in _pieces(arguments):
            yield {"tool_calls": [call | {"function": {"arguments": piece}}]}
        yield {"tool_calls": [call | {"function": {}}]}


def _pieces(text: str) -> list[str]:
    size = _CHARACTERS_PER_FRAME
    return [text[start : start + size] for start in range(0, len(text), size)]


def _join(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for delta in deltas:
        for field in delta.keys() - {"tool_calls"}:
            whole[field] = whole.get(field, "") + delta[field]
        for call in delta.get("tool_calls", ()):
            calls = whole.setdefault("tool_calls", [])
            if call["id"]:
                calls.append(call | {"function": dict(call["function"])})
            else:
                calls[-1]["function"]["arguments"] += call["function"].get("arguments", "")
    return whole


def _usage(message: AIMessage, request: RecordedRequest, frames: int) -> dict[str, Any]:
    scripted = message.usage_metadata
    if scripted is None:
        sent = sum(len(_pieces(str(each["content"]))) for each in request.messages)
        return {"input_tokens": sent, "output_tokens": frames}
    usage: dict[str, Any] = {
        "input_tokens": scripted["input_tokens"],
        "output_tokens": scripted["output_tokens"],
    }
    if (cached := scripted.get("input_token_details", {}).get("cache_read")) is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if (thought := scripted.get("output_token_details", {}).get("reasoning")) is not None:
        usage["output_tokens_details"] = {"reasoning_tokens": thought}
    return usage
