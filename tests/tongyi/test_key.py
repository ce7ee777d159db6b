import os
from pathlib import Path

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.load import dumps
from pydantic import SecretStr

from agentkit import AgentConfigError
from agentkit.testing import FakeDashScope
from agentkit.tongyi import chat_tongyi
from agentkit.tongyi._settings import find_api_key
from tests.tongyi.support import KEY

EXAMPLE = Path(__file__).parents[2] / ".env.example"


def assert_sends(key, **options):
    with FakeDashScope(["好"], api_key=key) as server:
        assert chat_tongyi(base_url=server.base_url, **options).invoke("问").text == "好"


def test_argument_then_environment_then_dotenv(monkeypatch):
    Path(".env").write_text("DASHSCOPE_API_KEY=sk-file")
    monkeypatch.setenv("DASHSCOPE_API_KEY", "")
    assert_sends("sk-file")
    assert os.environ["DASHSCOPE_API_KEY"] == ""
    monkeypatch.setenv("DASHSCOPE_API_KEY", "sk-environment\n")
    assert_sends("sk-environment")
    assert_sends("sk-argument", api_key=SecretStr(" sk-argument\r\n"))


def test_dotenv_is_found_above_the_working_directory(monkeypatch):
    Path(".env").write_text(f"DASHSCOPE_API_KEY={KEY}")
    Path("笔记").mkdir()
    monkeypatch.chdir("笔记")
    assert find_api_key() == KEY


@pytest.mark.parametrize(
    "content",
    [
        f"DASHSCOPE_API_KEY={KEY}\r\nOTHER=1\r\n".encode("utf-8-sig"),
        f'  DASHSCOPE_API_KEY = " {KEY} "  \r\n'.encode(),
        f"export DASHSCOPE_API_KEY='{KEY}' # 密钥\n".encode(),
        f"# 通义千问的密钥\r\nDASHSCOPE_API_KEY={KEY}\r\n".encode("gbk"),
    ],
)
def test_dotenv_as_people_save_it(content):
    Path(".env").write_bytes(content)
    assert_sends(KEY)


def test_a_utf16_dotenv_gets_the_fix():
    Path(".env").write_text(f"DASHSCOPE_API_KEY={KEY}\r\n", encoding="utf-16")
    with pytest.raises(AgentConfigError, match="not UTF-16"):
        chat_tongyi()


def test_the_example_file_holds_no_key_until_filled_in():
    text = EXAMPLE.read_text(encoding="utf-8")
    Path(".env").write_text(text, encoding="utf-8")
    assert find_api_key() is None
    Path(".env").write_text(text.replace("API_KEY=", f"API_KEY={KEY}"), encoding="utf-8")
    assert find_api_key() == KEY


def test_dotenv_chooses_the_host_only_for_its_own_key(monkeypatch):
    monkeypatch.delenv("DASHSCOPE_BASE_URL")
    Path(".env").write_text("DASHSCOPE_API_KEY=sk-file\nDASHSCOPE_BASE_URL=http://127.0.0.1:0/file")
    assert chat_tongyi().base_url.endswith("/file")
    assert chat_tongyi(api_key=KEY).base_url.endswith("/api/v1")
    monkeypatch.setenv("DASHSCOPE_API_KEY", KEY)
    assert chat_tongyi().base_url.endswith("/api/v1")


def test_the_openai_key_is_explained_but_never_used(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path(".env").write_text(f"OPENAI_API_KEY={KEY}")
    with pytest.raises(AgentConfigError, match=r'api_key=os.environ\["OPENAI_API_KEY"\]') as caught:
        chat_tongyi()
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("key", [f"“{KEY}”", f"{KEY}\nmore", f"Bearer {KEY}", "", KEY.encode()])
def test_a_mangled_key_is_refused_without_being_shown(key):
    with pytest.raises(AgentConfigError, match="api_key") as caught:
        chat_tongyi(api_key=key)
    assert KEY not in str(caught.value)


def test_the_key_is_in_no_repr_dump_trace_or_reply(qwen):
    seen = []

    class Recorder(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, **details):
            seen.append((serialized, details))

    server, model = qwen("好")
    reply = model.invoke("问", {"callbacks": [Recorder()]})
    assert "qwen-max" in repr(seen)
    forms = [model, model.model_dump(), model.model_dump_json(), dumps(model), vars(model)]
    assert KEY not in repr([*forms, seen, reply, server.requests])
