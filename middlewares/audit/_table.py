"""Show a trail to a person."""

from collections.abc import Iterable

from ..._table import Table
from ..._text import shorten, to_json
from ._trail import Entry

_MAX_LINE_CHARACTERS = 200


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
