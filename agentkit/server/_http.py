"""What both routers share: who sent a request, its JSON, and the server that they run in."""

import asyncio
import inspect
import json
import re
import signal
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from agentkit._errors import AgentConfigError
from agentkit._steps import Steps, T, arun, run, users_loop
from agentkit._text import explain, say, shorten
from agentkit._upstream import NO_THREAD

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_VALUES = 500_000
_SURROGATES = re.compile(rb"\\u[dD](?:[89abAB]\w\w\\u[dD][c-fC-F]\w\w|([89a-fA-F][0-9a-fA-F]{2}))")
_LANGUAGE = re.compile(r"(?:^|,) *(en|zh)\b[^,;]*(?:; *q=([01](?:\.\d*)?))?")

Identify = Callable[[Request], str | Awaitable[str | None] | None]
Model = TypeVar("Model", bound=BaseModel)


async def identity_of(identify: Identify, request: Request) -> str:
    identity = await call_with(identify, request)
    if identity is None or identity == "":
        raise HTTPException(401, say("route.sign_in", language_of(request)))
    if not isinstance(identity, str):
        raise AgentConfigError(f"identify and tenant return text or None, not {type(identity)}.")
    return identity


def language_of(request: Request) -> str | None:
    """Whichever of ours the browser ranks highest."""
    listed = _LANGUAGE.findall(request.headers.get("accept-language", "").lower())
    ranked = sorted(listed, key=lambda each: -float(each[1] or 1))
    return next((name for name, weight in ranked if float(weight or 1)), None)


async def call_with(function: Callable[[Request], Any], request: Request) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(request)
    result = await run_in_threadpool(function, request)
    return await result if inspect.isawaitable(result) else result


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    # Another site's page can post text or a form with the user's cookies, but not JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the request as Content-Type: application/json.")
    too_large = HTTPException(413, say("route.too_large", language_of(request), limit=limit))
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


def load_json(body: bytes) -> Any:
    """Half an emoji, from a string that was cut, becomes "?" and fails nothing."""
    with suppress(ValueError):  # most need no mending, which would copy their photos many times
        return _parsed(body)
    try:
        body = body.decode(json.detect_encoding(body), "surrogatepass").encode(errors="replace")
        mended = bytearray(body)
        for found in _SURROGATES.finditer(_masked(body)):
            if found[1]:
                mended[found.start() : found.end()] = rb"\u003f"
        return _parsed(bytes(mended))
    except ValueError as error:
        raise HTTPException(400, f"The request is not valid JSON: {error}.") from None


def _masked(body: bytes) -> bytes:
    """Every quote and backslash that is left has its plain meaning, at its old position."""
    return body.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _parsed(body: bytes) -> Any:
    if _has_too_many_values(_masked(body)):
        raise HTTPException(413, f"The limit is {MAX_VALUES:,} keys and values.")
    return from_json(body)


def _has_too_many_values(masked: bytes) -> bool:
    """Counted unparsed, since three bytes of JSON can take a hundred in Python."""
    count = quotes = 0
    for start in range(0, len(masked), 65_536):  # in pieces, to split little at a time
        pieces = masked[start : start + 65_536].split(b'"')
        outside_text = b"".join(pieces[quotes % 2 :: 2])
        count += sum(map(outside_text.count, (b",", b":", b"[", b"{")))
        quotes += len(pieces) - 1
    return count > MAX_VALUES


def dump_json(value: Any) -> bytes:
    """As AG-UI's encoder does, but never as text, which one emoji makes four times the size."""
    try:
        return to_json(value, by_alias=True, inf_nan_mode="null")
    except ValueError:  # half an emoji
        data = value.model_dump(by_alias=True) if isinstance(value, BaseModel) else value
        text = json.dumps(data, ensure_ascii=False, default=repr, separators=(",", ":"))
        return text.encode(errors="replace")


def validated(model: type[Model], given: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise HTTPException(422, prefix + shorten(explain(error).removeprefix(": "), 500)) from None


# Where the routers run: the kind of checkpointer, and the shutdown.


_is_async: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


async def works_async(saver: Any) -> bool:
    """Each checkpointer is tried once, since only a call can tell."""
    if saver not in _is_async:
        try:
            await saver.aget_tuple(NO_THREAD)
            _is_async[saver] = True
        except NotImplementedError:
            _is_async[saver] = False
    return _is_async[saver]


async def on_its_own_thread(function: Callable[..., T], *args: Any) -> T:
    """For a run, which is too long to take one of the 40 that the app's `def` routes share."""
    users_loop.set(asyncio.get_running_loop())  # for a tool that is async only
    return await to_thread.run_sync(function, *args, limiter=CapacityLimiter(1))


async def drive(saver: Any, steps: Steps[T]) -> T:
    """Sync or async, whichever the checkpointer works with."""
    return await (arun(steps) if await works_async(saver) else on_its_own_thread(run, steps))


def uvicorn_server() -> Any:
    """ASGI does not say when shutdown begins. Uvicorn's signal handler is its server's method."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return server if hasattr(server, "should_exit") else None


def is_shutting_down(server: Any) -> bool:
    """At its limit of requests, Uvicorn only closes its listeners."""
    has_closed = any(not listener.is_serving() for listener in getattr(server, "servers", ()))
    return has_closed or bool(server and server.should_exit)


async def wait_or_cancel(tasks: Collection[asyncio.Task[Any]], seconds: float) -> bool:
    """Give the tasks that long to end, and cancel the rest. Returns whether all ended in time."""
    late = (await asyncio.wait(tasks, timeout=seconds))[1] if tasks else set()
    for task in late:
        task.cancel()
    if late:
        await asyncio.wait(late, timeout=1)  # to let go of their threads
    return not late
