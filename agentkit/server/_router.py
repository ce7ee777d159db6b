"""The FastAPI route."""

import logging
from collections.abc import Awaitable, Callable, Collection
from datetime import timedelta
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from agentkit._errors import AgentConfigError
from agentkit._ledger import Ledger, index_in
from agentkit._options import seconds
from agentkit._upstream import Graph, backend_tools
from agentkit.hitl import Cases, Thread, acall, call, checked_saver, checked_thread_id
from agentkit.server._attachments import read_media_types
from agentkit.server._calling import call_with, identity_of, works_async
from agentkit.server._exposure import Exposure
from agentkit.server._intake import Intake
from agentkit.server._request import parse, read_body
from agentkit.server._response import RunResponse
from agentkit.server._run import Run
from agentkit.server._with_staff import with_staff_router

logger = logging.getLogger("agentkit")


def agui_router(
    agent: Graph,
    *,
    identify: Callable[[Request], str | Awaitable[str | None] | None],
    path: str = "/agent",
    ledger: Ledger | None = None,
    context: Callable[[Request], Any] | None = None,
    expose_state: Collection[str] = (),
    expose_errors: bool = False,
    accept_media: Collection[str] = (),
    accept_context: bool = False,
    allow_rewind: bool = False,
    expose_reasoning: bool = False,
    hide_tools: Collection[str] = (),
    shutdown_wait: float | timedelta = 25,
) -> APIRouter:
    """A router that serves the agent's threads to AG-UI 1.0 clients at `POST path`.

    Args:
        agent: A compiled graph with a checkpointer, sync or async.
        identify: Returns who is calling, or `None` for a 401. The identity scopes thread ids, is
            the thread's `user`, and names the reviewer in the audit.
            It may be async, and may raise `HTTPException`.
        ledger: Needed with a durable checkpointer or several workers. It adds `GET path/reviews`
            and `POST path/reviews/withdraw`, for what a thread has with staff.
        context: Returns the runtime context for a request. It may be async.
        expose_state: State keys to send to the client, such as `["audit"]`.
        expose_errors: Send the client the text of exceptions.
        accept_media: The types of attachment that reach the model, such as `["image/*"]`.
        accept_context: Show the model the page's `context` for the run, as data from the user.
        allow_rewind: Let the user regenerate a reply and edit a message.
        expose_reasoning: Send the client the model's reasoning.
        hide_tools: Names of backend tools whose arguments and results the client is not sent.
        shutdown_wait: How long, after SIGTERM, to wait for a tool whose client has left: a
            `timedelta` or seconds.

    Example:
        ```python
        app = FastAPI()
        app.include_router(agui_router(agent, identify=lambda request: request.session.get("user")))
        ```
    """
    saver = checked_saver(agent, ledger)
    if not callable(identify) or not (context is None or callable(context)):
        raise AgentConfigError(
            "agui_router's identify and context must be functions of the request."
        )
    if unknown := [key for key in expose_state if key not in agent.channels]:
        raise AgentConfigError(
            f"expose_state takes a list of the agent's state keys, not {unknown}."
        )
    intake = Intake(read_media_types(accept_media), accept_context, allow_rewind)
    intake.check(agent)
    hidden = _hidden_tools(agent, hide_tools)
    exposure = Exposure(tuple(expose_state), expose_errors, expose_reasoning, hidden)
    router = APIRouter()
    patience = seconds(shutdown_wait, "agui_router's shutdown_wait")
    is_async: bool | None = None

    async def open_thread(request: Request, identity: str, name: str) -> Thread:
        nonlocal is_async
        if is_async is None:
            is_async = await works_async(saver)
        given = await call_with(context, request) if context else None
        return Thread(agent, _stored_id(identity, name), ledger, given, identity)

    @router.post(path)
    async def run_agent(request: Request) -> StreamingResponse:
        body = await read_body(request)
        identity = await identity_of(identify, request)
        run, client_tools = await run_in_threadpool(parse, body, agent)
        thread = await open_thread(request, identity, run.thread_id)
        thread.client_tools, thread.page_context = client_tools, intake.page_context(run)
        served = Run(thread, run, identity, exposure, intake)
        return RunResponse(served.events(is_async=bool(is_async)), served.stop, patience)

    async def stored_id(request: Request, name: str) -> str:
        return _stored_id(await identity_of(identify, request), name)

    async def cancel(request: Request, name: str) -> None:
        thread = await open_thread(request, await identity_of(identify, request), name)
        steps = thread.cancel()
        await (acall(thread, steps) if is_async else run_in_threadpool(call, thread, steps))

    if ledger:
        cases = Cases(index_in(ledger, agent.get_name()), saver.serde)
        router.include_router(with_staff_router(path, cases, stored_id, cancel))
    return router


def _stored_id(identity: str, name: str) -> str:
    scope = identity.replace("%", "%25").replace("/", "%2F")
    return checked_thread_id(f"{scope}/{name}")


def _hidden_tools(agent: Graph, names: Collection[str]) -> frozenset[str]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise AgentConfigError('hide_tools takes a list of tool names, such as ["lookup"].')
    # Not an error: a sub-agent's tools, and those added at run time, cannot be seen from here.
    if (known := backend_tools(agent)) and (unknown := sorted(set(names) - known.keys())):
        logger.warning("hide_tools names %s, which the agent's own tools do not include.", unknown)
    return frozenset(names)
