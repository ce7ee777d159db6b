"""A stand-in for the DashScope service, for tests of Qwen agents."""

import re
import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal, Self

from langchain_core.messages import AIMessage

from agentkit._errors import AgentConfigError
from agentkit.testing._fake_dashscope_http import Server
from agentkit.testing._fake_dashscope_replies import (
    STATUS_OF_CODE,
    Answer,
    Cut,
    Failure,
    ReplyFunction,
    to_message,
)
from agentkit.testing._fake_dashscope_rules import RecordedRequest, find_refusal, texts_in

_KNOWN_MULTIMODAL = re.compile(
    r"-vl\b|-omni\b|^qvq|^qwen3\.[5-8]-(plus|flash|\d+b)|^qwen(3\.8-max|3\.7-max-2026-06-08|4-)"
)


class FakeDashScope:
    """A loopback server that speaks DashScope's native protocol and plays a script.

    A request that the service is known to refuse is refused here too, and uses up no reply.

    Args:
        replies: One for each request, in order: text, a tool call, a list of those, an
            `AIMessage`, `FakeDashScope.error(...)`, `FakeDashScope.cut(...)`, or a function that
            takes the recorded request and returns one of these.
        api_key: The only key to accept. By default any key is accepted.
        multimodal_models: Models to serve on the multimodal path, besides the known ones.
        max_repeats: How many rounds in a row may make the same tool calls. The service has such
            a limit but does not publish it, so there is none by default.
        blocked_words: Moderation. A request whose messages hold one of these is refused with
            `DataInspectionFailed`, and a reply whose text holds one breaks off with that error.

    Attributes:
        requests: Every request so far, refused ones too. Each has `model`, `messages`,
            `parameters`, `stream`, `multimodal` and `connection`.

    Example:
        ```python
        with FakeDashScope([tool_call("get_weather", city="北京"), "北京今天晴。"]) as server:
            model = chat_tongyi(api_key="test", base_url=server.base_url)
            create_agent(model, tools=[get_weather]).invoke({"messages": "北京天气？"})
        assert server.requests[1].messages[-1]["role"] == "tool"
        ```
    """

    def __init__(
        self,
        replies: Sequence[Answer | Failure | Cut | ReplyFunction] = (),
        *,
        api_key: str | None = None,
        multimodal_models: Collection[str] = (),
        max_repeats: int | None = None,
        blocked_words: Collection[str] = (),
    ) -> None:
        if not isinstance(replies, list | tuple):
            raise AgentConfigError(
                'FakeDashScope takes a list of replies: FakeDashScope(["你好"]).'
            )
        if isinstance(blocked_words, str) or not all(
            isinstance(word, str) and word for word in blocked_words
        ):
            raise AgentConfigError('blocked_words takes a list of words: blocked_words=["违禁"].')
        self.requests: list[RecordedRequest] = []
        self._script = deque(reply if callable(reply) else _playable(reply) for reply in replies)
        self._api_key = api_key
        self._multimodal_models = multimodal_models
        self._max_repeats = max_repeats
        self._blocked_words = blocked_words
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._script_error: Exception | None = None

    @staticmethod
    def error(
        code: str, message: str = "Scripted failure.", *, status: int | None = None
    ) -> Failure:
        """Make a reply that is one of the service's errors.

        Args:
            code: The service's error code.
            message: The error's text.
            status: The HTTP status. Needed only for a code that is not well known.

        Example:
            ```python
            FakeDashScope([FakeDashScope.error("Throttling.RateQuota"), "第二次成功了。"])
            ```
        """
        status = status or STATUS_OF_CODE.get(code) or STATUS_OF_CODE.get(code.partition(".")[0])
        if status is None:
            raise AgentConfigError(
                f"The status of {code!r} is not known. Pass status=, or use one of "
                f"{', '.join(STATUS_OF_CODE)}."
            )
        return Failure(code, message, status)

    @staticmethod
    def cut(
        reply: Answer,
        *,
        after: int | None = None,
        then: Literal["close", "drop", "stall"] | Failure = "close",
    ) -> Cut:
        """Make a reply that stops short. If it is not streamed, half of its JSON is sent.

        Args:
            reply: What the model was saying.
            after: How many frames to send, each of up to four characters; half by default.
                The frame that marks the end is never sent.
            then: `"close"` ends the response as if all were well, `"drop"` breaks the
                connection, `"stall"` goes silent, and an `error(...)` is sent inside the stream.

        Example:
            ```python
            FakeDashScope([FakeDashScope.cut(tool_call("pay", amount=1200), then="drop")])
            ```
        """
        if not isinstance(then, Failure) and then not in ("close", "drop", "stall"):
            raise AgentConfigError(
                f'then={then!r} must be "close", "drop", "stall" or FakeDashScope.error(...).'
            )
        if after is not None and after < 0:
            raise AgentConfigError(f"after={after} must be 0 or more.")
        return Cut(to_message(reply), after, then)

    @property
    def base_url(self) -> str:
        """The URL to pass to `chat_tongyi` or to the SDK."""
        if self._server is None:
            raise AgentConfigError("FakeDashScope is not running. Use it in a `with` block.")
        return f"http://127.0.0.1:{self._server.server_address[1]}/api/v1"

    def __enter__(self) -> Self:
        if self._server is not None:
            raise AgentConfigError("This FakeDashScope is already running. Make another one.")
        self._server = Server(self._answer)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._server is not None:
            self._server.stop()
        error, self._server, self._script_error = self._script_error, None, None
        # A fallback or an error handler under test could have hidden it.
        if error is not None:
            raise error

    def _answer(self, request: RecordedRequest, key: str) -> AIMessage | Failure | Cut:
        try:
            with self._lock:
                self.requests.append(request)
                reply = self._refusal(request, key) or self._next_reply()
            return self._moderated(_playable(reply(request)) if callable(reply) else reply)
        except Exception as error:
            self._script_error = self._script_error or error
            return Failure("FakeDashScope.ScriptFailed", repr(error), 400)

    def _next_reply(self) -> AIMessage | Failure | Cut | ReplyFunction:
        if not self._script:
            raise AssertionError(
                f"FakeDashScope has no reply left for request {len(self.requests)}. "
                "Add one to its script."
            )
        return self._script.popleft()

    def _refusal(self, request: RecordedRequest, key: str) -> Failure | None:
        if not key or self._api_key not in (None, key):
            return self.error("InvalidApiKey", "Invalid API-key provided.")
        listed = request.model in self._multimodal_models
        if request.multimodal != (listed or bool(_KNOWN_MULTIMODAL.search(request.model))):
            return self.error("InvalidParameter", "url error, please check url")
        reason = find_refusal(request, self._max_repeats)
        if reason:
            return self.error("InvalidParameter", reason)
        return self._inspect("Input", request.messages)

    def _moderated(self, reply: AIMessage | Failure | Cut) -> AIMessage | Failure | Cut:
        if isinstance(reply, AIMessage) and (failure := self._inspect("Output", reply.text)):
            return Cut(reply, None, failure)
        return reply

    def _inspect(self, side: str, data: object) -> Failure | None:
        if not any(word in text for text in texts_in(data) for word in self._blocked_words):
            return None
        return self.error("DataInspectionFailed", f"{side} data may contain inappropriate content.")


def _playable(reply: object) -> AIMessage | Failure | Cut:
    return reply if isinstance(reply, Failure | Cut) else to_message(reply)
