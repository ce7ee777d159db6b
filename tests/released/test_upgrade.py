"""The migration of a format 1 ledger's tables."""

import os
import threading

import pytest
import sqlalchemy

from tests.hitl.bank import SIGKILL, processes, use_ledger
from tests.hitl.test_ledger import query
from tests.released.copies import postgres_copy, sqlite_copy

THREAD = "killed_inside_tool.plain"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return sqlite_copy(tmp_path, THREAD).ledger
    return postgres_copy(request.getfixturevalue("scratch_postgres"), THREAD).ledger


def assert_upgraded(url):
    assert query(url, "SELECT version, upgraded_from FROM agentkit_schema") == [(4, 1)]
    assert query(url, "SELECT thread_id, old_format FROM agentkit_threads") == [(THREAD, 1)]
    assert sorted(query(url, "SELECT status FROM agentkit_ledger")) == [("accepted",), ("started",)]


@pytest.mark.slow
def test_workers_can_migrate_together(url):
    barrier = processes.Barrier(4)
    workers = [processes.Process(target=use_ledger, args=(url, n, barrier)) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert_upgraded(url)


def die_after(url, beginning):
    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def die(connection, cursor, statement, *_):
        if statement.strip().startswith(beginning):
            os.kill(os.getpid(), SIGKILL)

    use_ledger(url, 0, threading.Barrier(1))


@pytest.mark.slow
@pytest.mark.parametrize("after", ["CREATE TABLE", "CREATE INDEX", "INSERT", "DROP TABLE"])
def test_a_kill_in_the_migration_leaves_nothing_to_mend(url, after):
    worker = processes.Process(target=die_after, args=(url, after))
    worker.start()
    worker.join(60)
    assert abs(worker.exitcode) == SIGKILL
    use_ledger(url, 0, threading.Barrier(1))
    assert_upgraded(url)
