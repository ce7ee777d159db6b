"""Copy tables to and from JSON, with no help from agentkit or LangGraph."""

import gzip
import json
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import psycopg

DATA = Path(__file__).parent / "data"


def write(name, content):
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    (DATA / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


@cache
def read(name):
    return json.loads(gzip.decompress((DATA / f"{name}.json.gz").read_bytes()))


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as db:
        found = db.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL")
        found = found.fetchall()
        tables = [name for kind, name, _ in found if kind == "table"]
        return _dump(db, [statement for *_, statement in found], tables)


def dump_postgres(url):
    script = subprocess.check_output(["pg_dump", "--schema-only", "--no-owner", url], text=True)
    schema = re.findall(r"^(?:CREATE|ALTER) [^;]+", script, re.MULTILINE)
    with psycopg.connect(url) as db:
        tables = re.findall(r"^CREATE (?:UNLOGGED )?TABLE (\S+)", script, re.MULTILINE)
        return _dump(db, schema, tables)


def load_sqlite(path, dump, thread_id):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA journal_mode = WAL")
        _load(db, "?", dump, thread_id)


def load_postgres(url, dump, thread_id):
    with psycopg.connect(url) as db:
        # Whole, because the version under test may have migrated the last copy's tables.
        db.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        _load(db, "%s", dump, thread_id)


def _dump(db, schema, tables):
    dumped = {}
    for table in tables:
        cursor = db.execute(f"SELECT * FROM {table}")
        columns = [column[0] for column in cursor.description]
        dumped[table] = {"columns": columns, "rows": [list(map(_encode, row)) for row in cursor]}
    return {"schema": schema, "tables": dumped}


def _load(db, mark, dump, thread_id):
    """Load the rows of one thread, of a list of them, or of all if `thread_id` is None."""
    wanted = [thread_id] if isinstance(thread_id, str) else thread_id
    for statement in dump["schema"]:
        db.execute(statement)
    for name, table in dump["tables"].items():
        columns, rows = table["columns"], table["rows"]
        if wanted and "thread_id" in columns:
            rows = [row for row in rows if row[columns.index("thread_id")] in wanted]
        insert = f"INSERT INTO {name} VALUES ({', '.join([mark] * len(columns))})"
        db.cursor().executemany(insert, [list(map(_decode, row)) for row in rows])


def _encode(value):
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}  # compresses far better than base64
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    return json.dumps(value) if isinstance(value, dict) else value


def _decode(value):
    return value["bytes"].encode("latin-1") if isinstance(value, dict) else value
