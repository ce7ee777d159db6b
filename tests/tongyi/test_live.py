"""Calls to the real, paid service. They run only with `pytest -m live` and a key."""

import os

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ModelAuthenticationError
from pydantic import BaseModel

from agentkit.tongyi import chat_tongyi
from agentkit.tongyi._settings import find_api_key
from tests.tongyi.support import get_air_quality, get_weather, joined

pytestmark = pytest.mark.live


@pytest.fixture
def model(request):
    if request.config.getoption("markexpr") != "live":
        pytest.skip("runs only with -m live")
    if find_api_key() is None:
        pytest.skip("needs DASHSCOPE_API_KEY")
    return chat_tongyi(os.environ.get("QWEN_LIVE_MODEL", "qwen-plus"), max_tokens=512)


def test_text_streams_with_usage(model):
    chunks = list(model.stream("用三句话介绍杭州。"))
    assert sum(bool(chunk.text) for chunk in chunks) > 1
    assert joined(chunks).usage_metadata["output_tokens"] > 0


async def test_tools_and_structured_output(model):
    class Report(BaseModel):
        """最终答案。"""

        weather: str
        air_quality: str

    agent = create_agent(model, [get_weather, get_air_quality], response_format=Report)
    state = await agent.ainvoke({"messages": "查一下北京的天气和空气质量。"})
    assert "晴" in state["structured_response"].weather
    assert "优" in state["structured_response"].air_quality


def test_thinking_is_kept(model):
    reply = model.invoke("17 乘 23 是多少？", enable_thinking=True, thinking_budget=200)
    assert reply.content_blocks[0]["type"] == "reasoning"


def test_a_wrong_key_is_an_authentication_error(model):
    with pytest.raises(ModelAuthenticationError):
        chat_tongyi(model.model_name, api_key="sk-wrong", base_url=model.base_url).invoke("你好")
