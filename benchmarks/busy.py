"""CPU for each turn of 50 conversations at once on PostgreSQL, beside bare LangChain.

python benchmarks/busy.py postgresql://postgres@127.0.0.1/postgres [--rounds 30]
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from itertools import chain
from statistics import mean
from uuid import uuid4

import langchain.agents
from contenders import InstantModel, ask, look_up, main_three, refund
from databases import new_database
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from agentkit import Conversation, create_agent
from agentkit.server import agui_router

AT_ONCE, REPLY = 50, "查到了"
PAIRS = {"The AG-UI route": ("route", "bare route"), "Conversation.asend": ("asend", "ainvoke")}


async def identify(request):
    return "li"


async def post(app, path):
    """Straight to the app, as an HTTP client would cost as much as it does."""
    message = {"id": uuid4().hex, "role": "user", "content": ask("look_up")[0].text}
    body = json.dumps({"threadId": uuid4().hex, "runId": "r", "messages": [message]}).encode()
    headers = [(b"content-type", b"application/json")]
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    inbox, answer = asyncio.Queue(), bytearray()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(event):
        answer.extend(event.get("body", b""))

    await app(scope, inbox.get, send)
    return answer.decode()


def contenders(saver):
    tools, app = [look_up, refund], FastAPI()
    bare = langchain.agents.create_agent(InstantModel(), tools, checkpointer=saver)
    ours = create_agent(InstantModel(), tools, middleware=main_three(), checkpointer=saver)
    app.include_router(agui_router(ours, identify=identify))

    def on(thread_id):
        return {"config": {"configurable": {"thread_id": thread_id}}, "durability": "sync"}

    @app.post("/bare")
    async def stream(request: Request):
        body = await request.json()
        given = {"messages": body["messages"]}
        parts = bare.astream(given, stream_mode="messages", **on(body["threadId"]))
        return StreamingResponse(f"data: {message.text}\n\n" async for message, _ in parts)

    async def ainvoke():
        state = await bare.ainvoke({"messages": ask("look_up")}, **on(uuid4().hex))
        return state["messages"][-1].text

    async def asend():
        return (await Conversation(ours, uuid4().hex).asend(ask("look_up"))).text

    routes = {"route": lambda: post(app, "/agent"), "bare route": lambda: post(app, "/bare")}
    return routes | {"asend": asend, "ainvoke": ainvoke}


async def take_rounds(url, name, pipe):
    options = {"autocommit": True, "row_factory": dict_row}
    async with AsyncConnectionPool(url, kwargs=options, open=False) as pool:
        work = contenders(AsyncPostgresSaver(pool))[name]
        while await asyncio.to_thread(pipe.recv):
            started = time.process_time()
            replies = await asyncio.gather(*(work() for _ in range(AT_ONCE)))
            milliseconds = 1000 * (time.process_time() - started) / AT_ONCE
            pipe.send(all(REPLY in reply for reply in replies) and milliseconds)


def serve(*given):
    asyncio.run(take_rounds(*given))


def measure(url, rounds):
    """Each in a process of its own, or one would pay for collecting another's garbage."""
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
    spawn, pipes = multiprocessing.get_context("spawn"), {}
    for name in chain(*PAIRS.values()):
        pipes[name], theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(url, name, theirs), daemon=True).start()
        theirs.close()  # so that its death ends the wait
    times = {name: [] for name in pipes}
    for number in range(rounds + 1):
        for name in list(pipes)[:: 1 if number % 2 else -1]:
            pipes[name].send(True)
            times[name].append(pipes[name].recv())
            if not times[name][-1]:
                raise SystemExit(f"A turn failed: {name}")
    for pipe in pipes.values():
        pipe.send(False)
    for process in multiprocessing.active_children():
        process.join()
    return {name: each[1:] for name, each in times.items()}  # the first round warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="a PostgreSQL URL, whose user may create a database")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with new_database(options.server) as url:
        times = measure(url, options.rounds)
    for title, names in PAIRS.items():
        # Means, as a median would leave out the garbage collections that only some rounds meet.
        ours, bare = (mean(times[name]) for name in names)
        print(f"{title:<20}{ours / bare:5.2f}x  {ours:.1f} ms against {bare:.1f}")


if __name__ == "__main__":
    main()
