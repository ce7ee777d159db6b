"""State, order, jumps and context, with their exact values."""

import operator
from dataclasses import dataclass
from typing import Annotated, NotRequired

import pytest
from langchain.agents.middleware import AgentState, ExtendedModelResponse
from langchain.agents.middleware.types import OmitFromSchema
from langgraph.types import Command

from agentkit import AgentConfigError, create_middleware
from agentkit.testing import assert_hook_order, assert_state, assert_tool_calls, tool_call
from tests.support import get_weather, pass_on, payments

CALL = tool_call("get_weather", city="北京")


def test_state_that_gets_lost(make_conversation):
    seen = []

    def count(state, runtime):
        state["my_dict"] = {"counter": state.get("my_dict", {}).get("counter", 0) + 1}
        seen.append(state["my_dict"]["counter"])

    counter = create_middleware(
        "counter", before_agent=count, before_model=count, after_model=count
    )
    make_conversation(["好。"], middleware=[counter], strict=False).send("你好")
    assert seen == [1, 1, 1]
    with pytest.raises(AgentConfigError, match=r"counter.before_agent.*'my_dict'.*state_schema"):
        make_conversation(["好。"], middleware=[counter]).send("你好")


class Traced(AgentState):
    counter: Annotated[int, operator.add]
    trace: Annotated[list, operator.add]
    seen: Annotated[list, operator.add]


def test_state_that_merges(talk, make_agent, scripted_model):
    def note(label, state):
        return {"counter": 1, "trace": [label], "seen": [len(state["messages"])]}

    def node(label, hook=None):
        return create_middleware(
            label, state_schema=Traced, **{hook or label: lambda s, r: note(label, s)}
        )

    def around_model(request):
        response = yield request
        return ExtendedModelResponse(
            response, Command(update=note("wrap_model_call", request.state))
        )

    def around_tool(request):
        message = yield request
        message.content = f"[已核实] {message.content}"
        return Command(update={"messages": [message], **note("wrap_tool_call", request.state)})

    middleware = [
        node("B", "before_agent"),
        node("A", "before_agent"),
        create_middleware("model_wrapper", wrap_model_call=around_model),
        node("before_model"),
        node("after_model"),
        create_middleware("tool_wrapper", wrap_tool_call=around_tool),
    ]
    model = scripted_model([CALL, "晴。"])
    turn = talk(make_agent(model, tools=[get_weather], middleware=middleware)).send("天气")
    model_turn = ["before_model", "wrap_model_call", "after_model"]
    trace = ["B", "A", *model_turn, "wrap_tool_call", *model_turn]
    assert_state(turn, {"counter": 9, "trace": trace, "seen": [1, 1, 1, 1, 2, 2, 3, 3, 4]})
    assert model.prompts[-1][-1].text == "[已核实] 北京晴"


def test_onion_order(talk, make_agent, hook_recorder):
    talk(make_agent(["好。"], middleware=map(hook_recorder.probe, "123"))).send("你好")
    stages = [
        ("before_agent", "123"),
        ("before_model", "123"),
        ("wrap_model_call:enter", "123"),
        ("wrap_model_call:exit", "321"),
        ("after_model", "321"),
        ("after_agent", "321"),
    ]
    assert_hook_order(hook_recorder, [f"{name}.{hook}" for hook, names in stages for name in names])


def test_auth_is_around_retry_is_around_cache(make_conversation, hook_recorder):
    def retry(request):
        try:
            yield request
        except TimeoutError:
            yield request

    hooks = {"auth": pass_on, "retry": retry, "cache": pass_on}
    middleware = [
        hook_recorder.watch(create_middleware(n, wrap_model_call=h)) for n, h in hooks.items()
    ]
    make_conversation([TimeoutError(), "好。"], middleware=middleware).send("你好")
    order = [
        "auth:enter",
        "retry:enter",
        *["cache:enter", "cache:exit"] * 2,
        "retry:exit",
        "auth:exit",
    ]
    assert_hook_order(hook_recorder, [event.replace(":", ".wrap_model_call:") for event in order])


def test_a_jump_to_the_end_stops_a_looping_model(talk, make_agent, scripted_model):
    class Limited(AgentState):
        calls: NotRequired[Annotated[int, OmitFromSchema()]]

    def limit(state, runtime):
        calls = state.get("calls", 0)
        return {"jump_to": "end"} if calls == 5 else {"calls": calls + 1}

    stop = create_middleware("stop", state_schema=Limited, before_model=limit, can_jump_to=["end"])
    model = scripted_model([CALL], repeat=True)
    turn = talk(make_agent(model, tools=[get_weather], middleware=[stop])).send("天气")
    assert_tool_calls(turn, [CALL] * 5)
    assert (len(model.prompts), "calls" in turn.state) == (5, False)


def test_a_jump_to_the_model_asks_again(talk, make_agent):
    def in_chinese(state, runtime):
        if state["messages"][-1].text.isascii():
            return {"messages": [("user", "请说中文")], "jump_to": "model"}
        return None

    again = create_middleware(
        "again", after_model=in_chinese, can_jump_to={"after_model": ["model"]}
    )
    turn = talk(make_agent(["Hello.", "你好。"], middleware=[again])).send("嗨")
    assert [m.text for m in turn.state["messages"]] == ["嗨", "Hello.", "请说中文", "你好。"]


@dataclass
class Caller:
    plan: str
    region: str


def test_the_context_picks_the_model_and_the_tools(talk, make_agent, scripted_model):
    models = {"free": scripted_model(["免费版"]), "pro": scripted_model(["专业版"])}

    def route(request):
        caller = request.runtime.context
        tools = [t for t in request.tools if caller.region == "cn" or t.name != "pay"]
        yield request.override(model=models[caller.plan], tools=tools)

    router = create_middleware("router", wrap_model_call=route)
    agent = make_agent(
        [], tools=[get_weather, payments()[0]], middleware=[router], context_schema=Caller
    )
    turns = [
        talk(agent, c.plan, context=c).send("你好")
        for c in (Caller("free", "us"), Caller("pro", "cn"))
    ]
    assert [(turn.text, list(turn.state)) for turn in turns] == [
        ("免费版", ["messages"]),
        ("专业版", ["messages"]),
    ]
    assert [[t["name"] for t in m.offered_tools[0]] for m in models.values()] == [
        ["get_weather"],
        ["get_weather", "pay"],
    ]
