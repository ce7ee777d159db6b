"""Write logic once, as a generator, and run it both sync and async.

The generator yields a request to call the next handler, or a `Wait` for other I/O. It gets the
result back from the `yield`, or has the exception raised there.
"""

import asyncio
import inspect
import os
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any, Generator, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast, get_args  # noqa: UP035

P = ParamSpec("P")
T = TypeVar("T")
# Only `typing` caches `Steps[…]`, which the annotations of nested functions make on every call.
Steps: TypeAlias = Generator[Any, Any, T]


users_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("agentkit_loop", default=None)
"""Set by a server for its worker threads: an async function may use a pool that is this loop's."""


class Wait(NamedTuple):
    """I/O. Async callers use `awaitable`, or else run `blocking` on a thread."""

    blocking: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]] | None = None


def blocking(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Wait:
    return Wait(partial(function, *args, **kwargs))


def either(sync: Callable[..., Any], twin: Callable[..., Any], *args: Any, **kwargs: Any) -> Wait:
    return Wait(partial(sync, *args, **kwargs), partial(twin, *args, **kwargs))


def relay(steps: Steps[T], carry_out: Callable[[Any], Steps[Any]]) -> Steps[T]:
    """Give each step to `carry_out`, pass on what that yields, and send back how it ends."""
    advance: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = advance(outcome)
        except StopIteration as done:
            return cast("T", done.value)
        try:
            advance, outcome = steps.send, (yield from carry_out(step))
        except BaseException as error:
            advance, outcome = steps.throw, error


async def on_a_thread(work: Callable[..., T], *args: Any) -> T:
    """Not on the loop's own few threads, which slow sync tools can all take up."""
    pool = _threads_of(os.getpid())
    return await asyncio.get_running_loop().run_in_executor(pool, copy_context().run, work, *args)


@cache
def _threads_of(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's."""
    return ThreadPoolExecutor(32, thread_name_prefix="agentkit")


def run(steps: Steps[T], handler: Any = None) -> T:
    def at_once(step: Any) -> Steps[Any]:
        yield from ()
        return step.blocking() if isinstance(step, Wait) else handler(step)

    try:
        next(relay(steps, at_once))
    except StopIteration as done:
        return cast("T", done.value)
    raise AssertionError("A sync run has nothing to wait for.")


async def arun(steps: Steps[T], handler: Any = None) -> T:
    def awaiting(step: Any) -> Steps[Any]:
        if not isinstance(step, Wait):
            return cast("Steps[Any]", handler(step).__await__())
        work = step.awaitable() if step.awaitable else on_a_thread(step.blocking)
        return work.__await__()

    return await _awaitable(relay(steps, awaiting))


@types.coroutine
def _awaitable(steps: Steps[T]) -> Steps[T]:
    return (yield from steps)


def stepwise(steps: Callable[P, Steps[T]]) -> Callable[P, T]:
    """Make a sync function of one that is written as steps. `async_twin` makes the other."""
    *_, result = get_args(steps.__annotations__["return"])
    steps.__annotations__["return"] = None if result is types.NoneType else result  # for `help()`

    @wraps(steps)
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(steps(*args, **kwargs))

    return function


def async_twin(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Of a `stepwise` function, as in `apending = async_twin(pending)`."""
    steps: Callable[P, Steps[T]] = inspect.unwrap(function)

    @wraps(function)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(steps(*args, **kwargs))

    name = function.__name__
    twin.__name__, twin.__doc__ = f"a{name}", f"`{name}`, for async code."
    twin.__qualname__ = function.__qualname__.removesuffix(name) + twin.__name__
    return twin


def pass_on(request: object) -> Steps[Any]:
    return (yield request)


def accepts(function: Any, count: int, *names: str) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(names))
    except TypeError:
        return False
    except ValueError:  # a built-in, such as itemgetter, may have no signature
        return not names
    return True


def users_function(function: Callable[..., Any], *args: Any) -> Wait:
    """A call of a function that may be sync or async, for a caller that may be either."""

    def wait() -> Any:
        if not inspect.isawaitable(result := function(*args)):
            return result
        coroutine = asyncio.wait_for(result, timeout=None)  # as not every awaitable is one
        if loop := users_loop.get():
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        # A notebook already runs a loop on this thread.
        return in_the_background(partial(asyncio.run, coroutine)).result()

    async def awaitable() -> Any:
        result = await on_a_thread(function, *args)
        return await result if inspect.isawaitable(result) else result

    return Wait(wait, awaitable)


def in_the_background(work: Callable[[], T], *, may_be_left: bool = False) -> Future[T]:
    """On a thread of its own, so that work which hangs takes none from a pool."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def carry_out() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[carry_out], daemon=may_be_left).start()
    return future


def apart(work: Callable[[], Any]) -> Wait:
    """Long blocking work. Users' async functions inside it still run on the caller's loop."""

    async def awaitable() -> Any:
        (context := copy_context()).run(users_loop.set, asyncio.get_running_loop())
        return await asyncio.wrap_future(in_the_background(partial(context.run, work)))

    return Wait(work, awaitable)
