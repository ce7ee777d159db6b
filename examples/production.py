"""A refund assistant for many workers on PostgreSQL. It runs offline, on a scripted model.

Install the `server` and `postgres` extras. Then, in this folder:

    export DATABASE_URL=postgresql://user:password@host/database
    python production.py  # once for each deploy: makes or upgrades the checkpointer's tables
    uvicorn production:app --workers 4 --timeout-graceful-shutdown 30
"""

import asyncio
import logging
import os
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from fastapi import FastAPI
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from agentkit import Inbox, create_agent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router
from agentkit.testing import ScriptedModel, tool_call

URL = os.environ["DATABASE_URL"]
ROLES = {"li": ["staff"]}


def refund(yuan: int) -> str:
    """Refund the customer."""
    return f"已退款 {yuan} 元。"


def reply(prompt):
    return prompt[-1].text if prompt[-1].type == "tool" else tool_call("refund", yuan=80)


def identify(request):
    return request.headers.get("x-user")  # trust this only behind a proxy that sets it


@asynccontextmanager
async def sweeping(inbox):
    """Finishes the runs that a crash or an outage cut short, and closes what has expired."""
    stopping = asyncio.Event()

    async def sweep():
        while not stopping.is_set():
            try:
                await inbox.asweep()
            except Exception as error:  # the database may be away
                logging.getLogger(__name__).warning("A sweep failed: %s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), 5)

    task = asyncio.create_task(sweep())
    yield
    stopping.set()
    await asyncio.wait([task], timeout=25)  # it may be running an approved tool


@asynccontextmanager
async def lifespan(app):
    pool = AsyncConnectionPool(
        URL,
        min_size=2,
        kwargs={"autocommit": True, "row_factory": dict_row, "prepare_threshold": None},
        check=AsyncConnectionPool.check_connection,  # replaces what a restart has broken
        open=False,
    )
    approval = ApprovalMiddleware({"refund": {"expires_after": timedelta(days=1)}})
    agent = create_agent(
        ScriptedModel([reply], repeat=True),  # for a real one, chat_tongyi() from agentkit.tongyi
        [refund],
        middleware=[AuditMiddleware(), approval, ClientToolMiddleware()],
        checkpointer=AsyncPostgresSaver(pool),
        name="refunds",
    )
    app.include_router(agui_router(agent, identify=identify))
    async with pool, sweeping(Inbox(agent, roles=ROLES.get)):
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def health():
    return {"worker": os.getpid()}


if __name__ == "__main__":
    with PostgresSaver.from_conn_string(URL) as saver:
        saver.setup()
