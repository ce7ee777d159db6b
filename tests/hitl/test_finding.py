"""The ledger is found from the checkpointer, and every part of an application finds the same."""

import asyncio
import sqlite3
import warnings
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from functools import partial
from uuid import uuid4

import aiosqlite
import psycopg
import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver, PersistentDict
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, NullConnectionPool

from agentkit import AgentConfigError, Conversation, Inbox, Ledger, NotAllowedError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.test_ledger import query
from tests.inbox.shop import Desk
from tests.server.site import serve
from tests.server.support import body, post, user
from tests.stores import new_postgres_database
from tests.support import LOCATE, Chat, Plain, build, get_weather, payments

PAY = [tool_call("pay", amount=5), "好。"]
STAFF = {"li": ["staff"]}.get
AS_SAVERS_NEED = {"autocommit": True, "row_factory": dict_row}


def test_it_leaves_no_sqlite_file_open(tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "t.db")) as saver:
        Conversation(build(["好。"], checkpointer=saver), "t").send("你好")
    assert not (tmp_path / "t.db-wal").exists()  # the last connection to close removes it


class OtherSaver(BaseCheckpointSaver):
    """As the Redis and MongoDB checkpointers are, it is none of those that agentkit knows."""

    def __init__(self):
        super().__init__()
        memory = InMemorySaver()
        for name in ("get_tuple", "list", "put", "put_writes", "delete_thread"):
            vars(self).update({each: getattr(memory, each) for each in (name, f"a{name}")})
        self.get_next_version = memory.get_next_version


@contextmanager
def opened(kind, place):
    """A new checkpointer, and the function that waits for it if it is async."""
    with ExitStack() as stack:
        if not kind.startswith("async"):
            if kind == "sqlite":
                saver = stack.enter_context(SqliteSaver.from_conn_string(place))
            elif kind == "postgres":
                saver = stack.enter_context(PostgresSaver.from_conn_string(place))
            else:
                pool = ConnectionPool(place, min_size=1, kwargs=AS_SAVERS_NEED, open=True)
                saver = PostgresSaver(stack.enter_context(pool))
            saver.setup()
            yield saver, None
            return

        async def open_async():
            if kind == "async sqlite":
                connection = aiosqlite.connect(place)  # which the checkpointer is left to start
                later.push_async_callback(connection.close)
                return AsyncSqliteSaver(connection)
            if kind == "async postgres":
                saver = await later.enter_async_context(AsyncPostgresSaver.from_conn_string(place))
            else:
                pool = AsyncConnectionPool(place, min_size=1, kwargs=AS_SAVERS_NEED, open=False)
                saver = AsyncPostgresSaver(await later.enter_async_context(pool))
            await saver.setup()
            return saver

        wait, later = stack.enter_context(asyncio.Runner()).run, AsyncExitStack()
        stack.callback(lambda: wait(later.aclose()))
        yield wait(open_async()), wait


@pytest.mark.parametrize(
    "kind", [f"{how}{what}" for how in ("", "async ") for what in ("sqlite", "postgres", "pool")]
)
def test_a_review_opened_in_one_worker_is_decided_in_another(request, tmp_path, kind):
    place = str(tmp_path / "会话 记录.db")
    if "sqlite" not in kind:
        place = request.getfixturevalue("postgres_store").checkpoints
    (pay, paid), name = payments(), uuid4().hex
    rule = ApprovalMiddleware({"pay": {"reviewers": ["staff"]}})
    with warnings.catch_warnings(), opened(kind, place) as (saver, wait):
        warnings.simplefilter("error", UserWarning)
        agent = build(PAY, rule, tools=[pay], checkpointer=saver, name=name)
        Chat("ainvoke" if wait else "invoke", agent, name, wait=wait, user="zhang").send("付款")
    with opened(kind, place) as (saver, wait):
        agent = build(["好。"], rule, tools=[pay], checkpointer=saver, name=name)
        inbox = Desk(Inbox(agent, roles=STAFF), wait)
        assert (inbox.decide(inbox.pending()[0].approve(by="li")).outcome, paid) == ("ok", [5])
    url = f"sqlite:///{place}" if "sqlite" in kind else place
    assert query(url, "SELECT name FROM agentkit_calls WHERE agent = :a", a=name) == [("pay",)]


@pytest.mark.parametrize(
    "make",
    [InMemorySaver, lambda: SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))],
)
def test_in_memory_the_route_and_the_inbox_share_one_and_other_checkpointers_do_not(make):
    pay, paid = payments()
    rule = ApprovalMiddleware({"pay": {"reviewers": ["staff"]}})
    agent, other = (
        build(PAY, rule, ClientToolMiddleware(), tools=[pay], checkpointer=make()) for _ in "12"
    )
    client, inbox = serve(agent), Inbox(agent, roles=STAFF)
    post(client, body(user("付款")), "zhang")
    reviews = client.get("/agent/reviews?threadId=t", headers={"x-user": "zhang"}).json()["reviews"]

    assert [each["id"] for each in reviews] == [each.id for each in inbox.pending()]
    assert Inbox(other, roles=STAFF).pending() == []
    assert (inbox.decide(inbox.pending()[0].approve(by="li")).outcome, paid) == ("ok", [5])


def test_it_lies_in_the_checkpointers_own_schema():
    with new_postgres_database() as url, psycopg.connect(url, **AS_SAVERS_NEED) as connection:
        connection.execute('CREATE SCHEMA "my shop"; SET search_path = "my shop", public')
        (saver := PostgresSaver(connection)).setup()
        Conversation(build(["好。"], checkpointer=saver), "t").send("你好")
        assert query(url, 'SELECT thread_id FROM "my shop".agentkit_threads') == [("t",)]


def test_a_pools_own_options_win_over_its_url_though_it_keeps_no_connection():
    with new_postgres_database() as named, new_postgres_database() as used:
        options = AS_SAVERS_NEED | {"dbname": used.rpartition("/")[2]}
        with NullConnectionPool(named, kwargs=options, open=True) as pool:
            (saver := PostgresSaver(pool)).setup()
            Conversation(build(["好。"], checkpointer=saver), "t").send("你好")
        assert query(used, "SELECT thread_id FROM agentkit_threads") == [("t",)]


def test_a_memory_saver_that_outlives_the_process_gets_no_ledger_in_memory(tmp_path):
    (pay, paid), kept = payments(), partial(PersistentDict, filename=str(tmp_path / "kept"))
    agent = build(
        PAY, ApprovalMiddleware("pay"), tools=[pay], checkpointer=InMemorySaver(factory=kept)
    )
    plain = Plain("invoke", agent, uuid4().hex)
    with pytest.raises(AgentConfigError, match="Add ledger="):
        plain.resume(plain.send("付款").pending[0].approve())
    assert paid == []


def test_a_plain_run_that_asks_nothing_makes_no_ledger(tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "t.db")) as saver:
        script = [tool_call("get_weather", city="北京"), "好。"] * 2
        for stack in ([], [AuditMiddleware(), ApprovalMiddleware("pay")]):
            agent = build(script, *stack, tools=[get_weather, payments()[0]], checkpointer=saver)
            assert Plain("invoke", agent).send("天气").text == "好。"
    assert (
        query(
            f"sqlite:///{tmp_path}/t.db", "SELECT 1 FROM sqlite_master WHERE name LIKE 'agentkit%'"
        )
        == []
    )


@pytest.mark.parametrize("caller", [Chat, Plain])
def test_beside_another_checkpointer_an_approved_call_needs_the_line(mode, caller, tmp_path):
    (pay, paid), saver, thread_id = payments(), OtherSaver(), uuid4().hex
    model = ScriptedModel([[tool_call("pay", amount=n) for n in (1, 2)], "好。"])

    def deploy(**options):
        stack = AuditMiddleware(), ApprovalMiddleware("pay", **options)
        return caller(mode, build(model, *stack, tools=[pay], checkpointer=saver), thread_id)

    first, second = deploy().send("付款").pending
    assert deploy().resume(first.reject()).pending == [second]
    with pytest.raises(
        AgentConfigError, match=r"OtherSaver.*Add ledger=Ledger\(.*ApprovalMiddleware"
    ):
        deploy().resume(second.approve())
    assert (paid, deploy().pending()) == ([], [second])

    with closing(Ledger(f"sqlite:///{tmp_path / 'l.db'}")) as ledger:
        assert (deploy(ledger=ledger).resume(second.approve()).text, paid) == ("好。", [2])
    assert query(f"sqlite:///{tmp_path / 'l.db'}", "SELECT name FROM agentkit_calls") != []


def test_beside_another_checkpointer_nothing_goes_to_staff():
    approval = ApprovalMiddleware({"pay": {"reviewers": ["staff"]}})
    (pay, paid), script = payments(), [tool_call("pay", amount=5)]
    agent = build(script, approval, tools=[pay], checkpointer=OtherSaver())
    with pytest.raises(AgentConfigError, match="needs a ledger"):
        Conversation(agent, uuid4().hex, user="zhang").send("付款")
    assert paid == []


@pytest.mark.parametrize("caller", [Chat, Plain])
def test_beside_another_checkpointer_browser_tools_need_none(mode, caller):
    agent = build([tool_call("locate"), "好。"], ClientToolMiddleware(), checkpointer=OtherSaver())
    chat = caller(mode, agent, uuid4().hex)
    assert chat.resume(chat.send("定位", [LOCATE]).pending[0].result("上海")).text == "好。"
    with pytest.raises(AgentConfigError, match="ledger=Ledger"):
        Inbox(agent, roles=STAFF)


@pytest.mark.parametrize("caller", [Chat, Plain])
def test_a_question_of_another_ledger_can_be_refused_but_not_approved(mode, caller, tmp_path):
    pay, paid = payments()
    agent = build(PAY, ApprovalMiddleware("pay"), tools=[pay])
    with closing(Ledger(f"sqlite:///{tmp_path / 'l.db'}")) as ledger:
        (call,) = Conversation(agent, "t", ledger=ledger).send("付款").pending
    with pytest.raises(AgentConfigError, match="another ledger"):
        caller(mode, agent, "t").resume(call.approve())
    assert (caller(mode, agent, "t").resume(call.reject()).text, paid) == ("好。", [])


def test_another_user_is_refused_by_every_method(db):
    (pay, paid), thread_id = payments(), uuid4().hex
    model = ScriptedModel([lambda p: "好。" if p[-1].type == "tool" else PAY[0]], repeat=True)
    agent = build(
        model, ApprovalMiddleware({"pay": {"remember": True}}), tools=[pay], checkpointer=db.saver
    )
    alice, bob, app = (
        Chat(db.mode, agent, thread_id, wait=db.wait, user=name) for name in ("alice", "bob", None)
    )
    (call,) = alice.send("付款").pending
    arguments = {"send": ["付款"], "resume": [call.approve()]}
    methods = "send pending resume cancel recover rewind delete remembered forget"
    for method in methods.split():
        with pytest.raises(NotAllowedError, match="another user"):
            getattr(bob, method)(*arguments.get(method, ()))
    with pytest.raises(NotAllowedError):
        bob.cancel(force=True)
    assert (alice.pending(), app.pending(), paid) == ([call], [call], [])

    app.resume(call.approve(remember=True))
    with pytest.raises(NotAllowedError):
        bob.send("付款")
    assert (alice.send("付款").pending, paid) == ([], [5, 5])
    alice.delete()
    assert bob.send("付款").pending != []
