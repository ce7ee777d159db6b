"""Where a thread stands at the end of a run, as a page is told it."""

from collections.abc import Iterator
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import AIMessage

from agentkit._messages import signed_status
from agentkit._upstream import reports_a_call_limit
from agentkit.server._bounds import bounded_messages, bounded_state
from agentkit.server._exposure import Exposure
from agentkit.server._interrupts import interrupt_of
from agentkit.server._snapshot import Snapshot
from agentkit.server._transcript import Transcript


def is_from_a_library(request: ui.RunAgentInput) -> bool:
    """`@ag-ui/client` states its version, and CopilotKit and assistant-ui are built on it.

    They forget an interrupt on `RUN_ERROR`, and start no run that leaves one unanswered.
    """
    return request.protocol_version is not None


class Report:
    def __init__(
        self, request: ui.RunAgentInput, before: Transcript, now: Transcript, exposure: Exposure
    ) -> None:
        self._now, self._exposure = now, exposure
        self._old = {message.id for message in before.stored}
        was_open = {key for key, _ in before.open_calls}
        # A library cannot send a result while an interrupt is open, so its calls come after.
        is_library = is_from_a_library(request)
        had_its_turn = {} if is_library and before.interrupts else before.browser_calls
        self.to_run = {
            key: question.follows_an_approval or (key in was_open and key not in had_its_turn)
            for key, question in (
                {} if is_library and now.interrupts else now.browser_calls
            ).items()
        }
        shown = Snapshot(now, exposure, self.to_run, with_media=is_library).messages()
        self.messages = bounded_messages(list(shown), self.to_run)

    def snapshots(self) -> Iterator[ui.BaseEvent]:
        yield ui.MessagesSnapshotEvent(messages=self.messages)
        if self._exposure.state_keys:
            state = self._exposure.state_of(self._now.view.top.values)
            yield ui.StateSnapshotEvent(snapshot=bounded_state(state))

    def outcome(self, refusal: ui.RunErrorEvent | None = None) -> Any:
        if asked := [interrupt_of(q, self._now, self._exposure) for q in self._now.interrupts]:
            for each in asked if refusal else ():
                error = refusal and {"code": refusal.code, "message": refusal.message}
                each.metadata = {**(each.metadata or {}), "error": error}
            return ui.RunFinishedInterruptOutcome(interrupts=asked)
        if not self.to_run and self._was_stopped():
            return ui.RunFinishedCancelledOutcome()
        return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=list(self.to_run) or None)

    def _was_stopped(self) -> bool:
        """Whether a guard ended this run in the model's place."""
        return any(
            signed_status(message) == "refused" or reports_a_call_limit(message)
            for message in self._now.stored
            if isinstance(message, AIMessage) and message.id not in self._old
        )
