"""`inbox_router(sweep_every=)` sweeps for as long as the app lives."""

import threading
import time
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from agentkit.server import inbox_router
from tests.server.support import Server, eventually


@pytest.fixture
def setting():
    return ("sqlite", "invoke")


def router_of(shop):
    return inbox_router(shop.inbox.inbox, identify=lambda _: "li", sweep_every=0.02)


@pytest.mark.parametrize("built", ["at import", "in a lifespan", "in a mounted app"])
def test_it_sweeps_while_the_app_lives(shop, built):
    @asynccontextmanager
    async def lifespan(app):
        if built == "in a lifespan":
            app.include_router(router_of(shop))
        yield

    shop.deploy(detach=True).ask(1)
    app, inner = FastAPI(lifespan=lifespan), FastAPI()
    if built != "in a lifespan":
        (app if built == "at import" else inner).include_router(router_of(shop))
    app.mount("/staff", inner)
    with TestClient(app) as client:
        client.get("/staff/inbox")
        eventually(lambda: shop.events)
    shop.ask(2)
    time.sleep(0.3)
    assert [event.call.args["yuan"] for event in shop.events] == [1]


def test_it_survives_a_ledger_that_fails(shop, caplog, monkeypatch):
    shop.deploy().ask(1)
    (app := FastAPI()).include_router(router_of(shop))
    monkeypatch.setattr("sqlalchemy.Connection.execute", lambda *_: 1 / 0)
    with TestClient(app):
        eventually(lambda: "The inbox's sweep failed" in caplog.text)
        monkeypatch.undo()
        eventually(lambda: shop.events)


def test_at_shutdown_a_sweep_ends_its_thread_and_starts_no_other(shop, monkeypatch):
    monkeypatch.setattr("agentkit._inbox.sweep._AT_ONCE", 1)
    shop.deploy()
    for name in (shop.thread_id, "second"):
        shop.thread_id = name
        shop.chat_on(name).send("退 1")
        with shop.busy():
            shop.approve("li")
    inside = threading.Event()
    shop.in_tool = lambda: (inside.set(), time.sleep(1))
    (app := FastAPI()).include_router(router_of(shop))
    with TestClient(app):
        assert inside.wait(30)
    assert {review.outcome for review in shop.inbox.history()} == {"ok", None}


@pytest.mark.slow
@pytest.mark.parametrize(("tool_seconds", "outcome"), [("1.5", "ok"), ("600", "unknown")])
def test_sigterm_gives_a_sweep_the_stated_time(tmp_path, tool_seconds, outcome):
    with Server("tests.inbox.swept_app", FOLDER=str(tmp_path), TOOL_SECONDS=tool_seconds):
        eventually((tmp_path / "started").exists)
    assert (tmp_path / "outcome").read_text() == outcome


@pytest.mark.slow
def test_a_worker_at_its_limit_of_requests_still_leaves(tmp_path):
    with Server("tests.inbox.swept_app", FOLDER=str(tmp_path), TOOL_SECONDS="600") as server:
        eventually((tmp_path / "started").exists)
        with server.client() as client:
            client.get("/")
        assert server.process.wait(40) == 0
