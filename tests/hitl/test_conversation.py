import pytest
from langchain.agents.middleware import before_model
from langchain_core.messages import AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.tools import tool

from agentkit import AgentConfigError, Conversation
from agentkit.hitl import Turn
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import build, get_weather, payments, results


@pytest.mark.parametrize(
    "given",
    [
        "你好",
        HumanMessage("你好"),
        [HumanMessage("你好")],
        ("user", "你好"),
        {"role": "user", "content": "你好"},
    ],
)
def test_send_takes_a_message_in_any_usual_form(given):
    turn = Conversation(build([lambda prompt: f"{len(prompt)}{prompt[0].text}"]), "t").send(given)
    assert turn.text == "1你好"


@pytest.mark.parametrize("given", ["", "  ", [], None, 3])
def test_send_refuses_what_is_no_message(given):
    with pytest.raises(AgentConfigError, match="send"):
        Conversation(build(["好。"]), "t").send(given)


def test_a_missing_checkpointer_is_an_error_at_the_start():
    with pytest.raises(AgentConfigError, match="checkpointer=InMemorySaver"):
        Conversation(build(["好。"], checkpointer=None), "t")


@pytest.mark.parametrize("thread_id", ["", None, "a\0", "x" * 513])
def test_a_bad_thread_id_is_refused(thread_id):
    with pytest.raises(AgentConfigError, match="thread_id"):
        Conversation(build(["好。"]), thread_id)


def test_pending_calls_come_in_the_models_order(talk):
    calls = [tool_call("pay", amount=n) for n in range(12)]
    chat = talk(build([calls], ApprovalMiddleware("pay"), tools=[payments()[0]]))
    assert chat.pending() == []
    assert [call.args["amount"] for call in chat.send("付款").pending] == list(range(12))


def test_the_context_reaches_every_run(talk):
    seen = []

    @before_model
    def note(state, runtime):
        seen.append(runtime.context)

    agent = build(
        [tool_call("pay", amount=1), "好。"], note, ApprovalMiddleware("pay"), tools=[payments()[0]]
    )
    (call,) = talk(agent, context={"user": "张"}).send("付款").pending
    talk(agent, context={"user": "李"}).resume(call.approve())
    assert seen == [{"user": "张"}, {"user": "李"}]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_stream_yields_tokens_results_and_then_the_turn(is_async):
    aside = ScriptedModel(["这不是回答"])

    @tool
    def think() -> str:
        """Call a model and an agent."""
        build(aside, checkpointer=None).invoke({"messages": "想"})
        return str(len(aside.invoke("想").text))

    @before_model
    def summarize(state, runtime):
        aside.invoke("总结")

    calls = [tool_call("get_weather", city="北京"), tool_call("think")]
    agent = build(
        [calls, "北京今天是晴天。"], AuditMiddleware(), summarize, tools=[get_weather, think]
    )
    chat = Conversation(agent, "t")
    *items, turn = (
        [i async for i in chat.astream_send("天气")] if is_async else chat.stream_send("天气")
    )
    assert isinstance(turn, Turn)
    assert [i.text for i in items if isinstance(i, AIMessageChunk) and i.text] == [
        "北京今天",
        "是晴天。",
    ]
    assert sorted(i.text for i in items if isinstance(i, ToolMessage)) == ["5", "北京晴"]
    assert len(results(turn.state)) == 2


def test_the_thread_is_free_by_the_time_the_turn_is_yielded():
    pay, paid = payments()
    chat = Conversation(
        build([tool_call("pay", amount=1), "好。"], ApprovalMiddleware("pay"), tools=[pay]), "t"
    )
    for item in chat.stream_send("付款"):
        if isinstance(item, Turn):
            chat.resume(item.pending[0].approve())
    assert paid == [1]
