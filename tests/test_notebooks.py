"""The notebooks run as committed, with no key and on Qwen, and read well without being run."""

import html
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from agentkit.testing import FakeDashScope, tool_call

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
KEY = "sk-for-the-notebooks"
MACHINE_NOISE = re.compile(r"\x1b|Traceback|Warning:|site-packages|/(home|tmp|Users)/|\b[A-Z]:\\")

# What the prose around these outputs relies on.
LESSONS = {
    "00_tour": ["approve by li", "09:30"],
    "01_first_agent": ["get_sights({'city': '北京'})", "杭州今天|"],
    "02_six_hooks": [
        "1.wrap_tool_call(get_weather) 2.wrap_tool_call(get_weather)",
        "raised TimeoutError cache.wrap_model_call",
        "Model calls: 5\nKeys returned: ['messages']",
        "今天有小雨。",
        "small ['get_weather'] ['messages']",
        "large ['get_weather', 'book_train'] ['messages']",
    ],
    "03_state": [
        "[1, 1, 1, 1, 1]",
        "assigned state['my_dict'] in place",
        "Counter: 9\nAnswer: 查到了。【气象台】",
        "1 B 1 2 A 1 3 before_model 1",
        "→ messages, counter, trace",
        "has no reducer",
        "['西安', '兰州']",
    ],
    "04_approval": [
        "Sent: ['wangfang@example.com']",
        "包裹还没出库",
        "Refunds: [120]",
        "Please type one of these.",
        "Clicks: ['accepted', 'refused with",
        "Error']\nRefunds: [300]",
        "Ticket: 已结单\nRefunds: [300]",
        "before approval: []\nAfter: [300]",
    ],
    "05_browser_tools": [
        "Done on the server: ['雨伞有货",
        "has the name of a backend tool",
        "请到浦东店取货",
        "pendingToolCallIds",
        "TEXT_MESSAGE_CONTENT 你在上海市徐汇区。雨伞有货",
    ],
    "06_production_stack": [
        "发短信告诉[MOBILE_",
        "may not use this tool",
        "may not use these arguments",
        "model spare ok",
        "Lookups: ['ok', 'cached',",
        "Texts: ['success', 'error',",
        "the rate limit of 8",
        "its budget is 20,000",
        "顾客[REDACTED_EMAIL]要求",
        "（演练）退款成功",
    ],
    "07_your_own_middleware": [
        "2 of 8 checks broke:\n- pause and restart",
        "- inner Command",
        "All checks passed.",
        "+ characters_cut: 2380",
        "Calls: ['ok', 'refused']",
    ],
    "08_approval_by_staff": [
        "有结果我会告诉您。\nPaid: []",
        "[to staff] opened",
        "'zhang' asked for this call",
        "After li: open, paid []\nAfter wang: approved, paid [8000]",
        "(60, 'expired')",
        "Exit code 9, paid [300, 8000]",
        "(300, 'ok')",
        "Paid in the end: [300, 8000]",
    ],
    "09_several_agents": [
        "Waiting: refund {'phone': '13912345678', 'yuan': 300}\nPaid: []",
        "Paid: [('13912345678', 200)]",
        "clerk refund ok edit li\nsupervisor ask_clerk ok None None",
        "The clerk read: 给[MOBILE_",
        "Tokens: 2200",
        "this run has used 1,100 tokens, and its budget is 1,000",
    ],
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(notebook):
    """The text of a notebook's outputs, none of which may be an error or a warning."""
    texts = []
    for output in (output for cell in code_cells(notebook) for output in cell.outputs):
        assert output.output_type != "error", output
        assert output.get("name") != "stderr", output
        data = output.get("data", {})
        table = html.unescape(re.sub(r"(<[^>]+>)+", " ", data.get("text/html", "")))
        texts.append(output.get("text") or table or data["text/plain"])
    return "".join(texts)


@pytest.fixture
def execute(tmp_path):
    """Runs a notebook alone in an empty folder, and checks that it leaves no files."""

    def run(name, dotenv=""):
        folder, temporary = tmp_path / "folder", tmp_path / "temporary"
        folder.mkdir()
        temporary.mkdir()
        (tmp_path / ".env").write_text(dotenv, encoding="utf-8")  # ends the search for a key
        client = NotebookClient(read(name), timeout=180, resources={"metadata": {"path": folder}})
        notebook = client.execute(env={**os.environ, "TMPDIR": str(temporary)})
        assert [*folder.iterdir(), *temporary.iterdir()] == []
        return shown(notebook)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_with_no_key_and_says_so(name, execute):
    text = execute(name)
    assert text.startswith("No usable key: running on a scripted model.")
    assert [lesson for lesson in LESSONS[name] if lesson not in text] == []
    assert not MACHINE_NOISE.search(text)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_committed_with_the_outputs_of_one_clean_run(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "restart the kernel and run all"
    text = shown(notebook)
    assert [lesson for lesson in ["scripted model", *LESSONS[name]] if lesson not in text] == []
    assert not MACHINE_NOISE.search(text)
    assert notebook.metadata.kernelspec.name == "python3"
    for cell in code_cells(notebook):
        if "plt.show()" in cell.source.splitlines():
            assert any("image/png" in output.get("data", {}) for output in cell.outputs)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_needs_only_public_names(name):
    code = "\n".join(cell.source for cell in code_cells(read(name)))
    assert not re.search(r"^(from|import) (tests\b|.*[. ]_\w)", code, re.M)


def test_the_index_lists_every_notebook_and_every_link_leads_somewhere():
    index = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"\((\w+)\.ipynb\)", index) == NAMES == list(LESSONS)
    prose = [c.source for name in NAMES for c in read(name).cells if c.cell_type == "markdown"]
    links = set(re.findall(r"\]\(([^)#:]+)[)#]", "\n".join([index, *prose])))
    assert [link for link in links if not (FOLDER / link).exists()] == []


def calls_every_tool(request):
    """A model that calls all it is offered at once, which no notebook's script does."""
    tools = [tool["function"] for tool in request.parameters.get("tools", [])]
    if not tools or request.messages[-1]["role"] == "tool":
        return "千问答完了。"
    samples = {"string": "北京", "integer": 7, "boolean": True, "array": ["北京", "上海"]}
    return [
        tool_call(
            tool["name"],
            {k: samples[v["type"]] for k, v in tool["parameters"].get("properties", {}).items()},
        )
        for tool in tools
    ]


def calls_no_tool(request):
    return "千问答完了。"


@pytest.mark.parametrize(
    ("name", "reply"), [("05_browser_tools", calls_every_tool), ("04_approval", calls_no_tool)]
)
@pytest.mark.slow
def test_a_key_switches_to_qwen_which_may_choose_differently(name, reply, execute):
    with FakeDashScope([reply] * 50, api_key=KEY) as server:
        text = execute(name, f"DASHSCOPE_API_KEY={KEY}\nDASHSCOPE_BASE_URL={server.base_url}\n")
    assert text.startswith("Running on Qwen.")
    assert "千问答完了。" in text
    assert {request.model for request in server.requests} == {"qwen-max"}
