"""Leave a signed thought as the model wrote it, since its provider refuses any change."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..._model_calls import is_signed_thought
from ._placeholders import M, Rewrite, rewrite_blocks, rewrite_message


def signed_thoughts(message: BaseMessage) -> dict[int, Any]:
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return {}
    return {n: block for n, block in enumerate(message.content) if is_signed_thought(block)}


def rewrite_unsigned(message: M, rewrite: Rewrite) -> M:
    if not (thoughts := signed_thoughts(message)):
        return rewrite_message(message, rewrite)
    rest = rewrite_message(_with_blocks(message, dict.fromkeys(thoughts, "")), rewrite)
    return _with_blocks(rest, thoughts)


def with_thoughts_as_written(message: M, restored: Mapping[str, str]) -> M:
    """Version 0.1.0 stored thoughts with the values put back. This takes just those out again."""
    if not restored or not (thoughts := signed_thoughts(message)):
        return message
    names = {value: f"[{name}]" for name, value in restored.items()}
    values = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def undo(text: str) -> str:
        return values.sub(lambda found: names[found[0]], text)

    return _with_blocks(message, {n: rewrite_blocks(block, undo) for n, block in thoughts.items()})


def _with_blocks(message: M, blocks: Mapping[int, Any]) -> M:
    content = [blocks.get(n, block) for n, block in enumerate(message.content)]
    return message.model_copy(update={"content": content})
