"""What a route takes from its requests, beyond text, answers and tools."""

from collections.abc import Collection
from dataclasses import dataclass

import ag_ui.core as ui

from agentkit._errors import AgentConfigError
from agentkit._state import has_any_approval
from agentkit._text import shorten
from agentkit._upstream import Graph, with_subgraphs

MAX_CONTEXT_CHARACTERS = 20_000
# Each shows that the agent has one of the pack's layers around its model calls.
_LAYER_KEYS = ("client_tools", "pii_salt", "run_tokens")


@dataclass(frozen=True)
class Intake:
    media: Collection[str]
    context: bool
    rewind: bool

    def check(self, agent: Graph) -> None:
        graphs = with_subgraphs(agent)
        has_layer = (has_any_approval(g) or g.channels.keys() & set(_LAYER_KEYS) for g in graphs)
        if self.context and not any(has_layer):
            raise AgentConfigError(
                "accept_context needs middleware to show the context to the model. Add "
                "ClientToolMiddleware() to the agent."
            )

    def page_context(self, run: ui.RunAgentInput) -> str | None:
        entries = (run.context or ()) if self.context else ()
        text = "\n".join(f"{entry.description}: {entry.value}" for entry in entries)
        return shorten(text, MAX_CONTEXT_CHARACTERS) or None
