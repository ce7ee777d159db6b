"""Keep broken tool calls and refused messages from ending a run or spoiling a thread."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentState, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.messages.ai import AIMessageChunk

from .. import _marks as marks
from .. import _model_calls as model_calls
from .._calls.call import current_language
from .._messages import calls_of, media_in, readable, signed_status, with_call_ids, with_results
from .._model_calls import ModelSteps, WrapsModelCalls, watching, with_state
from .._options import Placement, Placements, is_count, require
from .._refusals import (
    has_signed_thought,
    is_about_signatures,
    is_refused_request,
    is_signed_thought,
)
from .._steps import Steps
from .._text import json_or, say, shorten
from .._upstream import PRIVATE, latest, source_of
from .audit import AuditMiddleware
from .token_budget import TokenBudgetMiddleware

_COUNTERS = (AuditMiddleware, TokenBudgetMiddleware)
_MISSED = "it would miss the replies that are asked for again"


class ToolCallRepairState(AgentState[Any]):
    refused_message_ids: NotRequired[Annotated[list[str], PRIVATE, latest]]


class ToolCallRepairMiddleware(WrapsModelCalls):
    """Asks again after a reply whose calls are all malformed, or that the length limit cut off.

    It also mends the history that the model sees, though not the stored one: a call with no result
    gets one that says its outcome is unknown, and a result with no call is left out. A message
    that the provider refused becomes a notice, from the user's next message on.

    Args:
        max_retries: How often to ask again, before ending the run with a message.

    Example:
        ```python
        create_agent(model, tools, middleware=[AuditMiddleware(), ToolCallRepairMiddleware()])
        ```
    """

    state_schema = ToolCallRepairState
    # Of a handler that is called again, LangChain keeps only the last state update.
    placement: Placements = (Placement(after=_COUNTERS, because=_MISSED, required=True),)

    def __init__(self, *, max_retries: int = 2) -> None:
        option = "ToolCallRepairMiddleware's max_retries"
        require(is_count(max_retries, least=0), option, "a whole number, 0 or more")
        self._max_retries = max_retries

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        history = with_results([_with_every_call(message) for message in request.messages])
        state: Any = request.state
        known = set(state.get("refused_message_ids") or ())
        untried = (each for each in _suspects(history) if each - known)
        thoughts: set[str] = set()
        more: set[str] = set()
        while True:
            aside = known | thoughts | more
            try:
                response = yield from self._ask(request, _with_notices(history, aside))
            except Exception as error:
                if not is_refused_request(error):
                    raise
                if is_about_signatures(error):  # no message of the user's is to blame
                    if thoughts or not (thoughts := _with_signed_thoughts(history) - known):
                        raise
                elif not (more := next(untried, set())):
                    raise  # the last error, which names what is still wrong: a tool, perhaps
            else:
                update = {"refused_message_ids": sorted(aside)}
                return response if aside == known else with_state(response, update)

    def _ask(self, request: ModelRequest[Any], messages: list[AnyMessage]) -> Steps[Any]:
        # A structured response is JSON by design.
        tools = () if request.response_format else list(map(model_calls.tool_name, request.tools))
        for tries_left in reversed(range(self._max_retries + 1)):
            with watching(streamed := _StreamedCalls()):
                response: ModelResponse[Any] = yield request.override(messages=messages)
            reply = next((m for m in response.result if isinstance(m, AIMessage)), None)
            # If the model insists on a call as text, that may be what the user asked for.
            if not reply or not (fault := _fault_in(reply, streamed, tools if tries_left else ())):
                return with_call_ids(response)
            problem, advice, ending = fault
            messages = [*messages, *_correction(reply, problem, advice)]
        return model_calls.refuse_model_call(request, say(ending, current_language()))


# What is wrong with a reply, how the model is told, and what the user reads if it persists.

_Fault = tuple[str, str, str]
_CUT_OFF = "was cut off by the length limit", "Make fewer or shorter calls.", "guard.cut_off"
_AS_TEXT = "wrote a tool call as text", "Use tool calling, not text.", "guard.call_as_text"
_BAD_CALLS = "had malformed tool calls", "Give one JSON object each.", "guard.bad_calls"
# How providers say so in a reply's metadata.
_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_CUT_ENDINGS = ("length", "max_tokens", "model_context_window_exceeded", "incomplete")
# Not a provider's own keys, which say how it encoded the reply and what to chain the next one to.
_KEPT_KEYS = ("model_name", "script_position")
_WRAPPING = re.compile(r"^(```\w*|<tool_call>)|(```|</tool_call>)$")


class _StreamedCalls(BaseCallbackHandler):
    """LangChain completes streamed arguments, so that `{"amount": 10` looks like a whole call."""

    run_inline = True

    def __init__(self) -> None:
        self._chunks: list[AIMessageChunk] = []

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self._chunks = []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
            self._chunks.append(message)

    def count_broken(self) -> int:
        calls = (self._chunks[0] + self._chunks[1:]).tool_call_chunks if self._chunks else ()
        return sum(json_or(call["args"] or "{}") is None for call in calls)


def _fault_in(reply: AIMessage, streamed: _StreamedCalls, tools: Collection[str]) -> _Fault | None:
    # An ending that two chunks repeat is merged into "lengthlength".
    ending = " ".join(str(reply.response_metadata.get(key)) for key in _ENDING_KEYS).lower()
    good, bad = reply.tool_calls, reply.invalid_tool_calls
    if (good or bad) and any(word in ending for word in _CUT_ENDINGS):
        return _CUT_OFF
    if good:
        is_malformed = streamed.count_broken() > len(bad)
    else:
        is_malformed = bool(bad) or "malformed_function_call" in ending  # as Gemini says it
    if is_malformed:
        return _BAD_CALLS
    return _AS_TEXT if _is_a_call_as_text(reply, tools) else None


def _correction(reply: AIMessage, problem: str, advice: str) -> list[AnyMessage]:
    # As text, because providers refuse a history whose calls are not valid JSON.
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
    shown = [shorten(f"{call['name']}({call['args']})", 500) for call in calls]
    said = "\n".join([reply.text, *shown]).strip() or "(a tool call)"
    kept = {key: value for key, value in reply.response_metadata.items() if key in _KEPT_KEYS}
    return [
        AIMessage(said, response_metadata=kept),
        HumanMessage(f"That reply {problem}, so none of its calls ran. Call again. {advice}"),
    ]


def _is_a_call_as_text(reply: AIMessage, tool_names: Collection[str]) -> bool:
    """As small models do. It is never run: only the provider's own channel makes a call."""
    said = json_or(_WRAPPING.sub("", reply.text.strip()).strip())
    if reply.tool_calls or not isinstance(said, dict):
        return False
    has_arguments = said.keys() & {"arguments", "parameters"}
    return bool(has_arguments) and isinstance(said.get("name"), str) and said["name"] in tool_names


# One result for each call in the history, and a call for each result.

# The keys of the id and of the arguments, in OpenAI's, Anthropic's and LangChain's blocks.
_CALL_BLOCKS = {
    "function_call": ("call_id", "arguments"),
    "tool_use": ("id", "input"),
    "tool_call": ("id", "args"),
}


def _with_every_call(message: AnyMessage) -> AnyMessage:
    """Integrations also send a call that has no id or is only a block, so it needs a result."""
    if not isinstance(message, AIMessage):
        return message
    known = {call["id"] for call in calls_of(message)}
    blocks = message.content if isinstance(message.content, list) else []
    more = [call for call in map(_call_in, blocks) if call and call["id"] not in known]
    if more or None in known:
        message = message.model_copy(deep=True)
        message.tool_calls += more
        with_call_ids(ModelResponse([message]))
    return message


def _call_in(block: Any) -> ToolCall | None:
    if not isinstance(block, dict) or block.get("type") not in _CALL_BLOCKS:
        return None
    call_id, args = map(block.get, _CALL_BLOCKS[block["type"]])
    if not call_id or not block.get("name"):
        return None
    args = json_or(args) if isinstance(args, str) else args
    args = args if isinstance(args, dict) else {}
    return ToolCall(name=block["name"], args=args, id=call_id, type="tool_call")


# What a provider refuses in the history. A turn that fails stores nothing about why. So the next
# one sends the history as it is, and only if that is refused looks for the cause: a throttle or an
# outage can never set anything aside.

_MOST_TRIED_ALONE = 6
_USERS = "[A message is left out here, because the model's service refused its content.]"
_TOOLS = (
    "[The call {}, but what it returned is left out, because the model's service refused its "
    "content. Do not call it again to see that.]"
)
_NO_REPLY = "[No reply was given.]"


def _suspects(history: Sequence[AnyMessage]) -> Iterator[set[str]]:
    """What to try setting aside, the least first. The turn's own input is never among it.

    A set may be empty.
    """
    newest = max((n for n, m in enumerate(history) if isinstance(m, HumanMessage)), default=0)
    pairs = pairwise([None, *history[:newest]])
    earlier = [m for before, m in pairs if m and not _is_ours(m, before)]
    answered = max((n for n, m in enumerate(earlier) if isinstance(m, AIMessage)), default=-1)
    unanswered = _ids(earlier[answered + 1 :])
    if 1 < len(unanswered) <= _MOST_TRIED_ALONE:
        yield from ({each} for each in unanswered)
    yield set(unanswered)
    # One model may have taken what the next cannot.
    if with_media := _ids([m for m in earlier[: answered + 1] if media_in(m)]):
        yield set(with_media)
        if unanswered:
            yield {*with_media, *unanswered}
    yield _repeated_rounds(history[:newest])


def _with_signed_thoughts(history: Sequence[AnyMessage]) -> set[str]:
    """A signature can cover the whole prompt before it, so one that fails spoils all after it."""
    return {m.id for m in history if m.id and isinstance(m, AIMessage) and has_signed_thought(m)}


def _with_notices(history: Sequence[AnyMessage], set_aside: Collection[str]) -> list[AnyMessage]:
    set_aside = {*set_aside, *_blocked(history)}
    noticed = [_notice(message) if message.id in set_aside else message for message in history]
    return list(_folded(noticed, set_aside))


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
    text = _TOOLS.format(_ending_of(message)) if isinstance(message, ToolMessage) else _USERS
    return message.model_copy(update={"content": text})


def _ids(messages: Sequence[AnyMessage]) -> list[str]:
    return [m.id for m in messages if m.id and isinstance(m, HumanMessage | ToolMessage)]


def _is_ours(message: AnyMessage, before: AnyMessage | None) -> bool:
    """A guard's reply, or a review's call, does not show that the provider took anything."""
    is_a_delivery = before is not None and source_of(before) == marks.DELIVERY
    is_signed = marks.OUTCOME in message.response_metadata
    return isinstance(message, AIMessage) and (is_signed or is_a_delivery)


# DashScope refuses a history with a loop of identical calls, so it is folded into its last round.

_FOLDED = "repeated:{}"
_NOTE = "\n[The same was called before this, and those calls are left out. In order, each: {}.]"


def _repeated_rounds(history: Sequence[AnyMessage]) -> set[str]:
    """Marks for the replies whose calls the very next reply made again."""
    rounds = [
        (m.id, [(call["name"], call["args"]) for call in getattr(m, "tool_calls", ())])
        for m in history
        if not isinstance(m, ToolMessage)
    ]
    pairs = pairwise(rounds)
    return {_FOLDED.format(id_) for (id_, calls), (_, again) in pairs if calls and calls == again}


def _folded(history: Sequence[AnyMessage], keys: Collection[str]) -> Iterator[AnyMessage]:
    is_left_out = False
    endings: list[str] = []
    for message in history:
        if not isinstance(message, ToolMessage):
            is_left_out = _FOLDED.format(message.id) in keys
        elif is_left_out:
            endings.append(_ending_of(message))
        elif endings:
            old, note = readable(message).content, _NOTE.format(", ".join(endings))
            new = old + note if isinstance(old, str) else [*old, {"type": "text", "text": note}]
            message, endings = message.model_copy(update={"content": new}), []
        if not is_left_out:
            yield message


def _ending_of(result: ToolMessage) -> str:
    if signed_status(result) == "unknown":
        return "may have taken effect"
    return "succeeded" if result.status == "success" else "gave an error"
