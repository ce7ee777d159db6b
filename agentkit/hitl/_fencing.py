"""Keep a run that has lost its thread from writing over what has happened since."""

import time
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from agentkit._ledger import Lock
from agentkit._steps import Steps, Wait, arun
from agentkit._upstream import overlaid


def confirmed(lock: Lock) -> Steps[None]:
    if not lock.is_sure:
        yield Wait(partial(lock.confirm, time.monotonic()))


def fenced(saver: BaseCheckpointSaver[Any], lock: Lock) -> BaseCheckpointSaver[Any]:
    def checked(write: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(write)  # LangGraph reads the signature
        def call(*args: Any, **kwargs: Any) -> Any:
            lock.confirm()
            return write(*args, **kwargs)

        return call

    def achecked(write: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(write)
        async def call(*args: Any, **kwargs: Any) -> Any:
            await arun(confirmed(lock))
            return await write(*args, **kwargs)

        return call

    return overlaid(
        saver,
        put=checked(saver.put),
        put_writes=checked(saver.put_writes),
        delete_thread=checked(saver.delete_thread),
        adelete_thread=achecked(saver.adelete_thread),
        aput=achecked(saver.aput),
        aput_writes=achecked(saver.aput_writes),
    )
