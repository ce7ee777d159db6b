"""The options that several middleware take, and their checks."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeAlias
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import BaseTool

from agentkit._errors import AgentConfigError, HookMistakeError


def is_plain_function(value: object, *, takes: int | None = None) -> bool:
    """Whether `value` is callable and not async, with `takes` positional arguments if given."""
    if not callable(value) or inspect.iscoroutinefunction(value):
        return False
    return takes is None or accepts(value, takes)


def accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in, such as itemgetter, may have no signature
        return True
    return True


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


def seconds(value: object, option: str) -> float:
    given = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(given, int | float) or isinstance(given, bool) or not given >= 0:
        raise AgentConfigError(f"{option} must be a number of seconds or a timedelta: {value!r}.")
    return given


def read_tool_names(tools: Iterable[object], option: str) -> frozenset[str]:
    names = [tool.name if isinstance(tool, BaseTool) else tool for tool in tools]
    are_names = names and all(isinstance(name, str) for name in names)
    require(are_names, option, "one or more tools or tool names, such as 'search'")
    return frozenset(map(str, names))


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
