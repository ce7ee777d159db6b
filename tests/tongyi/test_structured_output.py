import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.exceptions import (
    IncompleteStreamError,
    ModelRefusalError,
    OutputParserException,
)
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from agentkit import AgentConfigError
from agentkit.testing import FakeDashScope, tool_call
from tests.tongyi.support import get_air_quality, get_weather, with_usage


class Forecast(BaseModel):
    """天气预报。"""

    city: str
    sunny: bool


ANSWER = tool_call("Forecast", city="北京", sunny=True)
EXPECTED = Forecast(city="北京", sunny=True)
FORCED = {"type": "function", "function": {"name": "Forecast"}}


def choices(server):
    return [request.parameters.get("tool_choice") for request in server.requests]


def test_with_structured_output_forces_the_schema(qwen):
    server, model = qwen(ANSWER)
    assert model.with_structured_output(Forecast).invoke("北京？") == EXPECTED
    assert choices(server) == [FORCED]


def test_response_format_alone(qwen, run):
    _, model = qwen(ANSWER)
    assert (
        run(create_agent(model, response_format=Forecast), "？")["structured_response"] == EXPECTED
    )


def test_response_format_leaves_other_tools_free_and_reminds_after_text(qwen, run):
    server, model = qwen(
        tool_call("get_weather", city="北京"), with_usage("北京晴。", 10, 3), ANSWER
    )
    state = run(create_agent(model, [get_weather], response_format=Forecast), "北京？")
    assert state["structured_response"] == EXPECTED
    assert choices(server) == [None] * 3
    said, reminder = server.requests[2].messages[-2:]
    assert said == {"role": "assistant", "content": "北京晴。"}
    assert "Forecast" in reminder["content"]
    assert [message.type for message in state["messages"]] == ["human", "ai", "tool", "ai", "tool"]


def test_usage_includes_the_reminder(qwen):
    second = with_usage("", 20, 5).model_copy(update={"tool_calls": [ANSWER]})
    _, model = qwen(with_usage("晴", 10, 1), second)
    reply = model.bind_tools([get_weather, Forecast], tool_choice="any").invoke("？")
    assert reply.usage_metadata["total_tokens"] == 36


def test_a_model_that_keeps_to_text_is_an_error(qwen, run):
    _, model = qwen("晴。", "就是晴。")
    with pytest.raises(ModelRefusalError, match="get_weather, Forecast"):
        run(create_agent(model, [get_weather], response_format=Forecast), "北京？")


def test_thinking_mode_is_never_forced(qwen):
    server, model = qwen(ANSWER, enable_thinking=True)
    assert model.with_structured_output(Forecast).invoke("北京？") == EXPECTED
    assert choices(server) == [None]


def test_a_model_that_thinks_by_default_is_forced_only_once(qwen):
    refusal = FakeDashScope.error("InvalidParameter", "tool_choice is refused in thinking mode")
    server, model = qwen(refusal, ANSWER, ANSWER)
    structured = model.with_structured_output(Forecast)
    assert [structured.invoke("一"), structured.invoke("二")] == [EXPECTED] * 2
    assert choices(server) == [FORCED, None, None]


def test_provider_strategy_sends_the_schema(qwen):
    server, model = qwen(EXPECTED.model_dump_json())
    agent = create_agent(model, response_format=ProviderStrategy(Forecast))
    assert agent.invoke({"messages": "北京？"})["structured_response"] == EXPECTED
    assert server.requests[0].parameters["response_format"]["type"] == "json_schema"
    assert "tools" not in server.requests[0].parameters


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("Forecast", FORCED), (FORCED, FORCED), ("none", "none"), ("auto", None), ("required", None)],
)
def test_tool_choice_is_translated(qwen, choice, sent):
    server, model = qwen(ANSWER)
    model.bind_tools([get_air_quality, Forecast], tool_choice=choice).invoke("？")
    assert choices(server) == [sent]


def test_a_misspelled_tool_choice_lists_the_tools(qwen):
    _, model = qwen()
    with pytest.raises(AgentConfigError, match=r"'get_wether'.*get_weather"):
        model.bind_tools([get_weather], tool_choice="get_wether").invoke("？")


MALFORMED = AIMessage(
    "", invalid_tool_calls=[{"name": "Forecast", "args": '{"city": "北', "id": "call_1"}]
)


def test_malformed_output_is_an_error_rather_than_none(qwen):
    _, model = qwen(*[MALFORMED] * 3)
    structured = model.with_structured_output(Forecast)
    with pytest.raises(OutputParserException, match="not valid JSON"):
        structured.invoke("北京？")
    with pytest.raises(OutputParserException, match="not valid JSON"):
        list(structured.stream("北京？"))
    result = model.with_structured_output(Forecast, include_raw=True).invoke("北京？")
    assert result["raw"].invalid_tool_calls


def test_running_out_of_tokens_before_the_answer_says_so(qwen):
    thought = [{"type": "reasoning", "reasoning": "让我想想"}]
    reply = AIMessage(thought, response_metadata={"finish_reason": "length"})
    _, model = qwen(reply, enable_thinking=True)
    with pytest.raises(IncompleteStreamError, match="max_tokens"):
        model.with_structured_output(Forecast).invoke("北京？")
