"""Counts tokens offline with Qwen's tokenizer."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, MessageLikeRepresentation, convert_to_messages
from langchain_core.utils.function_calling import convert_to_openai_tool

# <|im_start|>, the role, a line break, <|im_end|> and another line break.
_TOKENS_PER_MESSAGE = 5
# The true cost depends on the image's size; this is about one megapixel.
_TOKENS_PER_IMAGE = 1280


def count_tokens(
    messages: str | Iterable[MessageLikeRepresentation], *, tools: Sequence[Any] | None = None
) -> int:
    """Count tokens with Qwen's own tokenizer, without a key or a network.

    LangChain's default estimate assumes English and counts less than half of a Chinese text.

    Args:
        messages: A conversation, or plain text. Reasoning counts only in the tool loop since
            the user's last message, and each image counts as 1,280 tokens.
        tools: Tools whose definitions should be counted too.

    Returns:
        The number of tokens: an estimate for a conversation, as the service adds its own template.

    Example:
        ```python
        SummarizationMiddleware(model, trigger=("fraction", 0.8), token_counter=count_tokens)
        ```
    """
    # This module loads the SDK, which importing agentkit.tongyi must not.
    from agentkit.tongyi._messages import pieces_of, reasoning_of

    total = sum(_count_json(convert_to_openai_tool(tool)) for tool in tools or ())
    if isinstance(messages, str):
        return total + len(encode(messages))
    conversation = convert_to_messages(messages)
    for message in takewhile(lambda each: each.type != "human", reversed(conversation)):
        if isinstance(message, AIMessage) and message.tool_calls:
            total += len(encode(reasoning_of(message)))
    for message in conversation:
        total += _TOKENS_PER_MESSAGE
        for kind, block in pieces_of(message):
            if kind == "text":
                total += len(encode(block["text"]))
            elif kind == "image":
                total += _TOKENS_PER_IMAGE
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            total += _count_json({"name": call["name"], "arguments": call["args"]})
    return total


def encode(text: str) -> list[int]:
    """Return the token ids of `text`."""
    return list(_tokenizer().encode(text))


def _count_json(value: object) -> int:
    return len(encode(json.dumps(value, ensure_ascii=False, default=str)))


@cache
def _tokenizer() -> Any:
    from dashscope import get_tokenizer

    # The SDK has one vocabulary for every Qwen model.
    return get_tokenizer("qwen-max")
