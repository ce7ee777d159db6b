"""Write a wrap hook once, as a generator, and run it both sync and async.

The generator yields a request to call the next handler, or a `Wait` for other I/O. It gets the
result back from the `yield`, or has the exception raised there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from langchain.agents.middleware import (
    AgentMiddleware,
    ModelCallResult,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.messages import ToolMessage
from langgraph.types import Command

T = TypeVar("T")
Steps: TypeAlias = Generator[Any, Any, T]
ToolResult: TypeAlias = ToolMessage | Command[Any]
ToolHandler: TypeAlias = Callable[[ToolCallRequest], ToolResult]
AsyncToolHandler: TypeAlias = Callable[[ToolCallRequest], Awaitable[ToolResult]]


@dataclass(frozen=True)
class Wait:
    """I/O. Async callers use `awaitable`, or else run `blocking` on a thread."""

    blocking: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]] | None = None


def _no_handler(step: object) -> Any:
    raise TypeError(f"Nothing here handles {step!r}.")


def run(steps: Steps[T], handler: Callable[[Any], Any] = _no_handler) -> T:
    advance: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = advance(outcome)
        except StopIteration as done:
            return cast("T", done.value)
        try:
            outcome = step.blocking() if isinstance(step, Wait) else handler(step)
            advance = steps.send
        except BaseException as error:
            advance, outcome = steps.throw, error


async def arun(steps: Steps[T], handler: Callable[[Any], Awaitable[Any]] = _no_handler) -> T:
    advance: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = advance(outcome)
        except StopIteration as done:
            return cast("T", done.value)
        try:
            outcome = await (_off_loop(step) if isinstance(step, Wait) else handler(step))
            advance = steps.send
        except BaseException as error:
            advance, outcome = steps.throw, error


def _off_loop(wait: Wait) -> Awaitable[Any]:
    return wait.awaitable() if wait.awaitable else asyncio.to_thread(wait.blocking)


def pass_on(request: object) -> Steps[Any]:
    return (yield request)


class WrapsModelCalls(AgentMiddleware[Any, Any, Any]):
    """Serves `wrap_model_call` and its async twin from `_around_model`."""

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        raise NotImplementedError

    def wrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], ModelResponse[Any]],
    ) -> ModelCallResult[Any]:
        return run(self._around_model(request), handler)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelCallResult[Any]:
        return await arun(self._around_model(request), handler)


class WrapsToolCalls(AgentMiddleware[Any, Any, Any]):
    """Serves `wrap_tool_call` and its async twin from `_around_tool`."""

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        raise NotImplementedError

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        return run(self._around_tool(request), handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        return await arun(self._around_tool(request), handler)
