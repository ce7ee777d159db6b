"""Tools and helpers that many tests share."""

import asyncio
import os

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agentkit import Conversation, create_agent
from agentkit.hitl import PendingCall, Turn
from agentkit.testing import ScriptedModel

MODES = ["invoke", "ainvoke", "stream", "astream"]

LOCATE = {
    "name": "locate",
    "description": "定位",
    "inputSchema": {"type": "object", "properties": {"precise": {"type": "boolean"}}},
}


class Crash(BaseException):
    """Ends a run as abruptly as a test can without killing its process."""


class Chat:
    """A Conversation whose methods all block, and go through the form that `mode` names."""

    def __init__(self, mode, agent, thread_id, *, wait=asyncio.run, **options):
        self.mode, self._wait = mode, wait
        self.conversation = Conversation(agent, thread_id, **options)

    def __getattr__(self, name):
        streams = "stream" in self.mode and name in ("send", "resume", "recover")
        prefix = ("a" if self.mode.startswith("a") else "") + ("stream_" if streams else "")
        method = getattr(self.conversation, prefix + name)

        async def last(items):
            return [item async for item in items][-1]

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            if self.mode.startswith("a"):
                return self._wait(last(result) if streams else result)
            return list(result)[-1] if streams else result

        return call


class Plain:
    """The same methods, done as LangChain's tutorial does: on the graph, by `mode`."""

    def __init__(self, mode, agent, thread_id="t", *, wait=None):
        self.mode, self.agent, self._wait = mode, agent, wait or asyncio.run
        self.config = on_thread(thread_id)

    def send(self, text, client_tools=None):
        return self.run(
            {"messages": text} | ({"client_tools": client_tools} if client_tools else {})
        )

    def resume(self, *answers):
        return self.run(Command(resume={answer.id: answer.value for answer in answers}))

    def recover(self):
        return self.run(None) if self._on_graph("get_state").values else self.read()

    def update(self, values, **options):
        self._on_graph("update_state", values, **options)

    def history(self):
        async def listed():
            return [each async for each in self.agent.aget_state_history(self.config)]

        is_async = self.mode.startswith("a")
        return self._wait(listed()) if is_async else list(self.agent.get_state_history(self.config))

    def run(self, given, config=None):
        async def drain(parts):
            return [part async for part in parts]

        result = getattr(self.agent, self.mode)(given, config or self.config)
        if self.mode.startswith("a"):
            self._wait(drain(result) if self.mode == "astream" else result)
        elif self.mode == "stream":
            list(result)
        return self.read()

    def read(self):
        snapshot = self._on_graph("get_state")
        pending = [_as_pending(each) for task in snapshot.tasks for each in task.interrupts]
        messages = snapshot.values.get("messages")
        return Turn(
            text=messages[-1].text if messages else "", pending=pending, state=snapshot.values
        )

    def pending(self):
        return self.read().pending

    def _on_graph(self, method, *args, **options):
        if self.mode.startswith("a"):
            return self._wait(getattr(self.agent, f"a{method}")(self.config, *args, **options))
        return getattr(self.agent, method)(self.config, *args, **options)


def _as_pending(interrupt):
    call = interrupt.value.get("client_tool_call", interrupt.value)
    return PendingCall(
        id=interrupt.id,
        kind="approval" if call is interrupt.value else "client_tool",
        name=call["name"],
        args=call["args"],
        tool_call_id=call.get("tool_call_id", call.get("id")),
        description=call.get("description", ""),
    )


def build(replies, *middleware, tools=(), factory=create_agent, **options):
    model = ScriptedModel(replies) if isinstance(replies, list) else replies
    options.setdefault("checkpointer", InMemorySaver())
    return factory(model, list(tools), middleware=list(middleware), **options)


def on_thread(thread_id="t"):
    return {"configurable": {"thread_id": thread_id}}


@tool
def get_weather(city: str) -> str:
    """Tell the weather."""
    return f"{city}晴"


def pass_on(request):
    return (yield request)


def payments():
    """A `pay` tool, and the list of the amounts that it has paid."""
    paid = []

    @tool
    def pay(amount: int, note: str = "") -> str:
        """Pay."""
        paid.append(amount)
        return f"已付{amount}"

    return pay, paid


class SilentTool(BaseTool):
    """Overrides `invoke`, and so fires no callbacks."""

    real: BaseTool

    def __init__(self, real):
        super().__init__(
            real=real, name=real.name, description="Pay.", args_schema=real.args_schema
        )

    def _run(self, **args):
        return self.real.func(**args)

    def invoke(self, given, config=None, **_):
        if given.get("type") != "tool_call":
            return self._run(**given)
        return ToolMessage(self._run(**given["args"]), tool_call_id=given["id"], name=self.name)

    async def ainvoke(self, given, config=None, **_):
        return self.invoke(given)


def results(state):
    return [message for message in state["messages"] if isinstance(message, ToolMessage)]


def entries(state, kind="tool"):
    return [entry for entry in state["audit"] if entry["kind"] == kind]


def pick(entry, *keys):
    return tuple(entry[key] for key in keys)


def missing(reason):
    """Skip for a user who lacks a service; in CI, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
