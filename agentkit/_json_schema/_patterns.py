"""Compile and match a client's regular expressions at a bounded cost.

Pages send look-aheads, which linear-time engines refuse. `regex` reads those, and JavaScript's
\\p{L} and (?<name>…), and it can time out. The limits here cover what its clock does not see.
"""

from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from typing import Any

import regex

_regex_core: Any = import_module("regex._regex_core")  # its parser has no public name

_MAX_PARTS = 10_000  # compiling writes out every repeat
_MAX_LITERAL = 300  # the first search prepares a literal in cubic time
_MAX_SECONDS = 0.1  # backtracking takes memory as fast as it can write it, so this bounds both
# One step may try every member of a [class] on the whole text, and few steps look at the clock.
_MAX_STEP, _SHORT_STEP = 10_000_000, 20_000


def search(pattern: str, text: str) -> bool:
    """Raises `TimeoutError` if the answer costs too much."""
    program, widest_class = compiled(pattern)
    if (step := widest_class * len(text)) > _MAX_STEP:
        raise TimeoutError
    # The clock is the process's, so a short match keeps the GIL lest other threads run it down.
    return bool(program.search(text, timeout=_MAX_SECONDS, concurrent=step > _SHORT_STEP))


@lru_cache(maxsize=16)  # the library's own cache could hold 500, of megabytes each
def compiled(pattern: str) -> tuple[regex.Pattern[str], int]:
    """With the size of its widest class. Raises `regex.error` or `ValueError`."""
    tree, info = _parse(pattern)
    if _parts(tree) * (1 + len(info.group_calls)) > _MAX_PARTS:  # a call may copy its group
        raise ValueError(
            f"with its repeats written out it has over {_MAX_PARTS:,} parts; "
            "use minLength and maxLength for long counts"
        )
    tree.fix_groups(pattern, False, False)
    nodes = list(_walk(tree.optimise(info, False).pack_characters(info)))
    if any(len(getattr(node, "characters", ())) > _MAX_LITERAL for node in nodes):
        raise ValueError(f"it has over {_MAX_LITERAL} plain characters in a row; use const")
    if compiled.cache_info().misses % 100 == 0:
        regex.purge()  # it keeps the text of every pattern, cached or not
    classes = (node for node in nodes if isinstance(node, _regex_core.SetBase))
    return regex.compile(pattern, cache_pattern=False), max(map(_parts, classes), default=1)


def _parse(pattern: str, flags: int = 0) -> tuple[Any, Any]:
    """By the engine's own parser, as another could be led to read the pattern differently."""
    source = _regex_core.Source(pattern)
    info = _regex_core.Info(flags, source.char_type, {})
    info.guess_encoding = regex.UNICODE
    source.ignore_space = bool(info.flags & regex.VERBOSE)
    try:
        return _regex_core._parse_pattern(source, info), info
    except _regex_core._UnscopedFlagSet:
        return _parse(pattern, info.global_flags)


def _parts(node: Any) -> int:
    folds = getattr(node, "case_flags", 0) & regex.FULLCASE  # may become a choice of 100 texts
    copies: int = 1 + getattr(node, "min_count", 0)
    return (200 if folds else 1) + copies * sum(map(_parts, _children(node)))


def _walk(node: Any) -> Iterator[Any]:
    yield node
    for child in _children(node):
        yield from _walk(child)


def _children(node: Any) -> Iterator[Any]:
    for value in vars(node).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, _regex_core.RegexBase):
                yield part
