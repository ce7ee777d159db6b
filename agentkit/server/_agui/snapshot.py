"""Where a thread stands at the end of a run: its messages, its state and the outcome.

A page runs any call to its tools that has no result, so it is shown none before its turn.
"""

from collections.abc import Iterator, Set
from itertools import accumulate
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import AIMessage, HumanMessage, ToolCall, ToolMessage

from agentkit import _marks as marks
from agentkit._messages import signed_status, users_messages
from agentkit._text import say, shorten, to_json
from agentkit._upstream import reports_a_call_limit
from agentkit.server._agui.attachments import shown_messages, text_in
from agentkit.server._agui.interrupts import interrupt_of
from agentkit.server._agui.transcript import HANDOVER, Transcript, reasoning_id, stand_in
from agentkit.server._exposure import is_a_rejection, reason_in
from agentkit.server._http import dump_json

# Clients send their messages and state back with every request, so both must stay small.
_MAX_MESSAGES_BYTES = 1024 * 1024
_MAX_STATE_BYTES = 512 * 1024
_MAX_MESSAGES = 5_000
_BRIEF_CHARACTERS = 200


class Snapshot:
    def __init__(self, before: Transcript, now: Transcript) -> None:
        self._now, self._exposure = now, now.exposure
        old = {message.id for message in before.stored}
        self._new_replies = [m for m in now.stored if isinstance(m, AIMessage) and m.id not in old]
        was_open = {key for key, _ in before.open_calls}
        # A library cannot send a result while an interrupt is open, so its calls come after.
        had_its_turn = {} if now.is_library and before.interrupts else before.browser_calls
        ready = {} if now.is_library and now.interrupts else now.browser_calls
        self.to_run = {
            key: question.follows_an_approval or (key in was_open and key not in had_its_turn)
            for key, question in ready.items()
        }
        """The calls that the page is to run, each with whether it comes late."""
        # After an edit, the browser must run what the reviewer approved.
        self._args = {now.call_id_of.get(c.id): c.args for c in now.view.pending if not c.reviewers}
        for key, result in now.results.items():
            if (ran := _edited_args(result)) is not None:
                self._args[key] = ran
        self.messages = _bounded_messages(list(self._messages()), self.to_run.keys())
        self.events: list[ui.BaseEvent] = [ui.MessagesSnapshotEvent(messages=self.messages)]
        if now.exposure.state_keys:
            state = _bounded_state(now.exposure.state_of(now.view.top.values))
            self.events.append(ui.StateSnapshotEvent(snapshot=state))

    def outcome(self, refusal: ui.RunErrorEvent | None = None) -> Any:
        if asked := [interrupt_of(q, self._now) for q in self._now.interrupts]:
            error = {"error": {"code": refusal.code, "message": refusal.message}} if refusal else {}
            for each in asked:
                each.metadata = (each.metadata or {}) | error
            return ui.RunFinishedInterruptOutcome(interrupts=asked)
        if not self.to_run and any(map(_is_from_a_guard, self._new_replies)):
            return ui.RunFinishedCancelledOutcome()
        return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=list(self.to_run) or None)

    def _messages(self) -> Iterator[Any]:
        now, language = self._now, self._exposure.language
        answered = {id(result): key for key, result in now.results.items()}
        calls: dict[str, ToolCall] = {}
        late: list[ui.AssistantMessage] = []
        for position, message in enumerate(now.stored):
            message_id = message.id or f"message-{position}"
            if isinstance(message, HumanMessage) and users_messages([message]):
                yield from shown_messages(message_id, message, language, with_media=now.is_library)
            elif isinstance(message, AIMessage):
                calls = {now.id_of(call): call for call in message.tool_calls}
                yield from self._reply(message_id, message, calls)
                # Libraries look for calls only in the messages that a run has added.
                if held := [self._call(k, c) for k, c in calls.items() if self.to_run.get(k)]:
                    key = f"{message_id}{HANDOVER}{held[0].id}"
                    late.append(ui.AssistantMessage(id=key, tool_calls=held))
            elif isinstance(message, ToolMessage) and (call_id := answered.get(id(message))):
                yield self._result(message_id, message, call_id, calls[call_id]["name"])
        for key in now.with_staff:
            yield stand_in(key, say("result.in_review", language), {"status": "in_review"})
        yield from late

    def _reply(self, key: str, message: AIMessage, calls: dict[str, ToolCall]) -> Iterator[Any]:
        if thought := self._exposure.reasoning_of(message):
            yield ui.ReasoningMessage(id=reasoning_id(key), content=thought)
        shown = [
            self._call(call_id, call)
            for call_id, call in calls.items()
            if call["name"] not in self._now.browser_tools
            or call_id in self._now.results
            or self.to_run.get(call_id) is False
        ]
        text = self._exposure.text_of(message)
        yield ui.AssistantMessage(id=key, content=text, tool_calls=shown or None)

    def _call(self, call_id: str, call: ToolCall) -> ui.ToolCall:
        name = call["name"]
        args = {} if name in self._exposure.hidden_tools else self._args.get(call_id, call["args"])
        return ui.ToolCall(id=call_id, function=ui.FunctionCall(name=name, arguments=to_json(args)))

    def _result(self, key: str, result: ToolMessage, call_id: str, tool: str) -> ui.ToolMessage:
        text = self._exposure.result_of(tool, result)
        error = text if result.status == "error" and signed_status(result) != "unknown" else None
        ending: dict[str, Any] = {"error": error, "metadata": _metadata_of(result)}
        return ui.ToolMessage(id=key, tool_call_id=call_id, content=text, **ending)


def _is_from_a_guard(reply: AIMessage) -> bool:
    """Whether a guard ended the run with this, in the model's place."""
    return signed_status(reply) == "refused" or reports_a_call_limit(reply)


def _edited_args(result: ToolMessage) -> dict[str, Any] | None:
    """What the tool ran with, if a person edited its call."""
    metadata = result.response_metadata
    outcome = metadata.get(marks.OUTCOME, {})
    if marks.EDITED in metadata:
        return dict(metadata[marks.EDITED])
    is_edited = any(each["decision"] == "edit" for each in outcome.get("decisions", ()))
    return outcome.get("executed_args") if is_edited else None


def _metadata_of(result: ToolMessage) -> dict[str, Any] | None:
    """How a call ended, as data, so that a page need not show words meant for the model."""
    outcome = result.response_metadata.get(marks.OUTCOME, {})
    is_users_no = is_a_rejection(result) and "review_id" not in outcome
    ending = {
        "status": "rejected" if is_users_no else outcome.get("status"),
        "edited": _edited_args(result) is not None,
        "reason": is_users_no and reason_in(result),
    }
    return {key: value for key, value in ending.items() if value} or None


def _bounded_messages(messages: list[Any], to_run: Set[str]) -> list[Any]:
    """Oldest first, tool traffic and attachments are cut; then whole messages are left out."""
    sizes = [_size(message) for message in messages]
    excess = sum(sizes) - _MAX_MESSAGES_BYTES
    for position, message in enumerate(messages):
        if excess <= 0:
            break
        _abridge(message, to_run)
        excess -= sizes[position] - (size := _size(message))
        sizes[position] = size
    needed = {n for n, message in enumerate(messages) if _calls(message) & to_run}
    # One huge message must not take all that came before it along.
    largest = _MAX_MESSAGES_BYTES // 2 if excess > 0 else _MAX_MESSAGES_BYTES
    places = [n for n, size in enumerate(sizes) if size <= largest or n in needed]
    count = _how_many_fit([sizes[n] for n in places[-_MAX_MESSAGES:]], _MAX_MESSAGES_BYTES)
    kept = [messages[n] for n in sorted(needed.union(places[len(places) - count :]))]
    calls = {key for message in kept for key in _calls(message)}
    return [m for m in kept if not isinstance(m, ui.ToolMessage) or m.tool_call_id in calls]


def _bounded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A list keeps its latest items. Any other value that does not fit is left out."""
    room, kept = _MAX_STATE_BYTES, {}
    sizes = {key: _size(value) for key, value in state.items()}
    for key in sorted(state, key=sizes.__getitem__):
        if sizes[key] <= room:
            kept[key] = state[key]
        elif isinstance(items := state[key], list):
            count = _how_many_fit([_size(item) for item in items], room)
            kept[key] = items[len(items) - count :]
        room -= _size(kept[key]) if key in kept else 0
    return {key: kept[key] for key in state if key in kept}


def _abridge(message: Any, to_run: Set[str]) -> None:
    if isinstance(message, ui.UserMessage):
        message.content = text_in(message)
    if isinstance(message, ui.ToolMessage | ui.ReasoningMessage):
        message.content = shorten(str(message.content), _BRIEF_CHARACTERS)
    if isinstance(message, ui.ToolMessage) and message.error:
        message.error = text_in(message)
    for call in getattr(message, "tool_calls", None) or ():
        if call.id not in to_run and len(text := call.function.arguments) > _BRIEF_CHARACTERS:
            call.function.arguments = to_json({"…": shorten(text, _BRIEF_CHARACTERS)})


def _calls(message: Any) -> set[str]:
    return {call.id for call in getattr(message, "tool_calls", None) or ()}


def _how_many_fit(sizes: list[int], room: int) -> int:
    """Counted from the end."""
    return sum(total <= room for total in accumulate(reversed(sizes)))


def _size(value: Any) -> int:
    """As it is sent, with the comma after it."""
    return len(dump_json(value)) + 1
