import ast
import inspect
import subprocess
import sys
from pathlib import Path

import langchain.agents
import pytest
from langgraph.graph.state import CompiledStateGraph

import agentkit
from agentkit.testing import ScriptedModel
from tests.support import build

ROOT = Path(__file__).parent.parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def importers(*prefixes):
    folders = [
        ROOT / "middlewares",
        *(p for p in (ROOT / "agentkit").iterdir() if not p.is_symlink()),
    ]
    return {
        folder.name
        for folder in folders
        for path in ([folder] if folder.suffix == ".py" else folder.rglob("*.py"))
        if any(name.startswith(prefixes) for name in imports(path))
    }


def test_imports_point_one_way():
    assert "middlewares" not in importers("agentkit", "middlewares")
    assert importers("dashscope", "langchain_community") == {"tongyi"}
    assert importers("agentkit.testing") <= {"demo", "testing"}
    assert importers("agentkit.server") <= {"demo", "server"}


@pytest.mark.parametrize("guard", ["rate_limit.py", "tool_policy.py"])
def test_the_packs_guards_know_no_more_of_a_call_than_a_users_can(guard):
    path = ROOT / "middlewares" / guard
    used = {
        alias.name
        for file in ([path] if path.is_file() else path.glob("*.py"))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("_calls")
        for alias in node.names
    }
    assert used - {"current_tenant", "current_language"} == {"current_call", "WrapsToolCalls"}


def test_importing_agentkit_loads_no_provider_web_or_database_code():
    code = "import sys, agentkit, agentkit.middlewares; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "agentkit.hitl" in loaded
    assert not loaded & {"dashscope", "langchain_community", "fastapi", "sqlalchemy", "psycopg"}
    assert not loaded & {"jsonschema", "limits", "pytest"}


def test_create_agent_takes_every_argument_of_langchains_and_returns_its_graph():
    parameters = inspect.signature(langchain.agents.create_agent).parameters
    defaults = {name: p.default for name, p in parameters.items() if name != "model"}
    ours = inspect.signature(agentkit.create_agent).parameters
    assert {name: ours[name].default for name in defaults} == defaults
    agent = agentkit.create_agent(model=ScriptedModel(["好。"]), **defaults)
    assert (
        type(agent)
        is type(build(["好。"], factory=langchain.agents.create_agent))
        is CompiledStateGraph
    )
    assert agent.invoke({"messages": "你好"})["messages"][-1].text == "好。"


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("fastapi", "import agentkit.server", "server"),
        ("uvicorn", "from agentkit.demo.cli import main; exit(main(['demo', '--web']))", "server"),
        ("psycopg", "import agentkit; agentkit.Ledger('postgresql://127.0.0.1/x')", "postgres"),
        (
            "redis",
            "from agentkit.middlewares import RateLimitMiddleware as Limit;"
            "Limit('1/day', storage='redis://127.0.0.1')",
            "redis",
        ),
    ],
    ids=["route", "web demo", "ledger", "rate limit"],
)
@pytest.mark.slow
def test_a_missing_extra_names_its_install_command(module, code, extra, tmp_path):
    (tmp_path / ".env").touch()  # ends the search for a key
    command = [sys.executable, "-c", f"import sys; sys.modules[{module!r}] = None; {code}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert f'pip install "agentkit-middleware[{extra}] @ git+' in done.stderr
    assert done.stderr.strip().endswith(f'pip install ".[{extra}]"')
