"""Reads the frames of one streamed reply as LangChain chunks."""

import json
from collections.abc import Callable, Iterator
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessageChunk, ToolCallChunk, UsageMetadata
from langchain_core.utils.json import parse_partial_json

from agentkit.tongyi._errors import QwenIncompleteStreamError


class Reply:
    """What one request has returned so far."""

    def __init__(self, first_call_index: int) -> None:
        self._first_call_index = first_call_index
        self.chunks: list[AIMessageChunk] = []
        self.arguments: dict[int, str] = {}
        self.request_id: str | None = None
        self.finish_reason: str | None = None
        self.usage: UsageMetadata | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    def read(self, frame: Any) -> list[AIMessageChunk]:
        """Take in one of the SDK's frames and return what it adds."""
        self.request_id = frame.request_id or self.request_id
        if frame.usage:
            # Every frame has the running total.
            self.usage = _usage(frame.usage.model_dump())
        if not frame.choices:
            return []
        choice = frame.choices[0]
        if choice.finish_reason not in {None, "", "null"}:
            self.finish_reason = choice.finish_reason
        chunks = list(self._split(choice.delta))
        self.chunks += chunks
        return chunks

    def close(self) -> list[AIMessageChunk]:
        """Check that the reply is whole, and return the chunks that end its tool calls."""
        if self.finish_reason is None:
            raise QwenIncompleteStreamError(
                "The stream ended before the reply was finished; try again.",
                request_id=self.request_id,
            )
        broken = self.broken_arguments()
        if broken and self.finish_reason == "length":
            raise QwenIncompleteStreamError(
                "The reply reached its token limit inside a tool call. Raise max_tokens.",
                request_id=self.request_id,
            )
        return [
            _call_chunk(index, _unclosable_ending(text))
            for index, text in broken.items()
            if _parses(parse_partial_json, text)
        ]

    def broken_arguments(self) -> dict[int, str]:
        """Return the arguments that are not a JSON object, by the index of their call."""
        return {i: text for i, text in self.arguments.items() if not _parses(_strict_json, text)}

    def _split(self, delta: Any) -> Iterator[AIMessageChunk]:
        # One kind of content a chunk: `content_blocks` misreads a chunk that mixes them.
        if delta.reasoning_content:
            extra = {"reasoning_content": delta.reasoning_content}
            yield AIMessageChunk(content="", additional_kwargs=extra)
        if delta.content:
            yield AIMessageChunk(content=delta.content)
        for position, call in enumerate(delta.tool_calls or ()):
            index = self._first_call_index + (position if call.index is None else call.index)
            fragment = call.function.arguments
            if index not in self.arguments:
                self.arguments[index] = fragment
                call_id = call.id or f"call_{uuid4().hex}"
                yield _call_chunk(index, fragment, call.function.name, call_id)
            elif fragment:
                self.arguments[index] += fragment
                yield _call_chunk(index, fragment)


def _call_chunk(
    index: int, fragment: str, name: str | None = None, call_id: str | None = None
) -> AIMessageChunk:
    call = ToolCallChunk(name=name, args=fragment, id=call_id, index=index)
    return AIMessageChunk(content="", tool_call_chunks=[call])


def _strict_json(text: str) -> Any:
    # Raw line breaks inside strings are accepted, as they are by LangChain.
    return json.loads(text, strict=False)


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
    result = UsageMetadata(
        input_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
        total_tokens=usage["total_tokens"] or usage["input_tokens"] + usage["output_tokens"],
    )
    # Some models report it beside the totals.
    if (cached := (usage.get("prompt_tokens_details") or usage).get("cached_tokens")) is not None:
        result["input_token_details"] = {"cache_read": cached}
    if (thought := (usage.get("output_tokens_details") or {}).get("reasoning_tokens")) is not None:
        result["output_token_details"] = {"reasoning": thought}
    return result
