"""Get each entry to a sink that may fail, and write entries to a file."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._errors import AgentConfigError, logger
from ..._steps import Steps, blocking
from ..._text import to_json
from ._trail import UNSENT, Entry

# JSON allows these raw, but str.splitlines() and some editors end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Outbox:
    """Keeps what the sink has missed: marked in the trail, or else in memory."""

    def __init__(self, sink: Callable[[Entry], object] | None) -> None:
        self.sink = sink
        self._held: dict[str, Entry] = {}
        """What the sink has missed and no checkpoint holds."""

    def resend(self, trail: list[Entry]) -> Steps[list[Entry]]:
        """Returns the unsent entries that the sink has now taken, without their marks."""
        sent = []
        for entry in (dict(each) for each in trail if UNSENT in each):
            del entry[UNSENT]
            if (yield from self._send(entry)):
                sent.append(entry)
            elif UNSENT in trail[-1]:  # the sink is down, and not just refusing this one
                break
        return sent

    def publish(self, entries: list[Entry], *, is_stored: bool) -> Steps[None]:
        for key in list(self._held):
            if (held := self._held.pop(key, None)) and not (yield from self._send(held)):
                self._held[key] = held
                break
        for entry in entries:
            if (yield from self._send(entry)):
                self._held.pop(entry["id"], None)  # an earlier try must not get the last word
            elif is_stored:
                entry[UNSENT] = True
            else:
                self._held[entry["id"]] = _copy(entry)

    def _send(self, entry: Entry) -> Steps[bool]:
        try:
            if self.sink is not None:
                yield blocking(self.sink, _copy(entry))
        except Exception:
            # Failing the run here would lose the result of a tool that has already run.
            logger.exception("The audit sink failed on entry %s, which is kept.", entry["id"])
            return False
        return True


def _copy(value: Any) -> Any:
    """Of plain JSON, on which `deepcopy` is slow."""
    if isinstance(value, dict):
        return {key: _copy(part) for key, part in value.items()}
    return [_copy(part) for part in value] if isinstance(value, list) else value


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
