import asyncio
import threading
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.types import interrupt

from agentkit import AgentConfigError, create_middleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import Chat, build, get_weather, pass_on, results


def test_a_generator_retries(talk):
    def retry(request):
        for _ in range(2):
            try:
                return (yield request)
            except TimeoutError:
                continue
        return (yield request)

    agent = build(
        [TimeoutError(), TimeoutError(), "好。"], create_middleware("r", wrap_model_call=retry)
    )
    assert talk(agent).send("你好").text == "好。"


def test_a_generator_short_circuits(talk):
    def canned(request):
        if request.messages[-1].text == "你好":
            return AIMessage("您好！")
        yield request

    model = ScriptedModel(["模型的回答"])
    chat = talk(build(model, create_middleware("c", wrap_model_call=canned)))
    assert [chat.send(text).text for text in ("你好", "别的")] == ["您好！", "模型的回答"]
    assert len(model.prompts) == 1


def test_a_generator_catches_errors_of_its_own_tools(talk):
    def divide(by: int) -> float:
        """Divide."""
        return 1 / by

    def explain(request):
        try:
            return (yield request)
        except ZeroDivisionError:
            return ToolMessage("不能除以零", tool_call_id=request.tool_call["id"])

    maths = create_middleware("maths", tools=[divide], wrap_tool_call=explain)
    turn = talk(
        build([[tool_call("divide", by=0), tool_call("divide", by=2)], "好。"], maths)
    ).send("算")
    assert [message.text for message in results(turn.state)] == ["不能除以零", "0.5"]


def test_a_node_hook_can_pause(talk):
    ask = create_middleware("ask", before_model=lambda s, r: {"messages": [interrupt("补充？")]})
    chat = talk(build([lambda prompt: prompt[-1].text], ask))
    assert chat.resume(chat.send("你好").pending[0].answer("补充一句")).text == "补充一句"


def test_blocking_work_stays_off_the_event_loop():
    threads = []

    def wrap(request):
        threads.append((yield threading.current_thread))
        yield request

    mine = create_middleware(
        "m",
        before_model=lambda s, r: threads.append(threading.current_thread()),
        wrap_model_call=wrap,
    )
    assert Chat("ainvoke", build(["好。"], mine), "t").send("你好").text == "好。"
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_the_last_response_stands_when_blocking_work_fails(talk):
    def logs(request):
        yield request
        with suppress(ZeroDivisionError):
            yield lambda: 1 / 0

    agent = build(["好。"], create_middleware("m", wrap_model_call=logs))
    assert talk(agent).send("你好").text == "好。"


async def notify():
    pass


@pytest.mark.parametrize("work", [notify, lambda: asyncio.sleep(0)])
def test_async_work_is_refused_even_by_a_hook_that_catches_errors(talk, work):
    def hook(request):
        with suppress(Exception):
            yield work
        yield request

    with pytest.raises(AgentConfigError, match=r"m.wrap_model_call yielded an async function"):
        talk(build(["好。"], create_middleware("m", wrap_model_call=hook))).send("你好")


def test_only_the_hooks_given_become_graph_steps():
    mine = create_middleware("m", after_model=lambda s, r: None, wrap_model_call=pass_on)
    assert set(build([], mine).nodes) == {"__start__", "model", "m.after_model"}


async def async_hook(state, runtime):
    pass


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "a:b"}, "needs a name"),
        ({"before_model": async_hook}, "m.before_model must be a plain function"),
        ({"before_model": lambda state: None}, r"\(state, runtime\)"),
        ({"wrap_tool_call": lambda request, handler: None}, "response = yield request"),
        ({"wrap_tool_call": pass_on, "can_jump_to": ["end"]}, "for its node hooks"),
        (
            {"before_model": lambda s, r: None, "can_jump_to": {"after_model": ["end"]}},
            "for its node hooks",
        ),
        ({"after_model": lambda s, r: None, "can_jump_to": "end"}, "takes a list"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, complaint):
    with pytest.raises(AgentConfigError, match=complaint):
        create_middleware(**{"name": "m", **options})


def swallows(request):
    try:
        yield request
    except TimeoutError:
        return


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [
        (swallows, "ended with no response"),
        (lambda request: None, "ended with no response"),
        (lambda request: (yield), "Yield the request"),
    ],
)
def test_a_wrap_hook_that_gives_no_response_is_named(talk, hook, complaint):
    with pytest.raises(AgentConfigError, match=f"m.wrap_model_call .*{complaint}"):
        talk(
            build(
                [TimeoutError()], create_middleware("m", wrap_model_call=hook), tools=[get_weather]
            )
        ).send("你好")
