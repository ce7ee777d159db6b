"""Find schemas that would turn `CompactState` off, or lose a key to it."""

import operator
from collections.abc import Mapping

from agentkit._checks._reducers import Declaration
from agentkit._compact_state import Deltas
from agentkit._errors import AgentConfigError
from agentkit.middlewares.audit import append_entries

_PACKS_REDUCERS = {"audit": append_entries, "hook_trace": operator.add}


def check_compaction(declared: Mapping[str, list[Declaration]]) -> None:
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
