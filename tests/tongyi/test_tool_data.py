"""LangChain takes some lists of data for content blocks. Qwen gets them as data."""

import json

import pytest
from langchain_core.messages.content import create_image_block, create_text_block
from langchain_core.tools import tool

from agentkit import create_agent
from agentkit.testing import tool_call
from tests.tongyi.support import PIXEL

URL = "https://example.org/a.png"


def heard(qwen, result):
    @tool
    def look() -> list:
        """Look."""
        return result

    server, model = qwen(tool_call("look"), "好。", model="qwen3.7-plus")
    create_agent(model, [look]).invoke({"messages": "看看"})
    return server.requests[-1].messages[-1]["content"]


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [{"type": "file", "name": "报告.pdf", "size": 3}],
        [{"type": "file", "name": "a.png", "url": URL}],
        [{"type": "image", "url": URL, "title": "猫"}],
        [{"type": "text", "text": "你好"}, {"type": "image", "width": 3}],
        [{"type": "text", "id": 7, "text": "你好"}],
        [{"type": "text", "label": "姓名"}],
        [{"type": "document", "source": "upload"}],
        [{"type": "file", "name": "a", "source": {"type": "upload"}}],
        [{"type": "file", "url": "docs/a.txt"}],
        [{"type": "image", "url": "C:/a.png"}],
        [{"type": "search_result", "title": "猫", "snippet": "喵"}],
        [{"type": "json", "json": {"a": 1}}],
    ],
)
def test_data_arrives_as_json(qwen, rows):
    assert json.loads(heard(qwen, rows)) == rows


@pytest.mark.parametrize(
    ("image", "sent"),
    [
        (create_image_block(url=URL), URL),
        ({"type": "image_url", "image_url": {"url": URL}}, URL),
        ({"type": "image", "source": {"type": "url", "url": URL}}, URL),
        (
            {"type": "image", "base64": PIXEL, "mime_type": "image/png", "name": "a"},
            f"data:image/png;base64,{PIXEL}",
        ),
    ],
)
def test_content_blocks_stay_blocks(qwen, image, sent):
    assert heard(qwen, [create_text_block("图"), image]) == [{"text": "图"}, {"image": sent}]
