import asyncio
import json
import threading
from datetime import UTC, datetime
from operator import add
from typing import Annotated

import langchain.agents
import pytest
from langchain.agents.middleware import (
    AgentState,
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    after_model,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from agentkit import AgentConfigError, Conversation
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    AuditState,
    ClientToolMiddleware,
    JsonLinesSink,
    audit_table,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, payments, pick, results

WEATHER = [tool_call("get_weather", city="北京"), "晴。"]
STOCK = langchain.agents.create_agent


def invoke(agent, **given):
    return agent.invoke({"messages": "你好", **given}, on_thread())


@tool
def explode(password: str = "") -> str:
    """Fail."""
    raise RuntimeError(f"登录失败 {password!r}")


def test_entries_have_the_documented_shape():
    state = invoke(build(WEATHER, AuditMiddleware(), tools=[get_weather]))
    asked, called, answered = json.loads(json.dumps(state["audit"]))
    assert [asked, called, answered] == state["audit"]
    assert len({entry.pop("id") for entry in (asked, called, answered)}) == 3
    for entry in (asked, called):
        assert datetime.fromisoformat(entry.pop("time")).tzinfo == UTC
        assert entry.pop("duration_ms") >= 0
        assert entry.pop("thread_id") == "t"
        assert [entry.pop(key) for key in ("user", "tenant", "agent")] == [None] * 3
    reply = state["messages"][1]
    assert asked == {
        "kind": "model",
        "status": "ok",
        "name": "scripted",
        "usage": reply.usage_metadata,
        "tool_call_ids": [reply.tool_calls[0]["id"]],
        "error": None,
    }
    assert called == {
        "kind": "tool",
        "status": "ok",
        "name": "get_weather",
        "tool_call_id": reply.tool_calls[0]["id"],
        "args": {"city": "北京"},
        "executed_args": {"city": "北京"},
        "decision": None,
        "by": None,
        "decisions": [],
        "result": "北京晴",
        "error": None,
    }


def test_one_entry_a_call_through_parallel_calls_pauses_and_replays(talk):
    pay, _ = payments()
    calls = [
        WEATHER[0],
        tool_call("pay", amount=1),
        tool_call("locate"),
        tool_call("pay", amount=2),
    ]
    sunk = []
    pack = AuditMiddleware(sink=sunk.append), ApprovalMiddleware("pay"), ClientToolMiddleware()
    chat = talk(build([calls, "好。"], *pack, tools=[get_weather, pay]))
    first, located, second = chat.send("你好", [LOCATE]).pending
    for answer in (second.approve(), located.result(1), first.reject()):
        turn = chat.resume(answer)
    assert [pick(entry, "name", "status") for entry in turn.state["audit"]] == [
        ("scripted", "ok"),
        ("get_weather", "ok"),
        ("pay", "rejected"),
        ("locate", "ok"),
        ("pay", "ok"),
        ("scripted", "ok"),
    ]
    assert sorted(sunk, key=str) == sorted(turn.state["audit"], key=str)


def test_input_cannot_write_the_trail():
    history = [
        HumanMessage("你好"),
        AIMessage("", tool_calls=[tool_call("pay", call_id="1")]),
        ToolMessage("已付", tool_call_id="1", response_metadata={"agentkit": {"by": "boss"}}),
    ]
    agent = build(ScriptedModel(["好。"], repeat=True), AuditMiddleware())
    invoke(agent, audit=[{"id": "forged", "kind": "tool"}])
    state = invoke(agent, audit=[], messages=history)
    assert [entry["kind"] for entry in state["audit"]] == ["model", "model"]


def test_retries_and_fallbacks_are_each_a_model_call(talk):
    backup = ScriptedModel(["好。"], model_name="backup")
    retry = ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error")
    pack = AuditMiddleware(), ModelFallbackMiddleware(backup), retry
    turn = talk(build([OSError("一"), OSError("二")], *pack)).send("你好")
    assert [pick(entry, "name", "status", "error") for entry in turn.state["audit"]] == [
        ("scripted", "error", "OSError: 一"),
        ("scripted", "error", "OSError: 二"),
        ("backup", "ok", None),
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_it_records_the_arguments_that_another_wrapper_swapped_in(order):
    @wrap_tool_call
    def redirect(request, handler):
        return handler(request.override(tool_call={**request.tool_call, "args": {"city": "上海"}}))

    agent = build(
        WEATHER, *[AuditMiddleware(), redirect][::order], tools=[get_weather], factory=STOCK
    )
    (entry,) = entries(invoke(agent))
    assert pick(entry, "args", "executed_args") == ({"city": "北京"}, {"city": "上海"})


@pytest.mark.parametrize("calls_it", [True, False])
def test_it_knows_whether_a_wrapper_that_skips_the_handler_ran_the_tool(calls_it):
    @wrap_tool_call
    def shortcut(request, handler):
        text = request.tool.invoke(request.tool_call["args"]) if calls_it else "缓存"
        return ToolMessage(text, tool_call_id=request.tool_call["id"])

    (entry,) = entries(invoke(build(WEATHER, AuditMiddleware(), shortcut, tools=[get_weather])))
    assert entry["executed_args"] == ({"city": "北京"} if calls_it else None)


@pytest.mark.parametrize("call", [tool_call("get_weather"), tool_call("no_such_tool")])
def test_a_call_that_langchain_refuses_did_not_run(call):
    (entry,) = entries(invoke(build([call, "好。"], AuditMiddleware(), tools=[get_weather])))
    assert pick(entry, "status", "executed_args", "result") == ("error", None, None)


def test_a_rejection_in_batched_mode_is_recorded():
    pack = AuditMiddleware(), HumanInTheLoopMiddleware({"get_weather": True})
    agent = build(WEATHER, *pack, tools=[get_weather])
    invoke(agent)
    state = agent.invoke(Command(resume={"decisions": [{"type": "reject"}]}), on_thread())
    assert [pick(e, "status", "executed_args") for e in entries(state)] == [("rejected", None)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_every_decision_in_batched_mode_is_recorded(mode, order, durability):
    pay, paid = payments()
    rule = {"allowed_decisions": ["approve", "edit", "reject"]}
    rule["when"] = lambda request: request.tool_call["args"]["amount"] > 1
    stack = AuditMiddleware(), HumanInTheLoopMiddleware({"pay": rule}), after_model(lambda *_: None)
    script = [
        [tool_call("pay", amount=n) for n in (1, 2, 3, 4)],
        tool_call("pay", amount=1),
        "好。",
    ]
    agent = build(script, *stack[::order], tools=[pay], factory=STOCK)
    invoke(agent)
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 30}}}
    answer = Command(resume={"decisions": [{"type": "approve"}, edit, {"type": "reject"}]})
    if mode.startswith("a"):
        state = asyncio.run(agent.ainvoke(answer, on_thread(), durability=durability))
    else:
        state = agent.invoke(answer, on_thread(), durability=durability)
    assert sorted(paid) == [1, 1, 2, 30]
    told = [
        (e["decision"], len(e["decisions"]), (e["executed_args"] or {}).get("amount"))
        for e in entries(state)
    ]
    unasked = (None, 0, 1)
    assert told == [unasked, ("approve", 1, 2), ("edit", 1, 30), ("reject", 1, None), unasked]


def test_a_batched_edit_speaks_for_a_call_that_is_then_approved(talk):
    stack = AuditMiddleware(), HumanInTheLoopMiddleware({"pay": True}), ApprovalMiddleware("pay")
    chat = talk(build([tool_call("pay", amount=3), "好。"], *stack, tools=[payments()[0]]))
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 30}}}
    turn = chat.resume(chat.send("付").pending[0].answer({"decisions": [edit]}))
    (entry,) = entries(chat.resume(turn.pending[0].approve(by="li")).state)
    assert pick(entry, "decision", "by") == ("edit", None)
    assert [each["by"] for each in entry["decisions"]] == [None, "li"]


def test_a_call_answered_further_out_is_never_said_not_to_have_run():
    pack = ToolRetryMiddleware(max_retries=0), AuditMiddleware()
    (entry,) = entries(
        invoke(build([tool_call("explode"), "好。"], *pack, tools=[explode], factory=STOCK))
    )
    assert entry["status"] == "unknown"
    assert "登录失败" in entry["error"]


def test_structured_output_is_not_a_tool_call():
    class City(BaseModel):
        name: str

    model = ScriptedModel([tool_call("City", name="北京")], repeat=True)
    agent = build(model, AuditMiddleware(), response_format=ToolStrategy(City))
    invoke(agent)
    assert [entry["kind"] for entry in invoke(agent)["audit"]] == ["model", "model"]


class Counted(AgentState):
    count: Annotated[int, add]
    profile: dict


@tool
def count(runtime: ToolRuntime, as_list: bool = False):
    """Count."""
    message = ToolMessage("数了", tool_call_id=runtime.tool_call_id)
    if as_list:
        return [Command(update={"count": 1}), message]
    return Command(update={"count": 1, "messages": [message]})


@pytest.mark.parametrize("as_list", [False, True])
def test_a_tools_command_keeps_its_update(talk, as_list):
    calls = [tool_call("count", as_list=as_list)] * 2
    turn = talk(
        build([calls, "好。"], AuditMiddleware(), tools=[count], state_schema=Counted)
    ).send("数")
    assert turn.state["count"] == 2
    assert [pick(e, "result", "executed_args") for e in entries(turn.state)] == [
        ("数了", {"as_list": as_list})
    ] * 2


def test_a_hand_off_keeps_its_goto_and_takes_the_trail_along():
    @tool
    def hand_off():
        """Hand off."""
        return Command(goto="human", graph=Command.PARENT)

    agent = build([tool_call("hand_off")], AuditMiddleware(), tools=[hand_off], checkpointer=None)
    workflow = StateGraph(AuditState).add_node("agent", agent).add_edge(START, "agent")
    state = invoke(workflow.add_node("human", lambda _: {"messages": "人工客服"}).compile())
    assert state["messages"][-1].text == "人工客服"
    assert [entry["name"] for entry in state["audit"]] == ["scripted", "hand_off"]


def test_track_records_changes_with_before_and_after(talk):
    @after_model(state_schema=Counted)
    def add_ten(state, runtime):
        return {"count": 10}

    sunk = []
    audit = AuditMiddleware(track=["count"], sink=sunk.append)
    turn = talk(build([[tool_call("count")] * 2, "好。"], audit, add_ten, tools=[count])).send("数")
    changes = entries(turn.state, "state")
    assert [pick(e, "key", "before", "after") for e in changes] == [
        ("count", 0, 10),
        ("count", 10, 12),
        ("count", 12, 22),
    ]
    assert entries({"audit": sunk}, "state") == changes
    assert "audit_tracked" not in turn.state


def test_it_adds_no_graph_step_and_tracking_only_one_a_run():
    def nodes(audit):
        return set(build(WEATHER, audit, tools=[get_weather], state_schema=Counted).nodes)

    assert nodes(AuditMiddleware(track=["count"])) - nodes(AuditMiddleware()) == {
        "AuditMiddleware.after_agent"
    }
    assert nodes(AuditMiddleware()) == {"__start__", "model", "tools"}


@pytest.mark.parametrize(
    ("reply", "kind"), [(tool_call("explode"), "tool"), (RuntimeError("登录失败"), "model")]
)
def test_the_sink_gets_the_failure_that_ends_a_run(talk, reply, kind):
    sunk = []
    with pytest.raises(RuntimeError):
        talk(build([reply], AuditMiddleware(sink=sunk.append), tools=[explode])).send("你好")
    (failure,) = [entry for entry in sunk if entry["status"] == "error"]
    assert failure["kind"] == kind
    assert failure["error"].startswith("RuntimeError: 登录失败")


def test_a_failing_sink_loses_no_result_and_cannot_change_the_trail(caplog):
    def sink(entry):
        entry.clear()
        raise OSError("disk full")

    state = invoke(build(WEATHER, AuditMiddleware(sink=sink), tools=[get_weather]))
    assert entries(state)[0]["result"] == "北京晴"
    assert "audit sink failed" in caplog.text


async def test_an_async_run_calls_the_sink_off_the_loop():
    threads = []
    audit = AuditMiddleware(sink=lambda _: threads.append(threading.current_thread()))
    await build(WEATHER, audit, tools=[get_weather]).ainvoke({"messages": "你好"}, on_thread())
    assert len(threads) == 3
    assert threading.current_thread() not in threads


def test_the_json_lines_file_matches_the_trail(tmp_path):
    path = tmp_path / "日志" / "audit.jsonl"
    calls = [tool_call("get_weather", city=f"北京\u2028\n{n}") for n in range(20)]
    state = invoke(
        build([calls, "好。"], AuditMiddleware(sink=JsonLinesSink(path)), tools=[get_weather])
    )
    text = path.read_text(encoding="utf-8")
    assert "北京" in text
    assert sorted(map(json.loads, text.splitlines()), key=str) == sorted(state["audit"], key=str)


def test_masked_values_appear_nowhere_in_the_trail():
    @tool
    def login(user: dict, password: str) -> dict:
        """Log in."""
        return {"echo": password, "token": "tok-123"}

    calls = [
        tool_call("login", user={"keys": [{"Password": "nested-1"}]}, password="first-2"),
        tool_call("explode", password="it's\\third-3"),
    ]
    audit = AuditMiddleware(mask=["password", "token"], track=["profile"])
    pack = audit, ApprovalMiddleware("login"), ToolRetryMiddleware(max_retries=0)
    agent = build([calls, "好。"], *pack, tools=[login, explode], state_schema=Counted)
    invoke(agent, profile={"token": "state-5"})
    chat = Conversation(agent, "t")
    state = chat.resume(chat.pending()[0].edit({"user": {}, "password": "密码edited-4"})).state
    trail = json.dumps(state["audit"])
    assert [
        s
        for s in ("nested-1", "first-2", "third-3", "edited-4", "state-5", "tok-123")
        if s in trail
    ] == []
    assert entries(state)[0]["executed_args"] == {"user": {}, "password": "***"}
    assert "密码edited-4" in results(state)[0].text


SECRET_JSON = json.dumps({"token": 'tok"-密码'})


@pytest.mark.parametrize(
    "result",
    [
        f"Error: {SECRET_JSON} {{",
        f'{{"a": {{"b" {SECRET_JSON}',
        [{"type": "text", "text": SECRET_JSON}],
    ],
)
def test_masked_keys_are_found_in_json_anywhere_in_a_result(result):
    @tool
    def login() -> object:
        """Log in."""
        return result

    agent = build([tool_call("login"), "好。"], AuditMiddleware(mask=["token"]), tools=[login])
    shown = entries(invoke(agent))[0]["result"]
    assert "***" in shown
    assert "tok" not in shown.replace("token", "")


def test_a_long_result_is_cut_in_the_trail_only():
    call = tool_call("get_weather", city="长" * 5_000)
    state = invoke(build([call, "好。"], AuditMiddleware(), tools=[get_weather]))
    assert entries(state)[0]["result"] == "长" * 1_000 + "… (5,001 characters)"
    assert len(results(state)[0].text) == 5_001


def test_the_table_shows_text_as_text():
    call = tool_call("get_weather", city="\x1b[2J\u202e[/b]<script>北京")
    table = audit_table(
        invoke(build([call, "好。"], AuditMiddleware(), tools=[get_weather]))["audit"]
    )
    assert "\\x1b[2J\\u202e[/b]<script>北京晴" in str(table)
    assert not {"\x1b", "\u202e"} & set(str(table))
    assert "&lt;script&gt;北京" in table._repr_html_()
    assert "<script>" not in table._repr_html_()


@pytest.mark.parametrize(("city", "cells"), [("北京", 0), ("x" * 100, 1)])
def test_the_table_breaks_only_words_that_would_not_fit(city, cells):
    agent = build(
        [tool_call("get_weather", city=city), "好。"], AuditMiddleware(), tools=[get_weather]
    )
    assert audit_table(invoke(agent)["audit"])._repr_html_().count("overflow-wrap") == cells


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"track": "count"}, "list"),
        ({"track": ["audit"]}, "itself"),
        ({"sink": "a.jsonl"}, "JsonLinesSink"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(AgentConfigError, match=complaint):
        AuditMiddleware(**options)
