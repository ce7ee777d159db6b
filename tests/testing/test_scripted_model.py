from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import AgentConfigError, Conversation
from agentkit.testing import ScriptedModel, tool_call
from tests.support import build, get_weather

CALL = tool_call("get_weather", city="北京", call_id="c1")


def test_a_stream_adds_up_to_the_invoked_reply():
    model = ScriptedModel([["我来查一下天气。", CALL, tool_call("other", {"id": 1}, call_id="c2")]])
    whole, (first, *rest) = model.invoke("天气"), model.stream("天气")
    joined = sum(rest, first)
    assert sum(bool(chunk.tool_call_chunks) for chunk in rest) > 2
    assert (joined.text, joined.tool_calls) == (whole.text, whole.tool_calls)
    assert joined.usage_metadata == whole.usage_metadata
    assert whole.usage_metadata["output_tokens"] > 0


def test_it_records_prompts_and_offered_tools():
    model = ScriptedModel(["好。"])
    model.bind_tools([get_weather]).invoke("天气")
    assert [[m.text for m in prompt] for prompt in model.prompts] == [["天气"]]
    assert model.offered_tools[0][0]["parameters"]["required"] == ["city"]


def test_it_serves_many_threads_at_once():
    agent = build([CALL, lambda prompt: prompt[0].text], tools=[get_weather])
    names = [f"用户{n}" for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda name: Conversation(agent, name).send(name).text, names)) == names
        )


def test_a_new_model_continues_a_thread(talk):
    saver = InMemorySaver()
    assert [talk(build(["一", "二"], checkpointer=saver)).send("说").text for _ in "12"] == [
        "一",
        "二",
    ]


def test_an_exception_is_raised_once_for_each_thread(talk):
    agent = build([TimeoutError("慢"), "好。"])
    for thread in "ab":
        with pytest.raises(TimeoutError):
            talk(agent, thread).send("你好")
        assert talk(agent, thread).recover().text == "好。"


def test_it_says_when_the_script_runs_out():
    chat = Conversation(build(["一"]), "t")
    chat.send("说")
    with pytest.raises(ModelInvalidRequestError, match=r"has 1 replies, and reply 2 .* '再说'"):
        chat.send("再说")


@pytest.mark.parametrize(
    "history",
    [
        [AIMessage("", tool_calls=[CALL])],
        [
            AIMessage("", tool_calls=[CALL]),
            HumanMessage("喂"),
            ToolMessage("晴", tool_call_id="c1"),
        ],
        [ToolMessage("晴", tool_call_id="c1")],
    ],
)
def test_it_refuses_an_invalid_history(history):
    with pytest.raises(ModelInvalidRequestError, match=r"Invalid history.*c1"):
        ScriptedModel(["好。"]).invoke([HumanMessage("天气"), *history])


def test_it_refuses_what_is_no_script():
    with pytest.raises(AgentConfigError, match="list of replies"):
        ScriptedModel("好。")
    with pytest.raises(AgentConfigError, match="is not a reply"):
        ScriptedModel([3]).invoke("你好")
