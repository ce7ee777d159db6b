"""Find what a provider refuses in the history, and show the model a notice in its place.

A turn that fails stores nothing about why. So the next one sends the history as it is, and only if
that is refused looks for the cause: a throttle or an outage can never set anything aside.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    ToolMessage,
    get_notification_metadata,
)

from ..._messages import DELIVERY_SOURCE, OUTCOME_KEY
from ..._model_calls import is_signed_thought
from ._loops import ending_of, folded, repeated_rounds

_MOST_TRIED_ALONE = 6
_USERS = "[A message is left out here, because the model's service refused its content.]"
_TOOLS = (
    "[The call {}, but what it returned is left out, because the model's service refused its "
    "content. Do not call it again to see that.]"
)
_NO_REPLY = "[No reply was given.]"
_MEDIA = ("image", "audio", "video", "file")


def suspects(history: Sequence[AnyMessage]) -> Iterator[set[str]]:
    """What to try setting aside, the least first. The turn's own input is never among it."""
    newest = max((n for n, m in enumerate(history) if isinstance(m, HumanMessage)), default=0)
    earlier = [
        m for before, m in pairwise([None, *history[:newest]]) if m and not _is_ours(m, before)
    ]
    answered = max((n for n, m in enumerate(earlier) if isinstance(m, AIMessage)), default=-1)
    unanswered = _ids(earlier[answered + 1 :])
    if 1 < len(unanswered) <= _MOST_TRIED_ALONE:
        yield from ({each} for each in unanswered)
    if unanswered:
        yield set(unanswered)
    # One model may have taken what the next cannot.
    if with_media := _ids([m for m in earlier[: answered + 1] if _has_media(m)]):
        yield set(with_media)
        if unanswered:
            yield {*with_media, *unanswered}
    if repeated := repeated_rounds(history[:newest]):
        yield repeated


def with_signed_thoughts(history: Sequence[AnyMessage]) -> set[str]:
    """A signature can cover the whole prompt before it, so one that fails spoils all after it."""
    replies = (m for m in history if isinstance(m, AIMessage) and isinstance(m.content, list))
    return {m.id for m in replies if m.id and any(map(is_signed_thought, m.content))}


def with_notices(history: Sequence[AnyMessage], set_aside: Collection[str]) -> list[AnyMessage]:
    set_aside = {*set_aside, *_blocked(history)}
    noticed = [_notice(message) if message.id in set_aside else message for message in history]
    return list(folded(noticed, set_aside))


def _blocked(history: Sequence[AnyMessage]) -> Iterator[str]:
    """What Gemini or Anthropic answered with an empty reply, where others give an error."""
    start = 0
    for n, message in enumerate(history):
        if isinstance(message, AIMessage):
            said = message.response_metadata
            is_blocked = (said.get("prompt_feedback") or {}).get("block_reason")
            if (is_blocked or said.get("stop_reason") == "refusal") and not message.tool_calls:
                yield from _ids(history[start:n])
                if message.id and not message.text:
                    yield message.id
            start = n + 1


def _notice(message: AnyMessage) -> AnyMessage:
    if isinstance(message, AIMessage):
        blocks = message.content if isinstance(message.content, list) else [message.content]
        rest = [block for block in blocks if block and not is_signed_thought(block)]
        if rest or message.tool_calls:
            return message.model_copy(update={"content": rest})
        return AIMessage(_NO_REPLY, id=message.id)
    text = _TOOLS.format(ending_of(message)) if isinstance(message, ToolMessage) else _USERS
    return message.model_copy(update={"content": text})


def _ids(messages: Sequence[AnyMessage]) -> list[str]:
    return [m.id for m in messages if m.id and isinstance(m, HumanMessage | ToolMessage)]


def _is_ours(message: AnyMessage, before: AnyMessage | None) -> bool:
    """A guard's reply, or a review's call, does not show that the provider took anything."""
    note = get_notification_metadata(before) if before else None
    is_a_delivery = note is not None and note["source"] == DELIVERY_SOURCE
    is_signed = OUTCOME_KEY in message.response_metadata
    return isinstance(message, AIMessage) and (is_signed or is_a_delivery)


def _has_media(message: AnyMessage) -> bool:
    return any(block["type"] in _MEDIA for block in message.content_blocks)
