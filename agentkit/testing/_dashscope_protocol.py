"""DashScope's native protocol: the requests that it refuses, and its replies on the wire."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.outputs import GenerationChunk

from agentkit._messages import reasoning_in
from agentkit._text import json_or
from agentkit.testing._scripted_model import calls_as_text, new_call_id, pairing_fault, pieces

_UNPAID = ("CommodityNotPurchased", "PrepaidBillOverdue", "PostpaidBillOverdue")
_CODES = {
    400: ("InvalidParameter", "DataInspectionFailed", "Arrearage"),
    401: ("InvalidApiKey",),
    403: ("AccessDenied", "Model.AccessDenied", "AllocationQuota.FreeTierOnly"),
    404: ("ModelNotFound",),
    429: ("Throttling", "BudgetLimitExceeded", *_UNPAID),
    500: ("InternalError", "RequestTimeOut"),
    503: ("ModelUnavailable", "ModelServingError"),
}
STATUS_OF_CODE = {code: status for status, codes in _CODES.items() for code in codes}
_ROLES = ("system", "assistant", "user", "tool")


@dataclass(frozen=True)
class RecordedRequest:
    """One request as it arrived. The key is not kept.

    Attributes:
        model: The model's name.
        messages: The conversation, as dicts in DashScope's format.
        parameters: Everything else that was asked for, such as `tools` and `temperature`.
        stream: Whether the reply was asked for as server-sent events.
        multimodal: Whether it came to the multimodal path rather than the text path.
        connection: Which connection carried it, counted from 1.
    """

    model: str
    messages: list[dict[str, Any]]
    parameters: dict[str, Any]
    stream: bool
    multimodal: bool
    connection: int


def faults(request: RecordedRequest, max_repeats: int | None) -> Iterator[str]:
    """Yield why the service would answer `InvalidParameter`. Only the first can be relied on."""
    messages, parameters = request.messages, request.parameters
    for message in messages:
        content = message.get("content")
        if message.get("role") not in _ROLES:
            yield f"{message.get('role')} is not one of {list(_ROLES)}"
        if content is None:
            yield "The content field is a required field."
        if isinstance(content, list) and not request.multimodal:
            yield "Content must be a string on the text path."
        if isinstance(content, list) and any("image_url" in part for part in content):
            yield 'An image part must have the form {"image": url}.'
        for call in message.get("tool_calls", ()):
            if not isinstance(json_or(call["function"].get("arguments", "")), dict):
                yield 'The "function.arguments" parameter must be in JSON format.'

    if not any(message["role"] == "user" for message in messages):
        yield "The input messages do not contain a message with the role of user."
    if fault := pairing_fault(messages):
        yield fault
    if messages[-1]["role"] not in {"user", "tool"} and not messages[-1].get("partial"):
        yield "The last message must have the role of user or tool."
    turns = (message for message in messages if message["role"] != "tool")
    rounds = ([call["function"] for call in turn.get("tool_calls", ())] for turn in turns)
    for calls, repeats in groupby(rounds):
        if calls and max_repeats is not None and len(list(repeats)) > max_repeats:
            yield "Repetitive tool calls detected in the conversation history."

    choice = parameters.get("tool_choice", "auto")
    if isinstance(choice, str) and choice not in {"auto", "none"}:
        yield 'tool_choice is one of the strings that should be ["none", "auto"]'
    if parameters.get("enable_thinking"):
        if isinstance(choice, dict):
            yield "tool_choice cannot be set to required or object in thinking mode."
        if not (request.stream and parameters.get("incremental_output")):
            yield "enable_thinking needs a stream with incremental_output."
    if any(tool["function"]["name"] == "search" for tool in parameters.get("tools", ())):
        yield "Tool names are not allowed to be [search]"
    mentions_json = any("json" in str(message["content"]).lower() for message in messages)
    if parameters.get("response_format") == {"type": "json_object"} and not mentions_json:
        yield 'A message must contain the word "json" to use response_format json_object.'
    if not 0 <= parameters.get("temperature", 1) < 2:
        yield "Temperature should be in [0.0, 2.0)."
    if not 0 < parameters.get("top_p", 1) <= 1:
        yield "Range of top_p should be (0.0, 1.0]."


def texts_in(data: object) -> Iterator[str]:
    """Yield what moderation reads in messages: their content, reasoning and arguments."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, list):
        for item in data:
            yield from texts_in(item)
    elif isinstance(data, dict):
        for key in ("content", "text", "reasoning_content", "tool_calls", "function", "arguments"):
            yield from texts_in(data.get(key))


def bodies(message: AIMessage, request: RecordedRequest) -> list[dict[str, Any]]:
    """Return the JSON body of a plain reply, or of each frame of a streamed one."""
    parts = [*_deltas(message), {}]
    usage = _usage(message, request, len(parts) - 1)
    if not (request.stream and request.parameters.get("incremental_output")):
        # Adding LangChain's chunks joins their text, and their lists by index.
        sums = accumulate(GenerationChunk(text="", generation_info=part) for part in parts)
        parts = [each.generation_info or {} for each in sums][0 if request.stream else -1 :]
    has_calls = message.tool_calls or message.invalid_tool_calls
    reason = message.response_metadata.get("finish_reason", "tool_calls" if has_calls else "stop")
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
        frames.append({"output": output, "usage": usage | so_far})
    return frames


def _deltas(message: AIMessage) -> Iterator[dict[str, Any]]:
    yield from ({"reasoning_content": piece} for piece in pieces(reasoning_in(message)))
    yield from ({"content": piece} for piece in pieces(message.text))
    for index, (call_id, name, arguments) in enumerate(calls_as_text(message)):
        call = {"index": index, "id": "", "type": "function"}
        opening = {"name": name or "", "arguments": ""}
        yield {"tool_calls": [call | {"id": call_id or new_call_id(), "function": opening}]}
        for piece in pieces(arguments):
            yield {"tool_calls": [call | {"function": {"arguments": piece}}]}
        yield {"tool_calls": [call | {"function": {}}]}


def _usage(message: AIMessage, request: RecordedRequest, frames: int) -> dict[str, Any]:
    sent = sum(len(pieces(str(each["content"]))) for each in request.messages)
    scripted: Any = message.usage_metadata or {"input_tokens": sent, "output_tokens": frames}
    usage = {name: scripted[name] for name in ("input_tokens", "output_tokens")}
    if (cached := scripted.get("input_token_details", {}).get("cache_read")) is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if (thought := scripted.get("output_token_details", {}).get("reasoning")) is not None:
        usage["output_tokens_details"] = {"reasoning_tokens": thought}
    return usage
