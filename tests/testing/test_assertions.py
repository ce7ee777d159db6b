import operator
from typing import Annotated

import pytest
from langchain.agents.middleware import AgentState

from agentkit import AgentConfigError
from agentkit.middlewares import ApprovalMiddleware
from agentkit.testing import (
    assert_hook_order,
    assert_state,
    assert_state_merges,
    assert_tool_calls,
    tool_call,
)
from tests.support import get_weather


def failure(assertion, *args, **options):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **options)
    return str(caught.value).splitlines()


def test_hook_order_shows_what_moved(make_conversation, hook_recorder):
    make_conversation(["好。"], middleware=[hook_recorder.probe(n) for n in "AB"]).send("你好")
    assert failure(
        assert_hook_order, hook_recorder, ["A.after_model", "B.after_model"], only="after_model"
    )[1:] == [
        "+ B.after_model",
        "  A.after_model",
        "- B.after_model",
    ]


def test_a_misspelled_hook_is_refused(hook_recorder):
    with pytest.raises(AgentConfigError, match=r"after_model.*not 'after_modle'"):
        assert_hook_order(hook_recorder, [], only="after_modle")


def test_a_watched_middleware_keeps_its_class_and_attributes(hook_recorder):
    watched = hook_recorder.watch(ApprovalMiddleware("pay"))
    assert (isinstance(watched, ApprovalMiddleware), watched.name) == (True, "ApprovalMiddleware")


def test_state_shows_the_keys_that_differ():
    title, *lines = failure(
        assert_state, {"a": 1, "b": "北京", "c": 0}, {"a": 2, "b": "北京", "lost": []}
    )
    assert "['lost'] are undeclared" in title
    assert lines == ["- a: 2", "+ a: 1", "  b: '北京'", "- lost: []"]


def test_state_merging_runs_the_real_reducers():
    class State(AgentState):
        items: Annotated[list, operator.add]
        plain: int

    assert_state_merges(State, [{"items": [n]} for n in range(12)], {"items": list(range(12))})
    assert "+ items: [1, 2]" in failure(
        assert_state_merges, State, [{"items": [1]}, {"items": [2]}], {"items": [2]}
    )
    assert (
        "cannot merge them. At key 'plain'"
        in failure(assert_state_merges, State, [{"plain": 1}] * 2, {})[0]
    )


def test_state_merging_does_not_drop_an_undeclared_key():
    (line,) = failure(assert_state_merges, AgentState, [{"itmes": [1]}], {})
    assert "AgentState does not declare ['itmes']" in line


def test_tool_calls_show_the_call_that_differs(make_conversation):
    turn = make_conversation(
        [tool_call("get_weather", city="北京"), "晴。"], tools=[get_weather]
    ).send("天气")
    assert failure(assert_tool_calls, turn, [tool_call("get_weather", city="上海")])[1:] == [
        "- get_weather({'city': '上海'})",
        "+ get_weather({'city': '北京'})",
    ]


def test_one_line_brings_the_fixtures_into_a_users_project(pytester):
    pytester.makeconftest('import agentkit.testing\npytest_plugins = ["agentkit.testing"]')
    pytester.makepyfile("""
        from agentkit.tongyi import chat_tongyi

        def test_qwen(fake_dashscope, make_conversation):
            model = chat_tongyi(api_key="test", base_url=fake_dashscope(["hi"]).base_url)
            assert make_conversation(model).send("hello").text == "hi"
    """)
    outcome = pytester.runpytest_subprocess("-p", "no:asyncio", "-p", "no:langsmith_plugin")
    outcome.assert_outcomes(passed=1, warnings=0)
