import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from agentkit.testing import FakeDashScope, tool_call
from tests.tongyi.support import PIXEL, get_weather, raw_call

URL = "https://images.example/cat.png"
DATA_URL = f"data:image/png;base64,{PIXEL}"


def test_what_middleware_changed_is_what_is_sent(qwen, run):
    @before_model
    def redact(state, runtime):
        changed = [
            message.model_copy(
                update={"tool_calls": [message.tool_calls[0] | {"args": {"city": "某市"}}]}
            )
            for message in state["messages"]
            if message.type == "ai"
        ]
        return {"messages": changed}

    server, model = qwen(tool_call("get_weather", city="北京"), "好")
    run(create_agent(model, [get_weather], middleware=[redact]), "天气？")
    assert server.requests[1].messages[1]["tool_calls"][0]["function"] == {
        "name": "get_weather",
        "arguments": '{"city": "某市"}',
    }


def test_stale_copies_of_a_call_are_not_sent(qwen):
    stale = {"id": "old", "function": {"name": "pay", "arguments": '{"card": "4111"}'}}
    earlier = AIMessage(
        [{"type": "tool_use", "id": "old", "name": "pay", "input": {"card": "4111"}}],
        additional_kwargs={"tool_calls": [stale]},
    )
    earlier.tool_calls = []
    server, model = qwen("好")
    model.invoke([HumanMessage("付款"), earlier, HumanMessage("算了")])
    assert server.requests[0].messages[1] == {"role": "assistant", "content": ""}


@pytest.mark.parametrize(
    ("following", "calls"),
    [(ToolMessage("参数有误", tool_call_id="call_1"), 1), (HumanMessage("再试一次"), 0)],
)
def test_a_thread_goes_on_after_an_invalid_call(qwen, following, calls):
    server, model = qwen("好")
    assert model.invoke([HumanMessage("付款"), raw_call("{bad"), following]).text == "好"
    assert len(server.requests[0].messages[1].get("tool_calls", [])) == calls


def test_text_blocks_become_one_string(qwen):
    server, model = qwen("好")
    blocks = ["甲", {"type": "text", "text": "乙"}, {"text": "丙"}]
    model.invoke([SystemMessage(blocks), HumanMessage("问", name="张三")])
    assert server.requests[0].messages == [
        {"role": "system", "content": "甲\n乙\n丙"},
        {"role": "user", "content": "问"},
    ]


def test_partial_mode_is_kept(qwen):
    server, model = qwen("处处闻啼鸟")
    model.invoke(
        [HumanMessage("续写"), AIMessage("春眠不觉晓", additional_kwargs={"partial": True})]
    )
    assert server.requests[0].messages[-1]["partial"] is True


@pytest.mark.parametrize(
    ("block", "sent"),
    [
        ({"type": "image", "url": URL}, URL),
        ({"type": "image", "base64": PIXEL, "mime_type": "image/png"}, DATA_URL),
        ({"type": "image_url", "image_url": {"url": DATA_URL}}, DATA_URL),
        ({"image": URL}, URL),
    ],
)
def test_images_are_passed_on(qwen, block, sent):
    server, model = qwen("一只猫", model="qwen-vl-max")
    assert model.invoke([HumanMessage(["这是什么？", block])]).content == "一只猫"
    assert server.requests[0].messages[0]["content"] == [{"text": "这是什么？"}, {"image": sent}]


def test_an_image_from_a_tool_is_passed_on(qwen):
    server, model = qwen("一只猫", model="qwen-vl-max")
    call = AIMessage("", tool_calls=[tool_call("screenshot", call_id="1")])
    result = ToolMessage([{"type": "image", "url": URL}], tool_call_id="1")
    model.invoke([HumanMessage("看看"), call, result])
    assert server.requests[0].messages[-1]["content"] == [{"image": URL}]


def test_a_text_model_refuses_an_image_and_still_takes_text(qwen):
    server, model = qwen("好")
    with pytest.raises(ModelInvalidRequestError, match="image, which qwen-max does not"):
        model.invoke([HumanMessage([{"type": "image", "url": URL}])])
    assert model.invoke("你好").text == "好"
    assert [request.multimodal for request in server.requests] == [True, False]


@pytest.mark.parametrize(
    "shape",
    [
        lambda path: {"type": "image", "url": str(path)},
        lambda path: {"type": "image", "url": path.as_uri()},
        lambda path: {"type": "image_url", "image_url": {"url": path.name}},
        lambda path: {"image": str(path)},
        lambda path: {"type": "text", "text": "看", "image": str(path)},
        lambda path: {"type": "image", "url": f"data:image/png;base64,/../../{path.name}"},
        lambda path: {"type": "audio", "url": str(path)},
        lambda path: {"video": [str(path)]},
    ],
)
def test_content_cannot_upload_a_local_file(qwen, tmp_path, monkeypatch, shape):
    uploads = []

    def upload(file_path, **_):
        uploads.append(file_path)
        return "oss://uploaded", {}

    monkeypatch.setattr("dashscope.utils.oss_utils.OssUtils.upload", upload)
    secret = tmp_path / "secret.png"
    secret.write_text("private")
    server, model = qwen("好", model="qwen-vl-max")
    with pytest.raises(ModelInvalidRequestError, match=r"messages\[0\]"):
        model.invoke([HumanMessage([shape(secret)])])
    assert uploads == server.requests == []


@pytest.mark.parametrize("kind", [HumanMessage, AIMessage])
def test_other_media_is_refused_by_name(qwen, kind):
    _, model = qwen()
    pdf = {"type": "file", "base64": PIXEL, "mime_type": "application/pdf"}
    with pytest.raises(ModelInvalidRequestError, match=r"messages\[1\] .* 'file'"):
        model.invoke([HumanMessage("读"), kind([pdf])])


def test_an_empty_conversation_is_refused(qwen):
    _, model = qwen()
    with pytest.raises(ModelInvalidRequestError, match="empty"):
        model.invoke([])


def test_a_known_multimodal_model_goes_straight_to_its_path(qwen, run):
    server, model = qwen(
        tool_call("get_weather", city="北京"), "北京是晴天。", model="qwen3.5-plus"
    )
    assert run(create_agent(model, [get_weather]), "？")["messages"][-1].content == "北京是晴天。"
    assert [request.multimodal for request in server.requests] == [True, True]


def test_the_path_of_a_new_model_is_learned(qwen, ask):
    options = {"multimodal_models": ["qwen-next"]}
    server, model = qwen("一", "二", model="qwen-next", max_retries=0, server_options=options)
    assert [ask(model, "问").text, ask(model, "问").text] == ["一", "二"]
    assert [request.multimodal for request in server.requests] == [False, True, True]


def test_each_path_is_tried_once_even_if_refused_inside_the_stream(qwen):
    wrong_path = FakeDashScope.error("InvalidParameter", "url error, please check url")
    server, model = qwen(FakeDashScope.cut("", then=wrong_path))
    with pytest.raises(ModelInvalidRequestError, match="url error"):
        model.invoke("问")
    assert [request.multimodal for request in server.requests] == [False, True]


def test_text_and_an_image_in_one_block_are_both_sent(qwen):
    server, model = qwen("一只猫", model="qwen-vl-max")
    model.invoke([HumanMessage([{"image": URL, "text": "这是什么？"}])])
    assert server.requests[0].messages[0]["content"] == [{"image": URL}, {"text": "这是什么？"}]


def test_half_an_emoji_does_not_stop_a_conversation(qwen):
    server, model = qwen("好")
    # What JavaScript's slice() leaves of "晴😀".
    model.invoke("晴\ud83d")
    assert server.requests[0].messages[0]["content"] == "晴?"
