"""A paying agent whose effects outlive its process, and ways to kill that process."""

import itertools
import multiprocessing
import os
import signal
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

import sqlalchemy
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from agentkit import AgentKitError, Ledger, ThreadBusyError
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    AuditState,
    ClientToolMiddleware,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.stores import Store
from tests.support import LOCATE, build, get_weather

# A fork server imports LangChain once, so that hundreds of processes stay quick.
if "forkserver" in multiprocessing.get_all_start_methods():
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "jsonschema", "agentkit._ledger.opening"])
else:
    processes = multiprocessing.get_context("spawn")

SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)


class Workflow(AuditState):
    client_tools: list


def in_workflow(agent, saver):
    graph = StateGraph(Workflow).add_node("agent", agent).add_edge(START, "agent")
    graph.add_node("sign_off", lambda _: {"messages": [("ai", "流程结束")]})
    return graph.add_edge("agent", "sign_off").compile(checkpointer=saver)


@dataclass(frozen=True)
class Bank:
    store: Store
    mode: str
    folder: Path
    thread_id: str
    rule: dict = field(default_factory=dict)
    nested: bool = False
    forks: bool = False
    plain: bool = False
    """Call the graph itself, with the ledger that is found beside its checkpointer."""

    def on_new_thread(self):
        return replace(self, thread_id=uuid4().hex)

    @property
    def paid(self):
        path = self.folder / self.thread_id
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    @contextmanager
    def open(self, reach=lambda point: None):
        """A conversation on new connections. `reach` is told of each point that it passes."""

        @tool
        def pay(amount: int) -> str:
            """Pay."""
            if self.forks and not os.fork():
                _linger(until=self.folder / "stop")
            reach("before paying")
            with (self.folder / self.thread_id).open("a") as book:
                print(amount, file=book)
            reach("after paying")
            return f"已付{amount}"

        def reply(prompt):
            reach("model")
            if prompt[-1].text != "付款":
                return "好。"
            return [
                tool_call("get_weather", city="北京"),
                tool_call("pay", amount=5),
                tool_call("locate"),
            ]

        approval = ApprovalMiddleware({"pay": self.rule})
        pack = AuditMiddleware(), approval, _OnApproval(reach), ClientToolMiddleware()
        with self.store.open(self.mode) as connection:
            saver = connection.saver
            for name in ("aput", "aput_writes") if connection.wait else ("put", "put_writes"):
                setattr(saver, name, _announced(getattr(saver, name), name.lstrip("a"), reach))
            model = ScriptedModel([reply], repeat=True)
            agent = build(
                model, *pack, tools=[get_weather, pay], checkpointer=None if self.nested else saver
            )
            agent = in_workflow(agent, saver) if self.nested else agent
            yield (connection.plain if self.plain else connection.chat)(agent, self.thread_id)

    def call(self, method, *args, **options):
        with self.open() as chat:
            return getattr(chat, method)(*args, **options)

    def pause(self):
        """The approval and the client call of a new pause."""
        return self.call("send", "付款", [LOCATE]).pending

    def killed(self, at, method, *args):
        """Make the call in a process that dies at a named or numbered point, if it gets there."""
        process = processes.Process(target=_die_during, args=(self, at, method, args))
        process.start()
        process.join(120)
        assert process.exitcode in (0, -SIGKILL, SIGKILL)
        return process.exitcode != 0


class _OnApproval(AgentMiddleware):
    def __init__(self, reach):
        self.reach = reach

    def wrap_tool_call(self, request, handler):
        if request.tool_call["name"] == "pay":
            self.reach("approved")
        return handler(request)

    async def awrap_tool_call(self, request, handler):
        return await self.wrap_tool_call(request, handler)


def _linger(until):
    for _ in range(1_200):
        if not until.exists():
            time.sleep(0.05)
    os._exit(0)


def _announced(write, name, reach):
    def announced(*args):
        reach(f"before {name}")
        result = write(*args)
        reach(f"after {name}")
        return result

    async def announced_async(*args):
        reach(f"before {name}")
        result = await write(*args)
        reach(f"after {name}")
        return result

    return announced_async if write.__name__.startswith("a") else announced


def _die_during(bank, at, method, args):
    counter, writes, written, in_transaction = itertools.count(), itertools.count(1), [], [False]

    def reach(point):
        if at in (point, next(counter)):
            os.kill(os.getpid(), SIGKILL)

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def after_ledger_write(connection, cursor, statement, *_):
        if "pg_advisory_xact_lock(" in statement:  # a worker's sign of life, on its own connection
            return
        # Taking the lock changes nothing, and a transaction's writes count at its end.
        verb, is_open = statement.split()[0], in_transaction[0]
        in_transaction[0] = verb == "BEGIN" or (is_open and verb != "COMMIT")
        if verb in ("INSERT", "UPDATE") and "INTO agentkit_threads" not in statement:
            written.append(statement)
        if written and not in_transaction[0]:
            written.clear()
            reach(f"after ledger write {next(writes)}")

    with bank.open(reach) as chat:
        getattr(chat, method)(*args)


def freeze_during(bank, answer, frozen):
    def reach(point):
        if point == "approved":
            frozen.set()
            signal.raise_signal(signal.SIGSTOP)

    with bank.open(reach) as chat, suppress(ThreadBusyError):
        chat.resume(answer)


def race(bank, answer, barrier, outcomes):
    with bank.open() as chat:
        chat.pending()
        barrier.wait(60)
        try:
            chat.resume(answer)
            outcomes.put(answer.value["type"])
        except AgentKitError as error:
            outcomes.put(type(error).__name__)


def use_ledger(url, thread_id, barrier):
    with closing(Ledger(url)) as ledger:
        barrier.wait(60)
        ledger.delete_thread(thread_id)
