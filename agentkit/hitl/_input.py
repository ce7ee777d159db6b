"""Check what `send` was given, and make the graph's input from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias
from uuid import uuid4

from langchain_core.messages import BaseMessage, MessageLikeRepresentation, convert_to_messages

from agentkit._errors import AgentConfigError
from agentkit._upstream import Graph, backend_tools, with_subgraphs
from agentkit.middlewares.client_tool import Definition, read_definitions

Messages: TypeAlias = str | BaseMessage | Sequence[MessageLikeRepresentation]
ClientTools: TypeAlias = Sequence[Mapping[str, Any]] | None


def graph_input(agent: Graph, given: Messages, client_tools: ClientTools) -> dict[str, Any]:
    # A tuple is LangChain's (role, text) form of one message.
    is_one = isinstance(given, str | BaseMessage | Mapping) or not isinstance(given, Iterable)
    is_pair = isinstance(given, tuple) and all(isinstance(part, str) for part in given)
    listed: Any = [given] if is_one or is_pair else given
    try:
        messages = convert_to_messages(listed)
    except (ValueError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise AgentConfigError(
            f"send() takes text, a message or a list of them: {reason}"
        ) from None
    if not messages or (isinstance(given, str) and not given.strip()):
        raise AgentConfigError("send() got an empty message. To go on without one, call recover().")
    # A turn is known by its message's id before the graph would give it one.
    messages = [m if m.id else m.model_copy(update={"id": str(uuid4())}) for m in messages]
    if client_tools is None:
        return {"messages": messages}
    definitions = checked_client_tools(agent, client_tools)
    has_key = "client_tools" in agent.channels
    return {"messages": messages, **({"client_tools": definitions} if has_key else {})}


def checked_client_tools(agent: Graph, client_tools: object) -> list[Definition]:
    graphs = with_subgraphs(agent)
    definitions = read_definitions(client_tools, {n for g in graphs for n in backend_tools(g)})
    if definitions and "client_tools" not in agent.channels:
        raise AgentConfigError(
            "This agent takes no client tools. Add ClientToolMiddleware() to its middleware; a "
            "workflow around it needs a `client_tools` state key too."
        )
    return definitions
