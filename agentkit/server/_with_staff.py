"""Beside the AG-UI route: what a user's thread has with staff, and a way to withdraw it."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from agentkit._errors import ThreadBusyError
from agentkit.hitl import Case, Cases
from agentkit.server._request import check_id, read_body


def with_staff_router(
    path: str,
    cases: Cases,
    stored_id: Callable[[Request, str], Awaitable[str]],
    cancel: Callable[[Request, str], Awaitable[None]],
) -> APIRouter:
    """Both functions take a request and its client's name for the thread."""
    router = APIRouter(prefix=f"{path.rstrip('/')}/reviews")

    @router.get("")
    async def list_reviews(request: Request, response: Response, threadId: str) -> dict[str, Any]:
        """What the caller's thread has with staff. `version` changes with each outcome."""
        check_id("threadId", threadId)
        live, version = await run_in_threadpool(cases.of_thread, await stored_id(request, threadId))
        response.headers["Cache-Control"] = "no-store"
        # A review whose outcome is unknown has a second case, which speaks for it.
        shown = [_shown(case) for case in live if case.outcome is None]
        return {"reviews": shown, "version": version}

    @router.post("/withdraw")
    async def withdraw(request: Request, response: Response, threadId: str) -> dict[str, Any]:
        """Withdraw the thread's open reviews, and cancel its open questions with them."""
        await read_body(request)
        reviews = (await list_reviews(request, response, threadId))["reviews"]
        # A button that staff have overtaken must not cancel what the thread has gone on to.
        if any(review["status"] == "open" for review in reviews):
            try:
                await cancel(request, threadId)
            except ThreadBusyError:
                raise HTTPException(409, "This thread is busy. Try again.") from None
        return await list_reviews(request, response, threadId)

    return router


def _shown(case: Case) -> dict[str, Any]:
    """Nothing that staff have written or edited, and none of their names."""
    review = case.shown() if case.kind == "review" else None
    return {
        "id": case.id,
        "name": case.name,
        "toolCallId": review.tool_call_id if review else None,
        "status": ("open" if review else "unknown") if case.is_open else "decided",
        "waitingFor": review.waiting_for if review else (),
        "expiresAt": case.expires_at,
    }
