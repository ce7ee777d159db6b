import subprocess
import sys

import dashscope
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.runnables import ConfigurableField

from agentkit import AgentConfigError
from agentkit.tongyi import chat_tongyi
from tests.tongyi.support import KEY

ALWAYS = {"result_format": "message", "incremental_output": True}


def test_it_is_a_chat_tongyi():
    model = chat_tongyi(api_key=KEY)
    assert type(model).__base__ is sys.modules["langchain_community.chat_models.tongyi"].ChatTongyi


def test_settings_belong_to_one_instance(qwen, ask):
    settings = {"temperature": 0, "max_tokens": 50, "seed": 0, "enable_thinking": False}
    tuned_server, tuned = qwen("一", model_kwargs={"top_k": 3}, stop=["。"], **settings)
    plain_server, plain = qwen("二")
    assert [ask(tuned, "问").text, ask(plain, "问").text] == ["一", "二"]
    assert tuned_server.requests[0].parameters == ALWAYS | settings | {"top_k": 3, "stop": ["。"]}
    assert plain_server.requests[0].parameters == ALWAYS


def test_a_call_overrides_the_instance_once(qwen):
    server, model = qwen("一", "二", temperature=1)
    model.invoke("问", temperature=0, model="qwen-plus", model_kwargs={"top_k": 3})
    model.invoke("问")
    assert [(request.model, request.parameters) for request in server.requests] == [
        ("qwen-plus", ALWAYS | {"temperature": 0, "top_k": 3}),
        ("qwen-max", ALWAYS | {"temperature": 1}),
    ]


def test_configurable_fields_work(qwen):
    server, model = qwen("好", server_options={"api_key": KEY})
    configurable = model.configurable_fields(temperature=ConfigurableField("heat"))
    configurable.invoke("问", {"configurable": {"heat": 0.5}})
    assert server.requests[0].parameters["temperature"] == 0.5


def test_the_sdks_global_settings_are_ignored(qwen, monkeypatch):
    monkeypatch.setenv("DASHSCOPE_PROTOCOL", "openai")
    _, model = qwen("好", server_options={"api_key": KEY})
    dashscope.settings.api_key = "sk-global"
    try:
        assert model.invoke("问").text == "好"
    finally:
        dashscope.settings.clear()


@pytest.mark.parametrize(
    ("options", "host"),
    [
        ({"region": "cn-beijing"}, "dashscope.aliyuncs.com"),
        ({"region": "ap-southeast-1"}, "dashscope-intl.aliyuncs.com"),
        ({"region": "us-east-1"}, "dashscope-us.aliyuncs.com"),
        ({"region": "eu-central-1", "workspace": "ws-1"}, "ws-1.eu-central-1.maas.aliyuncs.com"),
    ],
)
def test_region_chooses_the_host_over_the_environment(options, host):
    assert chat_tongyi(api_key=KEY, **options).base_url == f"https://{host}/api/v1"


def test_the_environment_chooses_the_host_otherwise(monkeypatch):
    monkeypatch.setenv("DASHSCOPE_BASE_URL", "http://127.0.0.1:0/new/")
    assert chat_tongyi(api_key=KEY).base_url == "http://127.0.0.1:0/new"
    monkeypatch.delenv("DASHSCOPE_BASE_URL")
    assert chat_tongyi(api_key=KEY).base_url == "http://127.0.0.1:0/api/v1"
    monkeypatch.delenv("DASHSCOPE_HTTP_BASE_URL")
    assert chat_tongyi(api_key=KEY).base_url == "https://dashscope.aliyuncs.com/api/v1"
    monkeypatch.setenv("DASHSCOPE_REGION", "cn-hongkong")
    assert chat_tongyi(api_key=KEY).base_url == "https://cn-hongkong.dashscope.aliyuncs.com/api/v1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0}, "'temprature'.*Did you mean 'temperature'"),
        ({"apikey": KEY}, "Did you mean 'api_key'"),
        ({"temperature": 2}, "temperature: .*less than 2"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"timeout": 0}, "timeout"),
        ({"max_retries": -1}, "max_retries"),
        ({"model": ""}, "model"),
        ({"model_name": "qwen-plus"}, "model="),
        ({"workspace": 1234}, "workspace id"),
        ({"model_kwargs": {"base_address": "http://127.0.0.1:0"}}, "base_url="),
        ({"model_kwargs": {"request_timeout": 5}}, "timeout="),
        ({"client": object()}, "client"),
        ({"region": "singapore"}, "'singapore'.*ap-southeast-1"),
        ({"region": "eu-central-1"}, "workspace="),
        ({"region": "cn-beijing", "base_url": "http://127.0.0.1:0"}, "only one"),
        ({"workspace": "other.example/"}, "workspace id"),
        ({"base_url": KEY}, "https://HOST/api/v1"),
        ({"base_url": "http://127.0.0.1:port/api/v1"}, "https://HOST/api/v1"),
        ({"base_url": "http://127.0.0.1:0/compatible-mode/v1"}, "with /api/v1"),
        ({"model_kwargs": {"api_key": KEY}}, "'api_key'"),
        ({"model_kwargs": {"incremental_output": False}}, "'incremental_output'"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(AgentConfigError, match=message) as caught:
        chat_tongyi(api_key=KEY, **options)
    assert KEY not in str(caught.value)


def test_the_cache_tells_models_and_settings_apart(qwen):
    cache = InMemoryCache()
    variants = [{}, {"model": "qwen-plus"}, {"temperature": 0}, {"model_kwargs": {"top_k": 1}}]
    server, _ = qwen(*"甲乙丙丁")
    models = [
        chat_tongyi(api_key=KEY, base_url=server.base_url, cache=cache, **v) for v in variants
    ]
    models.append(qwen("戊", cache=cache)[1])
    assert [model.invoke("问").text for model in models * 2] == list("甲乙丙丁戊") * 2


def test_the_sdk_loads_late_and_quietly():
    script = (
        "import sys, agentkit.tongyi._settings, agentkit.testing._fake_dashscope\n"
        "assert not {'dashscope', 'langchain_community'} & set(sys.modules)\n"
        "agentkit.tongyi.chat_tongyi(api_key='test')"
    )
    result = subprocess.run(
        [sys.executable, "-W", "default", "-c", script], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 2}, "temperature: .*less than 2"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"timeout": -1}, "timeout"),
        ({"model": ""}, "model"),
        ({"base_url": "http://127.0.0.1:0"}, "Pass base_url= to chat_tongyi"),
        ({"api_key": KEY}, "Pass api_key= to chat_tongyi"),
        ({"model_kwargs": {"region": "us-east-1"}}, "region="),
    ],
)
def test_a_bad_option_of_a_call_is_named_before_any_request(qwen, options, message):
    server, model = qwen()
    with pytest.raises(AgentConfigError, match=message) as caught:
        model.invoke("问", **options)
    assert KEY not in str(caught.value)
    assert server.requests == []


def test_none_in_a_call_keeps_the_instances_setting(qwen):
    server, model = qwen("好", temperature=1)
    model.invoke("问", temperature=None, model=None, model_kwargs=None, timeout=None)
    assert (server.requests[0].model, server.requests[0].parameters["temperature"]) == (
        "qwen-max",
        1,
    )
