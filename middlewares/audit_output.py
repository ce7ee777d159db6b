"""Write audit entries out: as lines of a file, or as a table for a person."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from .._errors import AgentConfigError
from .._table import Table
from .._text import shorten, to_json
from .audit import Entry

# JSON allows these raw, but str.splitlines() and some editors end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_MAX_LINE_CHARACTERS = 200


class JsonLinesSink:
    """An audit sink that appends each entry to a UTF-8 file as one line of JSON.

    Args:
        path: The file to append to.

    Example:
        ```python
        AuditMiddleware(sink=JsonLinesSink("logs/audit.jsonl"))
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        self._lock = threading.Lock()  # appends are not atomic on Windows
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("ab").close()
        except OSError as error:
            raise AgentConfigError(f"Cannot write the audit file: {error}") from error

    def __call__(self, entry: Entry) -> None:
        line = to_json(entry).translate(_LINE_BREAKS) + "\n"
        with self._lock, self._path.open("ab", buffering=0) as file:
            file.write(line.encode(errors="backslashreplace"))


def audit_table(entries: Iterable[Entry]) -> Table:
    """A table of audit entries, to print or to show in a notebook.

    Example:
        ```python
        print(audit_table(turn.state["audit"]))
        ```
    """
    return Table(("UTC", "Step", "Status", "ms", "Details"), map(_row, entries))


def _row(entry: Entry) -> tuple[str, ...]:
    status = entry["status"]
    for each in entry.get("decisions") or [entry]:
        if each.get("decision"):
            status += f"\n{each['decision']}" + (f" by {each['by']}" if each["by"] else "")
    return (
        entry["time"][11:19],
        f"{entry['kind']} {entry.get('name') or entry.get('key') or ''}",
        status,
        f"{entry['duration_ms']:.0f}",
        "\n".join(shorten(line, _MAX_LINE_CHARACTERS) for line in _details(entry)),
    )


def _details(entry: Entry) -> Iterable[str]:
    if entry["kind"] == "state":
        yield f"{to_json(entry['before'])} -> {to_json(entry['after'])}"
    if usage := entry.get("usage"):
        yield f"{usage['input_tokens']} tokens in, {usage['output_tokens']} out"
    if entry["kind"] == "tool":
        yield to_json(entry["args"])
        if entry["executed_args"] not in (None, entry["args"]):
            yield f"ran with {to_json(entry['executed_args'])}"
    if text := entry.get("result") or entry.get("error"):
        yield f"-> {' '.join(text.split())}"
