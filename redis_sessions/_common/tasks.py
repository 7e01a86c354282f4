"""The one place that starts background tasks, so that each has a name and none dies unnoticed."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

logger = logging.getLogger("redis_sessions")

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0

# An event loop keeps only weak references to its tasks.
_unfinished: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T], name: str, *, is_detached: bool = False) -> asyncio.Task[T]:
    """For work that ends by itself. Its result or its error is for whoever awaits it.

    A detached task is no part of the request, the span or the turn that happened to start it.
    """
    context = contextvars.Context() if is_detached else None
    task = asyncio.create_task(work, name=f"redis-sessions: {name}", context=context)
    _unfinished.add(task)
    task.add_done_callback(_forget)
    return task


def supervise(
    work: Callable[[], Awaitable[None]], name: str, *, is_detached: bool = False
) -> asyncio.Task[None]:
    """For work that nobody awaits. If it raises, that is logged and it is started again."""
    return spawn(_restarting(work, name), name, is_detached=is_detached)


def supervise_on(
    loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[None]], name: str
) -> concurrent.futures.Future[None]:
    """The same on another thread's event loop. Cancelling the result ends the task."""

    async def run() -> None:
        await supervise(work, name)

    return asyncio.run_coroutine_threadsafe(run(), loop)


@contextlib.contextmanager
def alongside(work: Callable[[], Awaitable[None]], name: str) -> Iterator[None]:
    """Supervises `work` for as long as the block lasts."""
    task = supervise(work, name)
    try:
        yield
    finally:
        task.cancel()


@contextlib.asynccontextmanager
async def ended_by(watch: Callable[[], Awaitable[Exception]], name: str) -> AsyncIterator[None]:
    """Supervises `watch` likewise. If that returns an error, the block ends with it."""
    errors = list[Exception]()

    async def end_block() -> None:
        errors.append(await watch())
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            with alongside(end_block, name):
                yield
    except TimeoutError:
        if timeout.expired():
            raise errors[0] from None
        raise


async def _restarting(work: Callable[[], Awaitable[None]], name: str) -> None:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await work()
        except Exception:
            logger.exception("The background task %r failed, and is started again.", name)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _forget(task: asyncio.Task[Any]) -> None:
    _unfinished.discard(task)
    if not task.cancelled():
        task.exception()  # its caller may have given up, and asyncio would then warn of it
