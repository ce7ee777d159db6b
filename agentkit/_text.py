"""Text: any value as plain data, any text made safe to store or show, and our own words."""

import json
import traceback
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

# Controls move the cursor; format characters reorder or hide what a reviewer reads.
_UNPRINTABLE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_KEPT = {"\n", "\u200d"}  # U+200D joins emoji


def plain(value: Any) -> Any:
    """A copy of `value` made of JSON types only."""
    try:
        return to_jsonable_python(value, fallback=repr, inf_nan_mode="strings", bytes_mode="base64")
    except ValueError:  # a cycle, or half a surrogate pair
        return repr(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def json_or(text: str, default: Any = None) -> Any:
    """Raw line breaks inside strings are accepted, as they are by LangChain."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return default


def did_you_mean(name: object, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {near!r}?" for near in get_close_matches(str(name), known, 1))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters)"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def traceback_of(error: BaseException) -> str:
    """For a log. It leaves out the error's own text, which may hold a secret."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = (f'  File "{each.filename}", line {each.lineno}, in {each.name}' for each in frames)
    return "\n".join(("Traceback (most recent call last):", *lines, type(error).__name__))


def explain(error: ValidationError) -> str:
    """Pydantic's complaints without the values, which may be secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])


def printable(text: str) -> str:
    """`text` with every character that a terminal would obey spelled out as an escape."""
    obeyed = {char for char in set(text) - _KEPT if unicodedata.category(char) in _UNPRINTABLE}
    return text.translate({ord(char): ascii(char)[1:-1] for char in obeyed})


MAX_ANSWER_BYTES = 1024 * 1024


def checked_json(value: object, *, max_bytes: int = MAX_ANSWER_BYTES, max_depth: int = 100) -> str:
    """Text as it is, other values as JSON; or a `ValueError` that reads on from their name."""
    too_large = f"is larger than the limit of {max_bytes:,} bytes"
    level: list[Any] = [value]
    seen = 0
    for _ in range(max_depth + 1):
        holders = (each for each in level if isinstance(each, dict | list | tuple))
        nested = [each.values() if isinstance(each, dict) else each for each in holders]
        if (seen := seen + sum(len(parts) for parts in nested)) > max_bytes:
            raise ValueError(too_large)
        level = [part for parts in nested for part in parts]
    if level:
        raise ValueError(f"is nested deeper than the limit of {max_depth} levels")
    try:
        is_text = isinstance(value, str) and value != ""
        text = str(value) if is_text else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"is not JSON ({error})") from None
    # A page that cuts a string through an emoji sends half a pair, which no store accepts.
    data = text.encode(errors="backslashreplace")
    if len(data) > max_bytes:
        raise ValueError(too_large)
    return data.decode()


# The texts that end users and reviewers read. The pages read the same table.


LANGUAGES = ("en", "zh")
SOURCE = Path(__file__).with_name("words.json").read_text(encoding="utf-8")
TABLE: dict[str, dict[str, dict[str, str]]] = json.loads(SOURCE)


def say(key: str, language: str | None, /, **values: object) -> str:
    """The text under `"section.name"`, filled in. With no language, it is English."""
    section, name = key.split(".")
    return TABLE[section][name][language or "en"].format(**values)
