"""The options that several middleware take, and their checks."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, TypeAlias
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.tools import BaseTool

from agentkit._errors import AgentConfigError, HookMistakeError
from agentkit._steps import accepts

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")


MAX_PAGE = 1_000


def is_plain_function(value: object, *, takes: int | None = None) -> bool:
    """Whether `value` is callable and not async, with `takes` positional arguments if given."""
    if not callable(value) or inspect.iscoroutinefunction(value):
        return False
    return takes is None or accepts(value, takes)


def require(holds: object, option: str, expected: str) -> None:
    if not holds:
        raise AgentConfigError(f"{option} must be {expected}.")


def require_function(value: object, option: str, *parameters: str) -> None:
    expected = f"a function of ({', '.join(parameters)}), not an async one"
    require(is_plain_function(value, takes=len(parameters)), option, expected)


def read_names(given: Any, option: str, expected: str) -> tuple[str, ...]:
    """Lone text would be read letter by letter."""
    is_list = isinstance(given, Collection) and not isinstance(given, str)
    require(is_list and all(isinstance(each, str) and each for each in given), option, expected)
    return tuple(given)


def checked_name(name: object, owner: str) -> str:
    """LangGraph names a graph's nodes after it."""
    if not isinstance(name, str) or not name or set(name) & set(":|"):
        raise AgentConfigError(f"{owner} needs a name without ':' or '|', not {name!r}.")
    return name


def is_count(value: object, *, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def require_page(after: object, kind: type, limit: int) -> None:
    require(after is None or isinstance(after, kind), "after", "the last of the previous page")
    require(is_count(limit, least=1) and limit <= MAX_PAGE, "limit", f"from 1 to {MAX_PAGE:,}")


def seconds(value: object, option: str) -> float:
    given = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(given, int | float) or isinstance(given, bool) or not given >= 0:
        raise AgentConfigError(f"{option} must be a number of seconds or a timedelta: {value!r}.")
    return given


def read_tool_names(tools: Iterable[object], option: str) -> frozenset[str]:
    names = [tool.name if isinstance(tool, BaseTool) else tool for tool in tools]
    are_names = names and all(isinstance(name, str) for name in names)
    require(are_names, option, "one or more tools or tool names, such as 'search'")
    refuse_patterns(map(str, names), option.partition("'")[0])
    return frozenset(map(str, names))


def refuse_patterns(names: Iterable[str], owner: str) -> None:
    if found := next((name for name in names if set(name) & set("*?+[|,，")), None):
        raise AgentConfigError(
            f"{owner} has a rule for {found!r}, which is no tool's name, so it would never apply. "
            "There are no patterns: name each tool by itself."
        )


def refuse_misspelt_rule(owner: str, named: Collection[str], request: ToolCallRequest) -> None:
    """LangChain's own `create_agent` checks no rule, and some tools are known only at run time."""
    called, known = request.tool_call["name"], {tool.name for tool in request.runtime.tools}
    declared = {each["name"] for each in request.state.get("client_tools") or ()}
    for name in set(named) - known - declared if called not in named else ():
        if is_typo(name, called):
            raise HookMistakeError(
                f"The call to {called!r} did not run: {owner} has a rule for {name!r}, but the "
                f"agent has no such tool. Did you mean {called!r}? Correct the name, or else give "
                f"{called!r} a rule of its own: for an approval, {{{called!r}: False}}."
            )


@lru_cache(maxsize=1024)
def is_typo(name: str, tool: str) -> bool:
    """True of send_emial for send_email; false of set_x for get_x, or of a_to_b for b_to_a."""
    ours, theirs = ([word.casefold() for word in _WORD.findall(each)] for each in (name, tool))
    if "".join(ours) == "".join(theirs) or (len(ours) == 2 and ours[::-1] == theirs):
        return True
    # Several names in one, or one that lacks its MCP server's prefix.
    if tool in name.split() or tool.endswith((f"_{name}", f".{name}", f"-{name}")):
        return True
    if len(ours) != len(theirs):
        ours, theirs = ["".join(ours)], ["".join(theirs)]
    pairs = zip(ours, theirs, strict=True)
    return all(a == b or a in _slips(b) or b in _slips(a) for a, b in pairs)


def _slips(word: str) -> Iterator[str]:
    """The word as a plural, or with one letter dropped or changed, or with two swapped."""
    yield from (f"{word}es", re.sub("y$", "ies", word))
    for found in re.finditer("[a-z]", word):
        head, letter, tail = word[: found.start()], found[0], word[found.end() :]
        yield from (head + tail, head + re.sub("^[a-z]", rf"\g<0>{letter}", tail))
        if head:  # another first letter makes another word
            yield from (head + other + tail for other in ascii_lowercase)


def caller_id(identify: Callable[[Any], object], context: object, option: str) -> str:
    """What a user's function makes of the context. Other types' text may differ on each call."""
    try:
        value = identify(context)
    except (AttributeError, TypeError) as error:
        if context is not None:
            raise
        raise HookMistakeError(
            f"{option} reads the context, but this run has none. Pass context= to every run, "
            "resumed ones too."
        ) from error
    if not isinstance(value, str | int | UUID) or value == "":
        found = repr(value) if value in (None, "") else f"a {type(value).__name__}"
        raise HookMistakeError(
            f"{option} returned {found}. Return the caller's id as text, and pass the context to "
            "every run, resumed ones too."
        )
    return str(value)


# Where a middleware must stand in the list.


_RULES = 'a Placement or a list of them, as in Placement(after=AuditMiddleware, because="…")'
_OTHERS = "a middleware class, a tuple of them, or a plain function of one middleware"
_Others: TypeAlias = type | tuple[type, ...] | Callable[[Any], object]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A rule of order, which agentkit's `create_agent` checks. The first listed is outermost.

    Give a middleware one, or a list of them, as its `placement` attribute. A rule does not ask
    for the others to be present, and never reorders the list.

    Args:
        before: The middleware that this one must be listed before: a class, a tuple of classes,
            or a function that is given another middleware and says whether it is meant.
        after: The same, for those that it must be listed after.
        because: What goes wrong otherwise. It completes "B is listed after A, so …". `{self}`
            and `{other}` stand for the two names.
        required: Raise `AgentConfigError` for the wrong order, in place of a warning.

    Example:
        ```python
        class Quota(AgentMiddleware):
            placement = Placement(after=ApprovalMiddleware, because="rejected calls use up quota")
        ```
    """

    before: _Others | None = None
    after: _Others | None = None
    because: str
    required: bool = False

    def __post_init__(self) -> None:
        given = {s: o for s, o in (("before", self.before), ("after", self.after)) if o is not None}
        require(given, "Placement", "given before=, after= or both")
        for side, others in given.items():
            require(_names_middleware(others), f"Placement's {side}", f"{_OTHERS}, not {others!r}")
        is_text = isinstance(self.because, str) and self.because.strip()
        require(is_text, "Placement's because", "text that says what goes wrong in another order")
        require(isinstance(self.required, bool), "Placement's required", "True or False")


Placements: TypeAlias = Placement | Sequence[Placement]


def read_placements(declared: object, owner: str) -> tuple[Placement, ...]:
    rules = tuple(declared) if isinstance(declared, list | tuple) else (declared,)
    are_rules = all(isinstance(rule, Placement) for rule in rules)
    require(are_rules, f"{owner}'s placement", f"{_RULES}, not {declared!r}")
    return rules


def _names_middleware(others: object) -> bool:
    if isinstance(others, tuple):
        return bool(others) and all(isinstance(kind, type) for kind in others)
    if isinstance(others, AgentMiddleware):
        return False
    return isinstance(others, type) or is_plain_function(others, takes=1)
