"""Create the ledger's tables, and carry over what formats 1 and 2 stored.

Old values can be read only with their checkpointer's serializer. So the tables are added at once,
and each thread's rows move at its first use. Each step is one transaction.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

import sqlalchemy
from langgraph.types import Interrupt

from agentkit._errors import AgentConfigError
from agentkit._ledger import sql
from agentkit._ledger.record import CallRecord, Question, delivery_id, timestamp

# While a change of a table waits, as for a backup, so does every worker that uses it.
_ALONE = "SELECT pg_advisory_xact_lock(7021786319997134196); SET LOCAL lock_timeout = '5s'"
_FROM_FORMAT_2 = """
    INSERT INTO agentkit_threads (thread_id, agent, due_at, tries, updated_at, old_format)
    SELECT thread_id, agent, CASE WHEN due_at IS NOT NULL THEN :now END, tries, :now, 2
    FROM agentkit_runs;
    INSERT INTO agentkit_threads (thread_id, agent, due_at, updated_at, old_format)
    SELECT thread_id, max(agent), CASE WHEN count(due_at) > 0 THEN :now END, :now, 2
    FROM agentkit_questions WHERE TRUE GROUP BY thread_id ON CONFLICT DO NOTHING;
    DROP TABLE agentkit_decisions;
    DROP TABLE agentkit_holds"""
_FROM_EITHER_FORMAT = """
    INSERT INTO agentkit_receipts (thread_hash, message_hash)
    SELECT thread_id, key FROM agentkit_ledger WHERE status = 'deleted';
    INSERT INTO agentkit_notes
    SELECT thread_id, 'summary', substr(key, 9), encoding, value FROM agentkit_ledger
    WHERE key LIKE 'summary:%';
    DELETE FROM agentkit_ledger WHERE status = 'deleted' OR key LIKE 'summary:%';
    INSERT INTO agentkit_threads (thread_id, agent, updated_at, old_format)
    SELECT DISTINCT thread_id, '', :now, :old FROM agentkit_ledger WHERE TRUE
    ON CONFLICT DO NOTHING"""
_FROM_VERSION_3 = f"""
    ALTER TABLE agentkit_threads ADD COLUMN has_context BOOLEAN NOT NULL DEFAULT FALSE;
    ALTER TABLE agentkit_threads ADD COLUMN language TEXT;
    DROP INDEX agentkit_threads_newest;
    DROP INDEX agentkit_threads_owner;
    {sql.SINCE_VERSION_3};
    INSERT INTO agentkit_notes
    SELECT thread_id, 'summary', id, encoding, value FROM agentkit_summaries;
    DROP TABLE agentkit_summaries"""
_FROM_FORMAT = {1: [_FROM_EITHER_FORMAT], 2: [_FROM_FORMAT_2, _FROM_EITHER_FORMAT]}
_NEW_VERSION = """
    DROP TABLE IF EXISTS agentkit_schema;
    CREATE TABLE agentkit_schema (
        version INTEGER PRIMARY KEY, id TEXT NOT NULL, upgraded_from INTEGER);
    INSERT INTO agentkit_schema VALUES (:version, :id, :old)"""

_CLAIM = "UPDATE agentkit_threads SET old_format = NULL WHERE thread_id = :id AND old_format > 0"
_UPGRADED = """
    UPDATE agentkit_threads SET owner = :owner, intent = :intent, intent_target = :target
    WHERE thread_id = :id"""
WITH_STAFF = """
    SELECT DISTINCT thread_id FROM agentkit_questions WHERE agent = :agent AND kind <> 'question'"""
# Each with the column that its rows are read in the order of.
_OLD_TABLES = {"ledger": "updated_at", "questions": "asked_at", "runs": "1"}


def set_up(connection: sqlalchemy.Connection, label: str) -> str:
    """In a transaction. Returns the ledger's id."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_ALONE)
    tables, found = sqlalchemy.inspect(connection).get_table_names(), None
    if "agentkit_schema" in tables:
        found = connection.exec_driver_sql("SELECT * FROM agentkit_schema").first()
    if found and found.version > sql.VERSION:
        raise AgentConfigError(
            f"The ledger at {label} has schema version {found.version}, and this agentkit reads up "
            f"to {sql.VERSION}. Upgrade agentkit-middleware."
        )
    if found and found.version == sql.VERSION:
        return str(found.id)
    old = found.version if found else None
    values = {"version": sql.VERSION, "id": uuid4().hex, "old": old, "now": timestamp()}
    steps = [sql.TABLES, *_FROM_FORMAT.get(old or 0, ())]
    if found and old == 3:  # questions name its id
        steps, values = [_FROM_VERSION_3], values | {"id": found.id, "old": found.upgraded_from}
    for statement in ";".join([*steps, _NEW_VERSION]).split(";"):
        connection.execute(sqlalchemy.text(statement), values)
    return str(values["id"])


def upgrade_thread(store: Any, old_format: int) -> None:
    database, thread = store.database, {"id": store.thread_id}
    with database.transaction():
        if not database.write(_CLAIM, thread):
            return  # another worker has done it
        old: dict[str, Sequence[Any]] = dict.fromkeys(_OLD_TABLES, ())
        for table, order in list(_OLD_TABLES.items())[: 1 if old_format == 1 else None]:
            its_rows = f"FROM agentkit_{table} WHERE thread_id = :id"
            old[table] = database.read(f"SELECT * {its_rows} ORDER BY {order}", **thread)
            database.write(f"DELETE {its_rows}", thread)
        rows, questions, runs = old.values()
        fresh = copy(store)
        fresh.records = {}
        receipts = [key.partition("\t") for key, _ in _with_prefix(rows, "message:")]
        # A run's id begins with a tab. A second row named the checkpoint where a message came.
        fresh.receive([tab + run_id for message, tab, run_id in receipts if not message])
        for message, _, checkpoint_id in (each for each in receipts if each[0] and each[1]):
            fresh.receive([message], checkpoint_id)
        users = [row.user for row in (*questions, *runs) if row.user]
        if receipts:  # it came over AG-UI, whose threads begin with their user
            users.append(unquote(store.thread_id.partition("/")[0]))
        fresh.user = users[-1] if users else None
        if store.skips_unreadable:
            rows, questions = list(_readable(store, rows)), list(_readable(store, questions))
        cancelled = next((key for key, _ in _with_prefix(rows[::-1], "cancel:")), None)
        # A review that the run was waiting for was cancelled with no such row.
        withdrawn = (row for row in questions if row.status == "withdrawn" and row.is_live)
        for row in withdrawn if store.saver else ():
            cancelled = _value(store, row)["step"] or cancelled
        intent = {"intent": cancelled and "cancel", "target": cancelled}
        database.write(_UPGRADED, thread | intent | {"owner": fresh.user})
        if store.saver:  # or else the thread is being deleted
            _gather(fresh, rows, questions)
            for record in fresh.records.values():
                fresh.save(record, before=None)


def _gather(store: Any, rows: Sequence[Any], questions: Sequence[Any]) -> None:
    """Into `store.records`, by call. A call keeps its key, and so its idempotency key."""
    for key, row in _with_prefix(rows, "call:"):
        record = _record(store, key, row.name)
        record.attempt = _value(store, row)
        record.is_done = row.status in ("finished", "failed")
    for row in questions:
        (_add_question if row.kind == "question" else _add_case)(store, row)
    for key, row in _with_prefix(rows, "answer:"):
        record, answer = _record(store, key, row.name), _value(store, row)["answer"]
        if question := record.question(key):
            question.accept(answer, _time(row.updated_at))
            question.is_remembered = False  # its own row says whether it still is
        else:
            unread = Question(id=key, kind="unread", asked={}, status="answered", answer=answer)
            unread.asked_at, record.is_done = timestamp(_time(row.updated_at)), True
            record.questions = [unread]
    for key, row in _with_prefix(rows, "remember:"):
        asked = {"middleware": key.partition(":")[0], "name": row.name, "args": {}}
        question, said = Question(id=key, kind="approval", asked=asked), _value(store, row)
        answer = {"type": "approve", "by": said["by"], "remember": True}
        question.accept(answer, _time(said["time"]))
        record = _record(store, row.key, row.name)
        record.questions, record.is_done = [question], True


def _add_question(store: Any, row: Any) -> None:
    record = _record(store, row.id, row.name)
    record.agent, record.is_done = row.agent, not row.is_live
    record.questions = [Question.shown_by(Interrupt(_value(store, row)["question"], row.id))]
    record.questions[0].interrupt_id = None  # the checkpoint says
    if record.is_done:
        record.questions[0].close("withdrawn")  # unless an answer follows


def _add_case(store: Any, row: Any) -> None:
    case = _value(store, row)
    record = _record(store, case["attempt_key"], row.name)
    edits = [v for v in case["votes"] if v["decision"] == "edit" and not v.get("carried")]
    form = {"properties": {"args": case["args_schema"]}}
    times = {name: _time(getattr(row, name)) for name in ("asked_at", "closed_at", "notify_at")}
    question = Question(
        id=row.id,
        kind=row.kind,
        asked=case["question"],
        schema=case["args_schema"] and {"oneOf": [{"properties": {"edited_action": form}}]},
        status=row.status,
        revision=row.card,
        edit=case["args"] if edits else None,
        is_delivered=case["outcome"] is not None,
        is_passed_on=case["is_passed_on"],
        due_at=timestamp(_time(row.due_at)) if row.due_at and row.closed_at else None,
        **{name: case[name] for name in ("votes", "seats", "earlier_args", "events")},
    )
    vars(question).update({name: time and timestamp(time) for name, time in times.items()})
    if edits and case["given_args"] is not None:
        question.edited = {"given": case["given_args"], "shown": case["args"]}
    if case["step"] is None:
        question.delivery_id = case["call_id"] or delivery_id(row.id)
    record.questions += [*map(Question.decided_in, case["earlier_decisions"]), question]
    record.agent, record.user, record.is_done = row.agent, row.user, question.is_delivered
    if row.kind == "review":
        record.turn, record.checkpoint_id = case["turn"], case["step"]
        record.tool_call_id = question.asked["tool_call_id"]
        record.proposed_args = (case["proposed"] or question.asked)["args"]


def _record(store: Any, key: str, name: str) -> CallRecord:
    records: dict[str, CallRecord] = store.records
    return records.setdefault(key, store.new_record(key, name=name, place=None))


def _value(store: Any, row: Any) -> Any:
    return store.saver.serde.loads_typed((row.encoding, row.value))


def _readable(store: Any, rows: Sequence[Any]) -> Iterator[Any]:
    for row in rows:
        with store.decoding():
            _value(store, row)
            yield row


def _with_prefix(rows: Sequence[Any], prefix: str) -> Iterator[tuple[str, Any]]:
    return ((row.key.removeprefix(prefix), row) for row in rows if row.key.startswith(prefix))


def _time(stored: Any) -> Any:
    """SQLite kept text with no zone."""
    time = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    return time.replace(tzinfo=UTC) if time and not time.tzinfo else time
