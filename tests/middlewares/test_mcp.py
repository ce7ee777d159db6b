"""Tools of a real MCP server in this process, which are async only and handle their own errors."""

import asyncio
import sqlite3
import warnings
from contextlib import closing

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from fastmcp import Client, FastMCP
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from agentkit import Conversation, Inbox
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.server import inbox_router
from agentkit.testing import tool_call
from tests.server.site import serve
from tests.server.support import body, post, resolved, user
from tests.support import build, entries

with warnings.catch_warnings(action="ignore"):
    from langchain.mcp import MCPAdapter


async def bank(patience=None):
    server, paid = FastMCP("bank"), []

    @server.tool
    async def pay(amount: int) -> str:
        """Pay."""
        if amount < 0:
            raise ValueError("No such amount.")
        paid.append(amount)
        await asyncio.sleep(30 if patience else 0)
        return f"已付{amount}"

    @server.tool
    def balance() -> int:
        """Tell the balance."""
        return 100 - sum(paid)

    return await MCPAdapter(Client(server, timeout=patience)).list_tools(), paid


@pytest.fixture(params=["async", "sync"])
def saver(request):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield InMemorySaver() if request.param == "async" else SqliteSaver(connection)


@pytest.mark.parametrize(
    ("amount", "patience", "status"), [(5, None, "ok"), (-5, None, "error"), (5, 1, "unknown")]
)
async def test_an_approved_call_is_reported_as_it_ended(amount, patience, status):
    tools, paid = await bank(patience)
    stack = AuditMiddleware(), ApprovalMiddleware("pay")
    agent = build([tool_call("pay", amount=amount), "好。"], *stack, tools=tools)
    chat = Conversation(agent, "t")
    turn = await chat.aresume((await chat.asend("付款")).pending[0].approve())
    assert (entries(turn.state)[0]["status"], paid) == (status, [5] * (amount > 0))
    assert len(await Inbox(agent, roles={}.get).aunknown()) == (status == "unknown")


def test_the_route_runs_them_with_any_checkpointer(saver):
    tools, paid = asyncio.run(bank())
    replies = [tool_call("pay", amount=5), tool_call("balance"), lambda prompt: prompt[-1].text]
    client = serve(build(replies, ApprovalMiddleware("pay"), tools=tools, checkpointer=saver))
    (question,) = post(client, body(user("付款"), tools=[])).outcome["interrupts"]
    events = post(client, body(tools=[], resume=[resolved(question, approved=True)]))
    assert (events.text, paid) == ("95", [5])


def test_so_does_a_decision_on_the_reviewers_page(saver):
    tools, paid = asyncio.run(bank())
    approval = ApprovalMiddleware({"pay": {"reviewers": ["staff"]}})
    agent = build([tool_call("pay", amount=5), "好。"], approval, tools=tools, checkpointer=saver)
    (call,), app = Conversation(agent, "t", user="zhang").send("付款").pending, FastAPI()
    app.include_router(
        inbox_router(Inbox(agent, roles=lambda _: ["staff"]), identify=lambda _: "li")
    )
    with TestClient(app) as client:
        client.post(f"/inbox/reviews/{call.id}/decide", json={"id": call.id, "type": "approve"})
    assert paid == [5]
