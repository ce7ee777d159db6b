"""How an Inbox's queries grow with its closed reviews, on PostgreSQL or, with no URL, SQLite.

python benchmarks/inbox_scale.py [postgresql://user@127.0.0.1/postgres] [--rows 1000000] [--plans]

The user must be allowed to create databases. Each 100,000 rows take about 0.7 GB while it runs.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import sqlalchemy as sql
from databases import new_database
from langchain.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from agentkit import Conversation, Inbox, create_agent
from agentkit.hitl import Review
from agentkit.middlewares import ApprovalMiddleware
from agentkit.testing import ScriptedModel, tool_call

FEW, OPEN, PAGE, REPEATS, MOST_GROWTH = 10_000, 150, 100, 31, 2
# The oldest copies get other names. Each is as long as the one that it replaces: see copy_review.
CLERK, EARLY_CLERK, MANAGER, EARLY_MANAGER = "li.jing", "zhao.yu", "wang.wei", "chen.lei"
RENAMED = [("refund", "credit", 200), (CLERK, EARLY_CLERK, 200), (MANAGER, EARLY_MANAGER, 5_000)]
ROLES = {CLERK: ["staff"], MANAGER: ["manager"]}
LAST_WEEK = datetime.now(UTC) - timedelta(days=7)
QUERIES: dict[str, Callable[[Inbox], Any]] = {
    "pending()": Inbox.pending,
    "pending(by)": lambda inbox: inbox.pending(CLERK),
    "idle sweep()": Inbox.sweep,
    "unknown()": Inbox.unknown,
    "history()": Inbox.history,
    "history(by), who decided most": lambda inbox: inbox.history(CLERK),
    "history(by), who decided the oldest 200": lambda inbox: inbox.history(EARLY_CLERK),
    "history(by), who decided the oldest 5,000": lambda inbox: inbox.history(EARLY_MANAGER),
    "history(name), of the oldest 200": lambda inbox: inbox.history(name="credit"),
    "history(by, name, since)": lambda inbox: inbox.history(CLERK, "refund", LAST_WEEK),
}


@tool
def refund(yuan: int) -> str:
    """Refund."""
    return "已退款"


@contextmanager
def inbox_with(rows: int, server: str | None) -> Iterator[Inbox]:
    with ExitStack() as stack:
        if server:
            url = stack.enter_context(new_database(server))
            saver: Any = stack.enter_context(PostgresSaver.from_conn_string(url))
        else:
            file = f"{stack.enter_context(TemporaryDirectory())}/threads.db"
            url = f"sqlite:///{file}"
            saver = stack.enter_context(SqliteSaver.from_conn_string(file))
        saver.setup()
        agent = create_agent(
            ScriptedModel([tool_call("refund", yuan=9000), "好。"]),
            [refund],
            middleware=[ApprovalMiddleware({"refund": {"reviewers": ["staff", "manager"]}})],
            checkpointer=saver,
        )
        inbox = Inbox(agent, roles=ROLES.get, notify=lambda event: None)
        for _ in range(OPEN + 1):
            Conversation(agent, uuid4().hex, user="zhang").send("退款")
        (first,) = inbox.pending(limit=1)
        for name in ROLES:
            inbox.decide(first.approve(by=name))
        inbox.sweep()
        (closed,) = inbox.history()
        engine = sql.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        stack.callback(engine.dispose)
        with engine.begin() as db:
            copy_review(db, closed, rows - 1)
            if server:  # as autovacuum would. Nothing does so for SQLite.
                db.exec_driver_sql("ANALYZE")
        yield inbox


def copy_review(db: sql.Connection, review: Review, copies: int) -> None:
    """One for each minute of the past, in every table of the ledger. Real runs would take a day.

    A call's record is serialized, and must agree with the columns beside it. So each text is
    replaced wherever it occurs, by one of the same length, which leaves the record readable.
    """
    is_sqlite = db.dialect.name == "sqlite"
    minutes = sorted({f"{time:%Y-%m-%dT%H:%M}" for time in (review.asked_at, review.closed_at)})
    if is_sqlite:
        db.exec_driver_sql("PRAGMA cache_size = -500000")
        minute = f"strftime('%Y-%m-%dT%H:%M', '{minutes[0]}', -n || ' minutes')"
        unique = "lower(hex(randomblob(16)))"
    else:
        ago = f"timestamp '{minutes[0]}' - n * interval '1 minute'"
        minute, unique = f"""to_char({ago}, 'YYYY-MM-DD"T"HH24:MI')""", "md5(random()::text)"
    db.exec_driver_sql(f"""
        CREATE TEMPORARY TABLE copies AS WITH RECURSIVE
        numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
        SELECT n, {unique} AS new_thread, {unique} AS new_id, {minute} AS new_minute FROM numbers
    """)
    replacements = {review.thread_id: "new_thread", review.id: "new_id"}
    replacements |= dict.fromkeys(minutes, "new_minute")
    for old, new, oldest in RENAMED:
        replacements[old] = f"CASE WHEN n > {copies - oldest} THEN '{new}' ELSE '{old}' END"

    def copied(column: Any) -> str:
        value, is_binary = f'"{column["name"]}"', column["name"] == "value"
        if not (is_binary or isinstance(column["type"], sql.Text)):
            return value
        if is_binary and not is_sqlite:
            value = f"encode({value}, 'escape')"
        for old, new in replacements.items():
            value = f"replace({value}, '{old}', {new})"
        if is_binary:
            return f"CAST({value} AS BLOB)" if is_sqlite else f"decode({value}, 'escape')"
        return value

    inspector = sql.inspect(db)
    for table in inspector.get_table_names():
        columns = inspector.get_columns(table)
        if table.startswith("agentkit_") and any(each["name"] == "thread_id" for each in columns):
            db.exec_driver_sql(f"""
                INSERT INTO {table} SELECT {", ".join(map(copied, columns))}
                FROM {table}, copies WHERE thread_id = '{review.thread_id}'
            """)


def milliseconds(query: Callable[[Inbox], object], inboxes: list[Inbox]) -> list[float]:
    """The inboxes take turns, so that other load on the machine slows them alike."""

    def once(inbox: Inbox) -> float:
        started = time.perf_counter()
        query(inbox)
        return (time.perf_counter() - started) * 1000

    turns = [list(map(once, inboxes)) for _ in range(REPEATS)]
    return list(map(median, zip(*turns, strict=True)))


def plans(query: Callable[[], object]) -> Iterator[str]:
    sent = []

    def note(connection: Any, cursor: Any, statement: str, parameters: Any, *_: Any) -> None:
        if "FROM agentkit_" in statement:
            sent.append((connection.engine, statement, parameters))

    sql.event.listen(sql.Engine, "before_cursor_execute", note)
    query()
    sql.event.remove(sql.Engine, "before_cursor_execute", note)
    for engine, statement, parameters in sent:
        explain = "EXPLAIN QUERY PLAN" if engine.dialect.name == "sqlite" else "EXPLAIN (COSTS OFF)"
        with engine.connect() as db:  # the ledger's own, which has the functions that it calls
            yield from (row[-1] for row in db.exec_driver_sql(f"{explain} {statement}", parameters))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--plans", action="store_true", help="show each query's plan")
    options = parser.parse_args()
    if options.rows < FEW:
        parser.error(f"give {FEW} rows or more")
    failed, server = False, options.server
    with inbox_with(FEW, server) as few, inbox_with(options.rows, server) as many:
        database = "PostgreSQL" if server else "SQLite"
        print(f"\n| {database}, median ms | {FEW:,} | {options.rows:,} | Ratio |")
        print("|---|---|---|---|")
        for name, query in QUERIES.items():
            if "history" in name and any(len(query(each)) != PAGE for each in (few, many)):
                raise SystemExit(f"{name} did not find a whole page of the copied reviews.")
            small, large = milliseconds(query, [few, many])
            print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f} |", flush=True)
            failed |= large > MOST_GROWTH * small
        for name, query in QUERIES.items() if options.plans else ():
            print(name, *plans(partial(query, many)), sep="\n    ")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
