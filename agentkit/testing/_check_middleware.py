"""Put a middleware through the situations that break middleware."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage

from agentkit._errors import AgentConfigError
from agentkit._messages import OUTCOME_KEY, every_call
from agentkit._text import describe, printable
from agentkit.hitl import Turn
from agentkit.testing._check_rig import Factory, Rig, ToolFailure
from agentkit.testing._check_twins import difference

NewRig = Callable[..., Rig]


def check_middleware(factory: Factory, *, context: Any = None, answer: Any = "yes") -> None:
    """Run a middleware through eight situations in real agents, and say which of them broke.

    The agent has one tool, `lookup(topic)`. Approvals are granted. Refusing a call is no fault,
    but a warning names the checks in which the tool never ran.

    Args:
        factory: Makes a new middleware, or a list of them, each time it is called.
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

    def new_rig(made: list[Rig], **options: Any) -> Rig:
        made.append(Rig(factory, context, answer, **options))
        return made[-1]

    for name, (check, modes) in _CHECKS.items():
        rigs: list[Rig] = []
        for mode in modes:
            try:
                check(partial(new_rig, rigs), mode)
            except Exception as error:
                broken[name if len(modes) == 1 else f"{name} ({mode})"] = error
                break
        if not any(rig.looked_up for rig in rigs):
            unreached.append(name)
    if broken:
        lines = [f"- {name}: {_reason(error)}" for name, error in broken.items()]
        report = "\n".join([f"{len(broken)} of {len(_CHECKS)} checks broke:", *lines])
        raise AssertionError(printable(report)) from next(iter(broken.values()))
    if unreached:
        warnings.warn(
            f"The tool never ran in: {', '.join(unreached)}. Those checks prove little until the "
            "middleware lets `lookup` through; pass it a `context` or an `answer` that does.",
            stacklevel=2,
        )


class _Broke(Exception):
    pass


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, _Broke) else describe(error)


def _results(turn: Turn) -> dict[str, ToolMessage]:
    """Each topic's result, in a run that must be over."""
    if turn.pending:
        raise _Broke(f"the run is still paused at {turn.pending[0].name!r}")
    results = {}
    for call, result in every_call(turn.state["messages"]):
        if result is None:
            raise _Broke(f"the call to {call['name']!r} got no result")
        results[call["args"].get("topic", "")] = result
    return results


def _one_call(new_rig: NewRig, mode: str) -> None:
    def observe(mode: str) -> dict[str, Any]:
        rig = new_rig()
        _results(rig.send(mode, "Look up [apples]"))
        return rig.observed()

    seen = observe(mode)
    try:
        found = mode != "invoke" and difference(observe, seen, mode)
    except Exception:
        return  # reported under "sync"
    if found:
        raise _Broke(found)


def _parallel_calls(new_rig: NewRig, mode: str) -> None:
    results = _results(new_rig(overlap=True).send(mode, "Look up [apples pears]"))
    for topic, other in (("apples", "pears"), ("pears", "apples")):
        if topic in results and other in results[topic].text:
            raise _Broke("one call's result holds the other's data; is it kept on `self`?")


def _pause(new_rig: NewRig, mode: str) -> None:
    rig = new_rig()
    turn = rig.send(mode, "Look up [pause]")
    # ApprovalMiddleware ends an approved tool that pauses itself, and says so on the result.
    if rig.looked_up and not turn.pending and not _closed_by_the_pack(turn):
        raise _Broke("the tool paused, but the run did not")
    if turn.pending:
        rig.rebuild()
        turn = rig.answer(mode, turn, "plums")
        if len(rig.looked_up) < 2:
            raise _Broke("after a restart the answer never reached the tool")
    _results(turn)


def _closed_by_the_pack(turn: Turn) -> bool:
    return any(OUTCOME_KEY in result.response_metadata for result in _results(turn).values())


def _raising_tool(new_rig: NewRig, mode: str) -> None:
    try:
        _results(new_rig().send(mode, "Look up [fail]"))
    except Exception as error:
        if not isinstance(error, ToolFailure) and not isinstance(error.__cause__, ToolFailure):
            raise


def _inner_command(new_rig: NewRig, mode: str) -> None:
    rig = new_rig()
    turn = rig.send(mode, "Look up [command]")
    _results(turn)
    if rig.looked_up and turn.state.get("check_notes") != ["kept"]:
        raise _Broke("the state update of an inner Command was lost or repeated")


def _two_threads(new_rig: NewRig, mode: str) -> None:
    rig, topics = new_rig(overlap=True), ("apples", "pears")
    with ThreadPoolExecutor(2) as pool:
        turns = list(pool.map(lambda topic: rig.send(mode, f"Look up [{topic}]", topic), topics))
    for turn in turns:
        _results(turn)
    for seen in (*(turn.state for turn in turns), *rig.model.prompts):
        if all(topic in repr(seen) for topic in topics):
            raise _Broke("one thread's data reached the other; is it kept on `self`?")


_BOTH = ("invoke", "ainvoke")
_CHECKS: dict[str, tuple[Callable[[NewRig, str], None], tuple[str, ...]]] = {
    "sync": (_one_call, ("invoke",)),
    "async": (_one_call, ("ainvoke",)),
    "streaming": (_one_call, ("stream", "astream")),
    "parallel calls": (_parallel_calls, _BOTH),
    "pause and restart": (_pause, _BOTH),
    "raising tool": (_raising_tool, _BOTH),
    "inner Command": (_inner_command, _BOTH),
    "two threads": (_two_threads, _BOTH),
}
