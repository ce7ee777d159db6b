"""The HTTP routes of an application with staff."""

from contextlib import closing
from tempfile import TemporaryDirectory

from fastapi import FastAPI

from agentkit import Inbox, Ledger
from agentkit.server import agui_router, inbox_router
from tests.support import build


def routes():
    app, agent = FastAPI(), build(["好。"])
    with TemporaryDirectory() as folder, closing(Ledger(f"sqlite:///{folder}/ledger.db")) as ledger:
        inbox = Inbox(agent, ledger=ledger, roles={}.get)
        app.include_router(agui_router(agent, identify=lambda _: "li", ledger=ledger))
        app.include_router(inbox_router(inbox, identify=lambda _: "wang"))
        paths = app.openapi()["paths"]
    return [f"{method.upper()} {path}" for path in paths for method in paths[path]]
