"""The notebooks, and the examples in the README and docs, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(p for p in ROOT.glob("docs/*.md") if p.name != "qwen.md")]


@pytest.fixture
def keyless(tmp_path):
    (tmp_path / ".env").touch()  # ends the search for a key
    return tmp_path


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs_with_no_key_and_says_so(path, keyless):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in code), "commit it with its outputs"
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": keyless}}).execute()
    assert "scripted model" in str([cell.outputs for cell in code])


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_a_pages_examples_run(page, keyless):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    (keyless / "examples.py").write_text("\n".join(blocks), encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "examples.py"]
    done = subprocess.run(command, cwd=keyless, capture_output=True, encoding="utf-8", timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
