"""One AG-UI run: hold the thread, act on what is new, and report where it stands."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

import ag_ui.core as ui
from fastapi.responses import StreamingResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import merge_configs
from langgraph.config import get_stream_writer
from langgraph.errors import GraphDrained

from agentkit import _errors as errors
from agentkit._errors import logger
from agentkit._messages import has_acted
from agentkit._model_calls import refusal_saying
from agentkit._refusals import is_refused_request
from agentkit._steps import Steps, blocking
from agentkit._text import describe, plain, say
from agentkit._upstream import Graph, backend_tools
from agentkit.hitl._running import acall, start_task, stream
from agentkit.hitl._thread import Goal, Thread, refuse_if_with_staff
from agentkit.hitl._view import ThreadView
from agentkit.server import _http as http
from agentkit.server._agui.live_events import LiveEvents
from agentkit.server._agui.request import Additions, RefusedError
from agentkit.server._agui.snapshot import Snapshot
from agentkit.server._agui.transcript import Transcript, summarized_messages
from agentkit.server._exposure import Exposure, stored_messages

_NO_BUFFERING = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
_SECONDS_BETWEEN_KEEP_ALIVES = 15
_POLL_SECONDS = 0.25
_MAX_WARNINGS = 10


class Run(StreamingResponse):
    """Keeps its request open on the server until the run has stopped, though the client has left.

    A server that is told to stop waits for its requests, and so for an approved tool at work.
    """

    def __init__(
        self, thread: Thread, request: Any, exposure: Exposure, shutdown_wait: float, is_async: bool
    ) -> None:
        super().__init__(self._events(), media_type="text/event-stream", headers=_NO_BUFFERING)
        self._thread, self._request, self._exposure = thread, request, exposure
        self._ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self._is_async, self._tools = is_async, _ToolWatch(thread.agent, exposure)
        thread.agent.config = merge_configs(thread.agent.config, {"callbacks": [self._tools]})
        thread.as_progress = self._progress if exposure.progress else None
        self._loop, self._shutdown_wait = asyncio.get_running_loop(), shutdown_wait
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def __call__(self, *asgi: Any, **kwargs: Any) -> None:
        self._emit(ui.RunStartedEvent(**self._ids, protocol_version=ui.PROTOCOL_VERSION))
        task = start_task(self._work())
        try:
            await super().__call__(*asgi, **kwargs)
        finally:
            if not task.done():
                await self._stop(task)

    async def _events(self) -> AsyncIterator[bytes]:
        while True:
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_KEEP_ALIVES):
                    text = await self._outbox.get()
            except TimeoutError:
                text = b": waiting\n\n"  # so that proxies keep a slow tool's stream open
            if text is None:
                return
            yield text

    async def _stop(self, task: asyncio.Task[None]) -> None:
        # A reload must not turn a payment in progress into an unknown outcome.
        if self._thread.stop_after_step() and self._is_async and self._tools.allow_cancel():
            task.cancel()
        while not task.done() and not http.is_shutting_down(http.uvicorn_server()):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        await http.wait_or_cancel([task], self._shutdown_wait)

    async def _work(self) -> None:
        try:
            if self._is_async:
                self._show(await acall(self._thread, self._steps(), self._show))
            else:
                items = stream(self._thread, self._steps())
                await http.on_its_own_thread(list, map(self._show, items))
        except errors.NotAllowedError:  # from taking the thread, as the run reports its own
            self._emit(ui.RunErrorEvent(code="not_allowed", message=self._say("route.not_yours")))
        except Exception as error:
            self._emit(self._error_event(error))
        finally:
            self._loop.call_soon(self._outbox.put_nowait, None)

    def _steps(self) -> Steps[list[ui.BaseEvent]]:
        """Returns the closing events. They wait, so that the next request finds the thread free."""
        thread = self._thread
        yield from self._begin((yield from thread.hold()))
        failure: ui.RunErrorEvent | None = None
        try:
            added = yield blocking(Additions, self._before)
            for warning in added.warnings[:_MAX_WARNINGS]:
                logger.warning("%s", warning)
                self._emit(ui.CustomEvent(name="warning", value=warning))
            view = yield from self._act(self._before.view, added)
        except Exception as error:
            view = yield from thread.view()
            can_end = not (view.pending or view.with_staff)
            if isinstance(error, errors.LimitExceededError) and error.retry_in is None and can_end:
                view = yield from thread.end(view, reply := refusal_saying(str(error)))
                self._show(reply)
            elif isinstance(error, errors.NotAllowedError) and view.with_staff:
                failure = ui.RunErrorEvent(code="in_review", message=str(error))
            else:
                failure = self._error_event(error, has_acted(view.top.messages))
            if is_refused_request(error) and can_end:
                view = yield from thread.end(view)  # or each reload would send it again
        now = yield from self._transcript(view)
        snapshot = yield blocking(Snapshot, self._before, now)
        events = [*self._live.finish(now, snapshot), *snapshot.events]
        if failure:
            is_mendable = failure.code in ("invalid_answer", "interrupt_open") and now.interrupts
            if not (is_mendable and now.is_library):  # which is asked again instead
                return [*events, failure]
            events.append(ui.CustomEvent(name="warning", value=failure.message))
        abandoned = not failure and added.abandons and not added.messages
        outcome = ui.RunFinishedCancelledOutcome() if abandoned else snapshot.outcome(failure)
        return [*events, ui.RunFinishedEvent(**self._ids, outcome=outcome)]

    def _begin(self, view: ThreadView) -> Steps[None]:
        self._before = yield from self._transcript(view)
        self._live = LiveEvents(self._before)

    def _act(self, view: ThreadView, added: Additions) -> Steps[ThreadView]:
        thread = self._thread
        if added.rewinds:
            try:
                view = yield from thread.drop(view, added.messages[0].id)
            except errors.NotAllowedError as refusal:
                if view.can_proceed:  # the client is trying a failed run again
                    return (yield from thread.proceed(view))
                raise RefusedError(str(refusal), "rewind_refused") from None
            yield from self._begin(view)  # the ids of the dropped calls are free again
        if added.messages or added.abandons:  # neither may withdraw a review in passing
            refuse_if_with_staff(view)
        if added.answers:
            goal: Goal = "step" if added.messages else "end"
            view = yield from thread.answer(view, added.answers, goal)
        if added.messages:
            # A client sends back the state that it was given, which a reducer would add again.
            sent, stored = self._request.state.items(), view.top.values
            given = {key: value for key, value in sent if value != plain(stored.get(key))}
            given["messages"] = added.messages
            if "client_tools" in thread.agent.channels:
                given["client_tools"] = thread.client_tools
            view = yield from thread.clear_for_a_message(view)
            if not view.is_idle:  # first, as it moves the checkpoint that receipts name
                view = yield from thread.end(view)
            # Before the turn, which may summarize its own message and then die.
            ids, checkpoint_id = [str(m.id) for m in added.messages], view.top.checkpoint_id or ""
            yield blocking(thread.store.receive, ids, checkpoint_id)
            view = yield from thread.start(view, given)
        elif added.abandons:
            view = yield from thread.end(view)
        elif not added.answers and not _failed_beside_a_question(view):
            view = yield from thread.proceed(view)
        return view

    def _error_event(self, error: Exception, has_acted: bool = False) -> ui.RunErrorEvent:
        if isinstance(error, errors.ThreadBusyError):
            return ui.RunErrorEvent(code="thread_busy", message=self._say("route.busy"))
        if isinstance(error, errors.InvalidAnswerError | errors.StaleAnswerError):
            details = {"fields": fields} if (fields := getattr(error, "fields", None)) else None
            return ui.RunErrorEvent(code="invalid_answer", message=str(error), metadata=details)
        if isinstance(error, RefusedError):
            return ui.RunErrorEvent(code=error.code, message=str(error))
        if not isinstance(error, GraphDrained):  # the client has gone
            logger.error("Run %r failed.", self._request.run_id, exc_info=error)
        code, key = "run_failed", "route.failed"
        if is_refused_request(error):
            code, key = "run_refused", "route.refused"
        elif getattr(error, "retry_in", None) is not None:
            key = "route.postponed"
        elif has_acted:
            key = "route.failed_partway"
        elif getattr(error, "is_retryable", True) is False:
            key = "route.bad_setup"
        message = describe(error) if self._exposure.errors else self._say(key)
        return ui.RunErrorEvent(code=code, message=message)

    def _say(self, key: str) -> str:
        return say(key, self._thread.store.language)

    def _transcript(self, view: ThreadView) -> Steps[Transcript]:
        stored = stored_messages(view, (yield from summarized_messages(view)))
        exposure = replace(self._exposure, language=view.store.language)
        return Transcript(view, stored, self._request, exposure)

    def _progress(self, written: Any) -> list[ui.BaseEvent]:
        if self._tools.may_be_secret(written) or self._live.has_a_hidden_call:
            return []
        return [ui.CustomEvent(name="progress", value=plain(written))]

    def _show(self, item: BaseMessage | list[ui.BaseEvent]) -> None:
        self._emit(*(self._live.of(item) if isinstance(item, BaseMessage) else item))

    def _emit(self, *events: ui.BaseEvent) -> None:
        if text := b"".join(b"data: %b\n\n" % http.dump_json(event) for event in events):
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, text)


def _failed_beside_a_question(view: ThreadView) -> bool:
    """A RUN_ERROR cannot list what is pending, so the next try waits for the answer's run."""
    return bool(view.pending) and any(task.error is not None for task in view.top.open_tasks)


class _ToolWatch(BaseCallbackHandler):
    """Knows whether cancelling a run would really stop its tools, and whether a hidden one runs.

    A sync tool's thread outlives a cancelled run, and the next run would start it again.
    """

    raise_error = True
    run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self, agent: Graph, exposure: Exposure) -> None:
        # Of a sub-agent's tools, or ones that arrive at run time, nothing is known.
        tools = backend_tools(agent).items()
        self._cancellable = {name for name, tool in tools if getattr(tool, "coroutine", None)}
        self._on_threads: set[UUID] = set()
        self._cancelled = False
        self._hidden_names = exposure.hidden_tools if exposure.progress else ()
        self._hidden: set[UUID] = set()

    def may_be_secret(self, written: Any) -> bool:
        """LangGraph does not say which tool wrote to the stream."""
        was_running = bool(self._hidden)
        if isinstance(written, UUID):
            self._hidden.discard(written)
        return was_running

    def allow_cancel(self) -> bool:
        """True if no tool is on a thread. From then on, none will start."""
        self._cancelled = not self._on_threads
        return self._cancelled

    def on_tool_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        if self._cancelled:  # the cancellation takes a few turns of the loop to get here
            raise asyncio.CancelledError
        if serialized.get("name") not in self._cancellable:
            self._on_threads.add(run_id)
        if serialized.get("name") in self._hidden_names:
            self._hidden.add(run_id)

    def on_tool_end(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        self._on_threads.discard(run_id)
        if run_id in self._hidden:  # the stream is read late, so its end goes behind all it wrote
            with suppress(RuntimeError):  # on a bare thread; the rest of the run shows no progress
                get_stream_writer()(run_id)

    on_tool_error = on_tool_end
