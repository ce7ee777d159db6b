"""The quicker benchmarks run at their smallest size. Their figures are not judged."""

import subprocess
import sys

import pytest

from tests.manual import ROOT
from tests.stores import new_postgres_database

pytestmark = pytest.mark.slow


def run(script, *arguments):
    command = [sys.executable, "-X", "utf8", ROOT / "benchmarks" / script, *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert done.stderr == ""
    return done.stdout


def test_cost():
    shown = run("cost.py", "pause", "--rounds", "2")
    assert "Conversation, elapsed" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_hostile():
    assert "| patternProperties | 200 |" in run("hostile.py", "patternProperties")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_soak():
    with new_postgres_database() as url:
        shown = run("soak.py", url, "--threads", "4")
    assert "| paid twice | 0 |" in shown


def test_busy():
    with new_postgres_database() as url:
        assert "Conversation.asend" in run("busy.py", url, "--rounds", "1")


def test_threads_scale():
    assert "A tenant's idle" in run("threads_scale.py", "--rows", "2000")
