"""The messages that a page is shown.

A page runs any call to its tools that has no result, so it is shown none before its turn.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    ToolCall,
    ToolMessage,
    get_notification_metadata,
)

from agentkit._messages import signed_status
from agentkit._text import to_json
from agentkit.server._attachments import as_shown, refusal_notice
from agentkit.server._endings import edited_args, ending_of
from agentkit.server._exposure import Exposure
from agentkit.server._transcript import Transcript

_WITH_STAFF = "Waiting for review by staff. It has not run."
_HANDOVER = "-handover-"


def reply_id(message_id: str) -> str:
    """Of the stored reply that a page's message stands for."""
    return message_id.partition(_HANDOVER)[0]


def reasoning_id(message_id: str) -> str:
    return f"{message_id}-reasoning"


def stand_in_id(call_id: str) -> str:
    return f"{call_id}-not-run"


class Snapshot:
    def __init__(
        self,
        transcript: Transcript,
        exposure: Exposure,
        handed_over: Mapping[str, bool],
        *,
        with_media: bool,
    ) -> None:
        """`handed_over` has the calls that the page is to run, each with whether it comes late."""
        self._transcript, self._exposure, self._handed_over = transcript, exposure, handed_over
        self._with_media = with_media
        self._asked = {
            transcript.call_id_of.get(call.id): call.args
            for call in transcript.view.pending
            if not call.reviewers
        }
        for key, result in transcript.results.items():
            if (ran := edited_args(result)) is not None:
                self._asked[key] = ran

    def messages(self) -> Iterator[Any]:
        answered: dict[int, ToolCall] = {}
        late: list[ui.AssistantMessage] = []
        for position, message in enumerate(self._transcript.stored):
            message_id = message.id or f"message-{position}"
            if isinstance(message, HumanMessage) and not get_notification_metadata(message):
                yield as_shown(message_id, message, with_media=self._with_media)
                yield from filter(None, [refusal_notice(message)])
            elif isinstance(message, AIMessage):
                results = self._transcript.results
                calls = {self._transcript.id_of(call): call for call in message.tool_calls}
                answered = {id(results[key]): call for key, call in calls.items() if key in results}
                yield from self._reply(message_id, message, calls)
                # Libraries look for calls only in the messages that a run has added.
                if held := [self._call(c) for k, c in calls.items() if self._handed_over.get(k)]:
                    key = f"{message_id}{_HANDOVER}{held[0].id}"
                    late.append(ui.AssistantMessage(id=key, tool_calls=held))
            elif isinstance(message, ToolMessage) and (call := answered.get(id(message))):
                yield self._result(message_id, message, call)
        # Without a result, a client would take the call for one that it has to answer.
        for key in self._transcript.with_staff:
            yield ui.ToolMessage(
                id=stand_in_id(key),
                tool_call_id=key,
                content=_WITH_STAFF,
                metadata={"status": "in_review"},
            )
        yield from late

    def _reply(
        self, message_id: str, message: AIMessage, calls: dict[str, ToolCall]
    ) -> Iterator[Any]:
        if thought := self._exposure.reasoning_of(message):
            yield ui.ReasoningMessage(id=reasoning_id(message_id), content=thought)
        shown = [
            self._call(call)
            for key, call in calls.items()
            if call["name"] not in self._transcript.browser_tools
            or key in self._transcript.results
            or self._handed_over.get(key) is False
        ]
        text = self._exposure.text_of(message)
        yield ui.AssistantMessage(id=message_id, content=text, tool_calls=shown or None)

    def _call(self, call: ToolCall) -> ui.ToolCall:
        call_id, name = self._transcript.id_of(call), call["name"]
        # After an edit, the browser must run what the reviewer approved.
        args = {} if name in self._exposure.hidden_tools else self._asked.get(call_id, call["args"])
        return ui.ToolCall(id=call_id, function=ui.FunctionCall(name=name, arguments=to_json(args)))

    def _result(self, message_id: str, message: ToolMessage, call: ToolCall) -> ui.ToolMessage:
        text = self._exposure.result_of(call["name"], message)
        is_unknown = signed_status(message) == "unknown"
        return ui.ToolMessage(
            id=message_id,
            tool_call_id=self._transcript.id_of(call),
            content=text,
            error=text if message.status == "error" and not is_unknown else None,
            metadata=ending_of(message),
        )
