"""The examples in docs/qwen.md run as written, in order, as one script."""

import base64
import re
import subprocess
import sys
from pathlib import Path

from agentkit.testing import FakeDashScope, tool_call
from tests.tongyi.support import KEY, PIXEL

PAGE = Path(__file__).parents[2] / "docs" / "qwen.md"


def test_the_pages_examples_run(monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)
    Path("examples.py").write_text("\n".join(blocks), encoding="utf-8")
    Path("photo.png").write_bytes(base64.b64decode(PIXEL))
    look_up = tool_call("get_weather", city="北京")
    forecast = tool_call("Forecast", city="北京", sunny=True)

    with FakeDashScope([look_up, "今天晴。", look_up, forecast, "一只猫"], api_key=KEY) as server:
        monkeypatch.setenv("DASHSCOPE_API_KEY", KEY)
        monkeypatch.setenv("DASHSCOPE_BASE_URL", server.base_url)
        command = [sys.executable, "-X", "utf8", "examples.py"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["北京：晴今天晴。", "city='北京' sunny=True", "一只猫"]
    assert PIXEL in server.requests[-1].messages[0]["content"][1]["image"]
