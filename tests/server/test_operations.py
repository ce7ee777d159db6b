"""The documented set-up through a restart of its database, and a server that is told to stop."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from uuid import uuid4

import httpx
import pytest

from tests.clusters import own_postgres
from tests.hitl.test_taking_over import payment
from tests.server.slow_app import ROUTES, cashier
from tests.server.support import ROOT, Server, body, eventually, post, resolved, user

pytestmark = pytest.mark.slow


def approval(client, thread_id):
    paused = post(client, body(user("退款"), threadId=thread_id, tools=[]))
    answer = resolved(paused.outcome["interrupts"][0], approved=True)
    return body(resume=[answer], threadId=thread_id, tools=[])


def test_the_production_example_serves_two_companies_after_postgres_restarts():
    workers = {}

    def connect():
        client = server.client()  # its one connection stays with one worker
        if workers.setdefault(client.get("/health").json()["worker"], client) is not client:
            client.close()
        return len(workers) == 2

    with own_postgres() as (url, restart), ExitStack() as stack:
        variables = {"DATABASE_URL": url}
        set_up = [sys.executable, ROOT / "examples/production.py"]
        subprocess.run(set_up, env=os.environ | variables, check=True, timeout=120)
        options = "--workers", "2", "--timeout-keep-alive", "120", "--log-level", "error"
        command = "uvicorn", "production:app", "--app-dir", "examples", *options
        server = stack.enter_context(Server(*command, **variables))
        eventually(connect)
        clients = list(workers.values())
        companies = dict(zip(("acme", "globex"), clients, strict=True))
        for company, client in companies.items():
            client.headers["x-company"] = company
            post(client, body(user("退款"), tools=[]), who="zhang")
        restart()
        # The other worker now serves each company. Both have a zhang, a li and a thread "t".
        for company, client in zip(companies, reversed(clients), strict=True):
            client.headers.update({"x-company": company, "x-user": "li"})
            (review,) = client.get("/inbox/pending").json()
            decision = {"id": review["id"], "type": "approve"}
            client.post(f"/inbox/reviews/{review['id']}/decide", json=decision).raise_for_status()
            last = post(client, body(tools=[]), who="zhang").messages[-1]
            assert last["content"] == f"{company} 已退款 80 元。"
            client.close()


def test_sigterm_waits_for_approved_tools_whose_client_left_but_not_for_ever(
    postgres_store, tmp_path
):
    threads = {route: uuid4().hex for route in ROUTES}
    variables = {"DATABASE_URL": postgres_store.ledger, "FOLDER": str(tmp_path)}

    def has_stopped_listening():
        try:
            httpx.get(server.url, trust_env=False)
        except httpx.ConnectError:
            return True

    command = "uvicorn", "tests.server.slow_app:app", "--log-level", "error"
    with Server(*command, **variables) as server:
        for route, thread_id in threads.items():
            with httpx.Client(base_url=f"{server.url}/{route}", timeout=60, trust_env=False) as to:
                answer = approval(to, thread_id)
                with to.stream("POST", "/agent", json=answer):
                    eventually((tmp_path / route).exists)
        server.process.terminate()
        eventually(has_stopped_listening)
        time.sleep(1)  # a server that did not wait would be gone
        (tmp_path / "go").touch()
        server.process.wait(60)

    with postgres_store.open() as db:
        for route, thread_id in threads.items():
            chat = db.chat(cashier("ends", tmp_path, db.saver), f"li/{thread_id}")
            expected = "ok" if route.endswith("ends") else "unknown"
            assert (route, payment(chat.recover().state)) == (route, expected)
    assert not (tmp_path / "ends").exists()  # none ran again
