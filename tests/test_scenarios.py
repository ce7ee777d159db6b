"""What users do first."""

from langchain_core.tools import tool

from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, pick, results


@tool
def get_air_quality(city: str) -> str:
    """Tell the air quality."""
    return f"{city}空气优"


@tool
def get_sights(city: str) -> str:
    """List sights."""
    return "故宫、天坛"


TRAVEL = [get_weather, get_air_quality, get_sights]


def test_one_travel_question_makes_three_calls(talk):
    calls = [tool_call(each.name, city="北京") for each in TRAVEL]
    turn = talk(build([calls, "适合出游。"], AuditMiddleware(), tools=TRAVEL)).send(
        "北京适合玩吗？"
    )
    assert [m.type for m in turn.state["messages"]] == ["human", "ai", "tool", "tool", "tool", "ai"]
    assert [m.text for m in results(turn.state)] == ["北京晴", "北京空气优", "故宫、天坛"]
    assert (turn.text, turn.pending) == ("适合出游。", [])


def test_the_pack_adds_no_update_to_the_stream():
    calls = [tool_call(each.name, city="北京") for each in TRAVEL[:2]]
    pack = AuditMiddleware(), ApprovalMiddleware("get_sights"), ClientToolMiddleware()
    agent = build([calls, "好。"], *pack, tools=TRAVEL)
    updates = agent.stream({"messages": "北京？"}, on_thread(), stream_mode="updates")
    assert [node for update in updates for node in update] == ["model", "tools", "tools", "model"]


def mail_agent():
    sent = []

    @tool
    def search_customer(name: str) -> str:
        """Find a customer."""
        return "zhangsan@example.com"

    @tool
    def send_email(to: str) -> str:
        """Send an email."""
        sent.append(to)
        return "已发送"

    rule = {"allowed_decisions": ["approve", "reject"], "description": "发邮件需要批准"}
    replies = [
        tool_call("search_customer", name="张三"),
        lambda prompt: tool_call("send_email", to=prompt[-1].text),
        lambda prompt: prompt[-1].text,
    ]
    approval = ApprovalMiddleware({"send_email": rule})
    return build(replies, approval, tools=[search_customer, send_email]), sent


def test_an_approved_email_is_sent_once(talk):
    agent, sent = mail_agent()
    (call,) = talk(agent).send("给张三发邮件").pending
    assert (call.kind, call.name, call.args) == (
        "approval",
        "send_email",
        {"to": "zhangsan@example.com"},
    )
    assert (call.description, call.allowed_decisions) == ("发邮件需要批准", ("approve", "reject"))
    assert sent == []
    assert talk(agent).resume(call.approve()).text == "已发送"
    assert sent == ["zhangsan@example.com"]


def test_the_model_reads_why_an_email_was_rejected(talk):
    agent, sent = mail_agent()
    (call,) = talk(agent).send("给张三发邮件").pending
    assert "地址不对" in talk(agent).resume(call.reject("地址不对")).text
    assert sent == []


def test_a_backend_tool_and_a_browser_tool_in_one_reply(talk):
    model = ScriptedModel(
        [[tool_call("get_weather", city="北京"), tool_call("locate")], "你在上海。"]
    )
    chat = talk(build(model, AuditMiddleware(), ClientToolMiddleware(), tools=[get_weather]))
    turn = chat.send("我在哪？北京天气呢？", client_tools=[LOCATE])
    assert [m.text for m in results(turn.state)] == ["北京晴"]
    assert chat.pending() == turn.pending
    turn = chat.resume(turn.pending[0].result({"city": "上海"}))
    assert [m.text for m in model.prompts[-1][-2:]] == ["北京晴", '{"city": "上海"}']
    assert turn.text == "你在上海。"
    assert [pick(e, "name", "status") for e in entries(turn.state)] == [
        ("get_weather", "ok"),
        ("locate", "ok"),
    ]
