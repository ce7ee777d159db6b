"""Makes and keeps one model's SDK clients, so that connections are reused."""

import asyncio
import json
import os
import threading
import weakref
from collections.abc import AsyncIterator
from typing import Any

from dashscope import AsyncClient, Client

MAX_CONNECTIONS = 1_000
# The URL and the workspace id.
Endpoint = tuple[str, str | None]


class Clients:
    """Makes each client when it is first needed. The key is given with each request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocking: dict[Endpoint, Client] = {}
        self._by_loop: dict[asyncio.AbstractEventLoop, tuple[asyncio.Lock, dict[Any, Any]]] = {}
        # Keeps the async clients out of a collected cycle, which would close their sockets
        # behind the loop's back. Released here instead, they are closed by their loop.
        weakref.finalize(self, self._by_loop.clear)

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy of the model starts with no connections.
        return type(self), ()

    def get(self, endpoint: Endpoint) -> Client:
        with self._lock:
            if endpoint not in self._blocking:
                self._blocking[endpoint] = _make(Client, endpoint)
                weakref.finalize(self, self._blocking[endpoint].close)
            return self._blocking[endpoint]

    async def aget(self, endpoint: Endpoint) -> Any:
        # A connection works only on the loop that opened it.
        for loop in list(self._by_loop):
            if loop.is_closed():
                self._by_loop.pop(loop, None)
        lock, opened = self._by_loop.setdefault(asyncio.get_running_loop(), (asyncio.Lock(), {}))
        async with lock:
            if endpoint not in opened:
                # The client stays open for as long as its generator is kept.
                lifetime = _open_until_loop_ends(endpoint)
                opened[endpoint] = await anext(lifetime), lifetime
            return opened[endpoint][0]


async def _open_until_loop_ends(endpoint: Endpoint) -> AsyncIterator[AsyncClient]:
    # A loop closes its async generators as it shuts down; it has no other hook for that.
    # Making a client reads certificates from disk, hence the thread.
    async with await asyncio.to_thread(_make, AsyncClient, endpoint) as client:
        yield client


def _make(kind: type[Client | AsyncClient], endpoint: Endpoint) -> Any:
    base_url, workspace = endpoint
    # With the SDK's 100, further calls time out in its queue. No argument sets this.
    os.environ.setdefault("DASHSCOPE_HTTP_MAX_CONNECTIONS", str(MAX_CONNECTIONS))
    # Anything left as None would be taken from the SDK's global settings.
    client: Any = kind(
        base_url=base_url, workspace=workspace or "", api_key="", protocol="native", max_retries=0
    )
    # A frame that the SDK rejects ends the whole stream, so each is mended first.
    parse = client.protocol.parse_chunk
    client.protocol.parse_chunk = lambda frame: parse(_mended(frame))
    return client


def _mended(value: Any) -> Any:
    """Rewrite a frame that is odd but has one meaning."""
    if isinstance(value, list):
        return [_mended(item) for item in value if item is not None]
    if not isinstance(value, dict):
        return value
    # Arguments that come as an object are the model's own, so their nulls stay.
    if isinstance(arguments := value.get("arguments"), dict):
        value = value | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    # A null says no more than a missing field.
    mended = {key: _mended(item) for key, item in value.items() if item is not None}
    # A closing frame may hold only its finish_reason.
    for choice in mended.get("choices", ()):
        if isinstance(choice, dict) and "delta" not in choice:
            choice.setdefault("message", {})
    return mended
