import os

import pytest

from tests.support import MODES, Chat


@pytest.fixture(autouse=True)
def no_live_service(request, monkeypatch):
    """Keep a developer's own key and tracing out of every test but the live ones."""
    if request.node.get_closest_marker("live"):
        return
    for name in [n for n in os.environ if n.startswith(("DASHSCOPE_", "LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def talk(mode):
    """Makes conversations that run under invoke, ainvoke, stream and astream in turn."""
    return lambda agent, thread_id="t", **options: Chat(mode, agent, thread_id, **options)
