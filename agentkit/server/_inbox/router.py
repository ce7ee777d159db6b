"""The reviewer's page and its JSON API."""

from collections.abc import Callable, Coroutine
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field

from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError, logger
from agentkit._inbox.inbox import MAX_NAME, Inbox
from agentkit._inbox.reviews import Listed, Page
from agentkit._ledger.record import person, timestamp
from agentkit._options import MAX_PAGE, require, seconds
from agentkit._steps import arun, on_a_thread
from agentkit._text import MAX_ANSWER_BYTES, SOURCE, explain
from agentkit.server import _http as http
from agentkit.server._inbox import models as api
from agentkit.server._inbox.models import InboxCaller as Caller
from agentkit.server._inbox.models import InboxReview, InboxReviewInFull
from agentkit.server._inbox.worker import Worker

_PAGE = Path(__file__).parents[1] / "page"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_REFUSALS = {
    401: "`identify` or `tenant` returned none.",
    403: "The caller has no role or may not do this, or another site sent the request.",
    404: "There is no such thing, or the caller may not see it.",
    409: "Someone else got there first.",
    413: "The body is over 1 MiB.",
    415: "The body is not sent as JSON.",
    422: "The request does not fit. Nothing was changed.",
}


After = Annotated[str | None, Query(max_length=200, description="The last page's last `cursor`.")]
Decision = Literal["approve", "edit", "reject", "respond", "resolve"] | None
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Count = Annotated[int, Query(ge=0, le=20)]
Name = Annotated[str | None, Query(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f]+$")]
# Beyond these years, a time may not convert to UTC.
Time = Annotated[datetime, Field(ge=datetime(1971, 1, 1), lt=datetime(9999, 1, 1))] | None


def inbox_router(
    inbox: Inbox,
    *,
    identify: http.Identify,
    tenant: http.Identify | None = None,
    path: str = "/inbox",
    sweep_every: float | timedelta | None = None,
    shutdown_wait: float | timedelta = 25,
) -> APIRouter:
    """A router that serves reviewers a page at `GET path`, and a JSON API under it.

    Args:
        inbox: Its `roles` say who gets in, and what each person sees.
        identify: Returns who is calling, or `None` for a 401. It may be async, and may raise
            `HTTPException`, to redirect to a login for one.
        tenant: Returns the caller's tenant, the only one of which they see anything, or `None`
            for a 401. It may be async. Without it, they see only the threads that have none.
        sweep_every: Call `inbox.sweep()` this long after the last one ended, for as long as the
            app lives: a `timedelta` or seconds.
        shutdown_wait: How long a sweep or a decision in progress gets to end at shutdown.

    Example:
        ```python
        app.include_router(inbox_router(inbox, identify=signed_in_user, sweep_every=5))
        ```
    """
    require(isinstance(inbox, Inbox), "inbox_router's inbox", "an Inbox")
    require(callable(identify), "inbox_router's identify", "a function of the request")
    require(callable(tenant or identify), "inbox_router's tenant", "a function of the request")
    require(isinstance(path, str) and path[:1] == "/", "inbox_router's path", 'like "/inbox"')
    every = None if sweep_every is None else seconds(sweep_every, "inbox_router's sweep_every")
    require(every != 0, "inbox_router's sweep_every", "more than zero, or None")
    path = path.rstrip("/")
    worker = Worker(inbox, every, seconds(shutdown_wait, "inbox_router's shutdown_wait"))
    router = APIRouter(route_class=_Route, lifespan=worker.lifespan, tags=["inbox"])

    async def admit(request: Request) -> Caller:
        if every:
            worker.start()
        name = await http.identity_of(identify, request)
        own = await http.identity_of(tenant, request) if tenant else None
        if not (roles := await arun(inbox._roles_of(name, own))):
            raise NotAllowedError(f"{name!r} holds no role, so has no inbox.")
        return Caller(name=name, roles=sorted(roles), tenant=own)

    @router.get(path or "/", response_class=HTMLResponse)
    async def inbox_page(request: Request) -> Response:
        """The reviewer's page. `?review=` and a `review_id` puts that review first."""
        # The page holds no data, and tells a person who is turned away why, in their language.
        status = 200
        try:
            await admit(request)
        except NotAllowedError:
            status = 403
        except HTTPException as error:
            if (status := error.status_code) != 401 or error.headers:
                raise
        # Its links are relative, so it works under any prefix and behind any proxy.
        folder = quote(request.url.path.rpartition("/")[2], safe="") or "."
        html = (_PAGE / "inbox.html").read_text(encoding="utf-8")
        return HTMLResponse(html.replace("{folder}", folder), status)

    router.get(f"{path}/page/{{name}}", include_in_schema=False)(page_file)
    router.include_router(_api_router(inbox, admit, worker), prefix=path)
    worker.start_if_in_a_lifespan()
    return router


def _api_router(inbox: Inbox, admit: Callable[..., object], worker: Worker) -> APIRouter:
    """The docstrings of its endpoints go into OpenAPI."""
    guards = [Depends(_refuse_other_sites)]
    router = APIRouter(route_class=_Route, dependencies=guards, responses=_described(401, 403, 422))
    caller: Any = Depends(admit)
    reviews = inbox._reviews

    def page_of(after: After = None, limit: Limit = 100, me: Caller = caller) -> Page:
        return Page(api.place_of(after), limit, me.tenant or "")

    paged: Any = Depends(page_of)

    async def find(me: Caller, kind: str, id: str) -> Listed:
        if (listed := await on_a_thread(reviews.find, kind, id)) and me.may_see(listed):
            return listed
        raise HTTPException(404, "There is nothing under this id that your roles cover.")

    @router.get("/me", response_model_exclude_none=True)
    def get_caller(me: Caller = caller) -> Caller:
        """Who is calling, and the roles that they hold."""
        return me

    @router.get("/pending")
    def list_pending(
        mine: bool = False, page: Page = paged, me: Caller = caller
    ) -> list[InboxReview]:
        """The open reviews in which the caller can fill a seat, oldest first. With `mine`, those
        that the caller has approved and that wait for others."""
        page = page._replace(is_wanted=me.is_waiting if mine else me.can_decide)
        return [InboxReview.of(listed, me) for listed in reviews.open("review", page)]

    @router.get("/reviews/{review_id}", responses=_described(404))
    async def get_review(
        review_id: str, messages: Count = 6, me: Caller = caller
    ) -> InboxReviewInFull:
        """One review, open or closed, with that many of the messages that led to it."""
        listed = await find(me, "review", review_id)
        thread_id, said = listed.record.thread_id, None
        try:
            thread = inbox._thread(thread_id)  # which takes no lock to read
            view = await worker.do(thread.view(with_records=False)) if messages else None
            said = api.messages_before(listed.record, view)[-messages:] if view else []
        except Exception:  # it can still be rejected
            logger.exception("Thread %r could not be read for its reviewer.", thread_id)
        return InboxReviewInFull.of(listed, me, messages=said)

    @router.post("/reviews/{review_id}/decide", **_takes(api.InboxDecision))
    async def decide_review(review_id: str, request: Request, me: Caller = caller) -> InboxReview:
        """Store the caller's decision. The one that closes the review returns after its run."""
        decision = await _read_as(api.InboxDecision, request)
        listed = await find(me, "review", review_id)
        if decision.id != listed.question.current_id:
            raise StaleAnswerError("This review has been edited since. Read it again.")
        answer = decision.answer(listed.record.name, me.name)
        return InboxReview.of(await worker.do(inbox._vote(answer, http.language_of(request))), me)

    @router.get("/unknown")
    def list_unknown(page: Page = paged, me: Caller = caller) -> list[api.InboxUnknownCall]:
        """The approved calls whose outcome is unknown and the caller's to find, oldest first."""
        found = reviews.open("unknown", page._replace(is_wanted=me.may_see))
        return list(map(api.InboxUnknownCall.of, found))

    @router.get("/unknown/{id}", responses=_described(404))
    async def get_unknown(id: str, me: Caller = caller) -> api.InboxUnknownCall:
        """One unknown outcome, with its `finding` once it is settled."""
        return api.InboxUnknownCall.of(await find(me, "unknown", id))

    @router.post("/unknown/{id}/resolve", status_code=204, **_takes(api.InboxResolution))
    async def resolve_unknown(id: str, request: Request, me: Caller = caller) -> None:
        """Record what the outside system says of an unknown outcome."""
        found = await _read_as(api.InboxResolution, request)
        await find(me, "unknown", id)
        await worker.do(inbox._resolve(id, found.happened, me.name, found.result))

    @router.get("/history")
    def list_history(
        response: Response,
        by: Name = None,
        decision: Decision = None,
        name: Name = None,
        since: Time = None,
        until: Time = None,
        page: Page = paged,
        me: Caller = caller,
    ) -> list[InboxReview]:
        """Closed reviews and settled outcomes, newest first, of the tool `name`. `since` and
        `until` bound the time of a `decision` made `by` that person, or with neither the time of
        closing. The header `Inbox-Hidden` says that some were left out, as for other roles."""
        start, end = timestamp(since) if since else "", timestamp(until) if until else "9999"

        def is_sought(vote: dict[str, Any]) -> bool:
            types = (None, vote["decision"], vote["decision"].replace("edit", "approve"))
            is_theirs = not by or person(by) == person(vote["by"])
            return is_theirs and decision in types and start <= vote["time"] < end

        def is_wanted(listed: Listed) -> bool:
            question = listed.question
            # A finding is shown with its call's review, if that had one.
            is_shown = question.kind == "review" or not question.seats
            if not (any(map(is_sought, question.votes)) if by or decision else is_shown):
                return False
            if not (me.may_see(listed) or me.asked_for(listed)):  # or they could learn who decided
                response.headers["Inbox-Hidden"] = "true"
            return me.may_see(listed)

        before = page.after or ((until, "") if until and not (by or decision) else None)
        found = reviews.closed(page._replace(after=before, is_wanted=is_wanted), by, name, since)
        return [InboxReview.of(listed, me) for listed in found]

    return router


async def _read_as(model: type[http.Model], request: Request) -> http.Model:
    """FastAPI would read a body of any size, and before it knows who is calling."""
    body = await http.read_body(request, MAX_ANSWER_BYTES)
    return http.validated(model, await on_a_thread(http.load_json, body))


def _takes(model: type[BaseModel]) -> dict[str, Any]:
    """Tells OpenAPI of a body that the endpoint reads for itself."""
    content = {"application/json": {"schema": model.model_json_schema()}}
    body = {"required": True, "content": content}
    return {"responses": _described(404, 409, 413, 415), "openapi_extra": {"requestBody": body}}


def _described(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": api.InboxProblem, "description": _REFUSALS[code]} for code in codes}


class _Route(APIRoute):
    """Gives refusals their status, and responses their headers. A router takes no middleware."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                response = await handle(request)
            except (NotAllowedError, StaleAnswerError) as error:
                status = 403 if isinstance(error, NotAllowedError) else 409
                response = JSONResponse({"detail": str(error)}, status)
            except InvalidAnswerError as error:
                response = JSONResponse({"detail": str(error), "fields": error.fields}, 422)
            except RequestValidationError as error:
                response = JSONResponse({"detail": explain(error)}, 422)  # type: ignore[arg-type]
            response.headers.update(_HEADERS)
            return response

        return handler


def _refuse_other_sites(request: Request) -> None:
    """Even where the app's CORS settings, made for its chat page, would let one in."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_own = headers["sec-fetch-site"] in ("same-origin", "none")
    else:  # browsers send that header only over HTTPS and to localhost
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_own:
        raise NotAllowedError(
            "The inbox takes no requests from other sites. If this is its own page, have the "
            "proxy pass on the Host header."
        )


def page_file(name: str) -> Response:
    if name == "table.js":  # older browsers cannot import JSON
        return Response(f"export default {SOURCE}", media_type=_MEDIA_TYPES[".js"])
    for file in _PAGE.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix])
    raise HTTPException(404, "The page has no such file.")
