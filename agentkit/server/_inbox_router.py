"""The reviewer's page and its API."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from agentkit._errors import NotAllowedError
from agentkit._options import require, seconds
from agentkit._steps import arun
from agentkit.hitl import Inbox, Reviewer, desk_of
from agentkit.server import _inbox_http as http
from agentkit.server._calling import identity_of
from agentkit.server._inbox_api import api_router
from agentkit.server._inbox_work import InboxWork
from agentkit.server._sweeper import Sweeper


def inbox_router(
    inbox: Inbox,
    *,
    identify: Callable[[Request], str | Awaitable[str | None] | None],
    path: str = "/inbox",
    sweep_every: float | timedelta | None = None,
    shutdown_wait: float | timedelta = 25,
) -> APIRouter:
    """A router that serves reviewers a page at `GET path`, and a JSON API under it.

    Args:
        inbox: Its `roles` say who gets in, and what each person sees.
        identify: Returns who is calling, or `None` for a 401. It may be async, and may raise
            `HTTPException`, to redirect to a login for one.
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
    require(isinstance(path, str) and path[:1] == "/", "inbox_router's path", 'like "/inbox"')
    every = None if sweep_every is None else seconds(sweep_every, "inbox_router's sweep_every")
    require(every != 0, "inbox_router's sweep_every", "more than zero, or None")
    desk, path = desk_of(inbox), path.rstrip("/")
    work = InboxWork(desk)
    sweeper = Sweeper(work, every, seconds(shutdown_wait, "inbox_router's shutdown_wait"))
    router = APIRouter(route_class=http.InboxRoute, lifespan=sweeper.lifespan, tags=["inbox"])

    async def admit(request: Request) -> Reviewer:
        if every:
            sweeper.start()
        name = await identity_of(identify, request)
        if not (roles := await arun(desk.roles_of(name))):
            raise NotAllowedError(f"{name!r} holds no role, so has no inbox.")
        return Reviewer(desk, name, roles)

    @router.get(path or "/", response_class=HTMLResponse)
    async def inbox_page(request: Request) -> Response:
        """The reviewer's page. `?review=` and a `review_id` puts that review first."""
        # The page holds no data, and tells a person who is turned away why, in their language.
        try:
            await admit(request)
        except NotAllowedError:
            return http.page(request, 403)
        except HTTPException as error:
            if error.status_code != 401 or error.headers:
                raise
            return http.page(request, 401)
        return http.page(request, 200)

    router.get(f"{path}/page/{{name}}", include_in_schema=False)(http.page_file)
    router.include_router(api_router(admit, work), prefix=path)
    sweeper.start_if_in_a_lifespan()
    return router
