"""The AG-UI route, and beside it what a user's thread has with staff."""

from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from agentkit import _errors as errors
from agentkit._errors import AgentConfigError, logger
from agentkit._ledger import Ledger, sql
from agentkit._ledger.record import CallRecord, Question
from agentkit._ledger.store import Caller, ThreadStore
from agentkit._options import read_names, require, seconds
from agentkit._steps import on_a_thread
from agentkit._text import plain, say, shorten
from agentkit._upstream import Graph, backend_tools, layers_in, with_subgraphs
from agentkit.hitl._conversation import checked_state, checked_thread_id, ledger_of
from agentkit.hitl._running import holding
from agentkit.hitl._thread import Thread
from agentkit.middlewares import ApprovalMiddleware
from agentkit.server import _http as http
from agentkit.server._agui.request import MAX_BYTES_WITH_MEDIA, check_ids, parse
from agentkit.server._agui.run import Run
from agentkit.server._exposure import Exposure

MAX_CONTEXT_CHARACTERS = 20_000
# Each shows that the agent has one of the pack's layers around its model calls.
_LAYER_KEYS = ("client_tools", "pii_salt", "run_tokens")


def agui_router(
    agent: Graph,
    *,
    identify: http.Identify,
    tenant: http.Identify | None = None,
    path: str = "/agent",
    ledger: Ledger | None = None,
    context: Callable[[Request], Any] | None = None,
    expose_state: Collection[str] = (),
    expose_errors: bool = False,
    accept_media: Collection[str] = (),
    accept_context: bool = False,
    accept_state: Collection[str] = (),
    allow_rewind: bool = False,
    expose_reasoning: bool = False,
    expose_progress: bool = False,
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
        tenant: Likewise returns the caller's company or workspace, which scopes identities.
        ledger: Where calls are recorded. Default: in the checkpointer's own database.
        context: Returns the runtime context for a request. It may be async.
        expose_state: State keys to send to the client, such as `["audit"]`.
        expose_errors: Send the client the text of exceptions.
        accept_media: The types of attachment that reach the model, such as `["image/*"]`.
        accept_context: Show the model the page's `context` for the run, as data from the user.
        accept_state: Input keys of the agent that a request's `state` may set, with a message.
        allow_rewind: Let the user regenerate a reply and edit a message.
        expose_reasoning: Send the client the model's reasoning.
        expose_progress: Send what tools give their stream writer, as `CUSTOM` events.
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
    are_functions = callable(identify) and all(f is None or callable(f) for f in (tenant, context))
    require(are_functions, "agui_router's identify, tenant and context", "functions of the request")
    unknown = [key for key in expose_state if key not in agent.channels]
    require(not unknown, "expose_state", f"a list of the agent's state keys, not {unknown}")
    if accept_context and not any(map(_shows_context, with_subgraphs(agent))):
        raise AgentConfigError(
            "accept_context needs middleware to show the context to the model. Add "
            "ClientToolMiddleware() to the agent."
        )
    shown = tuple(expose_state), expose_errors, expose_reasoning, _hidden_tools(agent, hide_tools)
    exposure = Exposure(*shown, _media_types(accept_media), allow_rewind, expose_progress)
    state_schema = _state_schema(agent, accept_state)
    max_bytes = MAX_BYTES_WITH_MEDIA if accept_media else http.MAX_BODY_BYTES
    patience = seconds(shutdown_wait, "agui_router's shutdown_wait")

    router = APIRouter()

    async def caller_of(request: Request) -> Caller:
        user = await http.identity_of(identify, request)
        company = await http.identity_of(tenant, request) if tenant else None
        return Caller(user, company, http.language_of(request))

    async def open_thread(request: Request, caller: Caller, name: str) -> Thread:
        given = await http.call_with(context, request) if context else None
        return Thread(agent, _stored_id(caller, name), ledger, given, caller)

    async def reviews_of(caller: Caller, name: str, response: Response) -> dict[str, Any]:
        check_ids("threadId", name)
        store = ThreadStore(ledger, saver, _stored_id(caller, name), caller=caller)
        response.headers["Cache-Control"] = "no-store"
        return await on_a_thread(_with_staff, store, exposure)

    @router.post(path)
    async def run_agent(request: Request) -> Response:
        caller = await caller_of(request)  # first, so that no stranger's body is held in memory
        body = await http.read_body(request, max_bytes)
        run, client_tools = await on_a_thread(parse, body, agent, state_schema)
        thread = await open_thread(request, caller, run.thread_id)
        thread.client_tools = client_tools
        if accept_context and run.context:
            text = "\n".join(f"{entry.description}: {entry.value}" for entry in run.context)
            thread.page_context = shorten(text, MAX_CONTEXT_CHARACTERS)
        return Run(thread, run, exposure, patience, await http.works_async(saver))

    @router.get(f"{path.rstrip('/')}/reviews")
    async def list_reviews(request: Request, response: Response, threadId: str) -> dict[str, Any]:
        """What the caller's thread has with staff. `version` changes with each outcome."""
        return await reviews_of(await caller_of(request), threadId, response)

    @router.post(f"{path.rstrip('/')}/reviews/withdraw")
    async def withdraw(
        request: Request, response: Response, threadId: str, reviewId: str | None = None
    ) -> dict[str, Any]:
        """Withdraw one review. With no `reviewId`, all of them, and the open questions too."""
        caller = await caller_of(request)
        await http.read_body(request)
        reviews = (await reviews_of(caller, threadId, response))["reviews"]
        # A button that staff have overtaken must not cancel what the thread has gone on to.
        if reviewId is not None or any(review["canWithdraw"] for review in reviews):
            thread = await open_thread(request, caller, threadId)
            steps = thread.cancel() if reviewId is None else thread.withdraw(reviewId)
            try:
                await http.drive(saver, holding(thread, steps))
            except errors.ThreadBusyError:
                raise HTTPException(409, say("route.withdraw_busy", caller.language)) from None
            except errors.StaleAnswerError:
                raise HTTPException(410, say("route.too_late", caller.language)) from None
        return await reviews_of(caller, threadId, response)

    return router


def _with_staff(store: ThreadStore, exposure: Exposure) -> dict[str, Any]:
    try:
        store.read()
    except errors.NotAllowedError:
        raise HTTPException(403, say("route.not_yours", store.language)) from None
    live = store.matching(lambda record: record.for_staff)
    asked = sorted(((r.for_staff, r) for r in live if r.for_staff), key=lambda e: e[0].asked_at)
    awaited = [r.awaited.is_for_staff for r in store.records.values() if r.awaited]
    held_by = ("staff" if all(awaited) else "user") if awaited else None
    shown = [_shown(question, record, held_by, exposure) for question, record in asked]
    (ended,) = store.database.read(sql.COUNT_ENDED, thread_id=store.thread_id)[0]
    return {"reviews": shown, "version": ended + sum(bool(r.unknown) for r in live)}


def _shown(
    question: Question, record: CallRecord, held_by: str | None, exposure: Exposure
) -> dict[str, Any]:
    """Nothing that staff have written or edited, and none of their names."""
    is_review = question.kind == "review"
    return {
        "id": question.id,
        **exposure.masked({"name": record.name, "args": plain(record.proposed_args or {})}),
        "edited": any(each.edit is not None for each in record.questions),
        "toolCallId": question.asked.get("tool_call_id"),
        "status": ("open" if is_review else "unknown") if question.is_open else "decided",
        "verdict": None if question.is_open else question.status,
        "waitingFor": question.waiting_for if is_review else [],
        "heldBy": None if question.is_open else held_by,
        "hasStarted": bool(record.attempt),
        "canWithdraw": is_review and question.status in ("open", "approved") and not record.attempt,
        "expiresAt": question.expires_at,
    }


def _stored_id(caller: Caller, name: str) -> str:
    """No encoded name holds "%:" or "/", so no two callers share an id."""
    names = (each for each in (caller.tenant, caller.user) if each)
    scope = "%:".join(each.replace("%", "%25").replace("/", "%2F") for each in names)
    return checked_thread_id(f"{scope}/{name}")


def _state_schema(agent: Graph, keys: Collection[str]) -> dict[str, Any]:
    """A value of the wrong type could fail a reducer each time that the thread is read."""
    read_names(keys, "accept_state", "a list of the agent's input keys")
    checked_state(agent, dict.fromkeys(keys))
    whole = agent.get_input_jsonschema() if keys else {}
    properties = {key: whole["properties"][key] for key in keys}
    return {"properties": properties, "$defs": whole.get("$defs", {})}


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
