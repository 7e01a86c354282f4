"""For a caller that waits for the run which it has started or joined."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from starlette.requests import ClientDisconnect, Request

from .._common import tasks
from .._common.errors import turn_timeout
from .._runs.client import CANCEL_SECONDS
from .._runs.store import SealedFrame
from .._runs.worker import Started
from .._store.executor import failing_as
from .login import expiry
from .replica import Replica
from .shutdown import ShuttingDownError
from .sse import while_connected


@contextlib.asynccontextmanager
async def events_of(
    replica: Replica, started: Started
) -> AsyncIterator[AsyncIterator[SealedFrame]]:
    """Enters the block once the run has left the queue, with the frames of its events and restarts.

    The events end with RunEndedError unless the run succeeds. By then the session's turn is free.
    """
    with failing_as(may_have_landed=True):  # the run goes on once Redis is back
        frames = await _once_out_of_queue(replica, started)
    async with contextlib.aclosing(frames), contextlib.aclosing(_events(replica, frames)) as found:
        yield found


async def events(replica: Replica, started: Started) -> AsyncGenerator[SealedFrame]:
    """The same frames, for a caller that waits for as long as the run is queued."""
    frames = replica.worker.follow_to_success(started)
    async with contextlib.aclosing(frames), contextlib.aclosing(_events(replica, frames)) as found:
        async for frame in found:
            yield frame


@contextlib.asynccontextmanager
async def while_wanted(
    replica: Replica, request: Request, runs: Sequence[Started]
) -> AsyncIterator[None]:
    """Ends the block when the client leaves. With `--on-disconnect abort`, its own runs end too."""
    try:
        async with while_connected(request.receive):
            yield
    except (ClientDisconnect, asyncio.CancelledError) as error:
        # Some ASGI servers cancel a request whose client has left. So do we, at times.
        is_our_doing = replica.drain.has_begun or expiry.has_passed(request.scope)
        has_left = isinstance(error, ClientDisconnect) or not is_our_doing
        if has_left and replica.on_disconnect == "abort":
            for started in (each for each in reversed(runs) if each.is_new):
                await cancel(replica, started)
        raise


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
