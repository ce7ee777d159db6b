"""Put a middleware through the situations that break middleware."""

import asyncio
import operator
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Annotated, Any, TypeAlias

from langchain.agents.middleware import AgentMiddleware, AgentState, ToolCallRequest
from langchain_core.messages import BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt

from agentkit import AgentConfigError, Conversation, create_agent, create_middleware
from agentkit._calls.arguments import InvalidArguments, Parameters
from agentkit._messages import every_call, with_update
from agentkit._steps import Steps, pass_on
from agentkit._text import describe, plain, printable, shorten
from agentkit._upstream import Graph, Middleware
from agentkit.hitl import Answer, PendingCall, Turn
from agentkit.testing._scripted_model import FixedReply, ScriptedModel, tool_call

Factory = Callable[[], Middleware | Sequence[Middleware]]
_Tool: TypeAlias = BaseTool | Callable[..., Any]
GivenTool: TypeAlias = _Tool | tuple[_Tool, dict[str, Any]]

_SECONDS_TO_MEET = 1.0
_MAX_ROUNDS = 10
_TOOLS_QUESTION = "Which topic should check_middleware look up?"
_ASKING = re.compile(r"Look up \[(.*?)\]")
_CONFIRMATIONS = 3
_TOPICS = ("apples", "pears")


def check_middleware(
    factory: Factory, *, tools: Sequence[GivenTool] = (), context: Any = None, answer: Any = "yes"
) -> None:
    """Run a middleware through eight situations in real agents, and say which of them broke.

    The agent has your `tools`, or else one, `lookup(topic)`. Approvals are granted. Refusing a
    call is no fault, but a warning names the checks in which the tool never ran.

    Args:
        factory: Makes a new middleware, or a list of them, each time it is called.
        tools: Each goes through every situation, and **really runs**, about twenty times. Its
            arguments are made up from its schema; `(tool, {"amount": 500})` gives some or all.
        context: The runtime context, if the middleware needs one.
        answer: What the middleware's own `interrupt()` calls return.

    Raises:
        AssertionError: With a line for each situation that broke.

    Example:
        ```python
        def test_my_middleware():
            check_middleware(lambda: MyMiddleware(limit=10))
        ```
    """
    __tracebackhide__ = True
    if isinstance(factory, AgentMiddleware) or not callable(factory):
        raise AgentConfigError(
            "check_middleware needs to make new copies: pass the class, or `lambda: Mine(...)`."
        )
    broken: dict[str, Exception] = {}
    unreached = []
    own = [_CheckedTool(each) for each in tools or [lookup]]
    for called, (situation, (check, all_modes)) in product(own, _CHECKS.items()):
        name = f"{situation} of {called.name}({called.args(_TOPICS[0])})" if tools else situation
        modes, reached = [m for m in all_modes if called.runs_sync or m.startswith("a")], False
        try:
            for mode in modes:
                check(agent := _TestAgent(factory, context, answer, mode, own, called))
                reached |= agent.starts > 0 and "error" not in agent.statuses
        except Exception as error:
            reason = str(error) if isinstance(error, _Broke) else describe(error)
            broken[f"- {name}{f' ({mode})' if len(all_modes) > 1 else ''}: {reason}"] = error
        if modes and not reached:
            unreached.append(name)
    if broken:
        report = "\n".join([f"{len(broken)} of {len(_CHECKS) * len(own)} checks broke:", *broken])
        raise AssertionError(printable(report)) from next(iter(broken.values()))
    if unreached:
        warnings.warn(
            f"The tool never ran in: {', '.join(unreached)}. Those checks prove little until the "
            "middleware lets it through; pass it a `context`, an `answer` or arguments that do.",
            stacklevel=2,
        )


class _Broke(Exception):
    """A check's own finding, as opposed to an error that the run raised."""


class _ToolFailure(Exception):
    """What the tool raises on purpose."""


class _Notes(AgentState[Any]):
    check_notes: Annotated[list[str], operator.add]


class _CheckedTool:
    """A tool to call, and the arguments to call it with."""

    def __init__(self, given: GivenTool) -> None:
        function, self._given = given if isinstance(given, tuple) else (given, {})
        self.tool = function if isinstance(function, BaseTool) else tool(function)
        self.name = self.tool.name
        self.runs_sync = getattr(self.tool, "func", True) is not None  # those from MCP do not
        try:
            Parameters(self.tool).check(self.args("apples"))
        except InvalidArguments as error:
            raise AgentConfigError(
                f"check_middleware has no valid arguments for {self.name!r}: {error}. Give them "
                f"with the tool, as in tools=[({self.name}, {{name: value}})]."
            ) from None

    def args(self, text: str) -> Any:
        """Those that were given, and the required rest made up, with `text` for each string."""
        schema = convert_to_openai_tool(self.tool)["function"]["parameters"]
        return _made_up({**schema, "type": "object"}, text) | self._given


def _made_up(schema: Any, text: str) -> Any:
    match schema:
        case {"examples": [value, *_]} | {"enum": [value, *_]} | {"const": value}:
            return value
        case {"type": "object"}:
            parts = schema.get("properties", {})
            return {name: _made_up(parts.get(name), text) for name in schema.get("required", ())}
        case {"type": "array"}:
            return [_made_up(schema.get("items"), text)]
        case {"type": "integer" | "number" | "boolean" as kind}:
            return True if kind == "boolean" else schema.get("minimum", 1)
    return text


@dataclass
class _TestAgent:
    """The user's text lists topics, and the model calls the tool once for each.

    The innermost middleware acts out `cue` for the tool: `pause` interrupts, `fail` raises, and
    `command` returns a `Command`.
    """

    factory: Factory
    context: Any
    hooks_answer: Any
    mode: str
    tools: list[_CheckedTool]
    called: _CheckedTool

    def __post_init__(self) -> None:
        self.model = ScriptedModel([self._reply], repeat=True)
        self.cue, self.starts = "", 0
        self.statuses: list[str] = []
        self.tool_mixes_topics = False  # as one that lists its records does
        # A check that needs two calls to overlap makes them meet here.
        self.meeting = threading.Barrier(1)
        self._saver = InMemorySaver()
        self.rebuild()

    def rebuild(self) -> None:
        made = self.factory()
        hooks: dict[str, Any] = {"wrap_model_call": pass_on, "wrap_tool_call": self._act}
        inner = create_middleware("check_middleware", state_schema=_Notes, **hooks)
        stack = [*(made if isinstance(made, Sequence) else [made]), inner]
        tools = [each.tool for each in self.tools]
        agent = create_agent(self.model, tools, middleware=stack, checkpointer=self._saver)
        self._agent: Graph = agent.with_config(recursion_limit=200)

    def start(self, cue: str = "") -> Turn:
        self.cue = cue
        return self.run("send", "Look up [apples]")

    def run(self, action: str, *args: Any, thread_id: str = "check") -> Turn:
        """Send or resume, then say yes to every question but the tool's."""
        chat = Conversation(self._agent, thread_id, context=self.context)
        turn = self._call(chat, action, args)
        for _ in range(_MAX_ROUNDS):
            if answers := [self._yes(c) for c in turn.pending if c.value != _TOOLS_QUESTION]:
                turn = self._call(chat, "resume", answers)
        return turn

    def observe(self) -> dict[str, str]:
        """Make one call, and return the state, private keys included, and all the model got."""
        _require_end(self.start())
        state = self._agent.get_state({"configurable": {"thread_id": "check"}}).values
        seen = {"state": state, "prompts": self.model.prompts, "tools": self.model.offered_tools}
        return dict(_leaves(seen))

    def _reply(self, prompt: list[BaseMessage]) -> FixedReply:
        # Middleware may put messages of its own around the user's, even examples with tool results.
        for message in reversed(prompt):
            if isinstance(message, ToolMessage):
                break
            if isinstance(message, HumanMessage) and (asked := _ASKING.search(message.text)):
                return [tool_call(self.called.name, self.called.args(t)) for t in asked[1].split()]
        return "Done."

    def _act(self, request: ToolCallRequest) -> Steps[Any]:
        self.starts += 1
        with suppress(threading.BrokenBarrierError):  # the other call may have been refused
            yield lambda: self.meeting.wait(_SECONDS_TO_MEET)
        if self.cue == "fail":
            raise _ToolFailure("the tool failed on purpose")
        if self.cue == "pause":
            interrupt(_TOOLS_QUESTION)
        result = yield request
        self.statuses.append(getattr(result, "status", "success"))
        self.tool_mixes_topics |= _holds_another_topic(repr(result), request.tool_call)
        return with_update(result, {"check_notes": ["kept"]}) if self.cue == "command" else result

    def _yes(self, call: PendingCall) -> Answer:
        match call.value:
            case {"action_requests": list(actions)}:  # LangChain's batched approval
                return call.answer({"decisions": [{"type": "approve"} for _ in actions]})
        return call.approve() if call.kind == "approval" else call.answer(self.hooks_answer)

    def _call(self, chat: Conversation, action: str, args: Sequence[Any]) -> Turn:
        prefixes = {"invoke": "", "ainvoke": "a", "stream": "stream_", "astream": "astream_"}
        result = getattr(chat, prefixes[self.mode] + action)(*args)
        if self.mode.startswith("a"):
            result = asyncio.run_coroutine_threadsafe(_awaited(result), _loop()).result()
        return result if isinstance(result, Turn) else list(result)[-1]


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all runs, as in a server: an async client, such as MCP's, hangs if two share it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _awaited(result: Any) -> Any:
    return [item async for item in result] if hasattr(result, "__aiter__") else await result


def lookup(topic: str) -> str:
    """Look up a topic."""
    return f"About {topic}."


def _holds_another_topic(text: str, call: ToolCall) -> bool:
    return any(topic in text and topic not in repr(call["args"]) for topic in _TOPICS)


def _require_end(turn: Turn) -> None:
    if turn.pending:
        raise _Broke(f"the run is still paused at {turn.pending[0].name!r}")
    for call, result in every_call(turn.state["messages"]):
        if result is None:
            raise _Broke(f"the call to {call['name']!r} got no result")


def _one_call(agent: _TestAgent) -> None:
    got = agent.observe()
    if agent.mode == "invoke":
        return
    try:
        expected = replace(agent, mode="invoke").observe()
        places = [place for place in expected | got if expected.get(place) != got.get(place)]
        # Ids and times differ between any two runs, so only what `invoke` keeps giving counts.
        for mode in ("invoke", agent.mode) * _CONFIRMATIONS:
            again = replace(agent, mode=mode).observe() if places else {}
            places = [p for p in places if (again.get(p) == expected.get(p)) == (mode == "invoke")]
    except Exception:
        return  # reported under "sync"
    if places:
        ours, theirs = (shorten(side.get(places[0], "absent"), 200) for side in (got, expected))
        raise _Broke(f"{places[0].removeprefix('.')} is {ours}, but under invoke it is {theirs}")


def _leaves(value: Any, place: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, BaseMessage):  # its metadata depends on whether it was streamed
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        kind = f"{value.type}{' error' * (getattr(value, 'status', '') == 'error')}"
        yield from _leaves({"text": str(value.text), "type": kind, "calls": calls}, place)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, f"{place}.{key}")
    elif isinstance(value, list | tuple):
        for position, part in enumerate(value):
            yield from _leaves(part, f"{place}[{position}]")
    else:
        # A float is likely to be a duration, and rounded ones agree by chance.
        yield place, "a float" if isinstance(value, float) else repr(plain(value))


def _parallel_calls(agent: _TestAgent) -> None:
    agent.meeting = threading.Barrier(2)
    _require_end(turn := agent.run("send", "Look up [apples pears]"))
    for call, result in every_call(turn.state["messages"]):
        if result and _holds_another_topic(result.text, call) and not agent.tool_mixes_topics:
            raise _Broke("one call's result holds the other's data; is it kept on `self`?")


def _pause(agent: _TestAgent) -> None:
    turn = agent.start("pause")
    if turn.pending:
        agent.rebuild()
        turn = agent.run("resume", *(call.answer("yes") for call in turn.pending))
    if agent.starts == 1:
        raise _Broke("the tool paused, but did not go on with its answer after a restart")
    _require_end(turn)


def _raising_tool(agent: _TestAgent) -> None:
    try:
        _require_end(agent.start("fail"))
    except Exception as error:
        if not isinstance(error, _ToolFailure) and not isinstance(error.__cause__, _ToolFailure):
            raise


def _inner_command(agent: _TestAgent) -> None:
    _require_end(turn := agent.start("command"))
    if agent.statuses and turn.state.get("check_notes") != ["kept"]:
        raise _Broke("the state update of an inner Command was lost or repeated")


def _two_threads(agent: _TestAgent) -> None:
    agent.meeting = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        turns = list(pool.map(lambda t: agent.run("send", f"Look up [{t}]", thread_id=t), _TOPICS))
    for turn in turns:
        _require_end(turn)
    for seen in (*(turn.state for turn in turns), *agent.model.prompts):
        if all(topic in repr(seen) for topic in _TOPICS) and not agent.tool_mixes_topics:
            raise _Broke("one thread's data reached the other; is it kept on `self`?")


_BOTH = ("invoke", "ainvoke")
_CHECKS: dict[str, tuple[Callable[[_TestAgent], None], tuple[str, ...]]] = {
    "sync": (_one_call, ("invoke",)),
    "async": (_one_call, ("ainvoke",)),
    "streaming": (_one_call, ("stream", "astream")),
    "parallel calls": (_parallel_calls, _BOTH),
    "pause and restart": (_pause, _BOTH),
    "raising tool": (_raising_tool, _BOTH),
    "inner Command": (_inner_command, _BOTH),
    "two threads": (_two_threads, _BOTH),
}
