"""The loopback HTTP server behind `FakeDashScope`."""

import itertools
import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage

from agentkit.testing._fake_dashscope_replies import Cut, Failure, bodies
from agentkit.testing._fake_dashscope_rules import RecordedRequest

_IS_MULTIMODAL = {
    "/api/v1/services/aigc/text-generation/generation": False,
    "/api/v1/services/aigc/multimodal-generation/generation": True,
}


class Server(ThreadingTCPServer):
    """Serves from the moment it is made. `answer` gets each request and its key."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer: Callable[[RecordedRequest, str], AIMessage | Failure | Cut]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.stopping = threading.Event()
        self.connection_numbers = itertools.count(1)
        self.connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        self.stopping.set()
        self.shutdown()
        self.server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self._number = next(self.server.connection_numbers)
        self.server.connections.add(self.connection)
        # A client may hang up in the middle of a stream.
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep test output quiet."""

    def do_POST(self) -> None:
        self._request_id = str(uuid4())
        self._streaming = self.headers.get("X-DashScope-SSE") == "enable"
        request = self._read_request()
        if isinstance(request, Failure):
            self._refuse(request)
            return
        key = self.headers.get("Authorization", "").removeprefix("Bearer").strip()
        reply = self.server.answer(request, key)
        if isinstance(reply, Failure):
            self._refuse(reply)
        elif isinstance(reply, Cut):
            self._cut(reply, bodies(reply.message, request, self._request_id))
        else:
            self._send_frames(bodies(reply, request, self._request_id))
            self._write(b"")

    def _read_request(self) -> RecordedRequest | Failure:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path not in _IS_MULTIMODAL:
            return Failure("NotFound", f"FakeDashScope does not serve {self.path}.", 404)
        try:
            body = json.loads(raw)
            return RecordedRequest(
                model=body["model"],
                messages=body["input"]["messages"],
                parameters=body.get("parameters", {}),
                stream=self._streaming,
                multimodal=_IS_MULTIMODAL[self.path],
                connection=self._number,
            )
        except (ValueError, KeyError, TypeError):
            return Failure("InvalidParameter", "Send JSON with model and input.messages.", 400)

    def _refuse(self, failure: Failure) -> None:
        self._start(failure.status)
        self._send_failure(failure, 1)

    def _cut(self, cut: Cut, frames: list[dict[str, Any]]) -> None:
        if self._streaming:
            frames = frames[:-1][: len(frames) // 2 if cut.after is None else cut.after]
            self._send_frames(frames)
        elif isinstance(cut.then, Failure):
            self._start(cut.then.status)
        else:
            self._start(200)
            whole = json.dumps(frames[0]).encode()
            self._write(whole[: len(whole) // 2])
        if isinstance(cut.then, Failure):
            self._send_failure(cut.then, len(frames) + 1)
        elif cut.then == "close":
            self._write(b"")
        else:
            if cut.then == "stall":
                self.server.stopping.wait()
            self.close_connection = True

    def _send_frames(self, frames: list[dict[str, Any]]) -> None:
        self._start(200)
        for number, frame in enumerate(frames, start=1):
            self._send_body(frame, number, "result", 200)

    def _send_failure(self, failure: Failure, number: int) -> None:
        body = {"code": failure.code, "message": failure.message, "request_id": self._request_id}
        self._send_body(body, number, "error", failure.status)
        self._write(b"")

    def _start(self, status: int) -> None:
        kind = "text/event-stream" if self._streaming else "application/json"
        self.send_response(status)
        self.send_header("Content-Type", f"{kind};charset=UTF-8")
        self.send_header("Transfer-Encoding", "chunked")
        # Spares tests the wait between retries.
        self.send_header("Retry-After", "0")
        self.end_headers()

    def _send_body(self, body: dict[str, Any], number: int, event: str, status: int) -> None:
        text = json.dumps(body, ensure_ascii=False)
        if self._streaming:
            text = f"id:{number}\nevent:{event}\n:HTTP_STATUS/{status}\ndata:{text}\n\n"
        self._write(text.encode())

    def _write(self, data: bytes) -> None:
        """Send one HTTP chunk. An empty one ends the response."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
