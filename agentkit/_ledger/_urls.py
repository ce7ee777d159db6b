"""Open the database that a URL names. No error here repeats the URL, which may hold a password."""

import re

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError

from agentkit._errors import AgentConfigError
from agentkit._ledger._database import Database
from agentkit._ledger._postgres import Postgres
from agentkit._ledger._sqlite import Sqlite
from agentkit._ledger._store import BAD_URL


def open_database(url: str | sql.URL) -> Database:
    text = url.render_as_string(hide_password=False) if isinstance(url, sql.URL) else url
    text = text.strip() if isinstance(text, str) else ""
    if re.match(r"postgres(ql)?(\+\w+)?://|\w+\s*=", text):
        return Postgres(text)
    try:
        parsed = sql.make_url(text)
    except (ArgumentError, ValueError):
        raise AgentConfigError(BAD_URL) from None
    if (backend := parsed.get_backend_name()) != "sqlite":
        raise AgentConfigError(f"A ledger cannot use {backend!r}. {BAD_URL}")
    return Sqlite(parsed)
