import operator
import sys
from pathlib import Path
from typing import Annotated

import langchain.agents
import pytest
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ToolRetryMiddleware,
    before_model,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command, Overwrite

from agentkit import AgentConfigError, create_agent, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import tool_call
from tests.support import Chat, build, get_weather, on_thread, pass_on, payments

WEATHER = [tool_call("get_weather", city="北京"), "晴。"]


class Counted(AgentState):
    counter: int


def assigns(state, runtime):
    state["counter"] = 1


def wrapper_assigns(request):
    request.state["counter"] = 1
    yield request


def model_writes(**update):
    return lambda request: ExtendedModelResponse((yield request), Command(update=update))


def tool_writes(**update):
    return lambda request: Command(update={"messages": [(yield request)], **update})


def drops_message(request):
    yield request
    return Command(update={"counter": 1})


MISTAKES = {
    "undeclared key": (
        {"before_model": lambda s, r: {"countr": 1}},
        "'countr'.*Did you mean 'counter'",
    ),
    "undeclared in Command": ({"after_agent": lambda s, r: Command(update={"x": 1})}, "key 'x'"),
    "undeclared in model wrapper": ({"wrap_model_call": model_writes(x=1)}, "key 'x'"),
    "undeclared in tool wrapper": ({"wrap_tool_call": tool_writes(x=1)}, "key 'x'"),
    "assigned": ({"before_agent": assigns}, r"assigned state\['counter'\] in place"),
    "assigned in model wrapper": ({"wrap_model_call": wrapper_assigns}, "ExtendedModelResponse"),
    "assigned in tool wrapper": ({"wrap_tool_call": wrapper_assigns}, "in place.*Command"),
    "jump": ({"before_model": lambda s, r: {"jump_to": "end"}}, r"can_jump_to=\['end'\]"),
    "other jump": (
        {"before_model": lambda s, r: {"jump_to": "end"}, "can_jump_to": ["tools"]},
        r"can_jump_to=\['end'\]",
    ),
    "jump to nowhere": ({"before_model": lambda s, r: {"jump_to": "END"}}, "Use 'model'"),
    "jump from tool wrapper": ({"wrap_tool_call": tool_writes(jump_to="end")}, "be ignored"),
    "dropped message": ({"wrap_tool_call": drops_message}, "no ToolMessage.*'get_weather'"),
}


@pytest.mark.parametrize(("hooks", "complaint"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_names_its_middleware_hook_and_fix(talk, hooks, complaint):
    outer = create_middleware("innocent", wrap_model_call=pass_on, wrap_tool_call=pass_on)
    mine = create_middleware("mine", state_schema=Counted, **hooks)
    with pytest.raises(AgentConfigError, match=rf"^mine\.{next(iter(hooks))} .*{complaint}"):
        talk(build(WEATHER, outer, mine, tools=[get_weather])).send("天气")


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [({"x": 1}, "key 'x'"), ({"jump_to": "end"}, "be ignored"), ({"messages": []}, "no ToolMess")],
)
def test_editing_an_inner_command_in_place_is_checked_too(edit, complaint):
    def edits(request):
        (yield request).update.update(edit)

    inner = create_middleware("inner", state_schema=Counted, wrap_tool_call=tool_writes(counter=1))
    agent = build(
        WEATHER, create_middleware("mine", wrap_tool_call=edits), inner, tools=[get_weather]
    )
    with pytest.raises(AgentConfigError, match=rf"^mine\.wrap_tool_call .*{complaint}"):
        agent.invoke({"messages": "天气"}, on_thread())


@pytest.mark.parametrize("reaction", ["answers", "retries", "raises"])
def test_a_swallowed_pause_is_an_error(talk, reaction):
    def careless(request):
        for _ in range(2 if reaction == "retries" else 1):
            try:
                return (yield request)
            except Exception as error:
                if reaction == "raises":
                    raise RuntimeError("tool failed") from error
        return ToolMessage("出错了", tool_call_id=request.tool_call["id"])

    pack = create_middleware("mine", wrap_tool_call=careless), ApprovalMiddleware("get_weather")
    with pytest.raises(
        AgentConfigError, match=r"mine.wrap_tool_call swallowed a pause.*GraphBubbleUp"
    ):
        talk(build(WEATHER, *pack, tools=[get_weather])).send("天气")


def test_a_retry_neither_hides_a_mistake_nor_repeats_the_tool_for_it(talk):
    pay, paid = payments()
    pack = (
        ToolRetryMiddleware(initial_delay=0),
        create_middleware("mine", wrap_tool_call=tool_writes(x=1)),
    )
    with pytest.raises(AgentConfigError, match=r"^mine"):
        talk(build([tool_call("pay", amount=5), "好。"], *pack, tools=[pay])).send("付款")
    assert paid == [5]


@wrap_tool_call
def sync_wrapper(request, handler):
    return handler(request)


@wrap_tool_call
async def async_wrapper(request, handler):
    return await handler(request)


@before_model(can_jump_to=["end"])
async def async_node(state, runtime):
    return {"jump_to": "end"}


@pytest.mark.parametrize(
    ("middleware", "fails", "works", "lacks", "messages"),
    [
        (sync_wrapper, "ainvoke", "invoke", "awrap_tool_call", 4),
        (async_wrapper, "stream", "astream", "wrap_tool_call", 4),
        (async_node, "invoke", "ainvoke", "before_model", 1),
    ],
)
def test_a_missing_sync_or_async_form_is_named(middleware, fails, works, lacks, messages):
    agent = build(WEATHER, middleware, tools=[get_weather])
    with pytest.raises(AgentConfigError, match=f"^{middleware.name} defines .* but not {lacks},"):
        Chat(fails, agent, "a").send("天气")
    assert len(Chat(works, agent, "b").send("天气").state["messages"]) == messages


def test_parallel_writes_show_the_reducer_to_add_and_lose_nothing(talk):
    class Merging(AgentState):
        counter: Annotated[int, operator.add]

    def agent(schema):
        mine = create_middleware("mine", state_schema=schema, wrap_tool_call=tool_writes(counter=1))
        return build([[WEATHER[0]] * 2, "晴。"], mine, tools=[get_weather], checkpointer=saver)

    saver = InMemorySaver()
    with pytest.raises(
        AgentConfigError, match=r"of mine.*counter: Annotated\[int, operator.add\]"
    ) as caught:
        talk(agent(Counted)).send("天气")
    assert isinstance(caught.value, InvalidUpdateError)
    assert talk(agent(Merging)).recover().state["counter"] == 2


def overwrites(form):
    return lambda r: Command(update={"messages": form([*r.state["messages"], (yield r)])})


def assigns_and_returns(state, runtime):
    state["counter"] = 1
    return state


@pytest.mark.parametrize(
    "hooks",
    [
        {"before_model": assigns_and_returns},
        {"before_model": lambda s, r: {"jump_to": None}},
        {"wrap_model_call": model_writes(jump_to="end")},
        {"wrap_tool_call": pass_on},
        {"wrap_tool_call": overwrites(Overwrite)},
        {"wrap_tool_call": overwrites(lambda messages: {"__overwrite__": messages})},
        {"wrap_tool_call": lambda r: Command(update=[("messages", [(yield r)]), ("counter", 1)])},
        {
            "wrap_tool_call": lambda r: Command(
                update={
                    "messages": {"role": "tool", "content": "晴", "tool_call_id": r.tool_call["id"]}
                }
            )
        },
    ],
)
def test_what_works_in_langchain_is_no_mistake(hooks):
    @tool("get_weather")
    def sloppy(city: str, runtime: ToolRuntime) -> Command:
        """Tell the weather."""
        runtime.state["scratch"] = 1
        return Command(
            update={"x": 1, "messages": [ToolMessage("晴", tool_call_id=runtime.tool_call_id)]}
        )

    tools = [sloppy if hooks.get("wrap_tool_call") is pass_on else get_weather]
    mine = create_middleware("mine", state_schema=Counted, **hooks)
    ours, stock = (
        build(WEATHER, mine, tools=tools, factory=factory).invoke({"messages": "天气"}, on_thread())
        for factory in (create_agent, langchain.agents.create_agent)
    )
    assert [m.text for m in ours["messages"]] == [m.text for m in stock["messages"]]


class Stateful(AgentMiddleware):
    def __init__(self):
        self.selves = []

    def before_model(self, state, runtime, config):
        self.selves.append((self, config["configurable"]["thread_id"]))

    def wrap_tool_call(self, request, handler):
        return handler(request)


def test_the_users_objects_are_not_modified():
    mine = Stateful()
    before = dict(vars(Stateful))
    build(WEATHER, mine, tools=[get_weather]).invoke({"messages": "天气"}, on_thread())
    assert (type(mine), dict(vars(Stateful)), Stateful.__subclasses__()) == (Stateful, before, [])
    assert vars(mine) == {"selves": [(mine, "t"), (mine, "t")]}


def test_a_thread_moves_between_ours_and_stock_with_the_same_steps():
    def story(*factories):
        saver, (pay, _) = InMemorySaver(), payments()
        nodes = create_middleware(
            "mine", state_schema=Counted, after_model=lambda s, r: {"counter": 1}
        )
        pack = AuditMiddleware(), Stateful(), nodes, ApprovalMiddleware("pay")
        steps = []
        inputs = {"messages": "付款"}, Command(resume={"type": "approve"})
        for factory, given in zip(factories, inputs, strict=True):
            agent = build(
                [tool_call("pay", amount=5), "好。"],
                *pack,
                tools=[pay],
                checkpointer=saver,
                factory=factory,
            )
            steps += [list(update) for update in agent.stream(given, on_thread())]
        stored = [sorted(each.checkpoint["channel_values"]) for each in saver.list(on_thread())]
        return steps, stored, agent.get_graph().draw_mermaid()

    ours, stock = create_agent, langchain.agents.create_agent
    assert story(ours, stock) == story(stock, ours) == story(ours, ours) == story(stock, stock)


def test_a_run_executes_one_file_of_the_checks(make_agent):
    hooks = create_middleware("mine", before_model=lambda s, r: None, wrap_tool_call=pass_on)
    script = [tool_call("get_weather", city="北京"), "晴。"]
    agent, files = make_agent(script, tools=[get_weather], middleware=[hooks]), set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        agent.invoke({"messages": "天气？"}, {"configurable": {"thread_id": "1"}})
    finally:
        sys.setprofile(previous)
    assert {file.name for file in files if file.parent.name == "_checks"} == {"_run_time.py"}
