"""One AG-UI run: hold the thread, act on what is new, and report where it stands."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import ag_ui.core as ui
from fastapi.concurrency import run_in_threadpool
from langchain_core.messages import BaseMessage
from langgraph.errors import GraphDrained

from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError, ThreadBusyError
from agentkit._model_calls import is_refused_request
from agentkit._steps import Steps, Wait
from agentkit._text import describe
from agentkit.hitl import (
    Thread,
    ThreadView,
    acall,
    match_questions,
    refuse_if_with_staff,
    start_task,
    stream,
    summarized_messages,
)
from agentkit.server._additions import Additions, InterruptOpenError, read_additions
from agentkit.server._exposure import Exposure
from agentkit.server._intake import Intake
from agentkit.server._live_events import LiveEvents
from agentkit.server._receipts import Receipts
from agentkit.server._regenerating import RewindRefusedError, message_to_redo
from agentkit.server._report import Report, is_from_a_library
from agentkit.server._tool_watch import ToolWatch
from agentkit.server._transcript import Transcript
from agentkit.server._wire import encode_event

logger = logging.getLogger("agentkit")

_SECONDS_BETWEEN_KEEP_ALIVES = 15
_MAX_WARNINGS = 10
_REFUSALS: dict[type, str] = {
    InvalidAnswerError: "invalid_answer",
    StaleAnswerError: "invalid_answer",
    InterruptOpenError: "interrupt_open",
    NotAllowedError: "in_review",
    RewindRefusedError: "rewind_refused",
}


class Run:
    def __init__(
        self,
        thread: Thread,
        request: ui.RunAgentInput,
        reviewer: str,
        exposure: Exposure,
        intake: Intake,
    ) -> None:
        self._thread, self._request, self._reviewer = thread, request, reviewer
        self._exposure, self._intake = exposure, intake
        self._ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self._tools: ToolWatch | None = None
        self._task: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def events(self, *, is_async: bool) -> AsyncIterator[bytes]:
        self._emit(ui.RunStartedEvent(**self._ids, protocol_version=ui.PROTOCOL_VERSION))
        if is_async:
            self._tools = ToolWatch(self._thread.agent)
            self._thread.agent = self._thread.agent.with_config(callbacks=[self._tools])
        self._task = start_task(self._work(is_async))
        while True:
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_KEEP_ALIVES):
                    text = await self._outbox.get()
            except TimeoutError:
                text = b": waiting\n\n"  # so that proxies keep a slow tool's stream open
            if text is None:
                return
            yield text

    def stop(self) -> asyncio.Task[None] | None:
        """Once the response has ended, in whatever way. Returns the run if it is still going."""
        if self._task is None or self._task.done():
            return None
        # A reload must not turn a payment in progress into an unknown outcome.
        if self._thread.stop_after_step() and self._tools and self._tools.allow_cancel():
            self._task.cancel()
        return self._task

    async def _work(self, is_async: bool) -> None:
        try:
            if is_async:
                ending = await acall(self._thread, self._steps(), self._show)
            else:
                ending = await run_in_threadpool(self._work_blocking)
            self._emit(*ending)  # only now, so that the client's next request finds the thread free
        except Exception as error:
            self._emit(self._error_event(error))
        finally:
            self._loop.call_soon(self._outbox.put_nowait, None)

    def _work_blocking(self) -> list[ui.BaseEvent]:
        ending: list[ui.BaseEvent] = []
        for item in stream(self._thread, self._steps()):
            if isinstance(item, BaseMessage):
                self._show(item)
            else:
                ending = item
        return ending

    def _steps(self) -> Steps[list[ui.BaseEvent]]:
        thread = self._thread
        yield from self._begin((yield from thread.hold()))
        failure: ui.RunErrorEvent | None = None
        try:
            added: Additions = yield Wait(partial(self._read, self._before))
            for warning in added.warnings[:_MAX_WARNINGS]:
                logger.warning("%s", warning)
                self._emit(ui.CustomEvent(name="warning", value=warning))
            view = yield from self._act(self._before.view, added)
        except Exception as error:
            failure, view = self._error_event(error), (yield from thread.view())
            if is_refused_request(error) and not (view.pending or view.staff_questions):
                view = yield from thread.end(view)  # or each reload would send it again
        now = yield from self._transcript(view)
        report: Report = yield Wait(
            partial(Report, self._request, self._before, now, self._exposure)
        )
        events = [*self._live.finish(now, report.messages, report.to_run)]
        if now.interrupts:
            events += self._live.place_for_interrupts(report.messages)
        events += yield Wait(lambda: list(report.snapshots()))
        if failure and not self._asks_again(failure, now):
            return [*events, failure]
        if failure:
            events.append(ui.CustomEvent(name="warning", value=failure.message))
        abandoned = not failure and added.abandons and not added.messages
        outcome = ui.RunFinishedCancelledOutcome() if abandoned else report.outcome(failure)
        return [*events, ui.RunFinishedEvent(**self._ids, outcome=outcome)]

    def _begin(self, view: ThreadView) -> Steps[None]:
        self._before = yield from self._transcript(view)
        self._live = LiveEvents(
            self._before, self._exposure, is_library=is_from_a_library(self._request)
        )

    def _asks_again(self, failure: ui.RunErrorEvent, now: Transcript) -> bool:
        is_mendable = failure.code in ("invalid_answer", "interrupt_open") and bool(now.interrupts)
        return is_mendable and is_from_a_library(self._request)

    def _read(self, transcript: Transcript) -> Additions:
        request, receipts = self._request, Receipts(self._thread.records, transcript.view)
        may_rewind = self._intake.rewind and receipts.is_a_new_run(request.run_id)
        if may_rewind and (again := message_to_redo(request, transcript.view)):
            return Additions(messages=[again], rewinds=True)
        _drop_blind_edits(request, transcript, self._exposure)
        media = self._intake.media
        return read_additions(request, transcript, self._reviewer, receipts.repeated, media)

    def _act(self, view: ThreadView, added: Additions) -> Steps[ThreadView]:
        thread = self._thread
        if added.rewinds:
            try:
                view = yield from thread.drop(view, added.messages[0].id)
            except NotAllowedError as refusal:
                if view.can_proceed:  # the client is trying a failed run again
                    return (yield from thread.proceed(view))
                raise RewindRefusedError(str(refusal)) from None
            yield from self._begin(view)  # the ids of the dropped calls are free again
        if added.messages or added.abandons:  # neither may withdraw a review in passing
            refuse_if_with_staff(view)
        if added.answers:
            matched = match_questions(view, added.answers)
            view = yield from thread.answer(view, matched, one_step=bool(added.messages))
        if added.messages:
            given: dict[str, Any] = {"messages": added.messages}
            if "client_tools" in thread.agent.channels:
                given["client_tools"] = thread.client_tools
            view = yield from thread.make_way(view)
            if view.top.snapshot.tasks:  # first, as it moves the checkpoint that receipts name
                view = yield from thread.end(view)
            receipts = Receipts(thread.records, view)
            yield Wait(partial(receipts.write, [str(m.id) for m in added.messages]))
            view = yield from thread.start(view, given)
        elif added.abandons:
            view = yield from thread.end(view)
        elif not added.answers and not _failed_beside_a_question(view):
            view = yield from thread.proceed(view)
        return view

    def _error_event(self, error: Exception) -> ui.RunErrorEvent:
        if isinstance(error, ThreadBusyError):
            text = "This thread is busy with another run. Try again when that has finished."
            return ui.RunErrorEvent(code="thread_busy", message=text)
        if code := _REFUSALS.get(type(error)):
            fields = error.fields if isinstance(error, InvalidAnswerError) else None
            details = {"fields": fields} if fields else None
            return ui.RunErrorEvent(code=code, message=str(error), metadata=details)
        if not isinstance(error, GraphDrained):  # the client has gone
            logger.error("Run %r failed.", self._request.run_id, exc_info=error)
        code, text = "run_failed", "The run failed. It can be tried again."
        if is_refused_request(error):
            code, text = "run_refused", "The model's service refused this turn. Say something else."
        elif getattr(error, "is_retryable", True) is False:
            text = "The model cannot be used until its set-up is mended."
        return ui.RunErrorEvent(
            code=code, message=describe(error) if self._exposure.errors else text
        )

    def _transcript(self, view: ThreadView) -> Steps[Transcript]:
        summarized = yield from summarized_messages(self._thread, view)
        return Transcript(view, summarized, [t["name"] for t in self._thread.client_tools or ()])

    def _show(self, message: BaseMessage) -> None:
        self._emit(*self._live.of(message))

    def _emit(self, *events: ui.BaseEvent) -> None:
        for event in events:
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, encode_event(event))


def _drop_blind_edits(request: ui.RunAgentInput, thread: Transcript, exposure: Exposure) -> None:
    """A page may send back the arguments that it was shown, and a hidden tool's were blank."""
    hidden = {q.id for q in thread.interrupts if q.call.name in exposure.hidden_tools}
    for entry in request.resume or ():
        payload = entry.payload if entry.interrupt_id in hidden else None
        if isinstance(payload, dict) and payload.get("editedArgs") == {}:
            del payload["editedArgs"]


def _failed_beside_a_question(view: ThreadView) -> bool:
    """A RUN_ERROR cannot list what is pending, so the next try waits for the answer's run."""
    return bool(view.pending) and any(task.error is not None for task in view.top.open_tasks)
