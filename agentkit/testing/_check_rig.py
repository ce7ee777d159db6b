"""The agent that `check_middleware` puts a middleware into."""

import asyncio
import operator
import re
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
from agentkit._steps import Steps
from agentkit._upstream import Graph, Middleware
from agentkit.hitl import Answer, PendingCall, Turn
from agentkit.testing._scripted_model import FixedReply, ScriptedModel, tool_call

Factory = Callable[[], Middleware | Sequence[Middleware]]

_SECONDS_TO_MEET = 1.0
_MAX_ROUNDS = 10
_TOOLS_QUESTION = "Which topic should check_middleware look up?"
_ASKING = re.compile(r"Look up \[(.*?)\]")


class ToolFailure(Exception):
    pass


class _Notes(AgentState[Any]):
    check_notes: Annotated[list[str], operator.add]


class Rig:
    """The user's text lists topics, and the model calls `lookup` on each. Three topics are cues:

    `pause` interrupts, `fail` raises, and `command` makes inner middleware return a `Command`.
    """

    def __init__(
        self, factory: Factory, context: Any, answer: Any, *, overlap: bool = False
    ) -> None:
        self._hooks_answer = answer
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
            return f"About {interrupt(_TOOLS_QUESTION) if topic == 'pause' else topic}."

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

    def observed(self) -> dict[str, Any]:
        """The state, private keys included, and all that the model was given."""
        state = self._agent.get_state({"configurable": {"thread_id": "check"}}).values
        return {"state": state, "prompts": self.model.prompts, "tools": self.model.offered_tools}

    def _approve_all(self, mode: str, thread_id: str, turn: Turn) -> Turn:
        for _ in range(_MAX_ROUNDS):
            if answers := [self._yes(c) for c in turn.pending if c.value != _TOOLS_QUESTION]:
                turn = self._call(mode, thread_id, "resume", *answers)
        return turn

    def _yes(self, call: PendingCall) -> Answer:
        match call.value:
            case {"action_requests": list(actions)}:  # LangChain's batched approval
                return call.answer({"decisions": [{"type": "approve"} for _ in actions]})
        return call.approve() if call.kind == "approval" else call.answer(self._hooks_answer)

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
    # Middleware may put messages of its own around the user's, even examples with tool results.
    for message in reversed(prompt):
        if isinstance(message, ToolMessage):
            break
        if isinstance(message, HumanMessage) and (asked := _ASKING.search(message.text)):
            return [tool_call("lookup", topic=topic) for topic in asked[1].split()]
    return "Done."


def _note(request: ToolCallRequest) -> Steps[Any]:
    result = yield request
    if request.tool_call["args"].get("topic") != "command":
        return result
    return Command(update={"messages": [result], "check_notes": ["kept"]})
