"""Keep personal data from the model, and from no one else."""

import hmac
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Annotated, Any, NotRequired, TypeAlias, TypeVar
from urllib.parse import unquote

from langchain.agents.middleware import AgentState, ModelRequest, ModelResponse, PIIMatch
from langchain.agents.structured_output import StructuredOutputValidationError
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from pydantic import BaseModel

from ... import _marks as marks
from ... import _upstream as upstream
from ..._calls.call import current_language
from ..._calls.inner_models import ModelCall, model_scope
from ..._errors import AgentKitError
from ..._messages import error_message, holds_data, reasoning_in, signed_status, with_call_ids
from ..._model_calls import ModelSteps, WrapsModelCalls, refuse_model_call, with_state
from ..._options import Placements, read_names, require_function
from ..._refusals import has_signed_thought, is_signed_thought
from ..._steps import Steps, blocking
from ..._text import json_or, plain, say, shorten, to_json
from ..._upstream import PRIVATE, latest
from ._detection import Span, detect_pii
from ._structured import validated

__all__ = ["PIIRedactionMiddleware", "detect_pii"]

Detector: TypeAlias = Callable[[str], Sequence[PIIMatch]]
Rewrite: TypeAlias = Callable[[str], str]
M = TypeVar("M", bound=BaseMessage)

_DIGITS = 6
_TRIES = 3
_OPENING, _CLOSING = r"[\[【［<]", r"[\]】］>]"
_USUAL_LABELS = {"EMAIL", "MOBILE", "RESIDENT_ID", "CREDIT_CARD", "IP"}
_UNKNOWN = (
    "Error: Nothing was done with this, because your reply has a placeholder that stands for no "
    "value: {}. Try again with one copied exactly from the conversation, or ask the user."
)
# Media, and what a provider must get back byte for byte.
_OPAQUE = frozenset(
    {"type", "id", "call_id", "file_id", "signature", "encrypted_content", "extras"}
    | {"base64", "url", "file", "image", "image_url", "input_audio", "audio", "video"}
    | {"thought_signature", "__gemini_function_call_thought_signatures__"}
)
# The kinds of block whose "data" is not text.
_BINARY = ("base64", "image", "audio", "video", "file", "media", "redacted_thinking")
_LINK_TARGET = re.compile(r"\]\((?:[a-z]+:\S|[/#])")
# In a reply's response_metadata: the values that were put back into it, by placeholder.
_RESTORED_KEY = "agentkit_pii"
# Beside it, unless version 0.1.0 stored the reply: its signed thoughts are as they came.
_INTACT_KEY = "agentkit_pii_intact"


# The layer whose model turn this is, its placeholders, and the ids of the messages it has hidden.
_under_way: ContextVar[tuple[Any, Any, Any]] = ContextVar("agentkit_pii")


class PIIRedactionState(AgentState[Any]):
    pii_salt: NotRequired[Annotated[str, PRIVATE, latest]]


class PIIRedactionMiddleware(WrapsModelCalls):
    """Shows the model placeholders such as `[MOBILE_3f9a1c]`, and restores them in its reply.

    State, tools, reviewers, streamed messages and the final answer have the real values. A call
    with a placeholder that stands for nothing does not run, and the model is told why.

    Args:
        detector: A function from text to LangChain's `PIIMatch`es.
        trusted_models: The names of inner models, such as a summarizer's, that may read the values.

    Example:
        ```python
        create_agent(model, [send_sms], middleware=[PIIRedactionMiddleware()])
        ```
    """

    state_schema: type[Any] = PIIRedactionState
    placement: Placements = ()

    def __init__(
        self, *, detector: Detector = detect_pii, trusted_models: Collection[str] = ()
    ) -> None:
        require_function(detector, "PIIRedactionMiddleware's detector", "text")
        option = "PIIRedactionMiddleware's trusted_models"
        self._detector = detector
        self._trusted = read_names(trusted_models, option, "a list of names")
        self._mark(model_scope)

    def _around_any_model(self, call: ModelCall) -> Steps[BaseMessage | None]:
        """Hides what `_around_model` has not: in other models' prompts, and in what others add."""
        layer, placeholders, done = _under_way.get((None, None, None))
        if layer is not self:
            stored = call.channels["pii_salt"]
            salt = stored.get() if stored.is_available() else secrets.token_hex(16)
            placeholders, done = _Placeholders(salt, self._detector), set()
            for message in call.channels["messages"].get():  # the detector may need their context
                placeholders.learn_restored(message.response_metadata.get(_RESTORED_KEY, {}))
        new = [message for message in call.messages if id(message) not in done]
        if call.name in self._trusted or not new:
            return None
        hidden = dict(zip(map(id, new), _redacted(new, placeholders), strict=True))
        reply = yield [hidden.get(id(message), message) for message in call.messages]
        if layer is self:
            return None
        restored: BaseMessage = _restored(reply, placeholders)
        args = [each["args"] for each in getattr(restored, "tool_calls", ())]
        if placeholders.needed and (names := placeholders.unknown_in(args, call.messages)):
            raise AgentKitError(
                f"The model {call.name!r} miscopied {names[0]}, so its calls did not run."
            )
        return restored

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        # Unsalted, a placeholder could be matched against a list of all phone numbers.
        stored = request.state.get("pii_salt")
        salt = str(stored or secrets.token_hex(16))
        response = yield from self._ask(request, salt)
        return with_state(response, {} if stored else {"pii_salt": salt})

    def _ask(self, request: ModelRequest[Any], salt: str) -> Steps[ModelResponse[Any]]:
        asking = request
        system = [request.system_message] if request.system_message else []
        for _ in range(_TRIES):
            placeholders = _Placeholders(salt, self._detector)
            hidden = yield blocking(_redacted, [*system, *asking.messages], placeholders)
            hidden_system = hidden[0] if system else None
            redacted = asking.override(system_message=hidden_system, messages=hidden[len(system) :])
            token = _under_way.set((self, placeholders, set(map(id, hidden))))
            try:
                with upstream.streaming_through(partial(_restored_stream, placeholders, {})):
                    response = with_call_ids((yield from _restored_reply(redacted, placeholders)))
            finally:
                _under_way.reset(token)
            reply = next((m for m in response.result if isinstance(m, AIMessage)), AIMessage(""))
            unknown = partial(placeholders.unknown_in, prompt=[*system, *request.messages])
            calls = reply.tool_calls
            if not (names := unknown([c["args"] for c in calls] or response.structured_response)):
                return response
            # LangChain skips a call that has a result. But its batched approval would still ask,
            # and a provider's structured response has no call to answer.
            asks_here = not calls or upstream.LANGCHAIN_APPROVAL_KEY in upstream.running_channels()
            # An answer beside the calls would end the run before the model has heard.
            is_void = asks_here or len(response.result) > 1
            ids = {call["id"] for call in calls if is_void or unknown(call["args"])}
            text = _UNKNOWN.format(shorten(", ".join(names), 200))
            errors = [error_message(call, text) for call in calls if call["id"] in ids]
            for error in errors:
                error.response_metadata[marks.OUTCOME] = {"status": "refused"}
            if not asks_here:
                return ModelResponse([reply, *errors])
            told: list[Any] = errors or [HumanMessage(text)]
            asking = asking.override(messages=[*asking.messages, reply, *told])
        return refuse_model_call(request, say("guard.placeholder", current_language()))


def _redacted(prompt: Sequence[BaseMessage], placeholders: "_Placeholders") -> list[BaseMessage]:
    messages = []
    for message in prompt:
        if _RESTORED_KEY in message.response_metadata:
            # The message that a restored value came from may have been trimmed since.
            metadata = dict(message.response_metadata)
            placeholders.learn_restored(restored := metadata.pop(_RESTORED_KEY))
            if not metadata.pop(_INTACT_KEY, False) and restored and has_signed_thought(message):
                message = _with_thoughts_as_written(message, restored)
            message = message.model_copy(update={"response_metadata": metadata})
        messages.append(_rewrite_message(message, placeholders.learn))
    if placeholders.needed:
        messages = [_rewrite_message(message, placeholders.hide) for message in messages]
    return messages


def _with_thoughts_as_written(message: M, restored: Mapping[str, str]) -> M:
    """Version 0.1.0 stored thoughts with the values put back. This takes just those out again."""
    names = {value: f"[{name}]" for name, value in restored.items()}
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    undo = partial(re.sub, values, lambda found: names[found[0]])
    content = [_rewrite_blocks(b, undo) if is_signed_thought(b) else b for b in message.content]
    return message.model_copy(update={"content": content})


def _restored_reply(request: ModelRequest[Any], placeholders: "_Placeholders") -> Steps[Any]:
    try:
        response, failure = (yield request), None
    except StructuredOutputValidationError as error:
        response, failure = ModelResponse[Any]([error.ai_message]), error
    messages = [_restored(message, placeholders) for message in response.result]
    structured = _rewrite_data(response.structured_response, partial(placeholders.restore, used={}))
    response = ModelResponse(messages, structured)
    if request.response_format and messages and _RESTORED_KEY in messages[0].response_metadata:
        response = validated(response, request.response_format, failure)
    if failure and response.structured_response is None:
        raise failure
    return response


def _restored(original: M, placeholders: "_Placeholders") -> M:
    used: dict[str, str] = {}
    message = _rewrite_message(original, partial(placeholders.restore, used=used))
    if used:
        message.response_metadata = {**message.response_metadata, _RESTORED_KEY: used}
        if has_signed_thought(message):
            message.response_metadata[_INTACT_KEY] = True
    return message


def _restored_stream(
    placeholders: "_Placeholders", held: dict[str | None, AIMessageChunk], message: BaseMessage
) -> Iterator[BaseMessage]:
    """A chunk that may end inside a placeholder is `held`, and joined to the next of its reply."""
    restore = partial(placeholders.restore, used={})
    if placeholders.needed and isinstance(message, AIMessageChunk):
        if earlier := held.pop(message.id, None):
            # Joined to its signature or to calls, reasoning would be skipped or misread.
            kinds = {kind for kind, _ in _texts_in(message)}
            kinds |= {"signature" for block in message.content if is_signed_thought(block)}
            if kinds and kinds.isdisjoint(kind for kind, _ in _texts_in(earlier)):
                yield _rewrite_message(earlier, restore)
            else:
                message = earlier + message
        is_open = any(placeholders.may_go_on(text) for _, text in _texts_in(message))
        if is_open and message.chunk_position != "last":
            held[message.id] = message
            return
    yield _rewrite_message(message, restore)


def _texts_in(chunk: AIMessageChunk) -> list[tuple[str, str]]:
    calls = [("call", call["args"] or "") for call in chunk.tool_call_chunks]
    texts = [("text", chunk.text), ("reasoning", reasoning_in(chunk))]
    return [(kind, text) for kind, text in texts if text] + calls


class _Placeholders:
    """Those of one model call. With the thread's salt a value gets the same one every time.

    `learn` the whole prompt first, so that `hide` also finds a value where the detector cannot.
    """

    def __init__(self, salt: str, detector: Detector) -> None:
        self._salt, self._detector = salt.encode(), detector
        self._detected: dict[str, list[Span]] = {}
        self._kinds: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._labels: set[str] = set()

    @property
    def needed(self) -> bool:
        return bool(self._detected or self._kinds)

    def learn(self, text: str) -> str:
        """Returns the text as it is, to serve as a `Rewrite`."""
        if matches := self._detector(text):
            self._detected[text] = [(m["start"], m["end"], m.get("type", "pii")) for m in matches]
            for start, end, kind in self._detected[text]:
                self._know(text[start:end], kind)
        return text

    def learn_restored(self, values: Mapping[str, str]) -> None:
        for name, value in values.items():
            self._know(value, name.rpartition("_")[0])

    def hide(self, text: str) -> str:
        spans = [*self._detected.get(text, ()), *self._known_in(text)]
        if not spans:
            return text
        parts, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if (start := max(start, done)) < end:
                parts += [text[done:start], f"[{self._name(kind, text[start:end])}]"]
                done = end
        return "".join([*parts, text[done:]])

    def restore(self, text: str, used: dict[str, str]) -> str:
        """Notes in `used` what it restores."""

        def value_of(found: re.Match[str]) -> str:
            name = f"{found['label'].replace(chr(92), '').upper()}_{found['digest'].lower()}"
            if name not in self._values:
                return found[0]
            used[name] = self._values[name]
            opening, closing = found["opening"], found["closing"]
            is_link = opening == "[" and _LINK_TARGET.match(text, found.end() - 1)
            if opening and closing and not is_link:
                return used[name]
            return f"{opening}{used[name]}{closing}"

        if not self._labels:
            return text
        # Models drop or change the brackets, and escape underscores for Markdown.
        labels = "|".join(sorted(self._labels)).replace("_", r"\\?_")
        name = rf"(?P<label>{labels})\\?_(?P<digest>[0-9a-f]{{{_DIGITS},}})"
        pattern = rf"(?P<opening>(?:\\?{_OPENING})?){name}(?P<closing>(?:\\?{_CLOSING})?)"
        return re.sub(pattern, value_of, text, flags=re.IGNORECASE)

    def may_go_on(self, text: str) -> bool:
        """Whether what comes next could change how the end of a text is restored."""
        starts = "|".join(name[: n + 1] for name in self._labels for n in range(len(name)))
        whole = rf"(?:{'|'.join(self._labels)})_[0-9a-f]*(?:{_CLOSING}(?:\([a-z]*:?)?)?"
        # JSON may spell a bracket as an escape.
        end = re.sub(r"\\+(?!u|\\*\Z)", "", text[-200:])
        return bool(re.search(rf"(?i)(?:\\|\\u\w{{0,4}}|{_OPENING}|{starts}|{whole})\Z", end))

    def unknown_in(self, data: Any, prompt: Sequence[BaseMessage]) -> list[str]:
        """What looks like a placeholder in restored data, unless a user or a tool wrote it."""
        text = unquote(re.sub(r"\\[nrt]", " ", to_json(plain(data))).replace("\\", ""))
        label, digits = "|".join(self._labels | _USUAL_LABELS), r"[a-f\d]{5,7}"
        ending = rf"_[a-fx]+|_[a-z]*\d[a-z\d]*|[- ]?{digits}"
        found = re.findall(rf"(?ai)(?<={_OPENING})(?:{label})(?:{ending})(?={_CLOSING})", text)
        for shown in self._labels:  # with no brackets, any other is an ordinary name
            found += re.findall(rf"(?ai)(?<![a-z]){shown}_{digits}(?![a-z\d])", text)
        # The right digits, under another label or none.
        digests = {name.rpartition("_")[2] for name in self._values}
        found += [word for word in re.findall(r"[a-zA-Z\d]+", text) if word.lower() in digests]
        given = (m for m in prompt if m.type != "ai")
        said = found and unquote(str([m.content for m in given if not signed_status(m)]))
        return [name for name in dict.fromkeys(found) if name not in said]

    def _know(self, value: str, kind: str) -> None:
        if len(value.encode(errors="replace")) > 2:  # a letter or two would turn up everywhere
            self._kinds.setdefault(value, kind)
            vars(self).pop("_index", None)

    def _known_in(self, text: str) -> Iterator[Span]:
        """Looks up slices, as a search for each value would be quadratic in a long thread."""
        if self._kinds:
            starts, lengths = self._index
            for found in starts.finditer(text):
                for length in lengths.get(found[1], ()):
                    if (value := text[found.start() : found.start() + length]) in self._kinds:
                        yield found.start(), found.start() + len(value), self._kinds[value]

    @cached_property
    def _index(self) -> tuple[re.Pattern[str], dict[str, set[int]]]:
        """Where a known value may start, and the lengths of those that start in each way."""
        width = min(6, *map(len, self._kinds))
        lengths: dict[str, set[int]] = {}
        for value in self._kinds:
            lengths.setdefault(value[:width], set()).add(len(value))
        columns = ("".join(sorted(set(column))) for column in zip(*lengths, strict=True))
        start = "".join(f"[{re.escape(column)}]" for column in columns)
        return re.compile(f"(?=({start}))"), lengths

    def _name(self, kind: str, value: str) -> str:
        label = re.sub(r"\W", "_", kind).upper()
        self._labels.add(label)
        digest = hmac.digest(self._salt, value.encode(errors="replace"), "sha256").hex()
        names = (f"{label}_{digest[:length]}" for length in range(_DIGITS, len(digest) + 1))
        return next(name for name in names if self._values.setdefault(name, value) == value)


def _rewrite_message(message: M, rewrite: Rewrite) -> M:
    """All but its signed thoughts, since their provider refuses any change."""
    fields = vars(message)  # a missing attribute is slow to look up on a pydantic model
    new = {
        "content": _rewrite_content(message, rewrite),
        "additional_kwargs": _rewrite_blocks(message.additional_kwargs, rewrite),
    }
    for field in fields.keys() & {"tool_calls", "invalid_tool_calls"}:
        new[field] = [
            call | {k: _rewrite_data(call[k], rewrite) for k in ("args", "error") if k in call}
            for call in fields[field]
        ]
    if isinstance(message, AIMessageChunk):
        new["tool_call_chunks"] = [
            call | {"args": call["args"] and _rewrite_json(call["args"], rewrite)}
            for call in message.tool_call_chunks
        ]
    name = message.name
    if name and isinstance(message, HumanMessage) and (hidden := rewrite(name)) != name:
        new["name"] = re.sub(r"[\[\]]", "", hidden)  # providers allow no brackets in a name
    changed = {field: value for field, value in new.items() if value != fields[field]}
    return message.model_copy(update=changed) if changed else message


def _rewrite_json(piece: str, rewrite: Rewrite) -> str:
    """A piece of JSON text, in which a value must be escaped."""

    def between_quotes(found: re.Match[str]) -> str:
        text = json_or(f'"{found[0]}"', "")
        return found[0] if (new := rewrite(text)) == text else to_json(new)[1:-1]

    return re.sub(r'(?:[^"\\]|\\.)++', between_quotes, piece)


def _rewrite_content(message: BaseMessage, rewrite: Rewrite) -> Any:
    content = message.content
    # A row's "id" or "url" is text like any other.
    if isinstance(content, str) or holds_data(message):
        return _rewrite_data(content, rewrite)
    if not isinstance(message, AIMessage):
        return _rewrite_blocks(content, rewrite)
    return [b if is_signed_thought(b) else _rewrite_blocks(b, rewrite) for b in content]


def _rewrite_blocks(part: Any, rewrite: Rewrite) -> Any:
    if isinstance(part, list):
        return [_rewrite_blocks(block, rewrite) for block in part]
    if not isinstance(part, dict) or part.get("type") == "json":
        return _rewrite_data(part, rewrite)
    kind, block = part.get("source_type") or part.get("type"), dict(part)
    for key, value in part.items():
        if key == "source" or key == kind == "content":  # a document's text, blocks or bytes
            block[key] = _rewrite_blocks(value, rewrite)
        elif not _is_opaque(kind, key, value):
            block[key] = _rewrite_data(value, rewrite)
    return block


def _is_opaque(kind: object, key: str, value: object) -> bool:
    if key == "data":
        return kind in _BINARY and isinstance(value, str)
    # LangChain's older file blocks keep their text under "url".
    return key in _OPAQUE and (kind, key) != ("text", "url")


def _rewrite_data(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, str):
        return value if (text := rewrite(value)) == value else text  # an enum stays one
    if type(value) is int:  # a phone number, say
        return value if (text := rewrite(str(value))) == str(value) else text
    if type(value) in (list, tuple, set):
        return type(value)(_rewrite_data(part, rewrite) for part in value)
    if isinstance(value, dict):
        return {_rewrite_data(k, rewrite): _rewrite_data(v, rewrite) for k, v in value.items()}
    if isinstance(value, BaseModel):
        return value.model_copy(update={k: _rewrite_data(v, rewrite) for k, v in value})
    return value
