"""The ledger's tables, and the way from each released schema to this one."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from agentkit._errors import AgentConfigError

VERSION = 2


class _Time(sql.TypeDecorator[datetime]):
    """SQLite forgets the zone, and PostgreSQL answers in the session's."""

    impl = sql.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _stored_value() -> list[sql.Column[Any]]:
    return [
        sql.Column("encoding", sql.Text, nullable=False),
        sql.Column("value", sql.LargeBinary, nullable=False),
    ]


_tables = sql.MetaData()
_schema = sql.Table(
    "agentkit_schema",
    _tables,
    sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
)
ledger = sql.Table(
    "agentkit_ledger",
    _tables,
    sql.Column("thread_id", sql.Text, primary_key=True),
    sql.Column("key", sql.Text, primary_key=True),
    sql.Column("name", sql.Text, nullable=False),
    sql.Column("status", sql.Text, nullable=False),
    *_stored_value(),
    sql.Column("updated_at", _Time, nullable=False),
    sql.Column("worker_schema", sql.Integer),
)
questions = sql.Table(
    "agentkit_questions",
    _tables,
    sql.Column("thread_id", sql.Text, primary_key=True),
    sql.Column("id", sql.Text, primary_key=True),
    *(sql.Column(name, sql.Text, nullable=False) for name in ("card", "kind", "agent")),
    sql.Column("user", sql.Text),
    sql.Column("name", sql.Text, nullable=False),
    sql.Column("status", sql.Text, nullable=False),
    sql.Column("is_live", sql.Boolean, nullable=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("asked_at", _Time, nullable=False),
    *(sql.Column(name, _Time) for name in ("expires_at", "closed_at", "due_at", "notify_at")),
    *_stored_value(),
    sql.Index("agentkit_questions_card", "card"),
    sql.Index("agentkit_questions_id", "id", "agent"),
    sql.Index("agentkit_questions_open", "agent", "kind", "status", "asked_at", "card"),
    sql.Index("agentkit_questions_closed", "agent", "kind", "closed_at", "card"),
    sql.Index("agentkit_questions_name", "agent", "kind", "name", "closed_at", "card"),
    sql.Index("agentkit_questions_due", "agent", "due_at"),
    sql.Index("agentkit_questions_notify", "agent", "notify_at"),
)
decisions = sql.Table(
    "agentkit_decisions",
    _tables,
    sql.Column("thread_id", sql.Text, primary_key=True),
    sql.Column("question_id", sql.Text, primary_key=True),
    sql.Column("reviewer", sql.Text, primary_key=True),
    sql.Column("decided_at", _Time, primary_key=True),
    sql.Column("decision", sql.Text, nullable=False),
    # Copied from the question as it closes, so that one person's history is read in order.
    sql.Column("closed_at", _Time),
    sql.Column("card", sql.Text),
    sql.Index("agentkit_decisions_reviewer", "reviewer", "closed_at", "card"),
)
runs = sql.Table(
    "agentkit_runs",
    _tables,
    sql.Column("thread_id", sql.Text, primary_key=True),
    sql.Column("agent", sql.Text, nullable=False),
    sql.Column("user", sql.Text),
    sql.Column("due_at", _Time),
    sql.Column("tries", sql.Integer, nullable=False),
    sql.Index("agentkit_runs_due", "agent", "due_at"),
)
holds = sql.Table(
    "agentkit_holds",
    _tables,
    sql.Column("thread", sql.Text, primary_key=True),
    sql.Column("worker", sql.BigInteger, nullable=False),
    sql.Column("token", sql.BigInteger, nullable=False),
)
# No hold outlives a crash of the server, so none is worth a write to its log.
_unlogged = sql.DDL("ALTER TABLE agentkit_holds SET UNLOGGED")  # type: ignore[no-untyped-call]
sql.event.listen(holds, "after_create", _unlogged.execute_if(dialect="postgresql"))

# A worker of schema 1 that still runs knows nothing of holds or of staff. It cannot add a row
# after this, and so can neither accept an answer nor start an approved tool.
_SHUT_OUT_SCHEMA_1 = {
    "postgresql": [
        "ALTER TABLE agentkit_ledger ADD COLUMN worker_schema integer NOT NULL DEFAULT 1",
        "ALTER TABLE agentkit_ledger ALTER COLUMN worker_schema DROP DEFAULT",
    ],
    "sqlite": [
        "BEGIN IMMEDIATE",
        "ALTER TABLE agentkit_ledger ADD COLUMN worker_schema integer",
        "CREATE TRIGGER agentkit_upgraded BEFORE INSERT ON agentkit_ledger "
        "WHEN new.worker_schema IS NULL BEGIN SELECT RAISE(ABORT, 'upgrade this worker'); END",
        "COMMIT",
    ],
}


def migrate(connection: sql.Connection, label: str) -> None:
    """Schema 2 only adds to schema 1. The number changes last, so a kill leaves nothing to mend."""
    _schema.create(connection, checkfirst=True)
    version = connection.scalar(sql.select(sql.func.max(_schema.c.version)))
    if version == VERSION:
        return
    if version is not None and version > VERSION:
        raise AgentConfigError(
            f"The ledger at {label} has schema version {version}, and this agentkit reads up to "
            f"{VERSION}. Upgrade agentkit-middleware."
        )
    _tables.create_all(connection)
    if "worker_schema" not in {c["name"] for c in sql.inspect(connection).get_columns(ledger.name)}:
        for statement in _SHUT_OUT_SCHEMA_1[connection.dialect.name]:
            connection.exec_driver_sql(statement)
    for index in (index for table in _tables.sorted_tables for index in table.indexes):
        index.create(connection, checkfirst=True)
    change = _schema.insert() if version is None else _schema.update()
    connection.execute(change.values(version=VERSION))
