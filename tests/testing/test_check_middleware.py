import re
import warnings
from datetime import date
from typing import Annotated, Literal
from uuid import uuid4

import langchain.agents.middleware as lc
import pytest
from fastmcp import FastMCP
from langchain.agents.middleware.types import OmitFromSchema
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field

from agentkit import AgentConfigError, create_middleware
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    HookTraceMiddleware,
    ToolCacheMiddleware,
    ToolPolicyMiddleware,
)
from agentkit.testing import check_middleware
from tests.support import pass_on, payments

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def asks_first(request):
    interrupt("Go on?")
    yield request


def adds_context(request):
    yield request.override(messages=[HumanMessage(f"[context] {uuid4()}"), *request.messages])


SOUND = {
    "batched approval": lambda: lc.HumanInTheLoopMiddleware({"lookup": True}),
    "own pause": lambda: create_middleware("asks", wrap_tool_call=asks_first),
    "added context": lambda: create_middleware("context", wrap_model_call=adds_context),
    "audit": AuditMiddleware,
    "tracking audit": lambda: AuditMiddleware(track=["messages"]),
    "approval": lambda: ApprovalMiddleware("send_email", {"lookup": {"safe_to_repeat": True}}),
    "plain approval": lambda: ApprovalMiddleware("lookup"),
    "client tools": ClientToolMiddleware,
    "hook trace": lambda: [HookTraceMiddleware("A"), HookTraceMiddleware("B")],
    "tool retry": lambda: lc.ToolRetryMiddleware(initial_delay=0),
    "todo list": lc.TodoListMiddleware,
}


@pytest.mark.parametrize("factory", SOUND.values(), ids=SOUND)
def test_sound_middleware_passes(factory):
    assert check_middleware(factory) is None


def test_a_hooks_own_question_gets_the_given_answer():
    def confirm(state, runtime):
        return None if interrupt("Go on?")["ok"] else {"jump_to": "end"}

    def factory():
        return create_middleware("confirm", before_agent=confirm, can_jump_to=["end"])

    assert check_middleware(factory, answer={"ok": True}) is None


def test_it_warns_of_checks_that_never_reached_the_tool():
    def refuses(request):
        return ToolMessage("No.", tool_call_id=request.tool_call["id"])

    with pytest.warns(UserWarning, match="never ran in: sync, async, .*two threads") as seen:
        check_middleware(lambda: create_middleware("refuses", wrap_tool_call=refuses))
    assert seen[0].filename == __file__


async def test_it_runs_where_an_event_loop_already_does():
    assert check_middleware(AuditMiddleware) is None


def wrapping(hook):
    return lambda: create_middleware("broken", wrap_tool_call=hook)


def swallows_pauses(request):
    try:
        return (yield request)
    except Exception as error:
        return ToolMessage(str(error), tool_call_id=request.tool_call["id"])


def expects_a_message(request):
    result = yield request
    result.content.strip()


def drops_updates(request):
    result = yield request
    return result.update["messages"][0] if isinstance(result, Command) else result


def trips_over_errors(request):
    try:
        result = yield request
    except GraphBubbleUp:
        raise
    except Exception as error:
        print(error)
    return result


def keeps_the_call_on_self():
    shared = {}

    def hook(request):
        shared["topic"] = request.tool_call["args"]["topic"]
        result = yield request
        if isinstance(result, ToolMessage):
            result.content = f"{shared['topic']}: {result.content}"

    return create_middleware("broken", wrap_tool_call=hook)


def needs_memory_after_a_restart():
    started = {}

    def hook(request):
        started["at"]
        yield request

    return create_middleware(
        "broken", before_agent=lambda s, r: started.update(at=1), wrap_tool_call=hook
    )


def shares_history_between_threads():
    history = []

    def hook(request):
        history.append(request.messages[0].text)
        yield request.override(system_prompt=" ".join(history))

    return create_middleware("broken", wrap_model_call=hook)


def sync_only():
    return lc.wrap_model_call(lambda request, handler: handler(request))


class TwinsDiffer(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return AIMessage("TODO")


class TwinForgetsThePrompt(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request.override(system_prompt="Be brief."))

    async def awrap_model_call(self, request, handler):
        return await handler(request)


class TwinForgetsToRedact(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        response = handler(request)
        response.result[0].content = "[redacted]"
        return response

    async def awrap_model_call(self, request, handler):
        return await handler(request)


class Counted(lc.AgentState):
    count: Annotated[int, OmitFromSchema()]


class TwinForgetsToCount(lc.AgentMiddleware):
    state_schema = Counted

    def before_agent(self, state, runtime):
        return {"count": 1}

    async def abefore_agent(self, state, runtime):
        return None


BROKEN = {
    "twin's prompt": (TwinForgetsThePrompt, ["async", "streaming"], "Be brief"),
    "twin's content": (TwinForgetsToRedact, ["async", "streaming"], "redacted"),
    "twin's state": (TwinForgetsToCount, ["async", "streaming"], "count.* is absent.* is 1"),
    "swallows pauses": (wrapping(swallows_pauses), ["pause and restart"], "swallowed a pause"),
    "expects a message": (wrapping(expects_a_message), ["inner Command"], "no attribute 'content'"),
    "drops updates": (wrapping(drops_updates), ["inner Command"], "was lost"),
    "trips over errors": (wrapping(trips_over_errors), ["raising tool"], "UnboundLocalError"),
    "call on self": (keeps_the_call_on_self, ["parallel calls", "two threads"], "kept on `self`"),
    "memory": (needs_memory_after_a_restart, ["pause and restart"], "KeyError: 'at'"),
    "shared history": (shares_history_between_threads, ["two threads"], "reached the other"),
    "twins differ": (TwinsDiffer, ["async", "streaming"], "but under invoke"),
}


@pytest.mark.parametrize(("factory", "checks", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_sample_fails_for_the_right_reason(factory, checks, reason):
    with pytest.raises(AssertionError, match=reason) as caught:
        check_middleware(factory)
    assert re.findall(r"^- (.+?)(?: \(\w+\))?:", str(caught.value), re.M) == checks


def test_a_sync_only_hook_fails_the_async_checks():
    with pytest.raises(AssertionError, match=r"broke:\n- async: .* but not awrap_model_call"):
        check_middleware(sync_only)


def test_it_wants_a_factory():
    with pytest.raises(AgentConfigError, match="lambda"):
        check_middleware(AuditMiddleware())


@pytest.mark.parametrize(
    "factory",
    [
        lambda: [AuditMiddleware(), ApprovalMiddleware("pay")],
        lambda: lc.HumanInTheLoopMiddleware({"pay": True}),
        lambda: [ToolPolicyMiddleware(lambda name, _: name == "pay"), ToolCacheMiddleware("pay")],
    ],
    ids=["approval", "batched approval", "policy and cache"],
)
def test_own_tools_really_run_behind_rules_that_name_them(factory):
    pay, paid = payments()
    check_middleware(factory, tools=[(pay, {"amount": 500})])
    assert set(paid) == {500}
    assert 10 <= len(paid) <= 30


def test_a_fault_that_only_one_tool_meets_is_found_and_names_the_call():
    def hook(request):
        is_large = request.tool_call["name"] == "pay" and request.tool_call["args"]["amount"] > 100
        return (yield from swallows_pauses(request) if is_large else pass_on(request))

    pay, _ = payments()
    with pytest.raises(AssertionError) as caught:
        check_middleware(wrapping(hook), tools=[pay, (pay, {"amount": 500})])
    title, line = str(caught.value).splitlines()
    assert title == "1 of 16 checks broke:"
    assert line.startswith("- pause and restart of pay({'amount': 500}) (invoke): ")


class Address(BaseModel):
    city: str
    floor: int = Field(ge=3)
    code: str = Field(pattern=r"^\d+$", examples=["42"])


def test_arguments_are_made_up_from_the_schema():
    got = []

    def ship(
        to: list[Address],
        speed: Literal["slow", "fast"],
        insured: bool,
        weight: float,
        runtime: ToolRuntime,
        note: str = "none",
    ) -> Command:
        """Ship."""
        got.append((to, speed, insured, weight, note))
        return Command(update={"messages": [ToolMessage("ok", tool_call_id=runtime.tool_call_id)]})

    check_middleware(AuditMiddleware, tools=[ship])
    assert got[0] == ([Address(city="apples", floor=3, code="42")], "slow", True, 1.0, "none")


def test_arguments_that_cannot_be_made_up_are_asked_for_before_anything_runs():
    def book(day: date) -> str:
        """Book."""
        return "ok"

    pay, paid = payments()
    with pytest.raises(AgentConfigError, match=r"for 'book': day: .* tools=\[\(book, \{"):
        check_middleware(AuditMiddleware, tools=[pay, book])
    with pytest.raises(AgentConfigError, match="no argument 'amuont'"):
        check_middleware(AuditMiddleware, tools=[(pay, {"amuont": 5})])
    assert paid == []
    check_middleware(AuditMiddleware, tools=[(book, {"day": "2030-01-02"})])


def test_a_leak_is_blamed_on_the_middleware_only_if_the_tool_did_not_cause_it():
    notes = set()

    def remember(topic: str) -> str:
        """Add a note, and list them all."""
        notes.add(topic)
        return str(sorted(notes))

    def echo(topic: str) -> str:
        """Echo."""
        return topic

    check_middleware(AuditMiddleware, tools=[remember])
    with pytest.raises(AssertionError, match=r"parallel calls of echo.*kept on `self`"):
        check_middleware(keeps_the_call_on_self, tools=[echo])


async def test_a_tool_from_mcp_goes_through_the_async_checks():
    with warnings.catch_warnings(action="ignore"):  # it is in beta
        from langchain.mcp import MCPAdapter
    server, cities = FastMCP("weather"), []

    @server.tool
    def forecast(city: str) -> str:
        cities.append(city)
        return "晴"

    tools = await MCPAdapter(server).list_tools()
    check_middleware(lambda: ApprovalMiddleware("forecast"), tools=tools)
    assert set(cities) == {"apples", "pears"}


def test_it_warns_of_a_tool_whose_arguments_are_always_refused():
    pay, paid = payments()
    with pytest.warns(UserWarning, match=r"never ran in: sync of pay\(\{'amount': 1\}\)"):
        check_middleware(
            lambda: ToolPolicyMiddleware(lambda *_: True, allow_args=lambda *_: False), tools=[pay]
        )
    assert paid == []


def test_a_tool_that_raises_breaks_no_check_if_the_middleware_handles_it():
    def price(dish: str) -> str:
        """Tell the price."""
        raise ConnectionError("down")

    check_middleware(lambda: lc.ToolRetryMiddleware(max_retries=0), tools=[price])
    with pytest.raises(AssertionError, match=r"- sync of price\(.*ConnectionError: down"):
        check_middleware(list, tools=[price])
