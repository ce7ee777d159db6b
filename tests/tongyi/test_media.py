"""Media that a model cannot take raises once if the user just sent it, and is otherwise named."""

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool

from agentkit.middlewares import ToolCallRepairMiddleware
from agentkit.testing import FakeDashScope, tool_call
from tests.support import build
from tests.tongyi.support import PIXEL

URL = "https://images.example/cat.png"
IMAGE = {"type": "image", "url": URL}
PDF = {"type": "file", "base64": PIXEL, "mime_type": "application/pdf", "filename": "发票.pdf"}
UNREADABLE = FakeDashScope.error("InvalidParameter", "Failed to download multimodal content.")


def notice(shown):
    return f"[An attachment ({shown}) is left out here, because this model cannot take it.]"


def returning(block):
    @tool
    def fetch() -> list:
        """取附件。"""
        return [{"type": "text", "text": "附件："}, block]

    return fetch


@pytest.fixture(params=["bare", "with repair"])
def stack(request):
    return [] if request.param == "bare" else [ToolCallRepairMiddleware()]


CASES = [(PDF, "file, 发票.pdf, application/pdf"), (IMAGE, "image, cat.png")]


@pytest.mark.parametrize(("block", "shown"), CASES)
def test_a_tools_media_is_named_to_a_text_model(qwen, talk, stack, block, shown):
    server, model = qwen(tool_call("fetch"), "看不了。", "你好。", model="qwen-plus")
    chat = talk(build(model, *stack, tools=[returning(block)]))
    assert chat.send("取附件").text == "看不了。"
    sent, state = len(server.requests), chat.send("hello").state
    assert len(server.requests) == sent + 1
    assert server.requests[-1].messages[2]["content"] == f"附件：\n{notice(shown)}"
    assert state["messages"][2].content[1] == block


@pytest.mark.parametrize(("block", "shown"), CASES)
def test_a_users_media_raises_once_and_is_then_named(qwen, talk, stack, block, shown):
    server, model = qwen("你好。")
    chat = talk(build(model, *stack))
    with pytest.raises(ModelInvalidRequestError, match=r"qwen3\.7-plus|type 'file'"):
        chat.send(HumanMessage([block]))
    assert chat.send("hello").text == "你好。"
    assert server.requests[-1].messages[0]["content"] == notice(shown)
    with pytest.raises(ModelInvalidRequestError, match=r"qwen3\.7-plus|type 'file'"):
        chat.send(HumanMessage([block]))


@pytest.mark.parametrize("kind", [HumanMessage, AIMessage])
@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "video", "url": "https://me:pw@v.example/a/b.mp4?sign=x/y"}, "video, b.mp4"),
        ({"type": "video", "url": "https://me:pw@v.example"}, "video"),
        ({"video": "https://v.example/b.mp4"}, "video, b.mp4"),
        ({"video": [URL, URL]}, "video"),
        ({"type": "video_url", "video_url": {"url": "https://v.example/b.mp4"}}, "video, b.mp4"),
        ({"audio": "data:audio/wav;base64,AA/A"}, "audio, audio/wav"),
        ({"image": "/home/me/secret.png"}, "image, secret.png"),
        (
            {"type": "text-plain", "base64": "AA", "mime_type": "text/plain"},
            "text-plain, text/plain",
        ),
    ],
)
def test_earlier_media_is_named_without_its_address_or_data(qwen, kind, block, shown):
    server, model = qwen("好", model="qwen3.7-plus")
    model.invoke(["问", kind([block]), "hello"])
    assert server.requests[0].messages[1]["content"] == notice(shown)


@pytest.mark.parametrize("image_url", [URL, {"url": URL}])
def test_an_image_url_on_a_text_block_is_sent(qwen, image_url):
    server, model = qwen("猫", model="qwen3.7-plus")
    model.invoke([HumanMessage([{"type": "text", "text": "看", "image_url": image_url}])])
    assert server.requests[0].messages[0]["content"] == [{"image": URL}, {"text": "看"}]


@pytest.mark.parametrize(
    "name", ["qwen3.5-flash", "qwen3.6-plus", "qwen3.7-plus", "qwen3.8-flash", "qwen4-max"]
)
def test_current_models_take_images_on_their_own_path(qwen, name):
    server, model = qwen("好", "猫", model=name)
    model.invoke("问")
    model.invoke([HumanMessage([IMAGE]), "这是什么？"])
    assert [request.multimodal for request in server.requests] == [True, True]
    assert server.requests[1].messages[0]["content"] == [{"image": URL}]
    assert model.profile["image_inputs"]


def test_a_text_model_that_refused_a_new_image_is_not_sent_it_again(qwen):
    server, model = qwen("好", model="qwen-plus")
    with pytest.raises(ModelInvalidRequestError):
        model.invoke([HumanMessage([IMAGE])])
    model.invoke([HumanMessage([IMAGE]), "问"])
    assert [request.multimodal for request in server.requests] == [True, False]


def test_a_model_that_takes_images_is_still_sent_them_after_a_refusal(qwen):
    refusal = FakeDashScope.error("InvalidParameter", "Unexpected item type in content.")
    server, model = qwen(refusal, "猫", model="qwen3.7-plus")
    with pytest.raises(ModelInvalidRequestError):
        model.invoke([HumanMessage([IMAGE])])
    model.invoke([HumanMessage([IMAGE]), "问"])
    assert server.requests[1].messages[0]["content"] == [{"image": URL}]


def test_an_expired_image_is_named_and_the_new_one_is_still_sent(qwen):
    server, model = qwen(UNREADABLE, "猫", "猫", model="qwen3.7-plus")
    history = [HumanMessage([IMAGE]), AIMessage("猫"), HumanMessage([IMAGE])]
    model.invoke(history)
    model.invoke(history)
    assert [[m["content"] for m in request.messages[::2]] for request in server.requests[1:]] == [
        [notice("image, cat.png"), [{"image": URL}]],
        [[{"image": URL}], [{"image": URL}]],
    ]


def test_an_unreadable_image_is_named_if_a_tool_gave_it_and_raises_if_the_user_did(qwen, talk):
    replies = tool_call("fetch"), UNREADABLE, "看不了。", UNREADABLE, UNREADABLE
    _, model = qwen(*replies, model="qwen3.7-plus")
    chat = talk(build(model, tools=[returning(IMAGE)]))
    assert chat.send("取附件").text == "看不了。"
    with pytest.raises(ModelInvalidRequestError, match="download"):
        chat.send(HumanMessage([IMAGE]))
