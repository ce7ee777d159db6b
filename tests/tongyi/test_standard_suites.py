"""LangChain's standard suites. A script can test the wiring, but not a model's judgement."""

import re

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from agentkit.testing import FakeDashScope, tool_call
from agentkit.tongyi._model import ChatQwen
from tests.tongyi.support import KEY, joined, with_usage

ARGUMENTS = {
    "magic_function": {"input": 3},
    "magic_function_no_args": {},
    "greeting_generator": {"answer_style": "pirate"},
    "get_weather": {"location": "San Francisco"},
    "my_adder_tool": {"a": 3, "b": 4},
}
JOKE = {"setup": "Why do cats purr?", "punchline": "They forgot the words."}


def answer(request):
    """Call the first tool on offer if the user spoke last, and otherwise reply in text."""
    tools, last = request.parameters.get("tools"), request.messages[-1]
    if not tools or last["role"] == "tool":
        details = {
            "input_token_details": {"cache_read": 4},
            "output_token_details": {"reasoning": 2},
        }
        return with_usage("Hello from the script.", 9, 6, **details)
    name = tools[0]["function"]["name"]
    if name == "unicode_customer":
        customer = re.search("'(.+?)'", last["content"])[1]
        return tool_call(name, customer_name=customer, description="A company")
    return tool_call(name, ARGUMENTS.get(name, JOKE))


class Qwen:
    @property
    def chat_model_class(self):
        return ChatQwen

    @property
    def chat_model_params(self):
        return {"model": "qwen-max", "api_key": KEY}


class TestUnit(Qwen, ChatModelUnitTests):
    @pytest.fixture
    def benchmark(self, benchmark):
        """Run the timed test's body once, untimed."""
        benchmark.disabled = True
        return benchmark

    @property
    def init_from_env_params(self):
        return {"DASHSCOPE_API_KEY": KEY}, {}, {"dashscope_api_key": KEY}


class TestIntegration(Qwen, ChatModelIntegrationTests):
    # The image tests stay off because they download their sample; see test_messages.py.
    model_override_value = "qwen-plus"

    @pytest.fixture(autouse=True)
    def server(self, isolated, monkeypatch):
        with FakeDashScope([answer] * 8) as server:
            monkeypatch.setenv("DASHSCOPE_BASE_URL", server.base_url)
            yield

    @property
    def supported_usage_metadata_details(self):
        details = ["reasoning_output", "cache_read_input"]
        return {"invoke": details, "stream": details}

    def invoke_with_reasoning_output(self, *, stream=False):
        model = ChatQwen(**self.chat_model_params)
        return joined(model.stream("Hello")) if stream else model.invoke("Hello")

    invoke_with_cache_read_input = invoke_with_reasoning_output
