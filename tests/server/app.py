"""An application for uvicorn to serve. Its store and its books come from the environment."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from langchain_core.tools import tool
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from agentkit import Ledger
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router
from agentkit.testing import ScriptedModel, tool_call
from tests.support import build, get_weather


@tool
def pay(amount: int) -> str:
    """Pay."""
    with Path(os.environ["BOOKS"]).open("a") as books:
        print(amount, file=books)
    return f"已付{amount}"


def reply(prompt):
    if prompt[-1].type == "tool":
        return " ".join(message.text for message in prompt[-3:])
    if prompt[-1].text == "出错":
        raise RuntimeError("secret detail")
    weather = tool_call("get_weather", city="北京", call_id="0")
    return [
        "我来处理。",
        weather,
        tool_call("pay", amount=5, call_id="1"),
        tool_call("locate", call_id="2"),
    ]


@asynccontextmanager
async def lifespan(app):
    where = os.environ["CHECKPOINTS"]
    kind = AsyncPostgresSaver if where.startswith("postgresql") else AsyncSqliteSaver
    async with kind.from_conn_string(where) as saver:
        pack = AuditMiddleware(), ApprovalMiddleware("pay"), ClientToolMiddleware()
        agent = build(
            ScriptedModel([reply], repeat=True), *pack, tools=[get_weather, pay], checkpointer=saver
        )
        ledger = Ledger(os.environ["LEDGER"])
        app.include_router(
            agui_router(agent, identify=lambda r: r.headers.get("x-user"), ledger=ledger)
        )
        app.get("/pid")(lambda: os.getpid())
        yield


app = FastAPI(lifespan=lifespan)
