"""Find where a run differs from the same run under `invoke`."""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage

from agentkit._text import plain, shorten

_CONFIRMATIONS = 3


def difference(observe: Callable[[str], Any], seen: Any, mode: str) -> str | None:
    """`observe(mode)` makes a new run, and `seen` is what one gave.

    Ids and times differ between any two runs, so only what `invoke` keeps giving counts.
    """
    expected, got = dict(_leaves(observe("invoke"))), dict(_leaves(seen))
    places = [place for place in expected | got if expected.get(place) != got.get(place)]
    for each in ("invoke", mode) * _CONFIRMATIONS:
        if not places:
            break
        again, should_agree = dict(_leaves(observe(each))), each == "invoke"
        places = [p for p in places if (again.get(p) == expected.get(p)) == should_agree]
    if not places:
        return None
    ours, theirs = (shorten(side.get(places[0], "absent"), 200) for side in (got, expected))
    return f"{places[0].removeprefix('.')} is {ours}, but under invoke it is {theirs}"


def _leaves(value: Any, place: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, BaseMessage):  # its metadata depends on whether it was streamed
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        kind = f"{value.type}{' error' * (getattr(value, 'status', '') == 'error')}"
        yield from _leaves({"text": str(value.text), "type": kind, "calls": calls}, place)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, f"{place}.{key}")
    elif isinstance(value, list | tuple):
        for position, part in enumerate(value):
            yield from _leaves(part, f"{place}[{position}]")
    else:
        # A float is likely to be a duration, and rounded ones agree by chance.
        yield place, "a float" if isinstance(value, float) else repr(plain(value))
