"""One caller's use of one thread's rows: its lock, its calls and its receipts."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from langgraph.types import Interrupt

from agentkit._errors import AgentKitError, NotAllowedError, StaleAnswerError, ThreadBusyError
from agentkit._ledger import sql
from agentkit._ledger.record import CallRecord, Question, digest, person, timestamp
from agentkit._refusals import is_an_outage
from agentkit._steps import Steps, blocking, either
from agentkit._text import say
from agentkit._upstream import identity_of

if TYPE_CHECKING:
    from agentkit._ledger.database import Database, Worker

Change: TypeAlias = Callable[[CallRecord], object]

# A holder goes this long on one look at the ledger. Whoever displaces it waits that out.
TRUSTED_SECONDS = 0.1
# Half a second in all: enough for a closed stream or a killed process to let go.
_LOCK_WAITS = (0.01, 0.04, 0.1, 0.15, 0.2)
_BATCH = 5_000  # both databases limit a statement's parameters

_found: WeakKeyDictionary[Any, "Database"] = WeakKeyDictionary()


def database_of(ledger: Any, saver: Any) -> "Database":
    """That of a `Ledger`, or with none the one beside the checkpointer. It may block."""
    if ledger:
        return ledger._database  # type: ignore[no-any-return]
    if (key := identity_of(saver)) not in _found:
        from agentkit._ledger.opening import database_beside  # SQLAlchemy is slow to import

        _found.setdefault(key, database_beside(saver))
    return _found[key]


def load_record(row: Any, saver: Any) -> CallRecord:
    stored = saver.serde.loads_typed((row.encoding, row.value))
    questions = [Question(**each) for each in stored.pop("questions")]
    return CallRecord(**stored | {"tenant": row.tenant}, questions=questions)


class Caller(NamedTuple):
    """With neither a user nor a tenant, it is the application itself."""

    user: str | None = None
    tenant: str | None = None
    language: str | None = None
    has_context: bool = False


@dataclass
class ThreadRow:
    """What the holder of a thread may change in its row. It is stored as the lock is released."""

    locks: int = 0
    """How often it has been locked. Checkpoints note this too, which shows a restored ledger."""
    due_at: str | None = None
    """Set while a run is unfinished: when a sweep is to try it again."""
    tries: int = 0
    intent: str | None = None
    """`cancel`, `rewind` or `delete`, from before its first step until after its last."""
    intent_target: str | None = None
    updated_at: str = ""
    is_waiting: bool = False


class ThreadStore:
    """Values are written with the checkpointer's serializer, so that its encryption applies.

    Its methods may block, and may be called from any thread.
    """

    def __init__(
        self, ledger: Any, saver: Any, thread_id: str, agent: str = "", caller: Caller | None = None
    ) -> None:
        self.ledger, self.saver, self.thread_id = ledger, saver, thread_id
        self.agent = agent
        self.user, self.tenant, self.language, self.has_context = caller or Caller()
        """The caller's, until the row has been read. Then they are the thread's."""
        self.row = ThreadRow()
        self.records: dict[str, CallRecord] = {}
        """Those that have been read or written, by key."""
        self.is_free = True
        """Whether nobody held the thread when it was last read."""
        self.is_erased = not agent
        """Whether its row goes with the lock. With no agent, it is there only to be a lock."""
        self.skips_unreadable = False
        """For a thread that is to be erased, whatever cannot be read of it."""
        self._worker: Worker | None = None
        self._token, self._confirmed_at, self._locked_at = 0, 0.0, 0.0
        self._is_released = False
        self._guard = threading.Lock()  # a cancelled task releases while another thread acquires

    @property
    def database(self) -> "Database":
        return database_of(self.ledger, self.saver)

    def ledger_id(self) -> str | None:
        return None if self.database.is_stand_in else self.database.set_up()

    def lock_named(self, *name: str) -> "ThreadStore":
        """A lock on something that is not a thread."""
        return ThreadStore(self.ledger, self.saver, digest(*name))

    # The lock

    def acquire(self, what: str = "", *, force: bool = False) -> Steps[None]:
        for seconds in _LOCK_WAITS:
            if (yield blocking(self.try_lock)):
                return
            yield either(time.sleep, asyncio.sleep, seconds)
        if not (yield blocking(self.try_lock, force=force)):
            what = what or say("error.thread", self.language, id=self.thread_id)
            raise ThreadBusyError(say("error.busy", self.language, what=what))

    def try_lock(self, *, force: bool = False) -> bool:
        """Also reads the row and the live records. Always false after `release`."""
        with self._guard:
            # The first try may find an old thread, or that the database has dropped our worker.
            return not self._is_released and (self._take(force) or self._take(force, last=True))

    def _take(self, force: bool, *, last: bool = False) -> bool:
        worker, token, started = self.database.join(), secrets.randbits(62) + 1, time.monotonic()
        given = {name: getattr(self, name) for name in ("agent", *Caller._fields)}
        given |= {"worker": worker.number, "force": force, "token": token, "now": timestamp()}
        is_taken = True  # until the database says otherwise
        try:
            is_taken = bool(self._write(sql.LOCK, given))
            rows = self._rows()
            if rows and (row := rows[0]).token == token and not row.is_free:
                self._worker, self._token = worker, token
            elif last and is_taken and self.is_free:
                raise AgentKitError(
                    f"The ledger at {self.database.label} does not keep a transaction's lock, so "
                    "no thread was run. Connect to PostgreSQL directly, or through PgBouncer."
                )
            else:
                return False
        finally:
            if self._worker is None:
                worker.is_retired |= is_taken  # a lock counts for nothing once its worker has ended
                self.database.leave(worker)
        self._confirmed_at, self._locked_at = started, time.monotonic()
        self.row = ThreadRow(**{each.name: getattr(row, each.name) for each in fields(ThreadRow)})
        self.row.is_waiting = bool(row.is_waiting)
        # A new row stays only if its holder finds a thread, or makes one.
        self.is_erased |= row.locks == 1 and row.updated_at == given["now"]
        if self.tenant and not row.tenant:
            with self.database.transaction():
                for statement in sql.GIVE_TO_TENANT:
                    self._write(statement, {"tenant": self.tenant})
        if row.previous_worker:
            time.sleep(1.5 * TRUSTED_SECONDS)
            self.row.due_at = row.due_at if row.tries else timestamp()
            rows = self._rows()
        self._load(rows)  # last, so that the lock is known to be held if a record cannot be read
        return True

    def release(self) -> None:
        with self._guard:
            worker, self._worker, self._is_released = self._worker, None, True
            if worker is None:
                return
            try:
                self._write(sql.DELETE_THREAD if self.is_erased else sql.UNLOCK, vars(self.row))
            except AgentKitError:
                worker.is_retired = True
            finally:
                self.database.leave(worker)

    @property
    def is_held(self) -> bool:
        return self._worker is not None

    @property
    def is_surely_locked(self) -> bool:
        """Another thread's look will do, and spares an async run the hop to a thread."""
        if self._worker is None:
            return False
        looked_at, tokens = self._worker.seen
        seen_at = max(self._confirmed_at, looked_at if self._token in tokens else 0)
        return time.monotonic() - seen_at < TRUSTED_SECONDS

    def confirm_lock(self, asked_at: float | None = None) -> None:
        """Raise if the lock was lost by `asked_at` on the monotonic clock, or else by now."""
        if self.is_surely_locked:
            return
        if worker := self._worker:
            since = (asked_at or time.monotonic()) - TRUSTED_SECONDS
            self.database.look(worker, max(self._locked_at, since))
        if worker is None or self._token not in worker.seen[1]:
            raise _lost_lock()

    def confirming_lock(self) -> Steps[None]:
        if not self.is_surely_locked:
            yield blocking(self.confirm_lock, time.monotonic())

    def save_row(self) -> None:
        if not self._write(sql.SAVE_THREAD, vars(self.row)):
            raise _lost_lock()

    # Calls

    def read(self, statement: str = sql.READ_LIVE, keys: Collection[str] = ()) -> Any:
        """Add some of the thread's records to `records`. Returns its row, if it has one."""
        self._load(rows := self._rows(statement, keys))
        return rows[0] if rows else None

    def _rows(self, statement: str = sql.READ_LIVE, keys: Collection[str] = ()) -> Sequence[Any]:
        """Refuses a caller whose thread it is not."""
        rows = self.database.read(statement, thread_id=self.thread_id, keys=list(keys))
        if not rows:
            return rows
        if (row := rows[0]).old_format:
            from agentkit._ledger.migration import upgrade_thread

            upgrade_thread(self, row.old_format)
            return self._rows(statement, keys)
        if row.owner and self.user not in (None, row.owner):
            raise NotAllowedError(say("error.other_user", self.language, id=self.thread_id))
        # Only its own user can bring a thread that has no tenant into one.
        is_claimed = row.tenant or (row.owner and not self.user)
        if is_claimed and (self.user or self.tenant) and self.tenant != row.tenant:
            raise NotAllowedError(say("error.other_tenant", self.language, id=self.thread_id))
        self.user, self.is_free = row.owner or self.user, bool(row.is_free)
        self.tenant, self.language = row.tenant or self.tenant, self.language or row.language
        self.has_context |= bool(row.has_context)
        if not self._worker:
            self.row.intent, self.row.intent_target = row.intent, row.intent_target
        return rows

    def _load(self, rows: Sequence[Any]) -> None:
        for row in (each for each in rows if each.version and self.saver):
            with self.decoding():
                record = load_record(row, self.saver)
                if record.version >= self.records.get(record.key, record).version:
                    self.records[record.key] = record

    @contextmanager
    def decoding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.skips_unreadable or is_an_outage(error):
                raise

    def matching(self, is_wanted: Callable[[CallRecord], object]) -> list[CallRecord]:
        return [record for record in list(self.records.values()) if is_wanted(record)]

    def new_record(self, key: str, **details: Any) -> CallRecord:
        return CallRecord(thread_id=self.thread_id, key=key, **{"place": key, **details})

    def find_question(self, interrupt: Interrupt) -> tuple[CallRecord, Question]:
        """The question that a checkpoint shows. One that is not on record gets a blank record."""
        shown = Question.shown_by(interrupt)
        while holders := self.matching(lambda record: record.question(shown.id)):
            record = min(holders, key=lambda each: each.key == shown.id)  # a call's own goes first
            question = next(each for each in record.questions if each.id == shown.id)
            if question.kind == "unread":  # an older format stored only the answer
                shown.accept(question.answer, datetime.fromisoformat(question.asked_at))
                record.questions = [shown]
            elif question.subject == shown.subject:
                question.schema = question.schema or shown.schema  # format 2 kept neither
                question.interrupt_id = question.interrupt_id or shown.interrupt_id
                return record, question
            else:
                shown.id = shown.other_id
        key, name = shown.asked.get("attempt_key", shown.id), shown.asked.get("name", "")
        record = self.records.setdefault(key, self.new_record(key, name=name))
        record.ask(shown)
        return record, shown

    def change(self, record: CallRecord, change: Change, *, fenced: bool = True) -> CallRecord:
        """Apply `change` to a record and store it, anew if someone else got there first."""
        while True:
            change(changed := deepcopy(record))
            if (changed == record and record.version) or self.save(changed, record, fenced=fenced):
                return changed
            self.read(sql.READ_KEYS, [record.key])
            stored = self.records.get(record.key, record)
            if stored.version == record.version:
                if fenced and self._token:
                    raise _lost_lock()
                raise StaleAnswerError(f"The call to {record.name!r} was deleted with its thread.")
            record = stored

    def change_all(self, changes: Sequence[tuple[CallRecord, Change]]) -> None:
        """Stores all or none."""
        before = dict(self.records)
        try:
            with self.database.transaction() if len(changes) > 1 else nullcontext():
                for record, change in changes:
                    self.change(record, change)
        except BaseException:
            self.records = before
            raise

    def save(self, record: CallRecord, before: CallRecord | None, *, fenced: bool = True) -> bool:
        """Store the next version of a record, unless someone else has."""
        record.version += 1
        record.agent, record.user = record.agent or self.agent, record.user or self.user
        stored = vars(record) | {"questions": [vars(each) for each in record.questions]}
        del stored["tenant"]
        encoding, value = self.saver.serde.dumps_typed(stored)
        columns = _columns_of(record) | {"encoding": encoding, "value": value}
        if entries := _history_of(record, before):
            self._write(sql.ADD_HISTORY, *(columns | entry for entry in entries))
        statement = sql.ADD_CALL if record.version == 1 else sql.CHANGE_CALL
        if is_saved := bool(self._write(statement, columns if fenced else columns | {"token": 0})):
            self.records[record.key] = record
        return is_saved

    def add_row(self) -> None:
        """For a plain run, which takes no lock. An earlier row knows the agent's name better."""
        self._write(sql.ADD_THREAD, {"agent": self.agent, "now": timestamp()})
        self.agent = self.read().agent or self.agent

    def erase(self) -> None:
        """Only hashes of the thread's message ids stay, so that no tab can replay them."""
        with self.database.transaction():
            self.save_row()
            for statement in (sql.SEAL_RECEIPTS, *sql.ERASE):
                self._write(statement, {"thread_hash": self._hash("")})
            for record in filter(None, [each.last_word() for each in self.matching(bool)]):
                self.save(record, record)
        self.records, self.row, self.is_erased = {}, ThreadRow(updated_at=timestamp()), True

    # What the route remembers for longer than a summarized history does

    def received(self, ids: Collection[str], checkpoint_id: str | None) -> set[str]:
        """Those that have started a turn. While the thread stands where one came, it has not."""
        hashes = {self._hash(f"message:{each}"): each for each in ids}
        keys, given = list(hashes), {"thread_hash": self._hash(""), "checkpoint_id": checkpoint_id}
        batches = (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH))
        rows = (r for b in batches for r in self.database.read(sql.READ_RECEIPTS, keys=b, **given))
        return {hashes[row.message_hash] for row in rows}

    def receive(self, ids: Collection[str], checkpoint_id: str | None = None) -> None:
        given = {"thread_hash": self._hash(""), "checkpoint_id": checkpoint_id}
        rows = [given | {"message_hash": self._hash(f"message:{each}")} for each in ids]
        if rows and not self._write(sql.ADD_RECEIPT, *rows):
            raise _lost_lock()

    # What no checkpoint holds: what a summary replaced, and what a paused or failed task has done

    def notes(self, topic: str) -> dict[str, Any]:
        rows = self.database.read(sql.READ_NOTES, thread_id=self.thread_id, topic=topic)
        return {row.id: self.saver.serde.loads_typed((row.encoding, row.value)) for row in rows}

    def keep_note(self, topic: str, id: str, note: Any) -> None:
        encoding, value = self.saver.serde.dumps_typed(note)
        self._write(sql.KEEP_NOTE, {"topic": topic, "id": id, "encoding": encoding, "value": value})

    def _hash(self, key: str) -> str:
        """A thread's id may name its user, and receipts outlast the thread."""
        return digest("deleted", self.thread_id, key)

    def _write(self, statement: str, *rows: dict[str, Any]) -> int:
        fence = {"thread_id": self.thread_id, "token": self._token}
        return self.database.write(statement, *(fence | row for row in rows))


def _lost_lock() -> ThreadBusyError:
    return ThreadBusyError("This run no longer holds its thread. Call recover() to continue it.")


def _columns_of(record: CallRecord) -> dict[str, Any]:
    """What is copied out of a record for the indexes."""
    listed = record.for_staff if record.for_staff and record.for_staff.is_open else None
    return {
        **{name: getattr(record, name) for name in ("key", "place", "version", "agent", "name")},
        "is_live": record.is_live,
        "is_remembered": any(each.is_remembered for each in record.questions),
        "open_kind": record.open_question and record.open_question.kind,
        "open_id": listed and listed.id,
        "open_revision": listed and listed.current_id,
        "asked_at": listed and listed.asked_at,
        "due_at": record.due_at,
        "notify_at": min(filter(None, (each.notify_at for each in record.questions)), default=None),
    }


def _history_of(record: CallRecord, before: CallRecord | None) -> list[dict[str, Any]]:
    """The index entries of the questions for staff that have just closed."""
    known = {(each.id, each.closed_at) for each in before.questions} if before else set()
    return [
        {
            "question_id": each.id,
            "revision": each.current_id,
            "kind": each.kind,
            "closed_at": each.closed_at,
            "reviewer": reviewer,
            "decision": vote.get("decision"),
            "decided_at": vote.get("time"),
        }
        for each in record.questions
        if each.is_for_staff and each.closed_at and (each.id, each.closed_at) not in known
        for reviewer, vote in {"": {}, **{person(v["by"]): v for v in each.votes}}.items()
    ]
