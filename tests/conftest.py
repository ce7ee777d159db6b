import gc
import os
from collections import Counter, defaultdict
from hashlib import sha256

import pytest

from tests.stores import Store, new_postgres_database
from tests.support import MODES, Chat, missing

pytest_plugins = ["agentkit.testing", "pytester"]

CASES_IN_THE_SHORT_RUN = 4


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test not slow")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    """Mark as slow all but a few cases of each test, or for --quick keep just one."""
    tests = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        # Other cases of each test, so that every database and way of calling gets its turn.
        cases.sort(key=lambda case: sha256(case.nodeid.encode()).digest())
        for case in cases[CASES_IN_THE_SHORT_RUN:]:
            case.add_marker(pytest.mark.slow)
    if config.getoption("quick"):
        items[:] = [cases[0] for cases in tests.values()]


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest's own summary has one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:>5} skipped: {reason.removeprefix('Skipped: ')}")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that LangChain has imported
    gc.set_threshold(20_000)  # building an agent makes thousands of objects that stay


@pytest.fixture(autouse=True)
def no_live_service(request, monkeypatch):
    """Keep a developer's own key and tracing out of every test but the live ones."""
    if request.node.get_closest_marker("live"):
        return
    for name in [n for n in os.environ if n.startswith(("DASHSCOPE_", "LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)


# The short run takes one sync way and one that is async and streams. CI takes all four.
@pytest.fixture(
    params=[pytest.param(m, marks=[pytest.mark.slow] * (m in ("ainvoke", "stream"))) for m in MODES]
)
def mode(request):
    return request.param


@pytest.fixture
def talk(mode):
    """Makes conversations that run under invoke, ainvoke, stream and astream in turn."""
    return lambda agent, thread_id="t", **options: Chat(mode, agent, thread_id, **options)


@pytest.fixture(scope="session")
def postgres_store():
    with new_postgres_database() as url:
        store = Store(url, url)
        with store.open() as connection:
            connection.saver.setup()
        yield store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def sqlite_store(tmp_path):
    store = Store(str(tmp_path / "threads.db"), f"sqlite:///{tmp_path / 'ledger.db'}")
    with store.open() as connection:
        connection.saver.setup()
    return store


@pytest.fixture
def redis_url():
    return os.environ.get("AGENTKIT_TEST_REDIS") or missing(
        "needs Redis: set AGENTKIT_TEST_REDIS to its URL"
    )
