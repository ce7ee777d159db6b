"""The inbox's JSON API. The docstrings of its endpoints go into OpenAPI."""

import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator

from agentkit._errors import StaleAnswerError
from agentkit.hitl import MAX_NAME, MAX_PAGE, Case, Reviewer
from agentkit.server import _inbox_http as http
from agentkit.server import _inbox_models as api
from agentkit.server._inbox_work import InboxWork
from agentkit.server._lead_up import lead_up

logger = logging.getLogger("agentkit")

_REFUSALS = {
    401: "`identify` returned nobody.",
    403: "The caller has no role or may not do this, or another site sent the request.",
    422: "The request does not fit. Nothing was changed.",
}
_MISSING = {404: "There is no such thing, or the caller may not see it."}
_POSTED = _MISSING | {
    409: "Someone else got there first.",
    413: "The body is over 1 MiB.",
    415: "The body is not sent as JSON.",
}


def _in_utc(time: datetime) -> datetime:
    if not 1970 < time.year < 9999:
        raise ValueError("the year must be from 1971 to 9998")
    return time.astimezone(UTC)


After = Annotated[
    str | None, Query(max_length=200, description="The last `cursor` of the previous page.")
]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Name = Annotated[str | None, Query(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f]+$")]
Time = Annotated[datetime, AfterValidator(_in_utc)] | None


def api_router(admit: Callable[[Request], Awaitable[Reviewer]], work: InboxWork) -> APIRouter:
    router = APIRouter(
        route_class=http.InboxRoute,
        dependencies=[Depends(http.refuse_other_sites)],
        responses=_described(_REFUSALS),
    )
    caller: Any = Depends(admit)

    @router.get("/me")
    def get_caller(me: Reviewer = caller) -> api.InboxCaller:
        """Who is calling, and the roles that they hold."""
        return api.InboxCaller(name=me.name, roles=sorted(me.roles))

    @router.get("/pending")
    def list_pending(
        after: After = None, limit: Limit = 100, me: Reviewer = caller
    ) -> list[api.InboxReview]:
        """The open reviews in which the caller can fill a seat, oldest first."""
        return [api.InboxReview.of(case, me) for case in me.pending(api.place_of(after), limit)]

    @router.get("/reviews/{review_id}", responses=_described(_MISSING))
    async def get_review(
        review_id: str, messages: Annotated[int, Query(ge=0, le=20)] = 6, me: Reviewer = caller
    ) -> api.InboxReviewInFull:
        """One review, open or closed, with that many of the messages that led to it."""
        case, said = await _find(me, "review", review_id), None
        try:
            view = await work.do(lambda _: me.thread_of(case)) if messages else None
            said = lead_up(case, view, messages) if view else []
        except Exception:  # it can still be rejected
            logger.exception("Thread %r could not be read for its reviewer.", case.thread_id)
        return api.InboxReviewInFull.of(case, me, messages=said)

    @router.post(
        "/reviews/{review_id}/decide",
        responses=_described(_POSTED),
        openapi_extra=http.body_in_openapi(api.InboxDecision),
    )
    async def decide_review(
        review_id: str, request: Request, me: Reviewer = caller
    ) -> api.InboxReview:
        """Store the caller's decision. The one that closes the review returns after its run."""
        decision = await http.read_as(api.InboxDecision, request)
        case = await _find(me, "review", review_id)
        if decision.id != case.card:
            raise StaleAnswerError("This review has been edited since. Read it again.")
        await work.do(lambda desk: desk.decide(decision.answer(case.name, me.name)))
        latest = await run_in_threadpool(me.desk.cases.get, case.thread_id, case.id)
        return api.InboxReview.of(latest or case, me)

    @router.get("/unknown")
    def list_unknown(
        after: After = None, limit: Limit = 100, me: Reviewer = caller
    ) -> list[api.InboxUnknownCall]:
        """The approved calls whose outcome is unknown and the caller's to find, oldest first."""
        return list(map(api.InboxUnknownCall.of, me.unknown(api.place_of(after), limit)))

    @router.post(
        "/unknown/{id}/resolve",
        status_code=204,
        responses=_described(_POSTED),
        openapi_extra=http.body_in_openapi(api.InboxResolution),
    )
    async def resolve_unknown(id: str, request: Request, me: Reviewer = caller) -> None:
        """Record what the outside system says of an unknown outcome."""
        found = await http.read_as(api.InboxResolution, request)
        case = await _find(me, "unknown", id)
        await work.do(lambda desk: desk.resolve(case.card, found.happened, me.name, found.result))

    @router.get("/history")
    def list_history(
        by: Name = None,
        name: Name = None,
        since: Time = None,
        until: Time = None,
        after: After = None,
        limit: Limit = 100,
        me: Reviewer = caller,
    ) -> list[api.InboxReview]:
        """Closed reviews, newest first: those in which `by` decided, of the tool `name`, and
        closed from `since` and before `until`."""
        before = api.place_of(after) or ((until, "") if until else None)
        return [api.InboxReview.of(case, me) for case in me.history(by, name, since, before, limit)]

    return router


async def _find(me: Reviewer, kind: str, case_id: str) -> Case:
    if case := await run_in_threadpool(me.find, kind, case_id):
        return case
    raise HTTPException(404, "There is nothing under this id that your roles cover.")


def _described(refusals: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": api.InboxProblem, "description": why} for code, why in refusals.items()}
