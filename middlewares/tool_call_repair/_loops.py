"""Fold a loop of identical calls into its last round, since DashScope refuses such a history."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from langchain_core.messages import AnyMessage, ToolMessage

from ..._messages import signed_status

_FOLDED = "repeated:{}"
_NOTE = "\n[The same was called before this, and those calls are left out. In order, each: {}.]"


def repeated_rounds(history: Sequence[AnyMessage]) -> set[str]:
    """Marks for the replies whose calls the very next reply made again."""
    rounds = [
        (m.id, [(call["name"], call["args"]) for call in getattr(m, "tool_calls", ())])
        for m in history
        if not isinstance(m, ToolMessage)
    ]
    pairs = pairwise(rounds)
    return {_FOLDED.format(id_) for (id_, calls), (_, again) in pairs if calls and calls == again}


def folded(history: Sequence[AnyMessage], marks: Collection[str]) -> Iterator[AnyMessage]:
    is_left_out = False
    endings: list[str] = []
    for message in history:
        if not isinstance(message, ToolMessage):
            is_left_out = _FOLDED.format(message.id) in marks
        elif is_left_out:
            endings.append(ending_of(message))
        elif endings:
            message, endings = _with_text(message, _NOTE.format(", ".join(endings))), []
        if not is_left_out:
            yield message


def ending_of(result: ToolMessage) -> str:
    if signed_status(result) == "unknown":
        return "may have taken effect"
    return "succeeded" if result.status == "success" else "gave an error"


def _with_text(message: AnyMessage, text: str) -> AnyMessage:
    old = message.content
    new = old + text if isinstance(old, str) else [*old, {"type": "text", "text": text}]
    return message.model_copy(update={"content": new})
