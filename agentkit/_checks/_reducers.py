"""Find reducers that LangGraph would drop, and explain the ones that are missing."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Required,
    get_args,
    get_origin,
    get_type_hints,
)

from langchain.agents.middleware import AgentState
from langgraph.channels import BaseChannel, LastValue
from langgraph.errors import InvalidUpdateError

from agentkit._errors import AgentConfigError
from agentkit._upstream import Graph, Middleware


class Declaration(NamedTuple):
    where: str
    extras: tuple[Any, ...]
    all_extras: tuple[Any, ...]
    """Also those that LangGraph does not look for, inside a union or ReadOnly."""

    @property
    def merges(self) -> bool:
        """As LangGraph decides it: a channel anywhere, or a reducer in last place."""
        return any(map(_is_channel, self.extras)) or any(map(_is_reducer, self.extras[-1:]))


def declarations(
    middleware: Sequence[Middleware], state_schema: type | None
) -> dict[str, list[Declaration]]:
    """Each state key's declarations. The last one wins."""
    owners = [(each.name, each.state_schema) for each in middleware]
    declared: dict[str, list[Declaration]] = {}
    for owner, schema in [*owners, ("create_agent", state_schema or AgentState)]:
        for each in _lineage(schema):
            for key, hint in get_type_hints(each, include_extras=True).items():
                where = f"{each.__name__} (the state_schema of {owner})"
                declaration = Declaration(where, _extras(hint), tuple(_all_extras(hint)))
                declared.setdefault(key, []).append(declaration)
    return declared


def _lineage(schema: type) -> Iterator[type]:
    schema = get_origin(schema) or schema
    for base in getattr(schema, "__orig_bases__", ()):
        if hasattr(base, "__total__"):
            yield from _lineage(base)
    yield schema


def _extras(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) in (Required, NotRequired):
        (hint,) = get_args(hint)
    return get_args(hint)[1:] if get_origin(hint) is Annotated else ()


def _all_extras(hint: Any) -> Iterator[Any]:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        yield from (*_all_extras(parts[0]), *parts[1:])
    elif origin is UnionType or not isinstance(origin, type):  # but not the items of a list
        for part in parts:
            yield from _all_extras(part)


def _is_channel(extra: object) -> bool:
    return issubclass(extra if isinstance(extra, type) else type(extra), BaseChannel)


def _is_reducer(extra: Any) -> bool:
    if isinstance(extra, type) or not callable(extra):
        return False
    try:
        inspect.signature(extra).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def check_reducers(declared: Mapping[str, list[Declaration]]) -> None:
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
        if any(_is_reducer(extra) or _is_channel(extra) for extra in final.all_extras):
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


class ParallelWriteError(AgentConfigError, InvalidUpdateError):
    """Still LangGraph's error, for code that catches that."""


def explain_parallel_writes(agent: Graph, declared: Mapping[str, list[Declaration]]) -> None:
    class ExplainedLastValue(LastValue[Any]):
        def update(self, values: Sequence[Any]) -> bool:
            if len(values) > 1:
                raise ParallelWriteError(
                    f"{len(values)} parallel tool calls wrote state key {self.key!r}, which has no "
                    f"reducer to merge them. In {declared[self.key][-1].where}, declare it as "
                    f"{self.key}: {_suggestion(values[0])}. The writes are kept: with the "
                    "reducer in place the thread goes on."
                )
            return super().update(values)

    for key in declared:
        if type(channel := agent.channels.get(key)) is LastValue:
            agent.channels[key] = ExplainedLastValue(channel.typ, key)


def _suggestion(value: object) -> str:
    kind = type(value).__name__
    if isinstance(value, dict | set):
        return f"Annotated[{kind}, operator.or_]"
    if isinstance(value, list | int | float) and not isinstance(value, bool):
        return f"Annotated[{kind}, operator.add], and write only what each call adds"
    return f"Annotated[{kind}, lambda old, new: new]"
