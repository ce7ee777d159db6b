import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.messages.utils import count_tokens_approximately

from agentkit.testing import tool_call
from agentkit.tongyi import chat_tongyi, count_tokens
from tests.tongyi.support import KEY, get_weather, with_usage

CHINESE = "请帮我规划一趟从北京到杭州的三日游，预算三千元。" * 10


def test_text_is_counted_with_qwens_vocabulary():
    model = chat_tongyi(api_key=KEY)
    assert model.get_token_ids("你好，世界") == [108386, 3837, 99489]
    assert count_tokens("你好，世界") == model.get_num_tokens("你好，世界") == 3
    assert count_tokens([CHINESE]) > 2 * count_tokens_approximately([CHINESE])


def test_calls_tools_and_images_count_but_reasoning_does_not():
    empty = count_tokens([AIMessage("")])
    call = AIMessage("", tool_calls=[tool_call("note", text=CHINESE)])
    assert count_tokens([call]) > empty + count_tokens(CHINESE)
    assert count_tokens([AIMessage([{"type": "reasoning", "reasoning": CHINESE}])]) == empty
    for image in (
        {"type": "image", "base64": "A" * 9999, "mime_type": "image/png"},
        {"image": "x"},
    ):
        assert count_tokens([HumanMessage([image])]) == empty + 1280
    assert count_tokens([]) == 0
    assert chat_tongyi(api_key=KEY).get_num_tokens_from_messages([], [get_weather]) > 20


@pytest.mark.parametrize(
    ("model", "limit"),
    [("qwen-max", 30_720), ("qwen-plus-latest", 967_232), ("qwen-plus-2025-01-25", None)],
)
def test_the_profile_has_only_known_limits(model, limit):
    assert chat_tongyi(model, api_key=KEY).profile.get("max_input_tokens") == limit


def summarizing(model):
    summarize = SummarizationMiddleware(
        model, trigger=("fraction", 0.8), keep=("messages", 1), token_counter=count_tokens
    )
    return create_agent(model, middleware=[summarize])


def test_a_fraction_of_the_profile_triggers_summarization(qwen, run):
    server, model = qwen("用户想去杭州。", "好的", profile={"max_input_tokens": 200})
    run(summarizing(model), [HumanMessage(CHINESE), AIMessage("明白"), HumanMessage("继续")])
    sent = str(server.requests[1].messages)
    assert "用户想去杭州。" in sent
    assert CHINESE not in sent


def test_reported_usage_triggers_summarization(qwen):
    server, model = qwen(with_usage("明白", 30_000, 2), "摘要", "好的")
    agent = summarizing(model)
    history = agent.invoke({"messages": "你好"})["messages"]
    assert agent.invoke({"messages": [*history, "继续"]})["messages"][-1].text == "好的"
    assert "摘要" in server.requests[2].messages[0]["content"]
