"""Reads the frames of one streamed reply as LangChain chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessageChunk, ToolCallChunk, UsageMetadata
from langchain_core.utils.json import parse_partial_json

from agentkit._text import json_or
from agentkit.tongyi._errors import QwenIncompleteStreamError
from agentkit.tongyi._messages import PROVIDER


@dataclass
class _Call:
    # The service's index and id, and the index that LangChain joins chunks by.
    index: int | None
    id: str | None
    slot: int
    name: str = ""
    arguments: str = ""


class Reply:
    """What one request has returned so far. Arguments are only appended, never completed."""

    def __init__(self, first_slot: int) -> None:
        self._first_slot = first_slot
        self.chunks: list[AIMessageChunk] = []
        self.calls: list[_Call] = []
        self.metadata: dict[str, Any] = {"model_provider": PROVIDER, "request_id": None}
        self.usage: UsageMetadata | None = None

    def read(self, frame: Any) -> list[AIMessageChunk]:
        """Take in one of the SDK's frames and return what it adds."""
        self.metadata["request_id"] = frame.request_id or self.metadata["request_id"]
        if frame.usage:
            # Every frame has the running total.
            self.usage = _usage(frame.usage.model_dump())
        sources = frame.search_info.model_dump(exclude_none=True) if frame.search_info else {}
        # They come in one frame or in all; the other frames have empty lists.
        if found := {key: value for key, value in sources.items() if value}:
            self.metadata.setdefault("search_info", {}).update(found)
        if not frame.choices:
            return []
        choice = frame.choices[0]
        if choice.finish_reason not in {None, "", "null"}:
            self.metadata["finish_reason"] = choice.finish_reason
        chunks = [*_split(choice.delta), *self._read_calls(choice.delta.tool_calls or ())]
        self.chunks += chunks
        return chunks

    def close(self) -> list[AIMessageChunk]:
        """Check that the reply is whole. The chunks keep LangChain from completing broken calls."""
        broken, reason = self.broken_calls(), self.metadata.get("finish_reason")
        has_stray_arguments = any(call.arguments and not call.name for call in self.calls)
        if reason is None:
            problem = "The stream ended before the reply was finished; try again."
        elif broken and reason == "length":
            problem = "The reply reached its token limit inside a tool call. Raise max_tokens."
        elif has_stray_arguments and any(call.name and not call.arguments for call in self.calls):
            problem = "The reply holds arguments that belong to none of its tool calls; try again."
        else:
            unfinished = (call for call in broken if _parses(parse_partial_json, call.arguments))
            return [_chunk(call.slot, _unclosable_ending(call.arguments)) for call in unfinished]
        raise QwenIncompleteStreamError(problem)

    def broken_calls(self) -> list[_Call]:
        """Return the calls whose arguments are not a JSON object."""
        return [call for call in self.calls if not _parses(json_or, call.arguments)]

    def _read_calls(self, deltas: Sequence[Any]) -> Iterator[AIMessageChunk]:
        for position, delta in enumerate(deltas):
            name, fragment = delta.function.name or "", delta.function.arguments
            # Several fragments in one frame belong to several calls.
            index = position if delta.index is None and len(deltas) > 1 else delta.index
            call, new_id = self._continued_by(index, delta.id, name), None
            if call is None:
                if not (name or fragment or delta.id):
                    continue
                call = _Call(index, delta.id, self._first_slot + len(self.calls))
                self.calls.append(call)
                new_id = delta.id or f"call_{uuid4().hex}"
            # The name can come late, or again with every fragment.
            new_name = "" if call.name else name
            call.name += new_name
            call.arguments += fragment
            if new_id or new_name or fragment:
                yield _chunk(call.slot, fragment, new_name or None, new_id)

    def _continued_by(self, index: int | None, call_id: str | None, name: str) -> _Call | None:
        at_index = [call for call in self.calls if index in (None, call.index or 0)]
        # Two calls can share an id, so one with a name is looked for at its own index only.
        for call in reversed(at_index if name else at_index or self.calls):
            if call_id and call.id == call_id:
                return call
        if not at_index:
            return None
        last = at_index[-1]
        if name and last.name:
            # Some models give every call the same index, or none.
            is_over = index is None or _parses(json_or, last.arguments)
            if name != last.name or (call_id and last.id and is_over):
                return None
        return last


def _split(delta: Any) -> Iterator[AIMessageChunk]:
    # One kind of content a chunk: `content_blocks` misreads a chunk that mixes them.
    for field in ("reasoning_content", "encrypted_content"):
        if thought := getattr(delta, field, None):
            yield AIMessageChunk(content="", additional_kwargs={field: thought})
    if delta.content:
        yield AIMessageChunk(content=delta.content)


def _chunk(slot: int, text: str, name: str | None = None, id: str | None = None) -> AIMessageChunk:
    call = ToolCallChunk(name=name, args=text, id=id, index=slot)
    return AIMessageChunk(content="", tool_call_chunks=[call])


def _parses(parse: Callable[[str], Any], text: str) -> bool:
    try:
        return isinstance(parse(text), dict)
    except ValueError:
        return False


def _unclosable_ending(arguments: str) -> str:
    """Return an ending that puts broken arguments in `invalid_tool_calls`.

    When LangChain joins chunks it completes unfinished JSON, so `{"amount": 12` would run as 12.
    It gives up only at a bracket that closes nothing.
    """
    brackets = "]" * (arguments.count("[") + 1)
    inside_string = _parses(parse_partial_json, arguments + brackets)
    return f'{brackets}"{brackets}' if inside_string else brackets


def _usage(usage: dict[str, Any]) -> UsageMetadata:
    read, written = usage["input_tokens"], usage["output_tokens"]
    total = usage["total_tokens"] or read + written
    result = UsageMetadata(input_tokens=read, output_tokens=written, total_tokens=total)
    # Some models report it beside the totals.
    if (cached := (usage.get("prompt_tokens_details") or usage).get("cached_tokens")) is not None:
        result["input_token_details"] = {"cache_read": cached}
    if (thought := (usage.get("output_tokens_details") or {}).get("reasoning_tokens")) is not None:
        result["output_token_details"] = {"reasoning": thought}
    return result
