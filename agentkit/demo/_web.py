"""The demo as a page on this machine."""

import mimetypes
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from agentkit import Inbox, Ledger
from agentkit._errors import missing_extra
from agentkit._upstream import Graph
from agentkit.demo._assistant import STAFF, build_assistant
from agentkit.demo._script import web_reply
from agentkit.demo._terminal import worded
from agentkit.testing import ScriptedModel

try:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.middleware.trustedhost import TrustedHostMiddleware
    from fastapi.staticfiles import StaticFiles
    from langgraph.checkpoint.sqlite import SqliteSaver

    from agentkit.server import agui_router, inbox_router
    from agentkit.server._inbox.router import page_file
except ImportError as error:
    raise missing_extra("The web demo", "server") from error

_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_SECONDS_BETWEEN_SWEEPS = 2


def serve(model: BaseChatModel | None, port: int, folder: Path) -> None:
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may say otherwise
    folder.mkdir(parents=True, exist_ok=True)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        SqliteSaver.from_conn_string(str(folder / "threads.db")) as saver,
        closing(Ledger(f"sqlite:///{folder / 'ledger.db'}")) as ledger,
    ):
        model = model or ScriptedModel([web_reply], repeat=True)
        app = build_app(build_assistant(model, saver, on_the_web=True), ledger)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(worded("demo.open", address=address, folder=folder), flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def build_app(agent: Graph, ledger: Ledger) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Another site could otherwise point a name of its own at 127.0.0.1, or frame the page.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.middleware("http")
    async def restrict(request: Request, respond: Callable[..., Awaitable[Response]]) -> Response:
        response = await respond(request)
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        response.headers.setdefault("Cache-Control", "no-cache")  # or an upgrade mixes scripts
        return response

    # The audit has the text of errors anyway, and the only user is the one who started this.
    exposed: dict[str, Any] = {"expose_errors": True, "expose_progress": True}
    me = _as("customer")
    app.include_router(
        agui_router(agent, identify=me, ledger=ledger, expose_state=["audit"], **exposed)
    )
    # Each person has an address in the place of a sign-in, so that their tabs can be open at once.
    inbox = Inbox(agent, ledger=ledger, roles=STAFF.get)
    for name, every in zip(STAFF, (_SECONDS_BETWEEN_SWEEPS, None), strict=True):
        router = inbox_router(inbox, identify=_as(name), path=f"/inbox/{name}", sweep_every=every)
        app.include_router(router)
    app.get("/shared/{name}")(page_file)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _as(name: str) -> Callable[[Request], str | None]:
    def identify(request: Request) -> str | None:
        own = f"http://{request.headers['host']}"
        return name if request.headers.get("origin", own) == own else None

    return identify
