"""FakeDashScope as the two stacks of the real SDK, and a bare HTTP client, see it."""

import dashscope
import httpx
import pytest
from langchain_core.messages import AIMessage

from agentkit import AgentConfigError
from agentkit.testing import FakeDashScope, tool_call

TEXT_PATH = "/services/aigc/text-generation/generation"
VISION_PATH = "/services/aigc/multimodal-generation/generation"
USER = {"role": "user", "content": "你好"}
RESULT = {"role": "tool", "content": "晴", "tool_call_id": "1"}


def calling(arguments="{}"):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.fixture(scope="module")
def post():
    with httpx.Client(trust_env=False) as client:

        def send(server, messages=(USER,), *, model="qwen-max", path=TEXT_PATH, sse=False, **rest):
            headers = {"Authorization": "Bearer test"} | (
                {"X-DashScope-SSE": "enable"} if sse else {}
            )
            body = {"model": model, "input": {"messages": list(messages)}, "parameters": rest}
            return client.post(server.base_url + path, json=body, headers=headers)

        yield send


def said(response):
    return response.json()["output"]["choices"][0]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_reads_every_form_of_reply(stream):
    calls = [tool_call("f", city="北京"), tool_call("g", call_id="mine")]
    thinking = AIMessage("答案是四十二", additional_kwargs={"reasoning_content": "让我想一想看"})
    script = ["你好，世界", calls[0], ["稍等", *calls], thinking, lambda request: request.model]
    with (
        FakeDashScope(script) as server,
        dashscope.Client(api_key="test", base_url=server.base_url) as client,
    ):
        messages = []
        for _ in script:
            reply = client.chat.completions.create(model="qwen-max", messages=[USER], stream=stream)
            messages.append((reply.get_final_message() if stream else reply).choices[0].message)
    text, one, two, thought, computed = messages
    assert (text.content, computed.content) == ("你好，世界", "qwen-max")
    assert one.tool_calls[0].function.arguments == '{"city": "北京"}'
    assert two.content == "稍等"
    assert [call.function.name for call in two.tool_calls] == ["f", "g"]
    assert (two.tool_calls[0].id[:5], two.tool_calls[1].id) == ("call_", "mine")
    assert (thought.reasoning_content, thought.content) == ("让我想一想看", "答案是四十二")
    assert [(r.messages, r.stream) for r in server.requests] == [([USER], stream)] * 5


def test_the_older_sdk_stack_reads_streams_and_errors():
    cut = FakeDashScope.cut("一二三四五六七八", after=1, then=FakeDashScope.error("Throttling"))
    with FakeDashScope([cut]) as server:
        first, second = dashscope.Generation.call(
            "qwen-max",
            messages=[USER],
            api_key="test",
            base_address=server.base_url,
            result_format="message",
            stream=True,
            incremental_output=True,
        )
    assert (first.output.choices[0].message.content, second.code) == ("一二三四", "Throttling")


def test_frames_repeat_everything_unless_incremental(post):
    with FakeDashScope(["一二三四五"] * 2) as server:
        cumulative = post(server, sse=True).text
        incremental = post(server, sse=True, incremental_output=True).text
    assert cumulative.count("一二三四") == 3
    assert incremental.count("一二三四") == 1
    assert incremental.startswith("id:1\nevent:result\n:HTTP_STATUS/200\ndata:{")
    assert incremental.count('"finish_reason": "null"') == 2


def test_the_multimodal_path_answers_in_parts(post):
    with FakeDashScope(["猫"]) as server:
        assert said(post(server, model="qwen-vl-max", path=VISION_PATH))["content"] == [
            {"text": "猫"}
        ]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"path": VISION_PATH}, "url error"),
        ({"model": "qwen-vl-max"}, "url error"),
        ({"tool_choice": "any"}, "tool_choice is one of"),
        ({"enable_thinking": True, "tool_choice": {"type": "function"}}, "thinking mode"),
        ({"enable_thinking": True}, "incremental_output"),
        ({"tools": [{"function": {"name": "search"}}]}, "search"),
        ({"response_format": {"type": "json_object"}}, "word"),
        ({"temperature": 2}, "Temperature"),
        ({"top_p": 0}, "top_p"),
        ({"messages": []}, "role of user"),
        ({"messages": [{"role": "user"}]}, "content field"),
        ({"messages": [USER | {"role": "developer"}, USER]}, "developer"),
        ({"messages": [USER | {"content": [{"text": "你好"}]}]}, "must be a string"),
        ({"messages": [USER, RESULT]}, "preceding message"),
        ({"messages": [USER, calling(), USER]}, "must be followed"),
        ({"messages": [USER, calling("{bad"), RESULT]}, "JSON format"),
        ({"messages": [USER, USER | {"role": "assistant"}]}, "last message"),
        ({"messages": [USER, *[calling(), RESULT] * 3]}, "Repetitive"),
        (
            {
                "model": "qwen-vl-max",
                "path": VISION_PATH,
                "messages": [USER | {"content": [{"image_url": {"url": "x"}}]}],
            },
            "image part",
        ),
    ],
)
def test_a_refusal_uses_up_no_reply(post, request_, reason):
    with FakeDashScope(["好"], max_repeats=2) as server:
        refused = post(server, **request_)
        assert (refused.status_code, refused.json()["code"]) == (400, "InvalidParameter")
        assert reason in refused.json()["message"]
        assert said(post(server, [USER, *[calling(), RESULT] * 2]))["content"] == "好"


def test_a_wrong_key_or_path_is_refused(post):
    with FakeDashScope(api_key="another") as server:
        assert post(server).status_code == 401
        assert post(server, path="/chat/completions").status_code == 404


def test_errors_and_cuts_without_a_stream(post):
    script = (
        FakeDashScope.error("Throttling.BurstRate", "慢点"),
        FakeDashScope.cut("好", then="drop"),
    )
    with FakeDashScope(script) as server:
        throttled = post(server)
        assert (throttled.status_code, throttled.json()["message"]) == (429, "慢点")
        with pytest.raises(httpx.RemoteProtocolError):
            post(server)


@pytest.mark.parametrize(
    ("script", "raised", "message"),
    [
        ((), AssertionError, "no reply left for request 1"),
        ([lambda _: 1 / 0], ZeroDivisionError, ""),
    ],
)
def test_a_broken_script_fails_the_request_and_the_block(post, script, raised, message):
    with pytest.raises(raised) as caught, FakeDashScope(script) as server:
        response = post(server)
    assert message in str(caught.value)
    assert (response.status_code, response.json()["message"]) == (400, repr(caught.value))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FakeDashScope([42]), "cannot play 42"),
        (lambda: FakeDashScope("好"), "list of replies"),
        (lambda: FakeDashScope().base_url, "`with` block"),
        (lambda: FakeDashScope.error("Novel"), "status="),
        (lambda: FakeDashScope.cut("好", then="hang"), "'hang'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(AgentConfigError, match=message):
        mistake()
