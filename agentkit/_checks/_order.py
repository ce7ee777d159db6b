"""Hold the list to the `placement` that each middleware declares."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from agentkit._errors import AgentConfigError
from agentkit._placement import Placement, read_placements
from agentkit._text import describe
from agentkit._upstream import Middleware


def check_order(middleware: Sequence[Middleware]) -> Iterator[str]:
    """Raises for a rule that is required, and yields a warning for any other."""
    ruled = []
    for each in middleware:
        declared = getattr(each, "placement", None)
        try:
            ruled.append((each, () if declared is None else read_placements(declared, each.name)))
        except AgentConfigError as error:
            if _is_meant_as_a_rule(declared):
                raise
            ruled.append((each, ()))
            yield f"{error} It is ignored; if it means something else, rename it."
    for (outer, outer_rules), (inner, inner_rules) in combinations(ruled, 2):
        broken = [(r, inner, outer) for r in inner_rules if _picks(r.before, outer, inner)]
        broken += [(r, outer, inner) for r in outer_rules if _picks(r.after, inner, outer)]
        for rule, owner, other in broken:
            harm = rule.because.replace("{self}", owner.name).replace("{other}", other.name)
            problem = (
                f"{inner.name} is listed after {outer.name}, so {harm.rstrip('.')}. List "
                f"{inner.name} first."
            )
            if rule.required:
                raise AgentConfigError(problem)
            yield problem


def _is_meant_as_a_rule(declared: object) -> bool:
    """A middleware may have an attribute of this name for a purpose of its own."""
    parts = declared if isinstance(declared, list | tuple | set) else [declared]
    return any(isinstance(part, Placement | type) for part in parts)


def _picks(others: Any, other: Middleware, owner: Middleware) -> bool:
    if others is None:
        return False
    if isinstance(others, type | tuple):
        return isinstance(other, others)
    try:
        return bool(others(other))
    except Exception as error:
        raise AgentConfigError(
            f"A function in {owner.name}'s placement failed on {other.name}: {describe(error)}. "
            "It must take any middleware, and return whether the rule is about it."
        ) from error
