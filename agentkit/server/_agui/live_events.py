"""Turn a run's messages into AG-UI events as they come. Browser calls wait for the run's end."""

from collections.abc import Collection, Iterator
from typing import Any
from uuid import uuid4

import ag_ui.core as ui
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage

from agentkit._text import say, to_json
from agentkit.server._agui.snapshot import Snapshot
from agentkit.server._agui.transcript import Transcript, reasoning_id, stand_in


class _Reply:
    def __init__(self) -> None:
        self.calls: dict[object, str] = {}
        self.ends: dict[str, list[ui.BaseEvent]] = {}
        """For each part that has begun (reasoning, text, calls), the events that will end it."""


class LiveEvents:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._exposure = transcript, transcript.exposure
        self._known = {message.id for message in transcript.stored}
        self._replies: dict[str, _Reply] = {}  # a workflow can run two models at once
        self._open_calls = [(key, call["id"], call["name"]) for key, call in transcript.open_calls]
        self._streamed_messages: set[str] = set()
        self._streamed_calls: dict[str, str] = {}

    def of(self, message: BaseMessage) -> Iterator[ui.BaseEvent]:
        if message.id and message.id in self._known:
            return
        if isinstance(message, AIMessage):
            yield from self._reply(message)
        elif isinstance(message, ToolMessage):
            yield from self._result(message)

    @property
    def has_a_hidden_call(self) -> bool:
        return any(name in self._exposure.hidden_tools for *_, name in self._open_calls)

    def finish(self, now: Transcript, snapshot: Snapshot) -> Iterator[ui.BaseEvent]:
        """Leave only the open calls looking open, and hand the page its own."""
        yield from self._close(list(self._replies))
        still_open = {key for key, _ in now.open_calls} - set(now.with_staff)
        results = {m.tool_call_id: m for m in snapshot.messages if isinstance(m, ui.ToolMessage)}
        for key, *_ in self._open_calls:
            if key in self._streamed_calls and key not in still_open:
                text = say("result.discarded", self._exposure.language)
                result = results.get(key) or stand_in(key, text)
                yield _result_event(result.id, key, result.content)
        replies = [m for m in snapshot.messages if isinstance(m, ui.AssistantMessage)]
        for reply in replies:
            for call in (c for c in reply.tool_calls or () if c.id in snapshot.to_run):
                yield from self._begin(reply.id)
                yield _call_start(reply.id, call.id, call.function.name)
                yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
                yield ui.ToolCallEndEvent(tool_call_id=call.id)
        # assistant-ui keeps interrupts on the last message, and drops them unless the run began it.
        has_place = replies and replies[-1].id in self._streamed_messages
        if now.interrupts and now.is_library and not has_place:
            yield from self._begin(str(uuid4()))

    def _begin(self, message_id: str) -> Iterator[ui.BaseEvent]:
        """assistant-ui begins a message only on these events."""
        if message_id not in self._streamed_messages:
            self._streamed_messages.add(message_id)
            yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
            yield ui.TextMessageEndEvent(message_id=message_id)

    def _close(self, message_ids: Collection[str]) -> Iterator[ui.BaseEvent]:
        for message_id in message_ids:
            for events in self._replies.pop(message_id).ends.values():
                yield from events

    def _reply(self, message: AIMessage) -> Iterator[ui.BaseEvent]:
        message_id = message.id or str(uuid4())
        reply = self._replies.setdefault(message_id, _Reply())
        if thought := self._exposure.reasoning_of(message):
            key = reasoning_id(message_id)
            if "reasoning" not in reply.ends:
                ends = ui.ReasoningMessageEndEvent, ui.ReasoningEndEvent
                reply.ends["reasoning"] = [end(message_id=key) for end in ends]
                yield ui.ReasoningStartEvent(message_id=key)
                yield ui.ReasoningMessageStartEvent(message_id=key, role="reasoning")
            yield ui.ReasoningMessageContentEvent(message_id=key, delta=thought)
        text, pieces = self._exposure.text_of(message), _call_pieces(message)
        if text or pieces:
            yield from reply.ends.pop("reasoning", ())
        if text:
            if "text" not in reply.ends:
                reply.ends["text"] = [ui.TextMessageEndEvent(message_id=message_id)]
                self._streamed_messages.add(message_id)
                yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
            yield ui.TextMessageContentEvent(message_id=message_id, delta=text)
        for piece in pieces:
            yield from self._call(message_id, reply, piece)
        if not isinstance(message, AIMessageChunk) or message.chunk_position == "last":
            yield from self._close([message_id])

    def _call(self, message_id: str, reply: _Reply, piece: Any) -> Iterator[ui.BaseEvent]:
        key, name = object() if piece.get("index") is None else piece["index"], piece["name"]
        if key not in reply.calls:
            call_id = self._transcript.claim_id(piece["id"], message_id, len(reply.calls))
            reply.calls[key] = call_id
            self._open_calls.append((call_id, piece["id"], name))
            if self._is_streamed(name):
                self._streamed_calls[call_id] = name
                if self._transcript.is_library:
                    yield from self._begin(message_id)
                self._streamed_messages.add(message_id)
                yield _call_start(message_id, call_id, name)
                reply.ends[f"call {call_id}"] = [ui.ToolCallEndEvent(tool_call_id=call_id)]
                if name in self._exposure.hidden_tools:
                    yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta="{}")
        name = self._streamed_calls.get(reply.calls[key])
        if piece["args"] and name and name not in self._exposure.hidden_tools:
            yield ui.ToolCallArgsEvent(tool_call_id=reply.calls[key], delta=piece["args"])

    def _is_streamed(self, name: str | None) -> bool:
        """A call whose name comes in a later piece could be anything."""
        return bool(name) and name not in self._transcript.browser_tools

    def _result(self, message: ToolMessage) -> Iterator[ui.BaseEvent]:
        fitting = [call for call in self._open_calls if call[1] == message.tool_call_id]
        fitting = [call for call in fitting if call[2] == message.name] or fitting
        if len(fitting) != 1:
            return  # the ids do not tell which call it is; the closing snapshot will
        self._open_calls.remove(fitting[0])
        call_id, _, name = fitting[0]
        yield from self._close([k for k, r in self._replies.items() if call_id in r.calls.values()])
        if self._is_streamed(name):
            text = self._exposure.result_of(name, message)
            yield _result_event(message.id or str(uuid4()), call_id, text)


def _call_start(parent: str, key: str, name: str) -> ui.BaseEvent:
    return ui.ToolCallStartEvent(tool_call_id=key, tool_call_name=name, parent_message_id=parent)


def _result_event(key: str, call_id: str, text: Any) -> ui.BaseEvent:
    return ui.ToolCallResultEvent(message_id=key, tool_call_id=call_id, content=text, role="tool")


def _call_pieces(message: AIMessage) -> list[Any]:
    if isinstance(message, AIMessageChunk):
        return message.tool_call_chunks
    return [{**call, "args": to_json(call["args"])} for call in message.tool_calls]
