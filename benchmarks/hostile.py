"""What the costliest requests and schemas take from a worker. Linux only.

python benchmarks/hostile.py [part of a case's name ...]

Each case goes through the AG-UI route in a fork of a warm process. The stall is the most CPU time
that the process spent between two ticks of its event loop, so other load does not count.
"""

import asyncio
import gc
import json
import logging
import multiprocessing
import re
import resource
import sys
import time
from pathlib import Path

import httpx
from fastapi import FastAPI
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import create_agent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router
from agentkit.testing import ScriptedModel, tool_call

MB = 1_000_000


def says(content, n=0):
    return {"id": f"m{n}", "role": "user", "content": content}


def request(**fields):
    return {"body": {"threadId": "t", "runId": "r", "messages": [says("hi")], **fields}}


def declares(schema, count=1, **more):
    parameters = {"type": "object", "properties": {"a": schema}, **more}
    tools = [{"name": f"t{n}", "description": "", "parameters": parameters} for n in range(count)]
    return request(tools=tools)


def checks(schema, value, **more):
    return declares(schema, **more) | {"args": {"a": value}}


def edits(schema, value, **more):
    return declares(schema, **more) | {"args": {}, "edit": {"a": value}}


def doubling(keyword, leaf):
    parts = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    return {"$defs": parts | {"d40": leaf}}


START, DRAFT_4 = {"$ref": "#/$defs/d0"}, {"$schema": "http://json-schema.org/draft-04/schema#"}
FIELDS = {"properties": {f"p{n}": {"type": "string", "description": "x"} for n in range(20)}}
CASES = {
    "3 MB of {} as messages": lambda: request(messages=[{}] * MB),
    "10,000 invalid messages": lambda: request(messages=[{"role": "tool"}] * 10_000),
    "20,000 invalid parts": lambda: request(messages=[says([{"type": "image"}] * 20_000)]),
    "20,000 parts": lambda: request(messages=[says([{"type": "text", "text": "x"}] * 20_000)]),
    "20,000 context entries": lambda: request(context=[{"description": "", "value": ""}] * 20_000),
    "10,000 new messages": lambda: request(messages=[says("x" * 750, n) for n in range(10_000)]),
    "10,000 resume entries": lambda: request(
        resume=[{"interruptId": "x" * 750, "status": "cancelled"}] * 10_000
    ),
    "8 MB message with an emoji": lambda: request(messages=[says("x" * 8 * MB + "😀")]),
    "8 MB of half emoji": lambda: request(messages=[says("\ud83d" * 1_390_000)]),
    "state of 249,000 keys": lambda: request(state=dict.fromkeys(map(str, range(249_000)), "ab")),
    "state of 249,000 lists": lambda: request(state=[["ab"]] * 249_000),
    "249,000 unknown fields": lambda: request(**dict.fromkeys(map(str, range(249_000)), 1)),
    "forwardedProps of long numbers": lambda: request(forwardedProps=[10**4000] * 2_000),
    "256 ordinary tools": lambda: declares(FIELDS, 256),
    "1 MiB of empty subschemas": lambda: declares({"allOf": [{}] * 950}, 256),
    "1 MiB of enums": lambda: declares({"enum": [0] * 21_000}, 16),
    "draft 4 enum of mixed types": lambda: declares({"enum": ["", *range(9_000)]}, **DRAFT_4),
    "pattern (a{3000}){3000}": lambda: checks({"pattern": "(a{3000}){3000}"}, "a" * MB),
    "pattern of nested +": lambda: checks({"pattern": "(" * 30 + "a" + ")+$" * 30}, "a" * 99 + "!"),
    "2,000 large patterns": lambda: checks(
        {"anyOf": [{"pattern": f"{n}a{{9000}}"} for n in range(2_000)]}, "a" * MB
    ),
    "pattern of 9,000 letters": lambda: checks({"pattern": "a" * 9_000}, "a" * 10_000),
    "pattern of 300 letters": lambda: checks({"pattern": "(?i:" + "a" * 300 + ")"}, "a" * 10_000),
    "look-aheads over 1 MB": lambda: checks({"pattern": "(?=[^bdfhj]*)" * 200}, "a" * MB),
    "pattern that backtracks": lambda: checks({"pattern": r"^(a|a)+\1$"}, "a" * 60 + "!"),
    "pattern of 30,000 groups": lambda: checks({"pattern": "(" * 30_000 + ")" * 30_000}, "a"),
    "pattern that captures": lambda: checks({"pattern": r"(?:(a?)(b?)()()())*\1$x"}, "a" * MB),
    "pattern with a wide class": lambda: checks(
        {"pattern": "[^" + "".join(map(chr, range(0x4E00, 0x4E00 + 9_000))) + "]*[xy]"},
        "a" * 1_100,
    ),
    "patternProperties": lambda: checks(
        {"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, {"a" * 40 + "!": 1}
    ),
    "anyOf doubling 40 times": lambda: checks(START, "x" * MB, **doubling("anyOf", False)),
    "the same, on an edit": lambda: edits(START, "x" * MB, **doubling("anyOf", False)),
    "the same, with a default": lambda: edits(
        START | {"default": 1}, "x" * MB, **doubling("anyOf", False)
    ),
    "defaults that double": lambda: checks(
        START, {}, **{"$defs": {"d0": {"properties": dict.fromkeys("ab", START | {"default": {}})}}}
    ),
    "a large default, 50,000 times": lambda: checks(
        {"items": {"properties": {"b": {"default": "x" * 60_000}}}}, [{}] * 50_000
    ),
    "a large default, 2,000 times": lambda: edits(
        {"items": {"properties": {"b": {"default": "x" * 60_000}}}}, [{}] * 2_000
    ),
    "unevaluatedItems doubling": lambda: checks(
        {"unevaluatedItems": False, **START}, [0] * 1_400, **doubling("allOf", {"items": True})
    ),
    "uniqueItems on 50,000 objects": lambda: edits(
        {"uniqueItems": True}, [{"a": n} for n in range(50_000)]
    ),
    "edit that is slow to accept": lambda: edits({"items": {"minimum": 0}}, [0] * 50_000),
    "edit of 300,000 values": lambda: edits({}, [0] * 300_000),
    "edit of 50,000 unknown names": lambda: (
        edits({}, 0, properties={f"name{n}": {} for n in range(2_000)})
        | {"edit": {f"nome{n}": 0 for n in range(50_000)}}
    ),
}


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


async def measure(case):
    replies = [tool_call("t0", case["args"])] if "args" in case else []
    approval = [ApprovalMiddleware("t0")] if "edit" in case else []
    agent = create_agent(
        ScriptedModel([*replies, "ok"]),
        middleware=[AuditMiddleware(), *approval, ClientToolMiddleware()],
        checkpointer=InMemorySaver(),
    )
    app, body = FastAPI(), case["body"]
    app.include_router(agui_router(agent, identify=lambda _: "li"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    if "edit" in case:
        last = json.loads((await client.post("/agent", json=body)).text.split("data:")[-1])
        entry = {"interruptId": last["outcome"]["interrupts"][0]["id"], "status": "resolved"}
        body["resume"] = [entry | {"payload": {"approved": True, "editedArgs": case["edit"]}}]
    content = json.dumps(body, separators=(",", ":")).encode()
    gc.collect()  # or the first collection would pay for copying the fork's pages
    memory, stall = reset_peak_memory(), 0.0
    started = tick = time.process_time()
    headers = {"content-type": "application/json"}
    sending = asyncio.create_task(client.post("/agent", content=content, headers=headers))
    while not sending.done():
        await asyncio.sleep(0.005)
        stall, tick = max(stall, time.process_time() - tick), time.process_time()
    peak, response = (kilobytes("VmHWM") - memory) / 1024, sending.result()
    code = re.search(r'"RUN_ERROR".*"code":"(\w+)"', response.text[-2_000:])
    answer = code[1] if code else response.status_code
    return f"{answer} | {tick - started:.2f} | {stall:.2f} | {peak:.0f}"


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
    return kilobytes("VmRSS")


def report(name):
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    print(f"| {name} | {asyncio.run(measure(CASES[name]()))} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    asyncio.run(measure(checks({}, 1)))
    print("| Case | Answer | CPU, s | Stall, s | Peak, MB |\n|---|---|---|---|---|", flush=True)
    for name in CASES:
        if any(part in name for part in sys.argv[1:] or [""]):
            child = multiprocessing.get_context("fork").Process(target=report, args=[name])
            child.start()
            child.join()
            if child.exitcode:
                print(f"| {name} | died ({child.exitcode}) | | | |", flush=True)
