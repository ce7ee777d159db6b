"""Whole agents on the real SDK: parallel tools, an approval and a browser tool."""

import io

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Conversation, create_agent
from agentkit.hitl import ask_in_terminal
from agentkit.middlewares import ApprovalMiddleware, ClientToolMiddleware
from agentkit.testing import tool_call
from tests.tongyi.support import get_air_quality, get_weather

LOCATE = {
    "name": "locate",
    "description": "读取浏览器所在的城市。",
    "inputSchema": {"type": "object", "properties": {"precise": {"type": "boolean"}}},
}


@tool
def get_sights(city: str) -> str:
    """推荐景点。"""
    return f"{city}：故宫"


@tool
def search_customer(name: str) -> str:
    """查找客户的邮箱。"""
    return "zhangsan@example.com"


TRAVEL_TOOLS = [get_weather, get_air_quality, get_sights]


def repeat_results(request):
    return "；".join(m["content"] for m in request.messages if m["role"] == "tool")


def about_beijing(tools):
    return [tool_call(each.name, city="北京") for each in tools]


def test_travel_assistant(qwen, run):
    _, model = qwen(about_beijing(TRAVEL_TOOLS), repeat_results)
    messages = run(create_agent(model, TRAVEL_TOOLS), "周末去北京怎么样？")["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "tool", "tool", "ai"]
    assert messages[-1].text == "北京：晴；北京：优；北京：故宫"


def test_travel_assistant_updates(qwen):
    _, model = qwen(about_beijing(TRAVEL_TOOLS[:2]), repeat_results)
    updates = create_agent(model, TRAVEL_TOOLS).stream(
        {"messages": "北京？"}, stream_mode="updates"
    )
    assert [node for update in updates for node in update] == ["model", "tools", "tools", "model"]


@pytest.mark.parametrize(
    ("typed", "recipients", "heard"),
    [("嗯？\ny\n", ["zhangsan@example.com"], "已发送"), ("e\nn\n措辞不妥\n", [], "措辞不妥")],
)
def test_approval_at_a_terminal(qwen, monkeypatch, typed, recipients, heard):
    sent = []

    @tool
    def send_email(to: str) -> str:
        """发送邮件。"""
        sent.append(to)
        return "已发送"

    _, model = qwen(
        tool_call("search_customer", name="张三"),
        lambda request: tool_call("send_email", to=request.messages[-1]["content"]),
        repeat_results,
    )
    rule = {"allowed_decisions": ["approve", "reject"], "description": "邮件发出后无法撤回。"}
    agent = create_agent(
        model,
        [search_customer, send_email],
        middleware=[ApprovalMiddleware({"send_email": rule})],
        checkpointer=InMemorySaver(),
    )
    chat = Conversation(agent, "thread-1")
    (question,) = chat.send("给张三发一封邮件").pending
    assert (question.name, question.description, sent) == ("send_email", rule["description"], [])

    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    turn = chat.resume(ask_in_terminal(question, by="li"))
    assert sent == recipients
    assert heard in turn.text


async def test_browser_tool_beside_a_backend_tool(qwen):
    calls = [tool_call("get_weather", city="北京"), tool_call("locate", precise=True)]
    server, model = qwen(calls, repeat_results)
    agent = create_agent(
        model, [get_weather], middleware=[ClientToolMiddleware()], checkpointer=InMemorySaver()
    )
    chat = Conversation(agent, "thread-1")
    (call,) = (await chat.asend("北京和我这里的天气？", client_tools=[LOCATE])).pending
    assert (call.kind, call.name, call.args) == ("client_tool", "locate", {"precise": True})

    turn = await chat.aresume(call.result("上海"))
    assert sorted(turn.text.split("；")) == ["上海", "北京：晴"]
    offered = server.requests[0].parameters["tools"][-1]["function"]
    assert (offered["name"], offered["parameters"]) == ("locate", LOCATE["inputSchema"])
