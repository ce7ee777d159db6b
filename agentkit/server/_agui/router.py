"""The AG-UI route, and beside it what a user's thread has with staff."""

from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from agentkit._errors import AgentConfigError, ThreadBusyError, logger
from agentkit._ledger import Ledger, sql
from agentkit._ledger.record import CallRecord, Question
from agentkit._ledger.store import Caller, ThreadStore
from agentkit._options import read_names, require, seconds
from agentkit._text import shorten
from agentkit._upstream import Graph, backend_tools, layers_in, with_subgraphs
from agentkit.hitl._conversation import checked_thread_id, ledger_of
from agentkit.hitl._running import acall, call
from agentkit.hitl._thread import Thread
from agentkit.middlewares import ApprovalMiddleware
from agentkit.server._agui.request import check_ids, parse
from agentkit.server._agui.run import Run
from agentkit.server._exposure import Exposure
from agentkit.server._http import Identify, call_with, identity_of, read_body, works_async

MAX_CONTEXT_CHARACTERS = 20_000
# Each shows that the agent has one of the pack's layers around its model calls.
_LAYER_KEYS = ("client_tools", "pii_salt", "run_tokens")


def agui_router(
    agent: Graph,
    *,
    identify: Identify,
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

    `GET path/reviews` and `POST path/reviews/withdraw` are for what a thread has with staff.

    Args:
        agent: A compiled graph with a checkpointer, sync or async.
        identify: Returns who is calling, or `None` for a 401. The identity scopes thread ids, is
            the thread's `user`, and names the reviewer in the audit.
            It may be async, and may raise `HTTPException`.
        ledger: Where calls are recorded. Default: in the checkpointer's own database.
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
    ledger, saver = ledger_of(agent, ledger), agent.checkpointer
    are_functions = callable(identify) and (context is None or callable(context))
    require(are_functions, "agui_router's identify and context", "functions of the request")
    unknown = [key for key in expose_state if key not in agent.channels]
    require(not unknown, "expose_state", f"a list of the agent's state keys, not {unknown}")
    if accept_context and not any(map(_shows_context, with_subgraphs(agent))):
        raise AgentConfigError(
            "accept_context needs middleware to show the context to the model. Add "
            "ClientToolMiddleware() to the agent."
        )
    shown = tuple(expose_state), expose_errors, expose_reasoning, _hidden_tools(agent, hide_tools)
    exposure = Exposure(*shown, _media_types(accept_media), allow_rewind)
    patience = seconds(shutdown_wait, "agui_router's shutdown_wait")

    router = APIRouter()

    async def open_thread(request: Request, identity: str, name: str) -> Thread:
        given = await call_with(context, request) if context else None
        return Thread(agent, _stored_id(identity, name), ledger, given, Caller(identity))

    @router.post(path)
    async def run_agent(request: Request) -> Response:
        body = await read_body(request)
        identity = await identity_of(identify, request)
        run, client_tools = await run_in_threadpool(parse, body, agent)
        thread = await open_thread(request, identity, run.thread_id)
        thread.client_tools = client_tools
        if accept_context and run.context:
            text = "\n".join(f"{entry.description}: {entry.value}" for entry in run.context)
            thread.page_context = shorten(text, MAX_CONTEXT_CHARACTERS)
        return Run(thread, run, exposure, patience, await works_async(saver))

    def with_staff(thread_id: str) -> dict[str, Any]:
        store = ThreadStore(ledger, saver, thread_id)
        store.read()
        live = store.matching(lambda record: record.for_staff)
        asked = sorted(((r.for_staff, r) for r in live if r.for_staff), key=lambda e: e[0].asked_at)
        shown = [_shown(question, record) for question, record in asked]
        (ended,) = store.database.read(sql.COUNT_ENDED, thread_id=thread_id)[0]
        return {"reviews": shown, "version": ended + sum(bool(r.unknown) for r in live)}

    @router.get(f"{path.rstrip('/')}/reviews")
    async def list_reviews(request: Request, response: Response, threadId: str) -> dict[str, Any]:
        """What the caller's thread has with staff. `version` changes with each outcome."""
        check_ids("threadId", threadId)
        stored_id = _stored_id(await identity_of(identify, request), threadId)
        response.headers["Cache-Control"] = "no-store"
        return await run_in_threadpool(with_staff, stored_id)

    @router.post(f"{path.rstrip('/')}/reviews/withdraw")
    async def withdraw(request: Request, response: Response, threadId: str) -> dict[str, Any]:
        """Withdraw the thread's open reviews, and cancel its open questions with them."""
        await read_body(request)
        reviews = (await list_reviews(request, response, threadId))["reviews"]
        # A button that staff have overtaken must not cancel what the thread has gone on to.
        if any(review["status"] == "open" for review in reviews):
            thread = await open_thread(request, await identity_of(identify, request), threadId)
            steps, in_loop = thread.cancel(), await works_async(saver)
            try:
                await (acall(thread, steps) if in_loop else run_in_threadpool(call, thread, steps))
            except ThreadBusyError:
                raise HTTPException(409, "This thread is busy. Try again.") from None
        return await list_reviews(request, response, threadId)

    return router


def _shown(question: Question, record: CallRecord) -> dict[str, Any]:
    """Nothing that staff have written or edited, and none of their names."""
    is_review = question.kind == "review"
    return {
        "id": question.id,
        "name": record.name,
        "toolCallId": question.asked.get("tool_call_id"),
        "status": ("open" if is_review else "unknown") if question.is_open else "decided",
        "waitingFor": question.waiting_for if is_review else [],
        "expiresAt": question.expires_at,
    }


def _stored_id(identity: str, name: str) -> str:
    scope = identity.replace("%", "%25").replace("/", "%2F")
    return checked_thread_id(f"{scope}/{name}")


def _shows_context(graph: Graph) -> bool:
    is_marked = any(isinstance(m, ApprovalMiddleware) for m in layers_in(graph.channels).values())
    return is_marked or any(key in graph.channels for key in _LAYER_KEYS)


def _media_types(patterns: Any) -> tuple[str, ...]:
    wanted = "agui_router's accept_media", 'a list of media types, such as ["image/*"]'
    require(all("/" in each for each in read_names(patterns, *wanted)), *wanted)
    return tuple(each.lower() for each in patterns)


def _hidden_tools(agent: Graph, names: Collection[str]) -> frozenset[str]:
    read_names(names, "hide_tools", 'a list of tool names, such as ["lookup"]')
    # Not an error: a sub-agent's tools, and those added at run time, cannot be seen from here.
    if (known := backend_tools(agent)) and (unknown := sorted(set(names) - known.keys())):
        logger.warning("hide_tools names %s, which the agent's own tools do not include.", unknown)
    return frozenset(names)
