"""What is checked as an agent is built: the middleware list and the state schemas."""

import operator
import typing
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import combinations, product
from types import UnionType
from typing import Annotated, Any, NamedTuple, NotRequired, Required

from langchain.agents import middleware as built_ins
from langgraph.channels import BaseChannel

from agentkit import _upstream as upstream
from agentkit import middlewares as pack
from agentkit._checks._run_time import checked, explain_parallel_writes
from agentkit._compact_state import Deltas
from agentkit._errors import AgentConfigError
from agentkit._model_calls import is_packs_hook
from agentkit._options import Placement, is_typo, read_placements
from agentkit._steps import accepts
from agentkit._text import describe
from agentkit._upstream import WRAP_HOOKS, Graph, Middleware
from agentkit.middlewares.audit import append_entries

Stack = Sequence[Middleware]

_USERS_CALL = 3  # the stack level of the call to create_agent
_PACKS_REDUCERS = {"audit": append_entries, "hook_trace": operator.add}


def build_checked(build: Callable[[Stack], Any], middleware: Stack, state_schema: Any) -> Graph:
    _check_names(middleware)
    declared = _declarations(middleware, state_schema)
    _check_reducers(declared)
    _check_compaction(declared)
    doubts = list(_check_order(middleware))
    agent: Graph = build(checked(middleware, frozenset(declared)))
    _check_tool_rules(middleware, agent)
    explain_parallel_writes(agent, {key: each[-1].where for key, each in declared.items()})
    for doubt in (*doubts, *_bad_pairs(middleware)):
        warnings.warn(doubt, stacklevel=_USERS_CALL)
    return agent


def _check_names(middleware: Stack) -> None:
    for each in middleware:
        if not isinstance(each, built_ins.AgentMiddleware):
            raise AgentConfigError(
                f"The middleware list holds {each!r}, which is not a middleware object. Call a "
                "class, as in AuditMiddleware(), and pass functions to create_middleware()."
            )
    for name, count in Counter(each.name for each in middleware).items():
        if count > 1:
            raise AgentConfigError(
                f"{count} middleware are named {name!r}, and LangChain tells them apart by name. "
                "Merge them into one, or give each a subclass or a `name` of its own."
            )


# The order that each middleware's `placement` asks for.


def _check_order(middleware: Stack) -> Iterator[str]:
    """Raises for a rule that is required, and yields a warning for any other."""
    rules: dict[str, Sequence[Placement]] = {each.name: () for each in middleware}
    for each in middleware:
        declared = getattr(each, "placement", None)
        try:
            rules[each.name] = () if declared is None else read_placements(declared, each.name)
        except AgentConfigError as error:
            if _is_meant_as_a_rule(declared):
                raise
            yield f"{error} It is ignored; if it means something else, rename it."
    for outer, inner in combinations(middleware, 2):
        broken = [(r, inner, outer) for r in rules[inner.name] if _picks(r.before, outer, inner)]
        broken += [(r, outer, inner) for r in rules[outer.name] if _picks(r.after, inner, outer)]
        for rule, owner, other in broken:
            harm = rule.because.replace("{self}", owner.name).replace("{other}", other.name)
            fix = f"List {inner.name} first."
            problem = f"{inner.name} is listed after {outer.name}, so {harm.rstrip('.')}. {fix}"
            if rule.required:
                raise AgentConfigError(problem)
            yield problem


def _is_meant_as_a_rule(declared: object) -> bool:
    """A middleware may have an attribute of this name for a purpose of its own."""
    parts = declared if isinstance(declared, list | tuple | set) else [declared]
    return any(isinstance(part, Placement | type) for part in parts)


def _picks(others: Any, other: Middleware, owner: Middleware) -> bool:
    if isinstance(others, type | tuple | None):
        return isinstance(other, others or ())
    try:
        return bool(others(other))
    except Exception as error:
        raise AgentConfigError(
            f"A function in {owner.name}'s placement failed on {other.name}: {describe(error)}. "
            "It must take any middleware, and return whether the rule is about it."
        ) from error


# Parts that work badly together, where no `placement` can say so.


def _bad_pairs(middleware: Stack) -> Iterator[str]:
    for (position, one), (other_position, other) in product(enumerate(middleware), repeat=2):
        is_inside = other_position > position
        hides = isinstance(other, built_ins.ModelRetryMiddleware) and other.on_failure != "error"
        if isinstance(one, built_ins.ModelFallbackMiddleware) and hides and is_inside:
            yield (
                f"{other.name} turns its last failure into a reply, so {one.name} never hears of "
                f"it. Give {other.name} on_failure='error'."
            )
        if isinstance(one, built_ins.HumanInTheLoopMiddleware) and one.interrupt_mode == "batched":
            # after_model hooks run from the end of the list.
            for hook in ("before_agent", "before_model", *(["after_model"] if is_inside else [])):
                if "tools" in upstream.jump_targets(other, hook):
                    yield (
                        f"{other.name}.{hook} can jump to 'tools', which skips the batched approval"
                        f" of {one.name}. Use ApprovalMiddleware, or interrupt_mode='per_call'."
                    )


# Rules that name a tool which does not exist.


def _check_tool_rules(middleware: Stack, agent: Graph) -> None:
    known = upstream.backend_tools(agent).keys()
    has_client_tools = any(isinstance(each, pack.ClientToolMiddleware) for each in middleware)
    # A tool that arrives at run time needs one wrapper to offer it and one to run it.
    may_bring = (any(_may_bring_tools(each, hook) for each in middleware) for hook in WRAP_HOOKS)
    more_may_arrive = has_client_tools or all(may_bring)
    for each in middleware:
        named = _tools_named_by(each)
        exempt = getattr(each, "_exempt", ())
        for name in (name for name in named if name not in known):
            # A tool that has a rule of its own is not what was meant.
            others = [tool for tool in known if tool not in (*named, *exempt)]
            typos = [tool for tool in others if is_typo(name, tool)]
            if more_may_arrive and not typos:
                continue
            meant = typos or get_close_matches(name, others)
            hint = f" Did you mean {meant[0]!r}?" if meant else ""
            problem = (
                f"{each.name} has a rule for {name!r}, but the agent has no such tool, so the rule "
                f"would never apply.{hint} Correct the name or add the tool; the agent's tools are "
                f"{sorted(known)}."
            )
            if more_may_arrive:
                problem += (
                    f" If {name!r} is a tool that arrives at run time, name it less like "
                    f"{meant[0]!r}, or give ApprovalMiddleware the rule {{{meant[0]!r}: False}}."
                )
            raise AgentConfigError(problem)


def _may_bring_tools(middleware: Middleware, hook: str) -> bool:
    """Neither the pack's wrap hooks nor LangChain's do, client tools aside."""
    is_built_in = any(type(middleware) is each for each in vars(built_ins).values())
    is_known = is_built_in or is_packs_hook(middleware, hook)
    return upstream.has_hook(middleware, hook) and not is_known


def _tools_named_by(middleware: Middleware) -> Collection[str]:
    if isinstance(middleware, built_ins.HumanInTheLoopMiddleware):
        return middleware.interrupt_on
    if isinstance(middleware, pack.ToolCacheMiddleware | pack.RateLimitMiddleware):
        return middleware._tool_names
    return middleware._rules if isinstance(middleware, pack.ApprovalMiddleware) else ()


# Reducers that LangGraph would drop, and schemas that clash with `CompactState`.


class Declaration(NamedTuple):
    where: str
    hint: Any

    @property
    def extras(self) -> tuple[Any, ...]:
        """The items of its `Annotated[...]`, if that is where LangGraph looks for it."""
        is_wrapped = typing.get_origin(self.hint) in (Required, NotRequired)
        hint = typing.get_args(self.hint)[0] if is_wrapped else self.hint
        return typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()

    @property
    def merges(self) -> bool:
        """As LangGraph decides it: a channel anywhere, or a reducer in last place."""
        return any(map(_is_channel, self.extras)) or any(map(_is_reducer, self.extras[-1:]))


def _declarations(middleware: Stack, state_schema: type | None) -> dict[str, list[Declaration]]:
    """Each state key's declarations. The last one wins."""
    owners = [(each.name, each.state_schema) for each in middleware]
    declared: dict[str, list[Declaration]] = {}
    for owner, schema in [*owners, ("create_agent", state_schema or built_ins.AgentState)]:
        for each in _lineage(schema):
            for key, hint in typing.get_type_hints(each, include_extras=True).items():
                where = f"{each.__name__} (the state_schema of {owner})"
                declared.setdefault(key, []).append(Declaration(where, hint))
    return declared


def _lineage(schema: type) -> Iterator[type]:
    schema = typing.get_origin(schema) or schema
    for base in getattr(schema, "__orig_bases__", ()):
        if hasattr(base, "__total__"):
            yield from _lineage(base)
    yield schema


def _all_extras(hint: Any) -> Iterator[Any]:
    """Also those that LangGraph does not look for, inside a union or ReadOnly."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        yield from (*_all_extras(parts[0]), *parts[1:])
    elif origin is UnionType or not isinstance(origin, type):  # but not the items of a list
        for part in parts:
            yield from _all_extras(part)


def _is_channel(extra: object) -> bool:
    return issubclass(extra if isinstance(extra, type) else type(extra), BaseChannel)


def _is_reducer(extra: object) -> bool:
    return callable(extra) and not isinstance(extra, type) and accepts(extra, 2)


def _check_reducers(declared: Mapping[str, list[Declaration]]) -> None:
    for key, (*earlier, final) in declared.items():
        if final.merges:
            continue
        lost = f"The reducer of state key {key!r} is lost"
        if reducer := next(filter(_is_reducer, final.extras), None):
            name = getattr(reducer, "__name__", "reducer")
            raise AgentConfigError(
                f"{lost}: in {final.where} it is not the last item of Annotated[...], and "
                f"LangGraph looks only there. Write Annotated[type, marker, {name}]."
            )
        if any(_is_reducer(extra) or _is_channel(extra) for extra in _all_extras(final.hint)):
            raise AgentConfigError(
                f"{lost}: in {final.where} its Annotated[...] is inside another type, and "
                "LangGraph looks only at the outermost. Write Annotated[type | None, reducer], "
                "with nothing around it but NotRequired[...]."
            )
        if first := next((each for each in earlier if each.merges), None):
            raise AgentConfigError(
                f"{lost}: {first.where} declares it with one, then {final.where} declares it "
                "again without. Remove the second declaration, or repeat the reducer there."
            )


def _check_compaction(declared: Mapping[str, list[Declaration]]) -> None:
    messages = declared["messages"]
    if not any(map(_is_compact, messages)):
        return
    if not _is_compact(messages[-1]):
        raise AgentConfigError(
            f"{messages[-1].where} ends up with ordinary 'messages', which turns CompactState off. "
            "Give create_agent a state_schema that has CompactState as its last base."
        )
    for key, reducer in _PACKS_REDUCERS.items():
        *earlier, final = declared[key]
        if not _is_compact(final):  # a subclass has taken the key back
            continue
        for each in earlier:
            if not _is_compact(each) and reducer not in each.extras:
                raise AgentConfigError(
                    f"{each.where} declares {key!r}, a key that CompactState keeps for agentkit's "
                    "own middleware. Rename yours."
                )


def _is_compact(declaration: Declaration) -> bool:
    return any(isinstance(extra, Deltas) for extra in declaration.extras)
