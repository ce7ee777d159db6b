import json
import operator
from functools import reduce

from langchain_core.messages import AIMessage
from langchain_core.tools import tool

KEY = "sk-only-for-tests-0123456789"
PIXEL = "iVBORw0KGgo="


@tool
def get_weather(city: str) -> str:
    """查询城市天气。"""
    return f"{city}：晴"


@tool
def get_air_quality(city: str) -> str:
    """查询空气质量。"""
    return f"{city}：优"


def joined(chunks):
    return reduce(operator.add, chunks)


def names_and_args(message):
    return [(call["name"], call["args"]) for call in message.tool_calls]


def with_usage(text, sent, written, **details):
    usage = {"input_tokens": sent, "output_tokens": written, "total_tokens": sent + written}
    return AIMessage(text, usage_metadata=usage | details)


def raw_call(arguments, **metadata):
    """A reply that calls `pay` with exactly this text as its arguments."""
    call = {"name": "pay", "args": arguments, "id": "call_1"}
    return AIMessage("", invalid_tool_calls=[call], response_metadata=metadata)


def frame(message, finish_reason="null", **fields):
    """One event of a stream, as text."""
    output = {"choices": [{"finish_reason": finish_reason, "message": message}]}
    return f"data:{json.dumps({'request_id': 'request-1', 'output': output, **fields})}\n\n"
