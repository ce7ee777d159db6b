"""A page of `list_threads` at a million threads, against one at a thousand.

python benchmarks/threads_scale.py [postgresql://user@127.0.0.1/postgres] [--rows 1000000]
"""

import argparse
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from statistics import median
from tempfile import TemporaryDirectory

import sqlalchemy
from databases import new_database
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Ledger, create_agent, list_threads
from agentkit.testing import ScriptedModel

FEW, PAGE, REPEATS = 1_000, 50, 101
START = datetime(2020, 1, 1, tzinfo=UTC)
AGENT = create_agent(ScriptedModel([]), checkpointer=InMemorySaver(), name="shop")
QUERIES = {
    "All": {},
    "A tenant's": {"tenant": "t1"},
    "A user's": {"tenant": "t1", "user": "u1"},
    "A user's, with no tenant": {"user": "u0"},
    "Idle": {"idle_since": START + timedelta(seconds=FEW // 2)},
    "A tenant's idle": {"tenant": "t1", "idle_since": START + timedelta(seconds=FEW // 2)},
}
# The oldest thousand have a few owners, and the rest many. So a query must get past the rest.
_FILL = """
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows})
    INSERT INTO agentkit_threads (thread_id, agent, tenant, owner, updated_at)
    SELECT 'thread' || n, 'shop',
        CASE WHEN n > 1000 THEN 'x' || (n % 100) WHEN n % 4 > 0 THEN 't' || (n % 4) END,
        CASE WHEN n > 1000 THEN 'x' || (n % 9999) ELSE 'u' || (n % 3) END, {time} FROM numbers"""
_TIME = {
    "sqlite": "strftime('%Y-%m-%dT%H:%M:%S.000000+00:00', '2020-01-01', n || ' seconds')",
    "postgresql": "to_char(timestamp '2020-01-01' + n * interval '1 second', "
    """'YYYY-MM-DD"T"HH24:MI:SS".000000+00:00"')""",
}


@contextmanager
def ledger_with(rows, server):
    with new_database(server) if server else TemporaryDirectory() as place:
        ledger = Ledger(url := place if server else f"sqlite:///{place}/ledger.db")
        list_threads(AGENT, ledger=ledger)  # which makes the tables
        engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        with engine.begin() as db:
            db.connection.execute(_FILL.format(rows=rows, time=_TIME[db.dialect.name]))
            if server:  # as autovacuum would
                db.exec_driver_sql("ANALYZE")
        yield ledger
        engine.dispose()
        ledger.close()


def milliseconds(ledger, query):
    started = time.perf_counter()
    if len(list_threads(AGENT, ledger=ledger, limit=PAGE, **query)) != PAGE:
        raise SystemExit(f"{query} did not find a whole page.")
    return 1000 * (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with ExitStack() as stack:
        ledgers = [stack.enter_context(ledger_with(n, options.server)) for n in (FEW, options.rows)]
        for name, query in QUERIES.items():
            turns = [[milliseconds(each, query) for each in ledgers] for _ in range(REPEATS)]
            few, many = map(median, zip(*turns, strict=True))
            print(f"{name:<26}{many / few:5.2f}x  {many:.2f} ms against {few:.2f}")


if __name__ == "__main__":
    main()
