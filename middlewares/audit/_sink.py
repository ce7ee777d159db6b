"""Write audit entries to a file."""

import os
import threading
from pathlib import Path

from ..._errors import AgentConfigError
from ..._text import to_json
from ._entries import Entry

# JSON allows these raw, but str.splitlines() and some editors end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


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
