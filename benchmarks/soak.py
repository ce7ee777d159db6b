"""Double clicks and random kills on PostgreSQL.

python benchmarks/soak.py postgresql://user@127.0.0.1/postgres [--threads 1000] [--only PART]

The part `pauses` sets agentkit beside stock LangChain. The part `refunds` takes two-seat refunds
through an Inbox, with only sweep() to recover.

The user must be allowed to create databases; each run makes one and drops it.
"""

import argparse
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import langchain.agents
import psycopg
from databases import new_database
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command
from refunds import judge, run, shop

from agentkit import Conversation, StaleAnswerError, ThreadBusyError, create_agent
from agentkit.hitl import Answer
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call

WORKERS = 4
MEAN_SECONDS_BETWEEN_KILLS = 0.3
SECONDS_A_THREAD_AT_MOST = 0.6
CLICKS = {("approve", "approve"): 7, ("approve", "reject"): 2, ("reject", "reject"): 1}
NEXT_CLICK = """
    DELETE FROM clicks WHERE n = (SELECT n FROM clicks ORDER BY n FOR UPDATE SKIP LOCKED LIMIT 1)
    RETURNING thread, question, decision
"""


class Stock:
    def __init__(self, saver: PostgresSaver, pay: Any) -> None:
        approval = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
        self.agent = langchain.agents.create_agent(
            model(), [pay], middleware=[approval], checkpointer=saver
        )

    def ask(self, thread: str) -> str:
        return str(self._run(thread, {"messages": "付款"})["__interrupt__"][0].id)

    def answer(self, thread: str, question: str, decision: str) -> None:
        self._run(thread, Command(resume={question: {"type": decision}}))

    def finish(self, thread: str, decision: str) -> dict[str, Any]:
        state = self._run(thread, None)
        for pause in state.get("__interrupt__", ()):
            self.answer(thread, pause.id, decision)
            state = self._run(thread, None)
        return state

    def _run(self, thread: str, given: Any) -> dict[str, Any]:
        config: Any = {"configurable": {"thread_id": thread}}
        return self.agent.invoke(given, config, durability="sync")


class Agentkit:
    def __init__(self, saver: PostgresSaver, pay: Any) -> None:
        pack = [AuditMiddleware(), ApprovalMiddleware("pay")]
        agent = create_agent(model(), [pay], middleware=pack, checkpointer=saver)
        self.chat = lambda thread: Conversation(agent, thread)

    def ask(self, thread: str) -> str:
        return self.chat(thread).send("付款").pending[0].id

    def answer(self, thread: str, question: str, decision: str) -> None:
        with suppress(StaleAnswerError, ThreadBusyError):
            self.chat(thread).resume(Answer(question, "approval", {"type": decision}))

    def finish(self, thread: str, decision: str) -> dict[str, Any]:
        turn = self.chat(thread).recover()
        for call in turn.pending:
            self.answer(thread, call.id, decision)
            turn = self.chat(thread).recover()
        return turn.state


Library = type[Stock] | type[Agentkit]


def model() -> ScriptedModel:
    return ScriptedModel([tool_call("pay"), "好。"])


@contextmanager
def connect(library: Library, url: str) -> Iterator[tuple[Stock | Agentkit, Any]]:
    @tool
    def pay(runtime: ToolRuntime) -> str:
        """Pay."""
        time.sleep(0.005)
        db.execute(
            "INSERT INTO payments VALUES (%s)", [runtime.config["configurable"]["thread_id"]]
        )
        time.sleep(0.005)
        return "paid"

    with (
        psycopg.connect(url, autocommit=True) as db,
        PostgresSaver.from_conn_string(url) as saver,
    ):
        yield library(saver, pay), db


def work(library: Library, url: str) -> None:
    with connect(library, url) as (app, db):
        while click := db.execute(NEXT_CLICK).fetchone():
            app.answer(*click)


def click_and_kill(library: Library, url: str, seconds: float, dice: random.Random) -> int:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(run.PRELOADED)

    def start() -> Any:
        worker = processes.Process(target=work, args=(library, url), daemon=True)
        worker.start()
        return worker

    workers, kills, deadline = [start() for _ in range(WORKERS)], 0, time.monotonic() + seconds
    while any(worker.is_alive() for worker in workers):
        if time.monotonic() > deadline:
            raise SystemExit("The workers did not finish in time.")
        time.sleep(dice.uniform(0, 2 * MEAN_SECONDS_BETWEEN_KILLS))
        if workers[victim := dice.randrange(WORKERS)].is_alive():
            workers[victim].kill()
            workers[victim], kills = start(), kills + 1
    if any(worker.exitcode for worker in workers):
        raise SystemExit("A worker failed; see above.")
    return kills


def soak(library: Library, url: str, threads: int) -> Counter[str]:
    dice = random.Random(1)
    plans = dice.choices(list(CLICKS), list(CLICKS.values()), k=threads)
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
    with connect(library, url) as (app, db):
        db.execute("CREATE TABLE payments (thread text)")
        db.execute("CREATE TABLE clicks (n serial, thread text, question text, decision text)")
        for thread, plan in enumerate(plans):
            question = app.ask(str(thread))
            for decision in plan:
                row = (thread, question, decision)
                db.execute("INSERT INTO clicks VALUES (DEFAULT, %s, %s, %s)", row)
        seconds = 60 + threads * SECONDS_A_THREAD_AT_MOST
        counts = Counter(kills=click_and_kill(library, url, seconds, dice))
        # As an application would: recover each thread, and ask again if no click got through.
        states = [app.finish(str(thread), plan[0]) for thread, plan in enumerate(plans)]
        payments = Counter(int(thread) for (thread,) in db.execute("SELECT thread FROM payments"))
    for thread, (plan, state) in enumerate(zip(plans, states, strict=True)):
        paid = payments[thread]
        said = " ".join(message.text for message in state["messages"] if message.type == "tool")
        rejected, unknown = "rejected" in said, "unknown" in said
        counts["duplicated"] += paid > 1
        counts["unapproved"] += bool(paid) and (rejected or "approve" not in plan)
        counts["lost"] += not (unknown or (rejected and "reject" in plan) or (paid and said))
        counts["reported unknown"] += unknown
        counts["of those, unpaid"] += unknown and not paid
    return counts


def pauses(server: str, threads: int) -> bool:
    counts = {}
    for library in (Stock, Agentkit):
        with new_database(server) as url:
            counts[library] = soak(library, url, threads)
    print(f"| Of {threads:,} threads | Stock LangChain | agentkit |\n|---|---|---|")
    for row in counts[Agentkit]:
        print(f"| {row} | {counts[Stock][row]} | {counts[Agentkit][row]} |")
    return any(counts[Agentkit][row] for row in ("duplicated", "unapproved", "lost"))


def refunds(server: str, threads: int, without: str | None) -> bool:
    with new_database(server) as url:
        counts = run.soak(url, threads, without)
    print(f"\n| Of {threads:,} refunds | agentkit |\n|---|---|")
    for row, count in counts.items():
        print(f"| {row} | {count:,} |")
    return any(counts[row] for row in judge.FAULTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("--threads", type=int, default=1000)
    parser.add_argument("--only", choices=["pauses", "refunds"])
    parser.add_argument(
        "--without", choices=shop.SAFEGUARDS, help="drop a safeguard, to see the refunds fail"
    )
    options = parser.parse_args()
    failed = options.only != "refunds" and pauses(options.server, options.threads)
    failed |= options.only != "pauses" and refunds(options.server, options.threads, options.without)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
