"""How entries, which are plain JSON dicts, add up to a trail."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias, TypedDict

Entry: TypeAlias = dict[str, Any]
State: TypeAlias = Mapping[str, Any]

# On an entry in the trail, until the sink has taken it.
UNSENT = "unsent"
_id_of = itemgetter("id")


def append_entries(trail: list[Entry], new: list[Entry]) -> list[Entry]:
    """Append, skipping ids already there: a nested agent hands back its whole trail.

    The newest entry's `keep` bounds the result. It travels in the data so that every schema and
    workflow honours it, and so that a replay gives the same trail after the option has changed.
    An unsent entry outlasts the bound, until it is written again without its mark.
    """
    keep, ids = bound_of(new), set(map(_id_of, new))
    if not keep and len(ids) == len(new) and ids.isdisjoint(map(_id_of, trail)):
        return [*trail, *new]  # the usual write, which need not index a long trail
    known = {entry["id"]: entry for entry in trail}
    sent = {entry["id"]: entry for entry in new if UNSENT not in entry}
    if keep:
        # What comes before a known entry was here too, and has been dropped.
        new = new[max((n for n, entry in enumerate(new) if entry["id"] in known), default=0) :]
    for entry in new:
        known.setdefault(entry["id"], entry)
    longer = [sent.get(key, entry) if UNSENT in entry else entry for key, entry in known.items()]
    return [*(e for e in longer[:-keep] if UNSENT in e), *longer[-keep:]] if keep else longer


def append_writes(trail: list[Entry], writes: Sequence[list[Entry]]) -> list[Entry]:
    """`append_entries` for each write in turn. Those that drop nothing can go in as one."""
    if not any(map(bound_of, writes)):
        return append_entries(trail, list(chain.from_iterable(writes)))
    return reduce(append_entries, writes, trail)


def bound_of(entries: Sequence[Entry]) -> int | None:
    return entries[-1].get("keep") if entries else None


class Round(TypedDict):
    """The model's last reply, and the calls that have been recorded since."""

    id: str
    tool_call_ids: list[str]
    recorded: dict[str, list[str]]
    """Each call's id and name, by the id of its entry."""


def last_round(state: State, new: Iterable[Entry] = ()) -> Round | None:
    """From the trail, or from `audit_round` if the trail has dropped that reply."""
    recorded: dict[str, list[str]] = {}
    trail = state.get("audit", [])
    # What lies past the bound is unsent, with gaps between.
    for entry in reversed([*trail[-(bound_of(trail) or 0) :], *new]):
        if entry["kind"] == "model":
            return Round(id=entry["id"], tool_call_ids=entry["tool_call_ids"], recorded=recorded)
        if entry["kind"] == "tool":
            recorded[entry["id"]] = [entry["tool_call_id"], entry["name"]]
    noted: Round | None = state.get("audit_round")
    return {**noted, "recorded": noted["recorded"] | recorded} if noted else None


def merge_rounds(old: Round, new: Round) -> Round:
    """Parallel calls each add their own entry to the same round."""
    is_same = old and old["id"] == new["id"]
    return {**new, "recorded": old["recorded"] | new["recorded"]} if is_same else new
