"""Tenants and languages, state that goes in, progress that comes out, and the server's threads."""

import asyncio
import operator
import threading
from typing import Annotated

import httpx
import pytest
from fastapi import FastAPI
from langchain.agents import AgentState
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer

from agentkit import AgentConfigError, Conversation, list_threads
from agentkit._ledger.store import ThreadStore
from agentkit.middlewares import ClientToolMiddleware
from agentkit.server import agui_router
from agentkit.testing import ScriptedModel, tool_call
from tests.server.site import Site, serve
from tests.server.support import body, post, resolved, user
from tests.support import build


class SyncSaver(InMemorySaver):
    async def aget_tuple(self, config):
        raise NotImplementedError


def chatty(*middleware, **options):
    model = ScriptedModel(["好。"], repeat=True)
    return build(model, *middleware, ClientToolMiddleware(), **options)


def test_no_two_callers_share_a_thread_and_each_finds_the_pages_id():
    agent = chatty()
    plain, scoped = serve(agent), serve(agent, tenant=lambda r: r.headers.get("x-tenant"))
    callers = [
        *((None, name, "t") for name in ("li", "acme/li", "acme%:li", "acme:li")),
        (None, "acme", "li/t"),
        *((tenant, "li", "t") for tenant in ("acme", "globex", "acme%:x")),
        ("acme", "x%:li", "t"),
        ("acme", "li", "a/b"),
    ]
    assert scoped.post("/agent", json=body(), headers={"x-user": "li"}).status_code == 401
    for tenant, name, thread in callers:
        scoped.headers["x-tenant"] = tenant or ""
        events = post(scoped if tenant else plain, body(user("你好"), threadId=thread), name)
        assert len(events.messages) == 2
    listed = list_threads(agent)
    assert {(t.tenant, t.user, t.id.partition("/")[2]) for t in listed} == set(callers)
    assert {"li/t", "acme%2Fli/t", "acme%:li/t"} < {thread.id for thread in listed}


@pytest.mark.parametrize("owner", [{"user": "wang"}, {"user": "li", "tenant": "acme"}])
def test_another_owners_thread_is_not_allowed(owner):
    client = serve(agent := chatty())
    Conversation(agent, "li/t", **owner).send("秘密")
    events = post(client, body(user("你好")))
    assert (events[-1]["code"], "秘密" in str(events)) == ("not_allowed", False)
    assert client.get("/agent/reviews?threadId=t", headers={"x-user": "li"}).status_code == 403


@pytest.mark.parametrize(
    ("header", "language"),
    [
        ("zh-CN,zh;q=0.9,en;q=0.8", "zh"),
        ("fr, en-GB;q=0.5, ZH-Hant;q=0.7", "zh"),
        ("en-US,zh", "en"),
        ("zh;q=0, enm, *", None),
    ],
)
def test_the_thread_takes_the_browsers_language(header, language):
    client = serve(agent := chatty())
    client.headers["accept-language"] = header
    post(client, body(user("你好")))
    (store := ThreadStore(None, agent.checkpointer, "li/t")).read()
    assert store.language == language


class Cart(AgentState):
    items: Annotated[list[str], operator.add]
    discount: int


def test_only_accepted_state_goes_in_and_only_with_a_message():
    agent = chatty(state_schema=Cart)
    client = serve(agent, accept_state=["items"])
    request = body(user("买"), state={"items": ["茶"], "discount": 99})
    for _ in range(2):
        post(client, request)
    wrong = client.post(
        "/agent", json=body(user("买"), state={"items": 1}), headers={"x-user": "li"}
    )
    assert (wrong.status_code, "items" in wrong.text) == (422, True)
    state = Conversation(agent, "li/t").read().state
    assert (state["items"], state.get("discount")) == (["茶"], None)
    for key in ("itmes", "messages", "client_tools"):
        with pytest.raises(AgentConfigError, match=key):
            serve(agent, accept_state=[key])


def reporting(name):
    @tool(name)
    def work() -> str:
        """Work."""
        get_stream_writer()({"from": name})
        return "done"

    return work


@pytest.mark.parametrize("saver", [InMemorySaver, SyncSaver])
@pytest.mark.parametrize("exposed", [True, False])
def test_progress_comes_out_if_asked_for_and_never_from_a_hidden_tool(saver, exposed):
    secret = reporting("secret")

    @tool
    def delegate() -> str:
        """Ask a sub-agent."""
        build([tool_call("secret"), "好。"], tools=[secret], checkpointer=None).invoke(
            {"messages": "查"}
        )
        return "done"

    replies = [*map(tool_call, ("public", "secret", "delegate", "public")), "好。"]
    agent = build(replies, tools=[reporting("public"), secret, delegate], checkpointer=saver())
    client = serve(agent, hide_tools=["secret"], **{"expose_progress": True} if exposed else {})
    events = post(client, body(user("做"), tools=[]))
    progress = [(event["name"], event["value"]) for event in events.of("CUSTOM")]
    assert (progress, events.text) == ([("progress", {"from": "public"})] * 2 * exposed, "好。")


def test_a_rejection_gives_the_page_a_status_and_not_the_models_orders():
    site = Site([tool_call("pay", amount=5), "好。"])
    events = site.post(body(resume=[resolved(site.pause()[0], approved=False)]))
    assert "Do not try" in site.model.prompts[-1][-1].text
    assert ("Do not try" in str(events), events.messages[2]["metadata"]["status"]) == (
        False,
        "rejected",
    )


async def test_runs_on_a_sync_checkpointer_leave_the_apps_own_routes_their_threads():
    all_in, may_end = threading.Barrier(41), threading.Event()

    def reply(prompt):
        all_in.wait(60)
        assert may_end.wait(60)
        return "好。"

    agent, app = build(ScriptedModel([reply], repeat=True), checkpointer=SyncSaver()), FastAPI()
    app.include_router(agui_router(agent, identify=lambda request: "li"))
    app.get("/health")(lambda: "well")
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://app"
    ) as client:
        requests = (body(user("你好"), threadId=str(n), tools=[]) for n in range(40))
        runs = asyncio.gather(*(client.post("/agent", json=each) for each in requests))
        try:
            await asyncio.to_thread(all_in.wait, 60)
            assert (await asyncio.wait_for(client.get("/health"), 20)).json() == "well"
        finally:
            may_end.set()
        responses = await runs
    assert all("RUN_FINISHED" in response.text for response in responses)
    assert "no-transform" in responses[0].headers["cache-control"]
