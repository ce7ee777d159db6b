"""A chat model that plays a script."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias
from uuid import uuid4

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall, UsageMetadata
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

from agentkit._errors import AgentConfigError
from agentkit._options import require
from agentkit._text import to_json

Answer: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | AIMessage
FixedReply: TypeAlias = Answer | BaseException
Reply: TypeAlias = FixedReply | Callable[[list[BaseMessage]], FixedReply]

_Args: TypeAlias = Mapping[str, Any]

_POSITION_KEY = "script_position"


def tool_call(
    name: str, args: _Args | None = None, /, *, call_id: str | None = None, **kwargs: Any
) -> ToolCall:
    """A tool call for a script. With no `call_id` it gets a new id each time it is played.

    Args:
        name: The tool's name.
        args: The tool's arguments, as a dict.
        call_id: A fixed id.
        **kwargs: The tool's arguments, by keyword.

    Example:
        ```python
        tool_call("get_weather", city="北京")
        tool_call("get_weather", {"city": "北京"}, call_id="call_1")
        ```
    """
    return ToolCall(name=name, args={**(args or {}), **kwargs}, id=call_id, type="tool_call")


class ScriptedModel(BaseChatModel):
    """A chat model for tests and demos. It finds its place in the script from the prompt alone.

    The next reply is the one after the last that the prompt holds, so one model serves any number
    of threads, and a new one continues a thread after a restart.

    Args:
        replies: Each is text, a `tool_call`, a list of those for one message, an `AIMessage`, an
            exception, or a function from the prompt to any of these. An exception is raised once
            for each thread; the next try gets the reply after it.
        repeat: Start again at the end of the script, instead of failing.

    Attributes:
        prompts: The messages of each call so far.
        offered_tools: The tools bound at each call, as OpenAI function definitions.
        model_name: Its name in the audit and in traces.

    Example:
        ```python
        ScriptedModel([tool_call("get_weather", city="北京"), lambda prompt: prompt[-1].text])
        ```
    """

    replies: list[Any]
    repeat: bool = False
    model_name: str = "scripted"
    prompts: list[list[BaseMessage]] = Field(default_factory=list, repr=False)
    offered_tools: list[list[dict[str, Any]]] = Field(default_factory=list, repr=False)
    _raised: set[tuple[str | None, int]] = PrivateAttr(default_factory=set)

    def __init__(self, replies: Sequence[Reply], **kwargs: Any) -> None:
        require(isinstance(replies, list | tuple), "replies", 'a list of replies, such as ["你好"]')
        fields: dict[str, Any] = {"replies": list(replies), **kwargs}
        super().__init__(**fields)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def _generate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, options))])

    def _stream(self, messages: list[BaseMessage], *_: Any, **options: Any) -> Iterator[Any]:
        for chunk in _chunks(self._reply(messages, options)):
            yield ChatGenerationChunk(message=chunk)

    def _reply(self, prompt: list[BaseMessage], options: dict[str, Any]) -> AIMessage:
        self.prompts.append(list(prompt))
        self.offered_tools.append([tool.get("function", tool) for tool in options.get("tools", ())])
        if fault := pairing_fault(map(vars, prompt)):
            raise ModelInvalidRequestError(f"Invalid history: {fault}")
        thread = ensure_config().get("configurable", {}).get("thread_id") or prompt[0].id
        earlier = (m.response_metadata for m in reversed(prompt) if isinstance(m, AIMessage))
        position = next((int(m[_POSITION_KEY]) + 1 for m in earlier if _POSITION_KEY in m), 0)
        while (thread, position) in self._raised:
            position += 1
        if position >= len(self.replies) and not (self.repeat and self.replies):
            raise ModelInvalidRequestError(
                f"The script ran out: it has {len(self.replies)} replies, and reply "
                f"{position + 1} was asked for, after {prompt[-1].text[:200]!r}. Add a reply."
            )
        reply = self.replies[position % len(self.replies)]
        if isinstance(reply, BaseException):
            self._raised.add((thread, position))
        reply = reply(list(prompt)) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        message = as_message(reply)
        message.response_metadata = {
            "model_name": self.model_name,
            "finish_reason": "tool_calls" if message.tool_calls else "stop",
            **message.response_metadata,
            _POSITION_KEY: position,
        }
        if message.usage_metadata is None:
            read = count_tokens_approximately(prompt)
            wrote = count_tokens_approximately([message])
            usage = UsageMetadata(input_tokens=read, output_tokens=wrote, total_tokens=read + wrote)
            message.usage_metadata = usage
        return message


def as_message(reply: object) -> AIMessage:
    """A new message for a reply in a script."""
    if isinstance(reply, AIMessage):
        return reply.model_copy(deep=True)
    parts: Sequence[Any] = reply if isinstance(reply, list | tuple) else [reply]
    calls = [part for part in parts if not isinstance(part, str)]
    if not all(isinstance(call, dict) and {"name", "args"} <= call.keys() for call in calls):
        raise AgentConfigError(
            f"A script cannot play {reply!r}, which is not a reply. Use text, tool_call(...), a "
            "list of those, an AIMessage or a function. To fail, give ScriptedModel an exception, "
            "and FakeDashScope its error(...) or cut(...)."
        )
    calls = [call | {"id": new_call_id()} if call.get("id") is None else call for call in calls]
    text = "".join(part for part in parts if isinstance(part, str))
    return AIMessage(text, tool_calls=deepcopy(calls))


def new_call_id() -> str:
    return f"call_{uuid4().hex[:12]}"


def pairing_fault(messages: Iterable[Mapping[str, Any]]) -> str | None:
    """What providers refuse: a call with no result after it, or a result with no call.

    It reads the fields of LangChain's messages, and messages as they are sent.
    """
    waiting: list[str | None] = []
    for message in [*messages, {}]:
        if "tool" in (message.get("role"), message.get("type")):
            if (call_id := message.get("tool_call_id")) not in waiting:
                return f"The tool message for {call_id!r} answers no call of a preceding message."
            waiting.remove(call_id)
        elif waiting:
            return f"The tool calls {waiting} must be followed by a tool message each."
        else:
            malformed = [call for call in message.get("invalid_tool_calls", ()) if call["id"]]
            waiting = [call.get("id") for call in (*message.get("tool_calls", ()), *malformed)]
    return None


def _chunks(message: AIMessage) -> Iterator[AIMessageChunk]:
    content = message.content
    for piece in pieces(content, about=50) if isinstance(content, str) else [content]:
        yield AIMessageChunk(content=piece)
    for index, (call_id, name, arguments) in enumerate(calls_as_text(message)):
        opening = tool_call_chunk(name=name, id=call_id, args="", index=index)
        rest = (tool_call_chunk(args=piece, index=index) for piece in pieces(arguments, about=50))
        for part in (opening, *rest):
            yield AIMessageChunk(content="", tool_call_chunks=[part])
    left = message.model_dump(include={"additional_kwargs", "response_metadata", "usage_metadata"})
    yield AIMessageChunk(content="", chunk_position="last", **left)


def calls_as_text(message: AIMessage) -> Iterator[tuple[str | None, str | None, str]]:
    """The id, name and arguments of each call, as a model would write them."""
    yield from ((call["id"], call["name"], to_json(call["args"])) for call in message.tool_calls)
    yield from ((c["id"], c["name"], c["args"] or "") for c in message.invalid_tool_calls)


def pieces(text: str, about: int | None = None) -> list[str]:
    """Split text four characters at a time, or a long one into `about` that many pieces."""
    size = max(4, len(text) // about) if about else 4
    return [text[start : start + size] for start in range(0, len(text), size)]
