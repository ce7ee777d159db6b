"""The examples in the README and docs run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(p for p in ROOT.glob("docs/*.md") if p.name != "qwen.md")]


@pytest.fixture
def keyless(tmp_path):
    (tmp_path / ".env").touch()  # ends the search for a key
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_a_pages_examples_run(page, keyless):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    (keyless / "examples.py").write_text("\n".join(blocks), encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "examples.py"]
    done = subprocess.run(command, cwd=keyless, capture_output=True, encoding="utf-8", timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
