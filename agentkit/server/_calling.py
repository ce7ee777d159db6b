"""Call what an app gave a router, which may be sync or async."""

import inspect
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from langgraph.checkpoint.base import BaseCheckpointSaver

from agentkit._errors import AgentConfigError


async def identity_of(identify: Callable[[Request], Any], request: Request) -> str:
    identity = await call_with(identify, request)
    if identity is None or identity == "":
        raise HTTPException(401, "Sign in first.")
    if not isinstance(identity, str):
        raise AgentConfigError(f"identify must return text or None, not {type(identity)}.")
    return identity


async def call_with(function: Callable[[Request], Any], request: Request) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(request)
    result = await run_in_threadpool(function, request)
    return await result if inspect.isawaitable(result) else result


async def works_async(saver: BaseCheckpointSaver[Any]) -> bool:
    try:
        await saver.aget_tuple({"configurable": {"thread_id": "agentkit", "checkpoint_ns": ""}})
    except NotImplementedError:
        return False
    return True
