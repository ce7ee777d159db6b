"""Check client tool definitions and bring them into the one shape that is stored."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from typing_extensions import TypedDict  # before Python 3.12, Pydantic refuses the standard one

from ..._errors import AgentConfigError
from ..._options import require
from ..._text import checked_json, shorten

MAX_TOOLS = 256
MAX_DEFINITION_BYTES = 64 * 1024
MAX_TOTAL_BYTES = 1024 * 1024
MAX_DEPTH = 32

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SCHEMA_KEYS = ("inputSchema", "parameters", "input_schema")


class Definition(TypedDict):
    name: str
    description: str
    parameters: dict[str, Any]


class Checked(list[Definition]):
    """What `read_definitions` returned, which the event loop need not spend time on again."""


def read_definitions(given: Any, backend_names: Collection[str]) -> list[Definition]:
    """Read MCP, AG-UI and OpenAI definitions, or raise `AgentConfigError`."""
    expected = f"a list of tool definitions, not {type(given).__name__}"
    require(isinstance(given, list | tuple), "client_tools", expected)
    if len(given) > MAX_TOOLS:
        raise AgentConfigError(f"{len(given)} client tools were sent; the limit is {MAX_TOOLS}.")
    if isinstance(given, Checked) and not any(each["name"] in backend_names for each in given):
        return given
    texts: dict[str, str] = {}
    size = 0
    for position, entry in enumerate(given):
        name, text = _read(entry, position)
        if name in texts:
            raise AgentConfigError(f"Client tool {name!r} is declared twice. Keep one.")
        if name in backend_names:
            raise AgentConfigError(name_clash(name))
        texts[name] = text
        if (size := size + len(text.encode())) > MAX_TOTAL_BYTES:
            raise AgentConfigError(
                f"The client tools take more than {MAX_TOTAL_BYTES:,} bytes together. Send fewer."
            )
    return Checked(json.loads(text, parse_int=_storable_number) for text in texts.values())


def _storable_number(digits: str) -> int | float:
    """JavaScript writes 1e20 in digits, and checkpoints hold no integer past 64 bits."""
    return int(digits) if abs(int(digits)) < 2**63 else float(digits)


def name_clash(name: str) -> str:
    return f"Client tool {name!r} has the name of a backend tool. Rename the client tool."


def _read(entry: Any, position: int) -> tuple[str, str]:
    if isinstance(entry, Mapping) and isinstance(entry.get("function"), Mapping):
        entry = entry["function"]
    expected = f"a dict with a name, a description and an inputSchema, not {type(entry).__name__}"
    require(isinstance(entry, Mapping), f"client_tools[{position}]", expected)
    name = entry.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise AgentConfigError(
            f"client_tools[{position}] has the name {shorten(repr(name), 80)}. "
            "Use 1 to 64 ASCII letters, digits, '_' or '-'."
        )
    culprit = f"Client tool {name!r}"
    description = entry.get("description") or ""
    if not isinstance(description, str):
        raise AgentConfigError(f"{culprit} needs text as its description.")
    schemas = [entry[key] for key in _SCHEMA_KEYS if entry.get(key) not in (None, {})]
    schema = schemas[0] if schemas else {"type": "object", "properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise AgentConfigError(f'{culprit} needs a JSON Schema with "type": "object".')
    definition = Definition(name=name, description=description, parameters=schema)
    try:
        text = checked_json(definition, max_bytes=MAX_DEFINITION_BYTES, max_depth=MAX_DEPTH)
    except ValueError as error:
        raise AgentConfigError(f"{culprit} {error}.") from None
    if any(other != schema for other in schemas):
        raise AgentConfigError(f"{culprit} has two different schemas. Keep one.")
    return name, text
