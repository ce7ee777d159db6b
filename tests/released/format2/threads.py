"""Open a scenario's thread through the public API, and describe it as plain JSON."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime

import httpx
from fastapi import FastAPI

from agentkit import Inbox
from agentkit.server import agui_router
from agentkit.testing import Clock
from tests.released.cashier import LOCATE
from tests.released.format2.office import ROLES, USER, Office
from tests.released.threads import describe_state
from tests.support import Chat, on_thread


@contextmanager
def at_time(time):
    """So that deadlines, reminders and retries stand as they did, whenever the tests run."""
    with Clock() as clock:
        clock.advance(datetime.fromisoformat(time) - datetime.now(UTC))
        yield clock


def describe(items):
    return json.loads(json.dumps(list(map(asdict, items)), default=datetime.isoformat))


class _Desk:
    """An Inbox whose methods all block."""

    def __init__(self, inbox, wait):
        self._inbox, self._wait = inbox, wait

    def __getattr__(self, name):
        if self._wait is None:
            return getattr(self._inbox, name)
        return lambda *args, **kwargs: self._wait(getattr(self._inbox, f"a{name}")(*args, **kwargs))


class Thread(Office):
    """`setup` has the thread's `id`, `agent`, `state` and `user`, and the `way` that it is run."""

    def __init__(self, connection, setup, **options):
        super().__init__(setup["agent"], setup["state"], connection.saver, **options)
        self.id, self._connection, self.events = setup["id"], connection, []
        self.ledger = connection.ledger if setup["way"] == "ledger" else None
        self.chat, self.notify = self.chat_as(setup["user"]), self.events.append
        inbox = Inbox(
            self.agent, ledger=connection.ledger, roles=ROLES.get, notify=lambda e: self.notify(e)
        )
        self.inbox = _Desk(inbox, connection.wait)

    def chat_as(self, user):
        options = {"user": user} | ({"ledger": self.ledger} if self.ledger else {})
        mode, wait = self._connection.mode, self._connection.wait
        return Chat(mode, self.agent, self.id, wait=wait, **options)

    def invoke(self, given):
        """Call the graph itself."""
        config, wait = on_thread(self.id), self._connection.wait
        return wait(self.agent.ainvoke(given, config)) if wait else self.agent.invoke(given, config)

    def snapshot(self):
        config, wait = on_thread(self.id), self._connection.wait
        return wait(self.agent.aget_state(config)) if wait else self.agent.get_state(config)

    def state(self):
        """The output keys, read without running or closing anything."""
        values = self.snapshot().values
        return {key: values.get(key, []) for key in ("messages", "audit", "client_tools")}

    def listed(self):
        """What the agent's inbox lists, of all its threads."""
        lists = {"unknown": describe(self.inbox.unknown())}
        for by in (None, *ROLES):
            lists[f"pending for {by or 'all'}"] = describe(self.inbox.pending(by=by))
            lists[f"history of {by or 'all'}"] = describe(self.inbox.history(by=by))
        return lists

    def shown(self, listed=None):
        """All that can be read of this thread with no change to it."""
        shown = {"pending": describe(self.chat.pending()), "state": describe_state(self.state())}
        if self.ledger:
            shown["remembered"] = self.chat.remembered()
            for name, items in (listed or self.listed()).items():
                shown[name] = [item for item in items if item["thread_id"] == self.id]
        if self.id.startswith(f"{USER}/"):
            shown["with_staff"] = self.with_staff()
        return shown

    def with_staff(self):
        return self._request("GET", "/reviews", params=self._page_id).json()

    def post(self, *messages, **more):
        """The events of one AG-UI run."""
        body = {**self._page_id, "runId": "run", "messages": messages, "tools": [LOCATE], **more}
        frames = self._request("POST", "", json=body).text.split("\n\n")
        return [json.loads(frame[5:]) for frame in frames if frame.startswith("data:")]

    @property
    def _page_id(self):
        return {"threadId": self.id.removeprefix(f"{USER}/")}

    def _request(self, method, path, **options):
        app = FastAPI()
        app.include_router(agui_router(self.agent, identify=lambda _: USER, ledger=self.ledger))

        async def request():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.request(method, f"http://app/agent{path}", **options)

        return (self._connection.wait or asyncio.run)(request()).raise_for_status()
