"""Many conversations at once through the AG-UI route, beside bare FastAPI routes.

    python benchmarks/load.py postgresql://postgres@127.0.0.1/postgres [--conversations 1000]

Each contender gets one uvicorn worker on loopback, the same checkpointer and a 2 s model.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import httpx
import langchain.agents
import psycopg
from databases import new_database
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from agentkit import create_agent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router

CONTENDERS = {
    "bare": "Bare route, `ainvoke`",
    "streaming": 'Bare route with the three, `astream` and `durability="sync"`',
    "agent": "`agui_router` with the three",
}
REPLY = "All done."
LEDGER_CONNECTIONS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'agentkit'
"""


class SlowModel(BaseChatModel):
    _llm_type = "slow"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, *args, **options):
        raise NotImplementedError

    async def _agenerate(self, *args, **options):
        await asyncio.sleep(2)
        return ChatResult(generations=[ChatGeneration(message=AIMessage(REPLY))])


def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


async def identify(request):
    return "li"


@asynccontextmanager
async def lifespan(app):
    url, options = os.environ["DATABASE_URL"], {"autocommit": True, "row_factory": dict_row}
    check = AsyncConnectionPool.check_connection
    async with AsyncConnectionPool(url, kwargs=options, check=check, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        bare = langchain.agents.create_agent(SlowModel(), [pay], checkpointer=saver)
        three = [AuditMiddleware(), ApprovalMiddleware("pay"), ClientToolMiddleware()]
        agent = create_agent(SlowModel(), [pay], middleware=three, checkpointer=saver)
        app.include_router(agui_router(agent, identify=identify))

        async def read(request):
            body = await request.json()
            return {"messages": body["messages"]}, {"configurable": {"thread_id": body["threadId"]}}

        @app.post("/bare")
        async def invoke(request: Request):
            return (await bare.ainvoke(*await read(request)))["messages"][-1].text

        @app.post("/streaming")
        async def stream(request: Request):
            parts = agent.astream(*await read(request), stream_mode="messages", durability="sync")
            return StreamingResponse(f"data: {message.text}\n\n" async for message, _ in parts)

        app.get("/cpu")(lambda: time.process_time())
        yield


app = FastAPI(lifespan=lifespan)


async def converse(port, path):
    """Seconds to a whole answer, or None. An HTTP library would cost as much as the server."""
    message = {"id": uuid4().hex, "role": "user", "content": "Hello."}
    body = json.dumps({"threadId": uuid4().hex, "runId": "r", "messages": [message]})
    head = f"POST /{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    started = time.perf_counter()
    try:
        async with asyncio.timeout(900):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write((head + body).encode())
            answer = (await reader.read()).decode()
            writer.close()
    except OSError:
        return None
    is_whole = REPLY in answer and (path != "agent" or "RUN_FINISHED" in answer)
    return time.perf_counter() - started if is_whole else None


async def burst(url, port, path, conversations):
    """Each conversation's seconds, and the most ledger connections seen."""
    most = 0
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as admin:
        everyone = asyncio.gather(*(converse(port, path) for _ in range(conversations)))
        while not everyone.done():
            most = max(most, (await (await admin.execute(LEDGER_CONNECTIONS)).fetchone())[0])
            await asyncio.wait([everyone], timeout=0.25)
    return everyone.result(), most


def measure(server, path, conversations):
    with new_database(server) as url, socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "load:app", "--fd", str(number)]
        command += ["--app-dir", str(Path(__file__).parent), "--log-level", "warning"]
        worker = subprocess.Popen(
            command, env=os.environ | {"DATABASE_URL": url}, pass_fds=[number]
        )

        def cpu():
            return httpx.get(f"http://127.0.0.1:{port}/cpu", timeout=120, trust_env=False).json()

        try:
            cpu()
            asyncio.run(burst(url, port, path, 5))  # imports, tables and caches
            before = cpu()
            seconds, connections = asyncio.run(burst(url, port, path, conversations))
            return [each for each in seconds if each], cpu() - before, connections
        finally:
            worker.kill()
            worker.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="a PostgreSQL URL, whose user may create a database")
    parser.add_argument("--conversations", type=int, default=1000)
    options = parser.parse_args()
    print("| Route | Succeeded | Median | Slowest | Worker's CPU, each | Ledger connections |")
    print("|---|---|---|---|---|---|")
    bare = None
    for path, title in CONTENDERS.items():
        seconds, cpu, connections = measure(options.server, path, options.conversations)
        if not seconds:
            sys.exit(f"No conversation succeeded: {title}")
        median = statistics.median(seconds)
        bare = bare or median
        print(
            f"| {title} | {len(seconds)} | {median:.1f} s ({median / bare:.2f}×) "
            f"| {max(seconds):.1f} s | {1000 * cpu / options.conversations:.1f} ms "
            f"| {connections} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
