"""Find what a rewind would drop, and refuse one that could repeat or hide an effect."""

from collections.abc import Iterator, Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from agentkit import _marks as marks
from agentkit._errors import AgentConfigError, NotAllowedError
from agentkit._ledger import sql
from agentkit._messages import every_call, message_in, users_messages
from agentkit._text import say, shorten
from agentkit.hitl._view import ThreadView


def dropped_from(view: ThreadView, message_id: str | None) -> list[BaseMessage]:
    messages = view.top.messages
    found = [m for m in users_messages(messages) if message_id in (None, m.id)]
    if not found:
        which = "" if message_id is None else f" {shorten(repr(message_id), 80)}"
        raise AgentConfigError(
            f"This thread has no message{which} of the user's to rewind to. One that has been "
            "summarized cannot be reached."
        )
    return messages[next(n for n, message in enumerate(messages) if message is found[-1]) :]


def removed_from(view: ThreadView, message_id: str | None) -> list[BaseMessage]:
    """Without the outcome of an earlier turn's review, or that call would seem to wait for ever."""
    dropped = dropped_from(view, message_id)
    earlier = _proposed_in(view.top.messages[: -len(dropped)])
    spared: set[int] = set()
    for n, message in enumerate(dropped):
        if isinstance(message, AIMessage) and marks.DELIVERY in message.response_metadata:
            call = (message.tool_calls[0]["name"], message.tool_calls[0]["args"])
            if call in earlier or call not in _proposed_in(dropped[:n]):
                spared |= {n - 1, n, n + 1}  # with its note and its result
    return [message for n, message in enumerate(dropped) if n not in spared]


def _proposed_in(messages: Sequence[BaseMessage]) -> list[tuple[str, object]]:
    own = [message for message in messages if marks.DELIVERY not in message.response_metadata]
    return [(call["name"], call["args"]) for call, _ in every_call(own)]


def refuse_past_an_effect(view: ThreadView, dropped: list[BaseMessage]) -> None:
    """It may block."""
    if name := next(_effects(view, dropped), None):
        raise NotAllowedError(say("error.past_an_effect", view.store.language, name=name))


def _effects(view: ThreadView, dropped: list[BaseMessage]) -> Iterator[str]:
    yield from (pause.call.name for pause in view.pauses if pause.follows_an_approval)
    results = [message for message in dropped if isinstance(message, ToolMessage)]
    for result in results:
        outcome = result.response_metadata.get(marks.OUTCOME, {})
        has_run = outcome.get("decision") and outcome.get("executed_args") is not None
        if has_run or marks.APPROVED in result.response_metadata:
            yield result.name or "a tool"
    # Only the ledger knows of a sub-agent's calls, and of one that is still to get its result.
    turns = {message.id for message in dropped}
    earlier = view.top.messages[: -len(dropped)]
    kept = {message.tool_call_id for message in earlier if isinstance(message, ToolMessage)}
    view.store.read(sql.READ_ALL)
    for name, attempt in [(r.name, r.attempt) for r in view.store.records.values() if r.attempt]:
        if "turn" in attempt:
            is_dropped = attempt["turn"] in turns
        else:  # format 1 does not say when, so it counts unless its result is kept
            answer = message_in(attempt.get("result"), ...)
            is_kept = answer is not None and answer.tool_call_id in kept
            is_dropped = not is_kept and bool(results or view.top.snapshot.tasks)
        if is_dropped:
            yield name
