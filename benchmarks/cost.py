"""What agentkit costs beside bare LangChain, as medians of interleaved ratios.

python benchmarks/cost.py [part ...] [--rounds 100] [--chart docs/cost.png]
"""

import argparse
import asyncio
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any
from uuid import uuid4

from chart import draw
from contenders import (
    Contender,
    NodeAudit,
    Summarized,
    UsersOwn,
    ask,
    main_three,
    page_tools,
    whole_pack,
)
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import Command

from agentkit import CompactState, Conversation
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    JsonLinesSink,
)

TURNS_IN_A_SHORT_THREAD = 5
TIMED_TURNS = 200
TWO_TOOLS = {"client_tools": page_tools(2)}
BARE, THREE = "Bare create_agent", "Audit + Approval + ClientTool"
Times = dict[str, list[float]]


def interleave(
    work: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.process_time,
) -> Times:
    """Time each piece of work once a round, with a different one going first each round."""
    names, times = list(work), {name: [] for name in work}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            start = clock()
            work[name]()
            times[name].append(clock() - start)
    return times


def report(label: str, ours: list[float], theirs: list[float], note: str = "") -> float:
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    low, middle, high = quantiles(ratios)
    print(f"  {label:<52}{middle:5.2f}x  (quartiles {low:.2f} to {high:.2f})  {note}")
    return middle


def short_threads(contenders: Mapping[str, Contender], rounds: int) -> Times:
    def thread(contender: Contender) -> None:
        contender.start_thread()
        for _ in range(TURNS_IN_A_SHORT_THREAD):
            contender.turn()

    work = {name: partial(thread, contender) for name, contender in contenders.items()}
    interleave(work, 3)  # to warm up
    return interleave(work, rounds)


def short(folder: Path, rounds: int) -> dict[str, float]:
    """CPU on a thread of five turns, against bare create_agent"""
    new = partial(Contender, folder)
    contenders = {
        BARE: new(stock=True),
        "Audit": new([AuditMiddleware()]),
        "Peer: an audit in node hooks": new([NodeAudit()], stock=True),
        "ClientTool": new([ClientToolMiddleware()], first_input=TWO_TOOLS),
        THREE: new(main_three(), first_input=TWO_TOOLS),
        "The whole pack, less HookTrace": new(whole_pack(), first_input=TWO_TOOLS),
    }
    if find_spec("copilotkit"):
        from copilotkit import CopilotKitMiddleware

        actions = {"copilotkit": {"actions": page_tools(2)}}
        peer = new([CopilotKitMiddleware()], stock=True, first_input=actions)
        contenders["Peer: CopilotKit's middleware"] = peer
    else:
        print('  CopilotKit is left out. To have it, run: pip install ".[benchmarks]"')
    times, ratios = short_threads(contenders, rounds), {}
    for name, contender in contenders.items():
        milliseconds = 1000 * median(times[name]) / TURNS_IN_A_SHORT_THREAD
        checkpoints = contender.checkpoints() / (rounds + 3) / TURNS_IN_A_SHORT_THREAD
        note = f"{milliseconds:.1f} ms and {checkpoints:g} checkpoints a turn"
        ratios[name] = report(name, times[name], times[BARE], note)
    return ratios


def checks(folder: Path, rounds: int) -> None:
    """CPU with the checks of create_agent, against none"""
    contenders = {
        name: Contender(folder, [UsersOwn()], options={"strict": name == "on"})
        for name in ("on", "off")
    }
    times = short_threads(contenders, 2 * rounds)
    report("A middleware with three hooks", times["on"], times["off"])


def tools(folder: Path, rounds: int) -> None:
    """CPU that 200 client tools add to bare create_agent, against what 20 add"""
    contenders = {BARE: Contender(folder, stock=True)}
    ways = {"Declared once": "first_input", "Sent with every message": "every_input"}
    for way, when in ways.items():
        for number in (20, 200):
            declared = {when: {"client_tools": page_tools(number)}}
            contenders[f"{way} {number}"] = Contender(folder, [ClientToolMiddleware()], **declared)
    times = short_threads(contenders, rounds)
    for way in ways:
        # One round's difference is too noisy to divide by.
        few, many = (
            1000 * median(map(float.__sub__, times[f"{way} {number}"], times[BARE]))
            for number in (20, 200)
        )
        note = f"{many / TURNS_IN_A_SHORT_THREAD:.1f} ms a turn against"
        print(f"  {way:<52}{many / few:5.2f}x  {note} {few / TURNS_IN_A_SHORT_THREAD:.1f}")


def pause(folder: Path, rounds: int) -> None:
    """A pause and its approval, against stock approval with durability="sync" """
    approval = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")
    stock = Contender(folder, [approval], stock=True)
    plain, ours = (Contender(folder, [ApprovalMiddleware("refund")]) for _ in range(2))

    def by_invoke(contender: Contender) -> None:
        contender.start_thread()
        invoke = partial(contender.agent.invoke, config=contender.config, durability="sync")
        (question,) = invoke({"messages": ask("refund")})["__interrupt__"]
        _check_refund(invoke(Command(resume={question.id: {"type": "approve"}})))

    def in_conversation() -> None:
        chat = Conversation(ours.agent, uuid4().hex)
        (call,) = chat.send(ask("refund")).pending
        _check_refund(chat.resume(call.approve(by="li")).state)

    work = {
        BARE: partial(by_invoke, stock),
        "Plain invoke": partial(by_invoke, plain),
        "Conversation": in_conversation,
    }
    interleave(work, 3)
    # The ledger's commits wait for the disk, which CPU time does not show.
    for measure, clock in {"CPU": time.process_time, "elapsed": time.perf_counter}.items():
        times = interleave(work, 2 * rounds, clock)
        bare = times.pop(BARE)
        for name, own in times.items():
            note = f"{1000 * median(own):.1f} ms against {1000 * median(bare):.1f}"
            report(f"{name}, {measure}", own, bare, note)


def _check_refund(state: Mapping[str, Any]) -> None:
    if "已退款" not in state["messages"][-2].text:
        raise RuntimeError("An approved refund did not run.")


def imports(folder: Path, rounds: int) -> None:
    """Time to start Python and import, against langchain.agents"""
    work = {
        module: partial(subprocess.check_call, [sys.executable, "-c", f"import {module}"])
        for module in ("agentkit", "langchain.agents")
    }
    interleave(work, 1)
    report("import agentkit", *interleave(work, rounds // 4 + 2, time.perf_counter).values())


def compact(folder: Path) -> Contender:
    options = {"state_schema": CompactState}
    return Contender(folder, main_three(), first_input=TWO_TOOLS, options=options)


def long(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Threads of 200 turns, against bare create_agent"""
    names, own, theirs = (BARE, f"{THREE}, CompactState"), [], []
    for _ in range(rounds // 25 or 1):
        contenders = dict(zip(names, (Contender(folder, stock=True), compact(folder)), strict=True))
        sizes: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(4):  # the last 50 turns span a whole interval between snapshots
            times = interleave({name: each.turn for name, each in contenders.items()}, 50)
            for name, each in contenders.items():
                sizes[name].append(each.megabytes())
        theirs, own = theirs + times[BARE], own + times[names[1]]
    (*_, bare), (*_, ours) = sizes.values()
    print(f"  {'Smaller by':<52}{bare / ours:5.1f}x  {ours:.1f} MB against {bare:.0f}")
    note = f"mean {1000 * mean(own):.0f} ms against {1000 * mean(theirs):.0f}"
    report("CPU in each of the last 50 turns", own, theirs, note)
    return sizes


def very_long(folder: Path, rounds: int) -> None:
    """The main three with CompactState for 2,000 turns"""
    contender, sizes = compact(folder), []
    for turns, more in ((200, 200), (2_000, 1_800)):
        (times,) = interleave({"": contender.turn}, more).values()
        sizes.append(contender.megabytes())
        print(
            f"  {turns:,} turns: {sizes[-1]:.1f} MB ({sizes[-1] / sizes[0]:.1f}x that at 200), "
            f"mean {1000 * mean(times[-turns // 4 :]):.0f} ms CPU a turn in the last quarter, "
            f"peak memory {_peak_memory()}"
        )


def conversation(folder: Path, rounds: int, ages: tuple[int, ...] = (0, 800)) -> None:
    """CPU of a summarized Conversation with keep=100 and a sink, against bare create_agent"""
    _summarized(folder, {"keep": 100, "sink": JsonLinesSink(folder / "audit.jsonl")}, ages)


def whole_trail(folder: Path, rounds: int) -> None:
    """The same with the whole trail"""
    _summarized(folder, {}, (0, 800))


def _summarized(folder: Path, audit: dict[str, Any], ages: tuple[int, ...]) -> None:
    """One audit at a time, as the garbage of one would be collected in the other's turns."""
    with asyncio.Runner() as loop, ExitStack() as stack:

        def start() -> dict[str, Summarized]:
            return {
                name: stack.enter_context(closing(Summarized(folder, loop, options)))
                for name, options in {BARE: None, THREE: audit}.items()
            }

        for each in start().values():  # to warm up
            each.turn(), each.turn(is_async=True)
        threads = start()
        for age in ages:
            for name, each in threads.items():
                # The bare thread holds only its last 80 messages, and 10,000 turns take gigabytes.
                while each.turns < (min(age, 120) if name == BARE else age):
                    each.turn()
            for is_async in (False, True):
                timed = start() if is_async and not age else threads
                work = {name: partial(each.turn, is_async) for name, each in timed.items()}
                bare, ours = map(mean, interleave(work, TIMED_TURNS).values())
                last = timed[THREE].turns
                label = f"Turns {last - TIMED_TURNS + 1:,} to {last:,}, {'a' * is_async}sync"
                note = f"mean {1000 * ours:.1f} ms against {1000 * bare:.1f}"
                print(f"  {label:<52}{ours / bare:5.2f}x  {note}", flush=True)


def old_conversation(folder: Path, rounds: int) -> None:
    """With keep=100 and a sink near turn 10,000"""
    conversation(folder, rounds, (9_800,))


def _peak_memory() -> str:
    if sys.platform != "linux":
        return "not measured"
    # getrusage() would count the parent's memory too.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return f"{int(kibibytes) * 1024 / 1e6:.0f} MB"


def main() -> None:
    every = short, checks, tools, pause, imports, long, very_long
    parts = {part.__name__: part for part in (*every, conversation, whole_trail, old_conversation)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--chart", type=Path, help="draw the parts short and long to this file")
    options = parser.parse_args()
    chosen = [*(options.parts or parts), *(("short", "long") if options.chart else ())]
    if not parts.keys() >= set(chosen) or options.rounds < 2:
        parser.error(f"give 2 or more rounds, and parts from {', '.join(parts)}")
    results = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in dict.fromkeys(chosen):
            print(parts[name].__doc__, flush=True)
            # A new process, or what earlier parts left in memory would slow the collector.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(parts[name], Path(folder), options.rounds).result()
    if options.chart:
        draw(results["short"], results["long"], options.chart)


if __name__ == "__main__":
    main()
