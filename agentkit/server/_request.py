"""Read a run request, refusing quickly what is malformed or too large."""

from typing import Any

from ag_ui.core import RunAgentInput, UserMessage
from fastapi import HTTPException, Request
from pydantic import ValidationError

from agentkit._errors import AgentConfigError
from agentkit._text import explain, shorten
from agentkit._upstream import Graph
from agentkit.hitl import checked_client_tools
from agentkit.middlewares.client_tool import Definition
from agentkit.server._wire import load_json

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_MESSAGES = 10_000
MAX_PARTS = 20_000
MAX_ID_CHARACTERS = 200


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    # Another site's page can post text or a form with the user's cookies, but not JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the request as Content-Type: application/json.")
    too_large = HTTPException(413, f"The request is over the limit of {limit:,} bytes.")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


def parse(body: bytes, agent: Graph) -> tuple[RunAgentInput, list[Definition]]:
    given = load_json(body)
    _check_counts(given)
    try:
        run = RunAgentInput.model_validate(given)
    except ValidationError as error:
        raise HTTPException(422, f"Invalid RunAgentInput: {shorten(explain(error), 500)}") from None
    ids = [("threadId", run.thread_id), ("runId", run.run_id)]
    ids += [("A user message's id", m.id) for m in run.messages if isinstance(m, UserMessage)]
    for name, value in ids:
        check_id(name, value)
    try:
        return run, checked_client_tools(agent, [dict(tool) for tool in run.tools or ()])
    except AgentConfigError as error:
        raise HTTPException(422, str(error)) from None


def _check_counts(given: Any) -> None:
    """Each of these becomes a model, or several errors, in one call that holds the GIL."""
    messages = _listed(given, "messages")
    if max(len(messages), len(_listed(given, "resume"))) > MAX_MESSAGES:
        raise HTTPException(413, f"The limit is {MAX_MESSAGES:,} messages or resume entries.")
    parts = [_listed(m, key) for m in messages for key in ("content", "toolCalls", "tool_calls")]
    if sum(map(len, [*parts, _listed(given, "context"), _listed(given, "tools")])) > MAX_PARTS:
        raise HTTPException(
            413,
            f"The limit is {MAX_PARTS:,} content parts, tool calls, tools and context entries "
            "together. The history may be left out.",
        )


def _listed(holder: Any, key: str) -> list[Any]:
    found = holder.get(key) if isinstance(holder, dict) else None
    return found if isinstance(found, list) else []


def check_id(name: str, value: str) -> None:
    if not 0 < len(value) <= MAX_ID_CHARACTERS or not value.isprintable():
        raise HTTPException(422, f"{name} must be 1 to {MAX_ID_CHARACTERS} printable characters.")
