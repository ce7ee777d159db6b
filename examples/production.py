"""A refund assistant for two companies, on PostgreSQL. It runs offline, on a scripted model.

Install the `server` and `postgres` extras. Then, in this folder:

    export DATABASE_URL=postgresql://user:password@host/database
    python production.py  # once for each deploy: makes or upgrades the checkpointer's tables
    uvicorn production:app --workers 4 --timeout-graceful-shutdown 30

Users chat at /agent, and each company's staff decide at /inbox.
"""

import os
from contextlib import asynccontextmanager
from datetime import timedelta

from fastapi import FastAPI
from langchain.tools import ToolRuntime
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from agentkit import Inbox, create_agent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router, inbox_router
from agentkit.testing import ScriptedModel, tool_call

URL = os.environ["DATABASE_URL"]
ROLES = {("acme", "li"): ["staff"], ("globex", "li"): ["staff"]}


def refund(yuan: int, runtime: ToolRuntime[str]) -> str:
    """Refund the customer."""
    return f"{runtime.context} 已退款 {yuan} 元。"


def reply(prompt):
    return prompt[-1].text if prompt[-1].type == "tool" else tool_call("refund", yuan=80)


# Trust these headers only behind a proxy that sets them.
def identify(request):
    return request.headers.get("x-user")


def company(request):
    return request.headers.get("x-company")


@asynccontextmanager
async def lifespan(app):
    pool = AsyncConnectionPool(
        URL,
        min_size=2,
        kwargs={"autocommit": True, "row_factory": dict_row, "prepare_threshold": None},
        check=AsyncConnectionPool.check_connection,  # replaces what a restart has broken
        open=False,
    )
    rule = {"reviewers": ["staff"], "expires_after": timedelta(days=1)}
    agent = create_agent(
        ScriptedModel([reply], repeat=True),  # for a real one, chat_tongyi() from agentkit.tongyi
        [refund],
        middleware=[
            AuditMiddleware(),
            ApprovalMiddleware({"refund": rule}),
            ClientToolMiddleware(),
        ],
        checkpointer=AsyncPostgresSaver(pool),
        name="refunds",
    )
    inbox = Inbox(
        agent,
        roles=lambda name, tenant: ROLES.get((tenant, name)),
        context=lambda user, tenant: tenant,
    )
    async with pool:
        app.include_router(agui_router(agent, identify=identify, tenant=company, context=company))
        app.include_router(inbox_router(inbox, identify=identify, tenant=company, sweep_every=5))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def health():
    return {"worker": os.getpid()}


if __name__ == "__main__":
    with PostgresSaver.from_conn_string(URL) as saver:
        saver.setup()
