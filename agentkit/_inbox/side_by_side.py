"""Work on several things at once, so that one which hangs holds up no other."""

import asyncio
from collections.abc import Mapping
from concurrent import futures

from agentkit._errors import logger
from agentkit._steps import Wait, in_the_background
from agentkit.hitl._running import start_task

_AT_ONCE = 8


def side_by_side(jobs: Mapping[str, Wait], seconds: float) -> Wait:
    """Each is waited for that long, and then left to go on by itself."""
    queue, workers = iter(list(jobs.items())), range(min(len(jobs), _AT_ONCE))

    def end(name: str, job: futures.Future[object] | asyncio.Task[object]) -> None:
        if job.done():
            job.result()
        else:
            logger.warning("%s is still running after %g s. The rest go on.", name, seconds)

    def work() -> None:
        for name, job in queue:
            futures.wait([started := in_the_background(job.blocking)], seconds)
            end(name, started)

    async def awork() -> None:
        for name, job in queue:
            started = start_task(job.awaitable())  # type: ignore[misc, arg-type]
            try:
                await asyncio.wait([started], timeout=seconds)
            except asyncio.CancelledError:
                started.cancel()
                await asyncio.wait([started])
                raise
            end(name, started)

    return Wait(
        lambda: [each.result() for each in [in_the_background(work) for _ in workers]],
        lambda: asyncio.gather(*(awork() for _ in workers)),
    )
