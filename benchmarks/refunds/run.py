"""Customers ask and staff click, round after round, while workers are killed and redeployed."""

import multiprocessing
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from agentkit.hitl import Review
from refunds.judge import FAULTS, faults
from refunds.shop import CUSTOMER, Release, build, connect, work
from refunds.world import Job, World, serving

WORKERS = 4
# Loaded once, before the workers are forked, or most would be killed while they still import.
PRELOADED = [
    "agentkit.middlewares",
    "agentkit.testing",
    "filelock",
    "jsonschema",
    "langgraph.checkpoint.postgres.aio",
    "sqlalchemy.dialects.postgresql",
]
# By the clock, kills on a busy machine would leave no worker the time to finish anything.
JOBS_TO_A_KILL = 20
KILLS_TO_A_REDEPLOY = 20
ROUNDS_WITH_KILLS = 5
ROUNDS_WITHOUT = 3
JOBS_TO_A_SWEEP = 20
SWEEP: Job = {"order": ""}
# The clicks on one card stand together in the queue, so that the workers race for them.
CLICKS = {
    "li wang": 2,
    "li li wang wang": 3,
    "li zhao wang chen": 3,
    f"chen chen {CUSTOMER}": 2,
    "li wang zhao:reject": 2,
    "li:reject wang:reject": 1,
    "li wang zhao:edit": 2,
    "li:edit wang:edit chen": 1,
}


def clicks(card: Review, dice: random.Random, *, is_new: bool) -> list[Job]:
    jobs = []
    plan = dice.choices(list(CLICKS), list(CLICKS.values()))[0] if is_new else "li wang zhao"
    for number, click in enumerate(plan.split(), 1):
        (by, _, kind), args = click.partition(":"), card.args
        answer = card.reject(by=by) if kind == "reject" else card.approve(by=by)
        if kind == "edit":  # to an amount of its own, so that a payment shows whose it was
            answer = card.edit(args := args | {"yuan": args["yuan"] - number}, by=by)
        job = {"card": card.id, "answer": answer.value, "yuan": args["yuan"]}
        jobs.append(job | {"order": card.thread_id})
    if dice.random() < 0.4:  # not on all, as a message might make up for a sweep that failed
        jobs.append({"order": card.thread_id, "text": "好了吗"})
    dice.shuffle(jobs)
    return jobs


def serve(release: Release, world: World, dice: random.Random, counts: Counter[str]) -> None:
    """Until the jobs run out."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)

    def start(place: int) -> Any:
        deployed = replace(release, number=counts["redeploys"])
        worker = processes.Process(target=work, args=(deployed, place % 2), daemon=True)
        worker.start()
        return worker

    jobs_left = len(world.jobs)
    workers, deadline = list(map(start, range(WORKERS))), time.monotonic() + 300 + jobs_left
    while any(worker.exitcode != 0 for worker in workers):
        if time.monotonic() > deadline:
            raise SystemExit("The workers did not finish in time.")
        time.sleep(dice.uniform(0, 0.2))
        if release.may_die and jobs_left - len(world.jobs) >= JOBS_TO_A_KILL:
            jobs_left = len(world.jobs)
            is_redeploy = dice.randrange(KILLS_TO_A_REDEPLOY) == 0
            counts["redeploys"] += is_redeploy
            for worker in workers if is_redeploy else [dice.choice(workers)]:
                worker.kill()
                worker.join()
        for place, worker in enumerate(workers):
            if worker.exitcode == -signal.SIGKILL:
                workers[place] = start(place)
                counts["kills"] += 1
            elif worker.exitcode:
                raise SystemExit("A worker failed; see above.")
    counts["redeploys"] += 1


def every(page: Callable[..., list[Review]]) -> Iterator[Review]:
    last = None
    while reviews := page(after=last):
        yield from reviews
        last = reviews[-1]


def soak(url: str, threads: int, without: str | None) -> Counter[str]:
    dice, world, counts = random.Random(1), World(), Counter(dict.fromkeys(FAULTS, 0))
    orders = [f"{('paused', 'detached')[n % 2]}-{n}" for n in range(threads)]
    with serving(world) as port, connect(url, is_async=False) as (saver, _):
        saver.setup()
        release, started = Release(url, port, without), time.monotonic()
        agent, inbox = build(release, saver)

        def state(order: str) -> Any:
            return agent.get_state({"configurable": {"thread_id": order}})

        unheard, seen = orders, set()
        for hour in range(ROUNDS_WITH_KILLS + ROUNDS_WITHOUT):
            # A customer writes again only if the first message left no trace at all.
            unheard = [order for order in unheard if state(order).created_at is None]
            jobs = [{"order": o, "text": f"{o.partition('-')[0]} {o} 9000"} for o in unheard]
            for card in every(inbox.pending):
                jobs += clicks(card, dice, is_new=card.thread_id not in seen)
                seen.add(card.thread_id)
            for first in range(0, len(jobs), JOBS_TO_A_SWEEP):
                world.jobs += [*jobs[first : first + JOBS_TO_A_SWEEP], SWEEP]
            may_die = hour < ROUNDS_WITH_KILLS
            world.jobs += [SWEEP] * WORKERS
            # An hour passes between rounds, so that nobody waits for a sweep's backoff.
            serve(replace(release, hours_later=hour, may_die=may_die), world, dice, counts)
        counts["seconds"] = round(time.monotonic() - started)

        reviews = defaultdict(list)
        for review in (*every(inbox.pending), *every(inbox.history)):
            reviews[review.thread_id].append(review)
        for order in orders:
            counts.update(found := faults(world, order, state(order), reviews[order]))
            if found and not without:
                print(order, found, world.started[order], reviews[order], file=sys.stderr)
    sent = [job for book in world.started.values() for job in book]
    counts.update(
        {
            "paid": sum(bool(world.payments[order]) for order in orders),
            "rejected": sum(r.status == "rejected" for each in reviews.values() for r in each),
            "paid after an edit": sum(p["yuan"] != 9000 for o in orders for p in world.payments[o]),
            "decisions sent": sum("card" in job for job in sent),
            "of those, refused": sum("card" in job and job["result"] == "refused" for job in sent),
            "jobs cut off by a kill": sum(job["result"] is None for job in sent),
            "payments repeated under their key": world.repeated_payments,
            "notifications repeated under their id": world.repeated_events,
        }
    )
    return counts
