"""The examples in the README and docs run as written."""

import re
import subprocess
import sys
from pathlib import Path

import langchain.agents.middleware
import pytest

import agentkit.middlewares

ROOT = Path(__file__).parent.parent
# The Qwen page needs a service, and has a test of its own.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "qwen.md" and "```python" in page.read_text(encoding="utf-8")
]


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


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], page.name


def test_the_python_names_for_javascript_users_exist():
    page = (ROOT / "docs/writing-middleware.md").read_text("utf-8")
    rows = page.partition("| JavaScript | Python |")[2].splitlines()
    names = [name for row in rows for name in re.findall(r"`(\w+)`", "".join(row.split("|")[2:]))]
    modules = agentkit, agentkit.middlewares, langchain.agents.middleware
    assert len(names) > 20
    assert [name for name in names if not any(name in each.__all__ for each in modules)] == []
