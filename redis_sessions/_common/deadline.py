"""How long a call may go on, and how long each of its attempts may meet silence."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

# The slowest link that a large write is given time for.
SLOWEST_BYTES_PER_SECOND = 256 * 1024

# Every wait ends by the deadline. One that ends this much later was not held up by Redis.
_STALL_SECONDS = 0.1
_MOST_STALLS = 3
# More than the turns of the event loop that it takes to connect and log in.
_STEPS = 32


class Deadline:
    """Shared by all the requests of one call. It limits the wait for Redis, and not for us."""

    def __init__(
        self,
        seconds: float,
        silence: float,
        *,
        first_silence: float = math.inf,
        is_urgent: bool = False,
    ) -> None:
        """`first_silence` is for a first attempt, whose connection may have gone dead.

        An urgent call has connections of its own, so it never queues behind the others.
        """
        self.at = time.monotonic() + seconds
        self.is_urgent = is_urgent
        self.stalled_seconds = 0.0
        self._silence = silence
        self._first_silence = first_silence
        self._stalls = 0
        self._seconds = seconds
        self._at_in_queue: Callable[[], float] | None = None

    @property
    def counts_from(self) -> float:
        """When it began, plus the time that it has been given back."""
        at_in_queue = self._at_in_queue
        return (at_in_queue() if at_in_queue else self.at) - self._seconds

    def left(self) -> float:
        """If the event loop was blocked past the deadline, the call gets one more attempt."""
        left = self.at - time.monotonic()
        if left < -_STALL_SECONDS and self._stalls < _MOST_STALLS:
            self._stalls += 1
            self.stalled_seconds -= left
            self.at += self._silence - left
            return self._silence
        return left

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that has deadlines of its own, while no sending of the call may yet land."""
        began = time.monotonic()
        yield
        self.at += time.monotonic() - began

    async def wait_in_queue(
        self, granted: Awaitable[object], moved_at: Callable[[], float]
    ) -> None:
        """Behind other calls. Only the time since the queue last moved counts.

        Raises TimeoutError, having cancelled `granted`.
        """
        left, loop = self.left(), asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def at_in_queue() -> float:
            return max(self.at, moved_at() + left)

        def check() -> None:
            nonlocal timer
            self.at = at_in_queue()
            if (seconds := self.left()) > 0:
                timer = loop.call_later(seconds, check)
            else:
                timeout.reschedule(0)

        timer, self._at_in_queue = loop.call_later(left, check), at_in_queue
        try:
            async with asyncio.timeout(None) as timeout:
                await granted
        finally:
            timer.cancel()
            self.at, self._at_in_queue = at_in_queue(), None

    def silence(self, *, is_first: bool = False) -> float:
        return min(self.left(), self._silence, self._first_silence if is_first else math.inf)


@contextlib.asynccontextmanager
async def timeout_despite_lag(
    seconds: float, deadline: Deadline | None = None
) -> AsyncIterator[None]:
    """For work that takes many turns of the event loop, each of which is slow on a busy one.

    It counts in steps. What a step is late by does not count, nor against `deadline`.
    """
    loop, step = asyncio.get_running_loop(), seconds / _STEPS
    timer: asyncio.TimerHandle

    def give_back_lateness() -> None:
        if deadline:
            deadline.at += max(0, loop.time() - timer.when())

    def count(steps_left: int) -> None:
        nonlocal timer
        give_back_lateness()
        timer = loop.call_later(step, count, steps_left - 1)
        if not steps_left:
            timeout.reschedule(0)

    timer = loop.call_later(step, count, _STEPS - 1)
    try:
        async with asyncio.timeout(None) as timeout:
            yield
    finally:
        timer.cancel()
        give_back_lateness()
