"""Where a middleware must stand in the list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from langchain.agents.middleware import AgentMiddleware

from agentkit._options import is_plain_function, require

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
