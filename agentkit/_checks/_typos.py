"""Tell a mistyped tool name from the name of a related tool."""

import re
from itertools import takewhile

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_PLURALS = ({"", "es"}, {"y", "ies"})


def is_typo(name: str, tool: str) -> bool:
    """True of send_emial for send_email; false of set_x for get_x, or of a_to_b for b_to_a."""
    ours, theirs = ([word.casefold() for word in _WORD.findall(each)] for each in (name, tool))
    if "".join(ours) == "".join(theirs) or (len(ours) == 2 and ours[::-1] == theirs):
        return True
    if len(ours) != len(theirs):
        return _is_slip("".join(ours), "".join(theirs))
    return all(a == b or _is_slip(a, b) for a, b in zip(ours, theirs, strict=True))


def _is_slip(one: str, other: str) -> bool:
    """One letter added, dropped or changed, two swapped, or a plural."""
    start = _shared_start(one, other)
    one, other = one[start:], other[start:]
    if {one, other} in _PLURALS:
        return True
    end = _shared_start(one[::-1], other[::-1])
    one, other = one[: len(one) - end], other[: len(other) - end]
    if not re.fullmatch("[a-z]+", one + other):
        return False
    if len(one) == len(other) == 1:
        return start > 0  # another first letter makes another word
    return len(one + other) == 1 or (len(one) == 2 and one[::-1] == other)


def _shared_start(one: str, other: str) -> int:
    return len(list(takewhile(bool, map(str.__eq__, one, other))))
