"""The thread that renews every lease, so that a blocked event loop loses no one's ticket."""

import asyncio
import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from .._common import tasks
from .._common.errors import RedisSessionsError
from .._common.locks import new_mutex

T = TypeVar("T")

# A script renews so many in a few milliseconds.
_MOST_AT_ONCE = 50

_mutex = new_mutex()
_groups: dict[Hashable, "Group[Any]"] = {}


class Group(Generic[T]):
    """The tickets of one event loop that one script can renew. It ends once it is empty."""

    def __init__(
        self, renew: Callable[[Sequence[T]], Awaitable[object]], lease: float, longest_stall: float
    ) -> None:
        """The leases are left to run out once the event loop has been stuck for `longest_stall`."""
        self._renew, self._lease, self._longest_stall = renew, lease, longest_stall
        self._tickets: set[T] = set()
        self._loop = asyncio.get_running_loop()
        self._note_loop_is_alive()

    @staticmethod
    def join(ticket: T, alike: Hashable, new: Callable[[], "Group[T]"]) -> "Group[T]":
        """`alike` is equal for tickets that belong together."""
        thread_loop = event_loop()
        key = thread_loop, asyncio.get_running_loop(), alike
        with _mutex:
            if (group := _groups.get(key)) is None:
                group = _groups[key] = new()
                renewing = functools.partial(group._keep_renewing, key)
                tasks.supervise_on(thread_loop, renewing, "renew leases")
            group._tickets.add(ticket)
        group._note_loop_is_alive()
        return group

    def leave(self, ticket: T) -> None:
        with _mutex:
            self._tickets.discard(ticket)

    async def _keep_renewing(self, key: Hashable) -> None:
        """On the thread."""
        while True:
            await asyncio.sleep(self._lease / 4)
            with _mutex:
                if self._loop.is_closed() or not (tickets := [*self._tickets]):
                    del _groups[key]
                    return
            self._loop.call_soon_threadsafe(self._note_loop_is_alive)
            if time.monotonic() < self._loop_seen_at + self._longest_stall + self._lease:
                await renew_in_batches(self._renew, tickets)

    def _note_loop_is_alive(self) -> None:
        self._loop_seen_at = time.monotonic()


async def renew_in_batches(
    renew: Callable[[Sequence[T]], Awaitable[object]], tickets: Sequence[T]
) -> None:
    """They are of one partition."""
    with contextlib.suppress(RedisSessionsError):  # the next renewal tries again
        for first in range(0, len(tickets), _MOST_AT_ONCE):
            await renew(tickets[first : first + _MOST_AT_ONCE])


def event_loop() -> asyncio.AbstractEventLoop:
    """The thread's. It starts on first use, and lasts as long as the process."""
    with _mutex:
        return _start(os.getpid())


@functools.cache
def _start(process: int) -> asyncio.AbstractEventLoop:
    """By process, as a forked child has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(
        target=_serve, args=[loop], name="redis-sessions: leases", daemon=True
    )
    thread.start()

    @atexit.register
    def stop() -> None:
        if os.getpid() == process:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)

    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # On leaving, the runner cancels what is left and lets the pools close their connections.
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
