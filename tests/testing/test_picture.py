"""What a `HookRecorder` shows in a notebook."""

import operator
import threading
from typing import Annotated
from xml.etree.ElementTree import fromstring

import pytest
from langchain.agents.middleware import AgentState, ExtendedModelResponse
from langgraph.types import Command

from agentkit import create_middleware
from agentkit.middlewares import ApprovalMiddleware
from agentkit.testing import tool_call
from tests.support import build, get_weather, pass_on

CALL = tool_call("get_weather", city="北京")


class Counted(AgentState):
    count: Annotated[int, operator.add]
    城市: Annotated[list, operator.add]


def outline(recorder):
    """The text of each box, indented by how deep it lies."""

    def lines(outer, indent):
        for box in outer.findall("blockquote"):
            yield indent + box.text + (box.findtext("b") or "")
            yield from lines(box, indent + "  ")

    return list(lines(fromstring(recorder._repr_html_()), ""))


def watched(recorder, **layers):
    made = (create_middleware(n, state_schema=Counted, **hooks) for n, hooks in layers.items())
    return map(recorder.watch, made)


def test_each_hook_shows_only_the_keys_that_it_wrote_itself(talk, hook_recorder):
    def counts(request):
        return ExtendedModelResponse((yield request), Command(update={"count": 1}))

    def notes(request):
        return Command(update={"messages": [(yield request)], "城市": ["北京"]})

    def edits(request):
        (yield request).content = "改过了"

    stack = watched(
        hook_recorder,
        outer={"wrap_model_call": pass_on, "wrap_tool_call": pass_on},
        记录={"wrap_model_call": counts, "wrap_tool_call": notes},
        inner={"before_agent": lambda state, runtime: {"count": 1}, "wrap_tool_call": edits},
    )
    talk(build([CALL, "晴。"], *stack, tools=[get_weather])).send("天气")
    model_turn = ["outer.wrap_model_call", "  记录.wrap_model_call → count"]
    assert outline(hook_recorder) == [
        "inner.before_agent → count",
        *model_turn,
        "outer.wrap_tool_call(get_weather)",
        "  记录.wrap_tool_call(get_weather) → 城市",
        "    inner.wrap_tool_call(get_weather) → messages",
        *model_turn,
    ]


def test_calls_that_overlap_each_keep_their_own_nesting(talk, hook_recorder):
    both = threading.Barrier(2)

    def meets(request):
        yield lambda: both.wait(30)
        yield request

    stack = watched(hook_recorder, A={"wrap_tool_call": meets}, B={"wrap_tool_call": pass_on})
    talk(build([[CALL, CALL], "晴。"], *stack, tools=[get_weather])).send("天气")
    nested = ["A.wrap_tool_call(get_weather)", "  B.wrap_tool_call(get_weather)"]
    assert outline(hook_recorder) == nested * 2


def test_a_retry_and_a_pause_show(talk, hook_recorder):
    def retry(request):
        try:
            yield request
        except TimeoutError:
            yield request

    stack = watched(hook_recorder, A={"wrap_model_call": retry})
    approval = hook_recorder.watch(ApprovalMiddleware("get_weather"))
    talk(build([TimeoutError(), CALL], *stack, approval, tools=[get_weather])).send("天气")
    assert outline(hook_recorder) == [
        "A.wrap_model_call",
        "  ApprovalMiddleware.wrap_model_call raised TimeoutError",
        "  ApprovalMiddleware.wrap_model_call",
        "ApprovalMiddleware.wrap_tool_call(get_weather) raised GraphInterrupt",
    ]


@pytest.mark.parametrize(
    ("name", "shown"), [("<img src=x>&", "<img src=x>&"), ("a\u202e", r"a\u202e")]
)
def test_a_name_stays_text(hook_recorder, name, shown):
    stack = watched(hook_recorder, A={"wrap_tool_call": pass_on})
    build([tool_call(name), "好。"], *stack, tools=[get_weather], checkpointer=None).invoke(
        {"messages": "天气"}
    )
    assert outline(hook_recorder) == [f"A.wrap_tool_call({shown})"]
