"""For a caller that waits for the run which it started: `/run`, `/run_sse`, A2A and triggers."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from .._common import tasks
from .._common.errors import turn_timeout
from .._runs.client import CANCEL_SECONDS
from .._runs.store import SealedFrame
from .._runs.worker import Started
from .._store.executor import failing_as
from .replica import Replica
from .shutdown import ShuttingDownError


@contextlib.asynccontextmanager
async def events_of(
    replica: Replica, started: Started
) -> AsyncIterator[AsyncIterator[SealedFrame]]:
    """Enters the block once the run has left the queue, with the frames of its events and restarts.

    The events end with RunEndedError unless the run succeeds. By then the session's turn is free.
    """
    with failing_as(may_have_landed=True):  # the run goes on once Redis is back
        frames = await _once_out_of_queue(replica, started)
    async with contextlib.aclosing(frames), contextlib.aclosing(_events(replica, frames)) as events:
        yield events


async def cancel(replica: Replica, started: Started) -> None:
    """For a caller that has left, and so could not be told of a failure."""
    cancelling = tasks.spawn(replica.worker.cancel(started.owner, started.run.id), "cancel a run")
    await asyncio.wait([cancelling], timeout=CANCEL_SECONDS)


async def _once_out_of_queue(replica: Replica, started: Started) -> AsyncGenerator[SealedFrame]:
    frames = replica.worker.follow_to_success(started)
    refusal: Exception
    try:
        async with replica.drain.limit(), asyncio.timeout(replica.turn_wait):
            await anext(frames)  # its start, or the end of one that never began
            return frames
    except TimeoutError:
        refusal = turn_timeout(started.owner, replica.turn_wait)
    except ShuttingDownError as error:
        refusal = error
    if await replica.worker.withdraw(started):
        raise refusal
    return replica.worker.follow_to_success(started)


async def _events(
    replica: Replica, frames: AsyncIterator[SealedFrame]
) -> AsyncGenerator[SealedFrame]:
    while True:
        # Not around the yield, where it would cancel our caller.
        async with replica.drain.limit(replica.settings.shutdown_grace):
            frame = await anext(frames, None)
        if frame is None:
            return
        if frame.kind in ("event", "restart"):
            yield frame
