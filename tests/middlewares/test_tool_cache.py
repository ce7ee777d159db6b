import gc
import threading
import time
import tracemalloc
from dataclasses import dataclass
from enum import Enum
from typing import Any
from uuid import uuid4

import langchain.agents
import pytest
import redis
from langchain.agents.middleware import AgentState, HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.cache.memory import InMemoryCache
from langgraph.cache.redis import RedisCache
from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field, SecretStr

from agentkit import AgentConfigError, Conversation, create_middleware
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    HookTraceMiddleware,
    RateLimitMiddleware,
    TokenBudgetMiddleware,
    ToolCacheMiddleware,
    ToolPolicyMiddleware,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, pick, results


class Search:
    """An agent whose every turn makes the same search."""

    def __init__(self, *middleware, acts=lambda runtime: None, **options):
        self.ran = []

        @tool
        def search(city: str, runtime: ToolRuntime[Any], days: int = 1) -> str:
            """Search."""
            self.ran.append(city)
            return acts(runtime) or f"{city}{len(self.ran)}"

        search.handle_tool_error = True
        one, other = {"city": "北京", "days": 2}, {"days": 2, "city": "北京"}
        script = [tool_call("search", one), "好。", tool_call("search", other), "好。"]
        self.agent = build(
            ScriptedModel(script, repeat=True), *middleware, tools=[search], **options
        )

    def ask(self, thread_id="t", context=None):
        return Conversation(self.agent, thread_id, context=context).send("查")


def test_a_hit_answers_the_new_call_whatever_the_order_of_arguments(talk):
    search = Search(AuditMiddleware(), ToolCacheMiddleware("search"))
    talk(search.agent).send("查")
    state = talk(search.agent).send("再查").state
    assert search.ran == ["北京"]
    first, second = results(state)
    assert (first.text, second.text) == ("北京1", "北京1")
    assert second.tool_call_id == state["messages"][-3].tool_calls[0]["id"] != first.tool_call_id
    assert pick(entries(state)[1], "status", "executed_args", "result") == ("cached", None, "北京1")


@pytest.mark.parametrize(
    ("options", "runs"), [({}, 3), ({"scope": lambda user: user}, 2), ({"scope": "everyone"}, 1)]
)
def test_results_are_private_to_a_thread_unless_a_wider_scope_is_named(options, runs):
    search = Search(ToolCacheMiddleware("search", **options))
    for thread_id, user in (("a", "li"), ("b", "li"), ("c", "wang")):
        search.ask(thread_id, user)
    assert len(search.ran) == runs


class Login(BaseModel):
    token: SecretStr = Field(exclude=True)


class Account(AgentState):
    account: str


@pytest.mark.parametrize("where", ["context", "configurable", "metadata", "state"])
def test_no_result_outlasts_a_switch_of_account(where):
    reads = {
        "context": lambda runtime: runtime.context.token.get_secret_value(),
        "configurable": lambda runtime: runtime.config["configurable"]["account"],
        "metadata": lambda runtime: runtime.config["metadata"]["account"],
        "state": lambda runtime: runtime.state["account"],
    }
    counting = HookTraceMiddleware("A"), TokenBudgetMiddleware(per_run=10**6)
    stack = AuditMiddleware(keep=2), *counting, ToolCacheMiddleware("search")
    search = Search(*stack, acts=reads[where], state_schema=Account)

    def balance(account):
        given = {"state": {"messages": "查"}, "metadata": {}, "context": {}, **on_thread()}
        given[where]["account"] = account
        context = Login(token=account) if given.pop("context") else None
        return results(search.agent.invoke(given.pop("state"), given, context=context))[-1].text

    accounts = ["li", "li", "wang", "wang", "li"]
    assert list(map(balance, accounts)) == accounts
    assert len(search.ran) == 2


class Member(BaseModel):
    plan: Enum = Enum("Plan", "FREE").FREE
    name: str = Field("", exclude=True)
    _account: Any = ""


@dataclass(slots=True)
class Team:
    members: list[Member]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("field", "wrap", "runs"),
    [("name", str, 2), ("_account", str, 2), ("_account", lambda name: lambda: name, 3)],
)
def test_a_hidden_part_of_the_context_tells_callers_apart(is_nested, field, wrap, runs):
    search = Search(ToolCacheMiddleware("search"))
    for account in ("li", "li", "wang"):
        setattr(member := Member(), field, wrap(account))
        search.ask(context=Team([member]) if is_nested else member)
    assert len(search.ran) == runs


def test_a_tool_that_can_read_the_store_is_cached_only_under_a_named_scope():
    def balances(**options):
        store, reads = InMemoryStore(), lambda runtime: runtime.store.get(("t",), "me").value["is"]
        search = Search(ToolCacheMiddleware("search", **options), acts=reads, store=store)
        for account in ("li", "wang"):
            store.put(("t",), "me", {"is": account})
            yield results(search.ask().state)[-1].text

    assert list(balances()) == ["li", "wang"]
    assert list(balances(scope="everyone")) == ["li", "li"]


def test_a_context_that_cannot_be_compared_shares_nothing(caplog):
    search, context = Search(ToolCacheMiddleware("search")), {"lock": threading.Lock()}
    search.ask(context=context), search.ask(context=context)
    assert len(search.ran) == 2
    assert "Give it a scope" in caplog.text


def test_a_thread_whose_id_is_used_again_starts_with_no_results(talk):
    search = Search(ToolCacheMiddleware("search"))
    talk(search.agent).send("查")
    talk(search.agent).delete()
    assert results(talk(search.agent).send("查").state)[0].text == "北京2"


def test_expired_results_are_freed_though_nobody_asks_for_them():
    @tool
    def report(size: int) -> str:
        """Report."""
        return "x" * size

    sizes = iter((4_000_000, 4_000_001, 1))
    model = ScriptedModel([lambda *_: tool_call("report", size=next(sizes)), "好。"])
    cache = ToolCacheMiddleware(report, ttl=1, scope="everyone")
    agent = build(model, cache, tools=[report], checkpointer=None)
    tracemalloc.start()
    try:
        for pause in (0, 0, 1.1):
            time.sleep(pause)
            agent.invoke({"messages": "查"})
        model.prompts.clear()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 4_000_000
    finally:
        tracemalloc.stop()


def test_runs_with_no_thread_share_nothing():
    search = Search(ToolCacheMiddleware("search"), checkpointer=None)
    for _ in range(2):
        search.agent.invoke({"messages": "查"})
    assert len(search.ran) == 2


def test_a_scope_that_finds_no_caller_is_an_error():
    with pytest.raises(AgentConfigError, match="scope returned None"):
        Search(ToolCacheMiddleware("search", scope=lambda context: context)).ask()
    with pytest.raises(AgentConfigError, match="scope reads the context"):
        Search(ToolCacheMiddleware("search", scope=lambda context: context.user)).ask()


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_shared_cache_serves_a_new_agent_until_the_time_is_up(kind, tmp_path, request):
    thread_id, saver = uuid4().hex, InMemorySaver()

    def runs():
        if kind == "redis":
            cache = RedisCache(redis.from_url(request.getfixturevalue("redis_url")))
        else:
            cache = SqliteCache(path=str(tmp_path / "cache.db"))
        search = Search(ToolCacheMiddleware("search", ttl=2, cache=cache), checkpointer=saver)
        search.ask(thread_id)
        return len(search.ran)

    assert (runs(), runs()) == (1, 0)
    time.sleep(2.1)
    assert runs() == 1


def fails(runtime):
    raise ToolException("down")


def changes_state(runtime):
    return Command(update={"messages": [ToolMessage("done", tool_call_id=runtime.tool_call_id)]})


@pytest.mark.parametrize("acts", [fails, changes_state])
def test_errors_and_state_changes_are_not_cached(acts):
    search = Search(ToolCacheMiddleware("search"), acts=acts)
    search.ask(), search.ask()
    assert len(search.ran) == 2


def test_the_result_of_a_tool_that_paused_is_not_cached():
    search = Search(ToolCacheMiddleware("search"), acts=lambda _: interrupt("Which?"))
    search.agent.invoke({"messages": "查"}, on_thread())
    search.agent.invoke(Command(resume="this one"), on_thread())
    assert "__interrupt__" in search.agent.invoke({"messages": "查"}, on_thread())


def test_other_tools_and_client_tools_are_not_cached():
    script = ScriptedModel([tool_call("locate"), "好。"], repeat=True)
    chat = Conversation(build(script, ClientToolMiddleware(), ToolCacheMiddleware("locate")), "t")
    chat.resume(chat.send("哪？", [LOCATE]).pending[0].result("上海"))
    assert chat.send("哪？").pending
    search = Search(ToolCacheMiddleware("locate"), ClientToolMiddleware())
    search.ask(), search.ask()
    assert len(search.ran) == 2


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("rule", ["allow", "allow_args"])
def test_a_hit_never_skips_the_policy(step, rule):
    policy = ToolPolicyMiddleware(**{"allow": lambda *_: True, rule: lambda *a: a[-1] == "staff"})
    pair = [ToolCacheMiddleware("search", scope="everyone"), policy][::step]
    search = Search(AuditMiddleware(), *pair, factory=langchain.agents.create_agent)
    search.ask("a", "staff")
    state = search.ask("b", "guest").state
    assert entries(state)[0]["status"] == "denied"
    assert "北京1" not in str(state)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "approval",
    [
        ApprovalMiddleware("search"),
        HumanInTheLoopMiddleware({"search": True}, interrupt_mode="per_call"),
    ],
)
def test_a_hit_never_skips_approval_or_an_edit(talk, approval, step):
    search = Search(*[ToolCacheMiddleware("search"), approval][::step])
    chat = talk(search.agent)

    def last_result(decide):
        return results(chat.resume(decide(chat.send("查").pending[0])).state)[-1].text

    assert last_result(lambda call: call.approve()) == "北京1"
    assert "rejected" in last_result(lambda call: call.reject())
    assert last_result(lambda call: call.edit({"city": "上海"})).endswith("上海2")
    assert last_result(lambda call: call.approve()) == "北京1"


def test_an_inner_wrapper_changes_a_hit_once():
    def prefix(request):
        result = yield request
        result.content = f"> {result.content}"

    search = Search(ToolCacheMiddleware("search"), create_middleware("p", wrap_tool_call=prefix))
    search.ask()
    assert [m.text for m in results(search.ask().state)] == ["> 北京1", "> 北京1"]


def test_a_hit_is_free_of_a_rate_limit_listed_after_the_cache():
    search = Search(ToolCacheMiddleware("search"), RateLimitMiddleware("1/hour", calls="tools"))
    search.ask()
    assert results(search.ask().state)[-1].text == "北京1"


def test_a_broken_cache_costs_no_result(caplog):
    class Broken(SqliteCache):
        def get(self, keys):
            raise OSError

        set = get

    search = Search(ToolCacheMiddleware("search", cache=Broken(path=":memory:")))
    assert results(search.ask().state)[0].text == "北京1"
    assert "cache failed" in caplog.text


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda: ToolCacheMiddleware(), "tool names"),
        (lambda: ToolCacheMiddleware(["search"]), "tool names"),
        (lambda: ToolCacheMiddleware("search", ttl="5m"), "ttl"),
        (lambda: ToolCacheMiddleware("search", ttl=0), "ttl"),
        (lambda: ToolCacheMiddleware("search", scope="user"), "scope"),
        (lambda: ToolCacheMiddleware("search", cache={}), "cache"),
        (lambda: Search(ToolCacheMiddleware("serach")), "Did you mean 'search'"),
    ],
)
def test_bad_options_are_refused(make, culprit):
    with pytest.raises(AgentConfigError, match=culprit):
        make()


def test_two_tools_with_equal_arguments_do_not_share_a_result():
    @tool
    def get_time(city: str) -> str:
        """Tell the time."""
        return f"{city}八点"

    script = [tool_call("get_weather", city="北京"), tool_call("get_time", city="北京"), "好。"]
    agent = build(script, ToolCacheMiddleware(get_weather, get_time), tools=[get_weather, get_time])
    turn = Conversation(agent, "t").send("查")
    assert [message.text for message in results(turn.state)] == ["北京晴", "北京八点"]


def test_a_thread_named_like_a_caller_does_not_get_that_callers_results():
    cache = InMemoryCache()
    Search(ToolCacheMiddleware("search", scope=str, cache=cache)).ask("t", "li")
    by_thread = Search(ToolCacheMiddleware("search", cache=cache))
    by_thread.ask("li")
    assert by_thread.ran == ["北京"]
