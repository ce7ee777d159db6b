"""Open the database that a URL names, or the one that a checkpointer uses.

No error here repeats a URL, which may hold a password.
"""

import asyncio
import re
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy.exc import ArgumentError

from agentkit._errors import AgentConfigError, missing_extra
from agentkit._ledger.database import Database, Memory, Sqlite, SqliteBeside
from agentkit._upstream import NO_THREAD, storage_of

_BAD_URL = "The ledger's URL must look like sqlite:///ledger.db or postgresql://user:password@host/database."
_SQLITE_FILE = "SELECT file FROM pragma_database_list WHERE name = 'main'"
# One that came with the connection's own parameters is copied with them.
_SEARCH_PATH = "SELECT setting FROM pg_settings WHERE name = 'search_path' AND source = 'session'"

_guard = threading.Lock()
# Checkpointers on one server share the ledger's connections, however many are made.
_servers: dict[str, Database] = {}
_stand_in = Memory(is_stand_in=True)  # two unknown checkpointers may well open the same database


def database_at(url: str | sqlalchemy.URL) -> Database:
    text = url.render_as_string(hide_password=False) if isinstance(url, sqlalchemy.URL) else url
    text = text.strip() if isinstance(text, str) else ""
    if re.match(r"postgres(ql)?(\+\w+)?://|\w+\s*=", text):
        return _postgres(_read_options(text))
    try:
        parsed = sqlalchemy.make_url(text)
    except (ArgumentError, ValueError):
        raise AgentConfigError(_BAD_URL) from None
    if (backend := parsed.get_backend_name()) != "sqlite":
        raise AgentConfigError(f"A ledger cannot use {backend!r}. {_BAD_URL}")
    if not parsed.database or parsed.database == ":memory:" or parsed.database.startswith("file:"):
        raise AgentConfigError(
            "A SQLite ledger needs a plain file path, as in sqlite:///ledger.db. To keep it beside "
            "the checkpoints, pass no ledger."
        )
    return Sqlite(Path(parsed.database).expanduser().resolve())


def database_beside(saver: Any) -> Database:
    """It may block, so async callers run it on a thread."""
    if (storage := storage_of(saver)) is None:
        return _stand_in
    if storage == "memory":
        return Memory()
    if storage == "sqlite":
        # This opens its connection, and raises if an async one is used from its own loop.
        saver.get_tuple(NO_THREAD)
        _, file = _ask(saver, _SQLITE_FILE)
        return SqliteBeside(Path(file).resolve()) if file else Memory()
    options = _options_of(saver)
    with _guard:
        name = repr(sorted(options.items()))
        database = _servers.get(name) or _servers.setdefault(name, _postgres(options))
    database.id = None  # the tables may have been dropped since the last checkpointer was made
    return database


def _options_of(saver: Any) -> dict[str, Any]:
    options, path = _ask(saver, _SEARCH_PATH)
    if options.get("host"):
        options.pop("hostaddr", None)  # the name may lead elsewhere after a failover
    if isinstance(url := getattr(saver.conn, "conninfo", None), str):
        # A pool knows of every host, a connection of its own.
        given = _read_options(url) | (saver.conn.kwargs if type(saver.conn.kwargs) is dict else {})
        options |= {key: given[key] for key in given.keys() & {"host", "hostaddr", "port"}}
    if path:
        escaped = path.replace(" ", r"\ ")
        options["options"] = f"{options.get('options', '')} -csearch_path={escaped}".strip()
    return options


def _ask(saver: Any, query: str) -> tuple[dict[str, Any], Any]:
    """The options of one of the checkpointer's own connections, and the value that it answers."""
    is_a_pool = hasattr(saver.conn, "getconn")
    borrow = saver.conn.connection if is_a_pool else lambda: nullcontext(saver.conn)

    def told(connection: Any, rows: Any) -> tuple[dict[str, Any], Any]:
        info = getattr(connection, "info", None)  # while it is ours: a pool may close it
        options = info.get_parameters() | {"password": info.password or None} if info else {}
        values = (v for row in rows for v in (row.values() if isinstance(row, dict) else row))
        return options, next(values, None)

    async def ask_async() -> tuple[dict[str, Any], Any]:
        async with saver.lock, borrow() as connection:
            return told(connection, await (await connection.execute(query)).fetchall())

    if loop := getattr(saver, "loop", None):
        return asyncio.run_coroutine_threadsafe(ask_async(), loop).result(60)
    with saver.lock, borrow() as connection:
        return told(connection, connection.execute(query).fetchall())


def _postgres(options: dict[str, Any]) -> Database:
    from agentkit._ledger.postgres import Postgres  # an extra, now known to be there

    return Postgres(options)


def _read_options(url: str) -> dict[str, Any]:
    try:
        from psycopg import Error
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise missing_extra("A PostgreSQL ledger", "postgres") from error
    options = None
    with suppress(Error):  # whose text may repeat the password
        options = conninfo_to_dict(re.sub(r"^postgres\w*(\+\w+)?:", "postgresql:", url))
    if options is None or not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise AgentConfigError(_BAD_URL)
    if re.search(r"[^,]@", str(options.get("host", ""))):
        raise AgentConfigError("Write an '@' in the ledger's password as %40.")
    return dict(options)
