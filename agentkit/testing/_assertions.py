"""Assertions whose failures show the difference, and the recorder that one of them reads."""

import difflib
import pprint
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, cast
from xml.etree.ElementTree import Element, SubElement, tostring

from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langgraph.errors import InvalidUpdateError
from langgraph.graph import START, StateGraph

from agentkit import AgentConfigError, create_middleware
from agentkit._checks._run_time import intercepted, update_in
from agentkit._steps import Steps, pass_on
from agentkit._text import printable
from agentkit._upstream import HOOKS, NODE_HOOKS, WRAP_HOOKS, Middleware, StandIn
from agentkit.hitl import Turn

__tracebackhide__ = True  # pytest then points at the caller's line

# Only the borders have a color, so that the picture can be read in any theme.
_BOX = "margin:3px;padding:2px 8px;border-radius:6px;overflow-wrap:anywhere;border:1px solid "
_BORDERS = {"wrap_model_call": "#d9822b", "wrap_tool_call": "#2e9e6b"}


class HookRecorder:
    """Notes each hook as it runs, in memory, for `assert_hook_order`.

    As the last value of a notebook cell it draws the run: a box for each hook, around the hooks
    that ran inside it, with the state keys that it wrote.

    Attributes:
        events: Such as `"A.before_model"`; a wrap hook gives two, ending `:enter` and `:exit`.

    Example:
        ```python
        recorder = HookRecorder()
        agent = create_agent(model, middleware=[recorder.watch(mine), recorder.probe("inner")])
        ```
    """

    def __init__(self) -> None:
        self.events: list[str] = []
        # The classes stop Jupyter from typesetting text between two dollar signs.
        self._picture = Element("div", {"class": "tex2jax_ignore mathjax_ignore"})
        # Parallel calls each have a context, so a hook finds the box that it really runs in.
        self._outer_box = ContextVar("box", default=self._picture)

    def _repr_html_(self) -> str:
        return tostring(self._picture, encoding="unicode", method="html")

    def watch(self, middleware: Middleware) -> Middleware:
        """A stand-in for `middleware` that records its hooks. The original is not changed."""

        def record(hook: str, subject: Any) -> Steps[Any]:
            event, wraps = f"{middleware.name}.{hook}", hook in WRAP_HOOKS
            self.events.append(f"{event}:enter" if wraps else event)
            label = f"{event}({subject.tool_call['name']})" if hook == "wrap_tool_call" else event
            try:
                return (yield from self._draw(hook, label))
            finally:
                if wraps:
                    self.events.append(f"{event}:exit")

        methods = intercepted(middleware, HOOKS, record)
        return cast("Middleware", StandIn(middleware, methods, middleware.__class__))

    def _draw(self, hook: str, label: str) -> Steps[Any]:
        style = _BOX + _BORDERS.get(hook, "#4c8dd6;display:inline-block")
        # Quotes still show their nesting where styles are stripped, as on GitHub.
        box = SubElement(self._outer_box.get(), "blockquote", style=style)
        box.text, outcome = printable(label), SubElement(box, "b")
        token, inner_writes = self._outer_box.set(box), {}

        def around_handler(request: Any) -> Steps[Any]:
            inner_writes.update(_writes(inner := (yield request)))
            return inner

        try:
            result = yield around_handler
            keys = [key for key, value in _writes(result).items() if inner_writes.get(key) != value]
            outcome.text = printable(f" → {', '.join(keys)}") if keys else ""
            return result
        except Exception as error:
            outcome.text = f" raised {type(error).__name__}"
            raise
        finally:
            self._outer_box.reset(token)

    def probe(self, name: str) -> Middleware:
        """A middleware with all six hooks, which does nothing but record them under `name`."""
        hooks: dict[str, Any] = dict.fromkeys(NODE_HOOKS, lambda state, runtime: None)
        hooks |= dict.fromkeys(WRAP_HOOKS, pass_on)
        return self.watch(create_middleware(name, **hooks))


def _writes(result: Any) -> dict[str, str]:
    """What a result writes to each state key. As text, since a hook may go on to edit it."""
    response = getattr(result, "model_response", result)
    messages = [response] if isinstance(response, BaseMessage) else getattr(response, "result", [])
    writes = ({"messages": messages} if messages else {}) | dict(update_in(result))
    return {str(key): repr(value) for key, value in writes.items()}


def assert_hook_order(
    recorder: HookRecorder, expected: Sequence[str], *, only: str | None = None
) -> None:
    """Assert that exactly these events were recorded; with `only`, those of that hook.

    Args:
        recorder: The `HookRecorder` that watched the run.
        expected: Events such as `"A.before_model"`, in order.
        only: The name of one hook.

    Example:
        ```python
        assert_hook_order(recorder, ["B.after_model", "A.after_model"], only="after_model")
        ```
    """
    if only is not None and only not in HOOKS:
        raise AgentConfigError(f"`only` takes one of {', '.join(HOOKS)}, not {only!r}.")
    events = [e for e in recorder.events if only in (None, e.rpartition(".")[2].partition(":")[0])]
    if events != list(expected):
        raise _difference("The hooks ran in another order", expected, events)


def assert_state(state: Turn | Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Assert that the state has these keys and values. Its other keys are ignored.

    Args:
        state: A `Turn`, or what `invoke` returned.
        expected: Values by key.

    Example:
        ```python
        assert_state(turn, {"count": 2})
        ```
    """
    values = state.state if isinstance(state, Turn) else state
    actual = {key: values[key] for key in expected if key in values}
    if actual != dict(expected):
        absent = [key for key in expected if key not in values]
        hint = f"; {absent} are undeclared, private or never written" if absent else ""
        raise _difference(f"The state differs{hint}", _lines(expected), _lines(actual))


def assert_state_merges(
    state_schema: type, updates: Sequence[Mapping[str, Any]], expected: Mapping[str, Any]
) -> None:
    """Assert what the state holds after `updates` are written in one step, as parallel calls do.

    Args:
        state_schema: The schema whose reducers are tried.
        updates: One for each parallel writer.
        expected: Values by key.

    Example:
        ```python
        assert_state_merges(CountState, [{"count": 1}, {"count": 2}], {"count": 3})
        ```
    """
    graph: Any = StateGraph(state_schema)
    if lost := sorted({key for update in updates for key in update} - graph.channels.keys()):
        raise AssertionError(f"{state_schema.__name__} does not declare {lost}, so they are lost.")
    for position, update in enumerate(updates):
        node = f"writer {position:06}"  # LangGraph applies writes in the order of these names
        graph.add_node(node, lambda _, update=update: dict(update)).add_edge(START, node)
    try:
        state = graph.compile().invoke({})
    except InvalidUpdateError as error:
        reason = str(error).partition("\n")[0]
        raise AssertionError(f"{state_schema.__name__} cannot merge them. {reason}") from None
    assert_state(state or {}, expected)


def assert_tool_calls(state: Turn | Mapping[str, Any], expected: Sequence[ToolCall]) -> None:
    """Assert the names and arguments of all the calls that the model made, in order.

    Args:
        state: A `Turn`, or what `invoke` returned.
        expected: Calls made with `tool_call`. Their ids are ignored.

    Example:
        ```python
        assert_tool_calls(turn, [tool_call("get_weather", city="北京")])
        ```
    """
    messages = (state.state if isinstance(state, Turn) else state)["messages"]
    made = [call for m in messages if isinstance(m, AIMessage) for call in m.tool_calls]
    wanted, got = ([(c["name"], c["args"]) for c in calls] for calls in (expected, made))
    if wanted != got:
        shown = ([f"{name}({pprint.pformat(args)})" for name, args in c] for c in (wanted, got))
        raise _difference("The model made other tool calls", *shown)


def _lines(values: Mapping[str, Any]) -> list[str]:
    return "\n".join(f"{key}: {pprint.pformat(each)}" for key, each in values.items()).splitlines()


def _difference(title: str, expected: Sequence[str], actual: Sequence[str]) -> AssertionError:
    lines = (line for line in difflib.ndiff(expected, actual) if not line.startswith("?"))
    return AssertionError(printable("\n".join([f"{title} (- expected, + actual):", *lines])))
