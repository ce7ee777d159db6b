"""The refund assistant, and a worker process that serves it."""

import asyncio
import os
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

from agentkit import (
    Conversation,
    Inbox,
    NotAllowedError,
    StaleAnswerError,
    ThreadBusyError,
    create_agent,
    current_call,
)
from agentkit.hitl import Answer, InboxEvent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import Clock, ScriptedModel, tool_call
from refunds.world import Job, post

SEATS = ["staff", "manager"]
CUSTOMER = "zhang"
# Neither the customer nor chen alone may get a refund through, though each holds both roles.
ROLES = {"li": ["staff"], "zhao": ["staff"], "wang": ["manager"], "chen": SEATS, CUSTOMER: SEATS}
SAFEGUARDS = ("key", "safe_to_repeat", "second_seat", "sweep", "notify")


@dataclass(frozen=True)
class Release:
    url: str
    port: int
    without: str | None
    number: int = 0
    hours_later: int = 0
    may_die: bool = False


def build(release: Release, saver: Any) -> tuple[Any, Inbox]:
    def die(chance: float) -> None:
        """At the worst moments, which a kill at a random time would seldom hit."""
        if release.may_die and random.random() < chance:
            os.kill(os.getpid(), signal.SIGKILL)

    def pay(order: str, yuan: int) -> str:
        """Refund an order."""
        key = uuid4().hex if release.without == "key" else current_call().idempotency_key
        receipt = post(release.port, "pay", order=order, yuan=yuan, key=key)
        die(0.1)
        return f"已退款 {receipt}"

    def notify(event: InboxEvent) -> None:
        die(0.01)
        post(release.port, "notify", order=event.call.thread_id, id=event.id, kind=event.kind)
        die(0.01)

    def reply(prompt: list[Any]) -> Any:
        if prompt[-1].type == "tool":
            return f"结果：{prompt[-1].text}"
        name, *details = prompt[-1].text.split()
        return tool_call(name, order=details[0], yuan=int(details[1])) if details else "在的。"

    rule = {
        "reviewers": SEATS[:1] if release.without == "second_seat" else SEATS,
        "safe_to_repeat": release.without != "safe_to_repeat",
    }
    rules: Any = {"paused": rule, "detached": rule | {"detach": True}}
    pack: list[Any] = [AuditMiddleware(), ApprovalMiddleware(rules)]
    if place := release.number % 3:  # a layer comes, moves inside the approval, and goes
        pack.insert(place, ToolRetryMiddleware(retry_on=(ConnectionError,)))
    agent = create_agent(
        ScriptedModel([reply], repeat=True),
        [tool(name)(pay) for name in rules],
        system_prompt=f"第{release.number}版",
        middleware=pack,
        checkpointer=saver,
    )
    tell = None if release.without == "notify" else notify
    return agent, Inbox(agent, roles=ROLES.get, notify=tell)


@contextmanager
def connect(url: str, is_async: bool) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """A saver, and a way to call a method or its async twin."""
    with ExitStack() as stack:
        if is_async:
            wait, inner = stack.enter_context(asyncio.Runner()).run, AsyncExitStack()
            stack.callback(lambda: wait(inner.aclose()))
            saver: Any = wait(inner.enter_async_context(AsyncPostgresSaver.from_conn_string(url)))
            yield saver, lambda on, name, *args: wait(getattr(on, f"a{name}")(*args))
        else:
            saver = stack.enter_context(PostgresSaver.from_conn_string(url))
            yield saver, lambda on, name, *args: getattr(on, name)(*args)


def work(release: Release, is_async: bool) -> None:
    with connect(release.url, is_async) as (saver, call), Clock() as clock:
        clock.advance(timedelta(hours=release.hours_later))
        agent, inbox = build(release, saver)

        def do(job: Job) -> None:
            if "text" in job:
                chat = Conversation(agent, job["order"], user=CUSTOMER)
                call(chat, "send", job["text"])
            elif "card" in job:
                call(inbox, "decide", Answer(job["card"], "approval", job["answer"]))
            elif release.without != "sweep":
                call(inbox, "sweep")

        while job := post(release.port, "next_job"):
            try:
                do(job)
                result = "done"
            except (NotAllowedError, StaleAnswerError, ThreadBusyError):
                result = "refused"
            post(release.port, "report", order=job["order"], number=job["number"], result=result)
