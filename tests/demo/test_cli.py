import os
import subprocess
import sys

import pytest

from agentkit.testing import FakeDashScope, tool_call

pytestmark = pytest.mark.slow


@pytest.fixture
def demo(tmp_path):
    (tmp_path / ".env").touch()  # ends the search for a key

    def demo(typed, *options, **variables):
        return subprocess.run(
            [sys.executable, "-m", "agentkit", "demo", *options],
            input=typed,
            cwd=tmp_path,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", "LC_ALL": "C.UTF-8", **variables},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=120,
        )

    return demo


@pytest.mark.parametrize(
    ("typed", "in_audit", "sent"),
    [
        ("什么\n 通过 \n", "approve by you", True),
        ("n\n太早了\n", "太早了", False),
        ("", "cancelled", False),
    ],
)
def test_offline_it_plays_the_script(demo, typed, in_audit, sent):
    done = demo(typed)
    assert (done.returncode, done.stderr) == (0, "")
    story, audit = done.stdout.split("Audit trail")
    assert "scripted model" in story
    assert "get_local_time (client_tool), send_email (approval)" in story
    assert in_audit in audit
    assert ("已发送给" in done.stdout) == sent


def test_it_follows_the_terminals_language(demo):
    shown = demo("批准\n", LC_ALL="zh_CN.UTF-8").stdout
    for words in ("离线演示", "需要批准", "y = 批准", "助手：", "已发送给", "审计记录"):
        assert words in shown


def test_it_runs_on_a_console_with_no_chinese(demo):
    assert demo("y\n", PYTHONIOENCODING="cp1252").returncode == 0


def test_with_a_key_in_dotenv_it_chats_with_qwen(demo, tmp_path):
    email = tool_call("send_email", to="li@example.com", subject="你好", body="…")
    with FakeDashScope(
        [FakeDashScope.error("Arrearage"), email, "发\x1b好了。"], api_key="sk-demo"
    ) as server:
        (tmp_path / ".env").write_text("DASHSCOPE_API_KEY=sk-demo\n")
        done = demo("你好\n发邮件\ny\nexit\n", DASHSCOPE_BASE_URL=server.base_url)
    assert done.returncode == 0
    for expected in ("Chatting with Qwen", "Arrearage", "发\\x1b好了。", "approve by you"):
        assert expected in done.stdout
    assert "sk-demo" not in done.stdout + done.stderr


def test_model_goes_to_init_chat_model(demo):
    done = demo("", "--model", "no-such-model")
    assert done.returncode == 2
    assert "Unable to infer model provider" in done.stderr
    assert "Traceback" not in done.stderr
