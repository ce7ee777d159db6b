import asyncio
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agentkit.testing import FakeDashScope
from agentkit.tongyi import chat_tongyi
from tests.tongyi.support import KEY, joined


@pytest.fixture(autouse=True)
def isolated(no_live_service, request, monkeypatch, tmp_path):
    """Hide the developer's .env, and aim both SDK stacks at loopback."""
    if request.node.get_closest_marker("live"):
        return
    for name in ("DASHSCOPE_BASE_URL", "DASHSCOPE_HTTP_BASE_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:0/api/v1")
    # Plain HTTP needs no certificates, and loading them is most of the cost of a client.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").touch()


@pytest.fixture
def qwen():
    """Start a server with these replies, and return it with a model that talks to it."""
    with ExitStack() as stack:

        def start(*replies, server_options=None, **options):
            server = stack.enter_context(FakeDashScope(replies, **(server_options or {})))
            return server, chat_tongyi(api_key=KEY, base_url=server.base_url, **options)

        yield start


@pytest.fixture
def qwen_behind():
    """Make a model whose server always sends this body, for forms that FakeDashScope lacks."""
    with ExitStack() as stack:

        def start(body, status=200, content_type="text/event-stream"):
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    self.rfile.read(int(self.headers["Content-Length"]))
                    self.send_response(status)
                    self.send_header("Content-Type", content_type)
                    self.end_headers()
                    self.wfile.write(body.encode())

            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return chat_tongyi(api_key=KEY, base_url=f"http://127.0.0.1:{server.server_port}")

        yield start


@pytest.fixture
def ask(mode):
    """Get one whole reply from a model, in each of the four ways."""

    async def astream(model, prompt, **options):
        return [chunk async for chunk in model.astream(prompt, **options)]

    return {
        "invoke": lambda model, prompt, **options: model.invoke(prompt, **options),
        "ainvoke": lambda model, prompt, **options: asyncio.run(model.ainvoke(prompt, **options)),
        "stream": lambda model, prompt, **options: joined(model.stream(prompt, **options)),
        "astream": lambda *args, **options: joined(asyncio.run(astream(*args, **options))),
    }[mode]


@pytest.fixture
def run(mode):
    """Run an agent to its final state, in each of the four ways. The streams ask for tokens."""
    modes = ["messages", "values"]

    def last_state(events):
        return [value for kind, value in events if kind == "values"][-1]

    async def astream(agent, state):
        return [event async for event in agent.astream(state, stream_mode=modes)]

    runner = {
        "invoke": lambda agent, state: agent.invoke(state),
        "ainvoke": lambda agent, state: asyncio.run(agent.ainvoke(state)),
        "stream": lambda agent, state: last_state(agent.stream(state, stream_mode=modes)),
        "astream": lambda agent, state: last_state(asyncio.run(astream(agent, state))),
    }[mode]
    return lambda agent, messages: runner(agent, {"messages": messages})
