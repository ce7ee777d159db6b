"""A stand-in for the DashScope service, for tests of Qwen agents."""

import json
import re
import socket
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Literal, Self, TypeAlias
from uuid import uuid4

from langchain_core.messages import AIMessage

from agentkit._errors import AgentConfigError
from agentkit._options import read_names, require
from agentkit.testing import _dashscope_protocol as protocol
from agentkit.testing._dashscope_protocol import STATUS_OF_CODE, RecordedRequest
from agentkit.testing._scripted_model import Answer, as_message

_KNOWN_MULTIMODAL = re.compile(
    r"-vl\b|-omni\b|^qvq|^qwen3\.[5-8]-(plus|flash|\d+b)|^qwen(3\.8-max|3\.7-max-2026-06-08|4-)"
)
_PATH = re.compile("/api/v1/services/aigc/(text|multimodal)-generation/generation")


@dataclass(frozen=True)
class Failure:
    """An error of the service."""

    code: str
    message: str
    status: int


Ending: TypeAlias = Literal["close", "drop", "stall"] | Failure


@dataclass(frozen=True)
class Cut:
    """A reply that stops short."""

    message: AIMessage
    after: int | None
    then: Ending


ReplyFunction: TypeAlias = Callable[[RecordedRequest], Answer | Failure | Cut]
_Playable: TypeAlias = AIMessage | Failure | Cut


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
        require(isinstance(replies, list | tuple), "replies", 'a list of replies, such as ["你好"]')
        words = read_names(blocked_words, "blocked_words", 'a list of words, such as ["违禁"]')
        self.requests: list[RecordedRequest] = []
        self._script = deque(reply if callable(reply) else _playable(reply) for reply in replies)
        self._api_key = api_key
        self._multimodal_models = multimodal_models
        self._max_repeats = max_repeats
        self._blocked_words = words
        self._lock = threading.Lock()
        self._server: _Server | None = None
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
    def cut(reply: Answer, *, after: int | None = None, then: Ending = "close") -> Cut:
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
        is_ending = isinstance(then, Failure) or then in ("close", "drop", "stall")
        require(is_ending, f"then={then!r}", '"close", "drop", "stall" or FakeDashScope.error(...)')
        require(after is None or after >= 0, f"after={after}", "0 or more")
        return Cut(as_message(reply), after, then)

    @property
    def base_url(self) -> str:
        """The URL to pass to `chat_tongyi` or to the SDK."""
        if self._server is None:
            raise AgentConfigError("FakeDashScope is not running. Use it in a `with` block.")
        return f"http://127.0.0.1:{self._server.server_address[1]}/api/v1"

    def __enter__(self) -> Self:
        if self._server is not None:
            raise AgentConfigError("This FakeDashScope is already running. Make another one.")
        self._server = _Server(self._answer)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._server is not None:
            self._server.stop()
        error, self._server, self._script_error = self._script_error, None, None
        # A fallback or an error handler under test could have hidden it.
        if error is not None:
            raise error

    def _answer(self, request: RecordedRequest, key: str) -> _Playable:
        try:
            with self._lock:
                self.requests.append(request)
                reply = self._refusal(request, key) or self._next_reply()
            reply = _playable(reply(request)) if callable(reply) else reply
        except Exception as error:
            self._script_error = self._script_error or error
            return Failure("FakeDashScope.ScriptFailed", repr(error), 400)
        if isinstance(reply, AIMessage) and (failure := self._inspect("Output", reply.text)):
            return Cut(reply, None, failure)
        return reply

    def _next_reply(self) -> _Playable | ReplyFunction:
        if not self._script:
            count = len(self.requests)
            raise AssertionError(f"FakeDashScope has no reply left for request {count}. Add one.")
        return self._script.popleft()

    def _refusal(self, request: RecordedRequest, key: str) -> Failure | None:
        if not key or self._api_key not in (None, key):
            return self.error("InvalidApiKey", "Invalid API-key provided.")
        listed = request.model in self._multimodal_models
        if request.multimodal != (listed or bool(_KNOWN_MULTIMODAL.search(request.model))):
            return self.error("InvalidParameter", "url error, please check url")
        if reason := next(protocol.faults(request, self._max_repeats), None):
            return self.error("InvalidParameter", reason)
        return self._inspect("Input", request.messages)

    def _inspect(self, side: str, data: object) -> Failure | None:
        if not any(word in t for t in protocol.texts_in(data) for word in self._blocked_words):
            return None
        return self.error("DataInspectionFailed", f"{side} data may contain inappropriate content.")


def _playable(reply: object) -> _Playable:
    return reply if isinstance(reply, Failure | Cut) else as_message(reply)


class _Server(ThreadingTCPServer):
    """Serves from the moment it is made. `answer` gets each request and its key."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer: Callable[[RecordedRequest, str], _Playable]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.connections: list[socket.socket] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):  # it is closed already
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.append(self.connection)
        # A client may hang up in the middle of a stream.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Keep test output quiet."""

    def do_POST(self) -> None:
        self._streaming = self.headers.get("X-DashScope-SSE") == "enable"
        request = self._read_request()
        key = self.headers.get("Authorization", "").removeprefix("Bearer").strip()
        if isinstance(request, Failure):
            self._respond(request.status, [], request)
        elif isinstance(reply := self.server.answer(request, key), Failure):
            self._respond(reply.status, [], reply)
        elif isinstance(reply, AIMessage):
            self._respond(200, protocol.bodies(reply, request), "close")
        elif self._streaming:
            frames = protocol.bodies(reply.message, request)
            count = len(frames) // 2 if reply.after is None else reply.after
            self._respond(200, frames[:-1][:count], reply.then)
        elif isinstance(reply.then, Failure):
            self._respond(reply.then.status, [], reply.then)
        else:
            self._respond(200, protocol.bodies(reply.message, request), reply.then, half=True)

    def _read_request(self) -> RecordedRequest | Failure:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (path := _PATH.fullmatch(self.path)):
            return Failure("NotFound", f"FakeDashScope does not serve {self.path}.", 404)
        try:
            body = json.loads(raw)
            return RecordedRequest(
                model=body["model"],
                messages=body["input"]["messages"],
                parameters=body.get("parameters", {}),
                stream=self._streaming,
                multimodal=path[1] == "multimodal",
                connection=self.server.connections.index(self.connection) + 1,
            )
        except (ValueError, KeyError, TypeError):
            return Failure("InvalidParameter", "Send JSON with model and input.messages.", 400)

    def _respond(self, status: int, frames: list[Any], then: Ending, *, half: bool = False) -> None:
        kind = "text/event-stream" if self._streaming else "application/json"
        self.send_response(status)
        self.send_header("Content-Type", f"{kind};charset=UTF-8")
        self.send_header("Transfer-Encoding", "chunked")
        # Spares tests the wait between retries.
        self.send_header("Retry-After", "0")
        self.end_headers()
        events = [("result", 200, body) for body in frames]
        if isinstance(then, Failure):
            events.append(("error", then.status, {"code": then.code, "message": then.message}))
        request_id = str(uuid4())
        for number, (event, event_status, body) in enumerate(events, start=1):
            text = json.dumps({"request_id": request_id, **body}, ensure_ascii=False)
            if self._streaming:
                text = f"id:{number}\nevent:{event}\n:HTTP_STATUS/{event_status}\ndata:{text}\n\n"
            self._write(text[: len(text) // 2] if half else text)
        if then == "stall":
            self.rfile.read()  # until the client hangs up, or the server stops
        if then in ("drop", "stall"):
            self.close_connection = True
        else:
            self._write("")

    def _write(self, text: str) -> None:
        """Send one HTTP chunk. An empty one ends the response."""
        self.wfile.write(f"{len(text.encode()):x}\r\n{text}\r\n".encode())
