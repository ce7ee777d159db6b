import pytest

from agentkit import AgentConfigError
from agentkit.middlewares import AuditMiddleware, HookTraceMiddleware
from agentkit.testing import tool_call
from tests.support import build, get_weather

CALL = tool_call("get_weather", city="北京")


def test_three_tracers_show_the_onion(talk):
    agent = build([CALL, "晴。"], *map(HookTraceMiddleware, "123"), tools=[get_weather])
    state = talk(agent).send("天气").state
    model_turn = [("before_model", "123"), ("wrap_model_call", "123"), ("after_model", "321")]
    stages = [
        ("before_agent", "123"),
        *model_turn,
        ("wrap_tool_call", "123"),
        *model_turn,
        ("after_agent", "321"),
    ]
    assert [(visit["hook"], visit["middleware"]) for visit in state["hook_trace"]] == [
        (hook, name) for hook, names in stages for name in names
    ]
    assert [visit["messages"] for visit in state["hook_trace"][::3]] == [1, 1, 1, 2, 2, 3, 3, 4, 4]
    assert (state["hook_count"], state["last_hook"]) == (27, "1.after_agent")


def test_parallel_calls_merge(talk):
    pack = AuditMiddleware(), HookTraceMiddleware("A"), HookTraceMiddleware("B")
    state = talk(build([[CALL] * 3, "晴。"], *pack, tools=[get_weather])).send("天气").state
    wraps = [
        visit["middleware"] for visit in state["hook_trace"] if visit["hook"] == "wrap_tool_call"
    ]
    assert wraps == ["A", "B"] * 3
    assert state["hook_count"] == len(state["hook_trace"]) == 22


@pytest.mark.parametrize("name", ["", "a:b", None])
def test_a_name_that_langgraph_cannot_use_is_refused(name):
    with pytest.raises(AgentConfigError, match="needs a name"):
        HookTraceMiddleware(name)
