"""Write data/format2-sqlite.json.gz and data/format2-postgres.json.gz.

Run it only with a checkout of the released commit as `agentkit`, on Linux, with pg_dump on the
path and AGENTKIT_TEST_POSTGRES set: `python -m tests.released.format2.write_threads`.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import agentkit
from tests.released import copies as format1
from tests.released import dumps
from tests.released.cashier import LOCATE
from tests.released.format2.copies import load
from tests.released.format2.office import USER
from tests.released.format2.scenarios import THREADS
from tests.released.format2.threads import Thread, at_time, describe
from tests.released.threads import STATES
from tests.released.write_threads import _announced
from tests.stores import Store, new_postgres_database
from tests.support import build

RELEASE = "863937a"


def check_release():
    """Refuse to write with any code but the release's."""
    root = Path(agentkit.__file__).resolve().parents[1]

    def git(*args):
        return subprocess.check_output(["git", "-C", root, *args], text=True)

    assert git("rev-parse", "HEAD").startswith(RELEASE), agentkit.__file__
    assert not git("status", "--porcelain", "agentkit", "middlewares"), agentkit.__file__
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "agentkit":
            assert Path(module.__file__).resolve().is_relative_to(root), module.__file__


class Writer:
    """Drives one thread, each call on new connections, and notes what the application saw."""

    def __init__(self, store, setup):
        self._store, self.setup = store, setup
        self.notes = {"asked": [], "keys": [], "sent": [], "refused": []}

    @contextmanager
    def open(self, reach=lambda point: None):
        with self._store.open() as connection:
            for name in ("put", "put_writes"):
                write = getattr(connection.saver, name)
                setattr(connection.saver, name, _announced(write, name, reach))
            thread = Thread(connection, self.setup, reach=reach)
            yield thread
            self.notes["keys"] += thread.keys

    def ask(self, text):
        self.send("你好")  # so that there is an earlier turn to lose
        return self.send(text)

    def send(self, text):
        given = {"messages": text, "client_tools": [LOCATE]}
        return self._run(given, lambda chat: chat.send(text, [LOCATE]))

    def answer(self, answer):
        self._run(Command(resume=answer.value), lambda chat: chat.resume(answer))

    def _run(self, graph_input, converse):
        with self.open() as thread:
            if self.setup["way"] == "invoke":
                thread.invoke(graph_input)
            else:
                converse(thread.chat)
            pending = thread.chat.pending()
            self.notes["interrupts"] = [each.id for each in thread.snapshot().interrupts]
        self.notes["asked"] += describe(pending)
        return pending

    def review(self):
        with self.open() as thread:
            (review,) = [each for each in thread.inbox.pending() if each.thread_id == thread.id]
        self.notes["asked"] += describe([review])
        return review

    def decide(self, answer):
        with self.open() as thread:
            thread.inbox.decide(answer)

    def sweep(self, reach=lambda point: None, *, notify_fails=False):
        def notify(event):
            assert event.call.thread_id == self.setup["id"]
            self.notes["refused" if notify_fails else "sent"].append([event.kind, event.id])
            if notify_fails:
                raise ConnectionError

        with self.open(reach) as thread:
            thread.notify = notify
            thread.inbox.sweep()

    def post(self, *texts):
        with self.open() as thread:
            for n, text in enumerate(texts):
                *_, snapshot, end = thread.post({"id": f"m{n}", "role": "user", "content": text})
        self.notes |= {"page": snapshot["messages"], "outcome": end["outcome"]}

    @contextmanager
    def busy(self):
        """Another caller holds the thread, with a run that stores nothing."""
        inside, done = threading.Event(), threading.Event()

        class Stuck(InMemorySaver):
            def get_tuple(self, config):
                inside.set()
                done.wait(60)
                raise TimeoutError

        with self._store.open() as connection, ThreadPoolExecutor(1) as pool:
            pool.submit(connection.chat(build([], checkpointer=Stuck()), self.setup["id"]).recover)
            assert inside.wait(60)
            try:
                yield
            finally:
                done.set()

    def kill(self, at, act):
        context = multiprocessing.get_context("fork")
        last_words = context.SimpleQueue()

        def run():
            def reach(point):
                if point == at:
                    last_words.put(thread.keys)
                    os.kill(os.getpid(), signal.SIGKILL)

            @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
            def after_statement(connection, cursor, statement, *_):
                if statement.startswith("INSERT INTO agentkit_ledger"):
                    reach("accepted")
                if statement == "COMMIT":
                    reach("review closed")

            with self.open(reach) as thread:
                act(thread)

        process = context.Process(target=run)
        process.start()
        process.join(120)
        assert process.exitcode == -signal.SIGKILL, (self.setup, process.exitcode)
        self.notes["keys"] += last_words.get()


def _play_all(store, first_state):
    with store.open() as connection:
        connection.saver.setup()
    threads = {}
    for n, (name, (play, agent, way, user)) in enumerate(THREADS.items(), first_state):
        thread_id = f"{USER}/{name}" if name.startswith("page_") else name
        setup = {"id": thread_id, "agent": agent, "way": way, "user": user, "state": STATES[n % 2]}
        writer = Writer(store, setup)
        play(writer)
        threads[name] = {"setup": setup, "stored_under": [thread_id], **writer.notes}
    return threads


def fill(store, first_state):
    """Play every scenario, and return what the release then showed after a restart."""
    # With no ledger, a process remembers the questions that it asked. A restart forgets them.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        threads = pool.submit(_play_all, store, first_state).result()
    # Late enough for the first retries, and for a delivery that waits for the user.
    read_at = (datetime.now(UTC) + timedelta(minutes=10)).isoformat()
    inboxes = {}
    with at_time(read_at), store.open() as connection:
        for notes in threads.values():
            thread = Thread(connection, notes["setup"])
            notes["shown"], inboxes[notes["setup"]["agent"]] = thread.shown(), thread.listed()
    return {"release": RELEASE, "read_at": read_at, "threads": threads, "inboxes": inboxes}


def _sweep_a_copy(dump, place):
    """The events that the release sends of each thread."""
    events = {notes["setup"]["id"]: [] for notes in dump["threads"].values()}
    with at_time(dump["read_at"]), load(dump, place).open() as connection:
        for notes in dump["threads"].values():
            thread = Thread(connection, notes["setup"])
            thread.notify = lambda e: events[e.call.thread_id].append([e.kind, e.id])
            thread.inbox.sweep()
    return events


def finish(name, dump, places):
    """Note what only the dump, or a sweep of it, shows."""
    threads = dump["threads"]
    tables = dump.get("database", dump.get("ledger"))["tables"]
    (rows,) = [table["rows"] for key, table in tables.items() if key.endswith("agentkit_ledger")]
    (grave,) = {row[0] for row in rows} - {notes["setup"]["id"] for notes in threads.values()}
    threads["page_deleted.summarizes"]["stored_under"].append(grave)
    # An event that was stored has the same id in both copies. One that the sweep made has not.
    first, second = (_sweep_a_copy(dump, place) for place in places)
    for notes in threads.values():
        thread_id = notes["setup"]["id"]
        notes["unsent"] = [event for event in first[thread_id] if event in second[thread_id]]
    check_release()
    dumps.write(f"format2-{name}", dump)


def _migrate(store):
    with store.open() as connection:
        connection.ledger.delete_thread("none")


def write_sqlite(folder):
    old, *copies = places = [folder / name for name in ("old", "first", "second")]
    for place in places:
        place.mkdir()
    paths = {name: folder / f"{name}.db" for name in ("checkpoints", "ledger")}
    dump = fill(Store(str(paths["checkpoints"]), f"sqlite:///{paths['ledger']}"), 0)
    dump |= {name: dumps.dump_sqlite(path) for name, path in paths.items()}
    _migrate(format1.sqlite_copy(old, "none"))
    dump["migrated_schema"] = dumps.dump_sqlite(old / "ledger.db")["schema"]
    finish("sqlite", dump, copies)


def write_postgres(url):
    dump = fill(Store(url, url), 1)
    dump["database"] = dumps.dump_postgres(url)
    _migrate(format1.postgres_copy(url, "none"))
    dump["migrated_schema"] = dumps.dump_postgres(url)["schema"]
    finish("postgres", dump, [url, url])


def main():
    check_release()
    print("Writing with", agentkit.__file__)
    with TemporaryDirectory() as folder:
        write_sqlite(Path(folder))
    with new_postgres_database() as url:
        write_postgres(url)


if __name__ == "__main__":
    main()
