"""The agent that `check_middleware` puts a middleware into."""

import asyncio
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any

from langchain.agents.middleware import AgentState, ToolCallRequest
from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from agentkit import Conversation, create_agent, create_middleware
from agentkit._intercept import Middleware
from agentkit.hitl import Turn
from agentkit.middlewares._graphs import Graph
from agentkit.middlewares._steps import Steps
from agentkit.testing._scripted_model import FixedReply, ScriptedModel, tool_call

Factory = Callable[[], Middleware | Sequence[Middleware]]

_SECONDS_TO_MEET = 1.0
_MAX_ROUNDS = 10


class ToolFailure(Exception):
    pass


class _Notes(AgentState[Any]):
    check_notes: Annotated[list[str], operator.add]


class Rig:
    """The user's text lists topics, and the model calls `lookup` on each. Three topics are cues:

    `pause` interrupts, `fail` raises, and `command` makes inner middleware return a `Command`.
    """

    def __init__(self, factory: Factory, context: Any, *, overlap: bool = False) -> None:
        self._factory, self._context, self._saver = factory, context, InMemorySaver()
        self._meeting = threading.Barrier(2 if overlap else 1)
        self.model = ScriptedModel([_reply], repeat=True)
        self.looked_up: list[str] = []
        self.rebuild()

    def rebuild(self) -> None:
        @tool
        def lookup(topic: str) -> str:
            """Look up a topic."""
            self.looked_up.append(topic)
            with suppress(threading.BrokenBarrierError):  # the other call may have been refused
                self._meeting.wait(_SECONDS_TO_MEET)
            if topic == "fail":
                raise ToolFailure("the lookup failed on purpose")
            return f"About {interrupt('Which topic?') if topic == 'pause' else topic}."

        made = self._factory()
        inner = create_middleware(
            "check_middleware",
            state_schema=_Notes,
            wrap_model_call=lambda request: (yield request),
            wrap_tool_call=_note,
        )
        middleware = [*(made if isinstance(made, Sequence) else [made]), inner]
        agent = create_agent(self.model, [lookup], middleware=middleware, checkpointer=self._saver)
        self._agent: Graph = agent.with_config(recursion_limit=200)

    def send(self, mode: str, text: str, thread_id: str = "check") -> Turn:
        return self._approve_all(mode, thread_id, self._call(mode, thread_id, "send", text))

    def answer(self, mode: str, paused: Turn, text: str) -> Turn:
        turn = self._call(mode, "check", "resume", *(call.answer(text) for call in paused.pending))
        return self._approve_all(mode, "check", turn)

    def _approve_all(self, mode: str, thread_id: str, turn: Turn) -> Turn:
        for _ in range(_MAX_ROUNDS):
            if answers := [call.approve() for call in turn.pending if call.kind == "approval"]:
                turn = self._call(mode, thread_id, "resume", *answers)
        return turn

    def _call(self, mode: str, thread_id: str, action: str, *args: Any) -> Turn:
        chat = Conversation(self._agent, thread_id, context=self._context)
        prefix = {"invoke": "", "ainvoke": "a", "stream": "stream_", "astream": "astream_"}[mode]
        result = getattr(chat, prefix + action)(*args)
        if mode.startswith("a"):
            # On a thread, because a notebook or an async test already runs a loop here.
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(asyncio.run, _awaited(result)).result()
        turn: Turn = result if isinstance(result, Turn) else list(result)[-1]
        return turn


async def _awaited(result: Any) -> Any:
    return [item async for item in result] if hasattr(result, "__aiter__") else await result


def _reply(prompt: list[BaseMessage]) -> FixedReply:
    if any(isinstance(message, ToolMessage) for message in prompt):
        return "Done."
    said = " ".join(message.text for message in prompt if isinstance(message, HumanMessage))
    topics = said.partition("[")[2].partition("]")[0].split()
    return [tool_call("lookup", topic=topic) for topic in topics] or "Done."


def _note(request: ToolCallRequest) -> Steps[Any]:
    result = yield request
    if request.tool_call["args"].get("topic") != "command":
        return result
    return Command(update={"messages": [result], "check_notes": ["kept"]})
