"""Simulated time for this process: it stands still until the scheduler moves it."""

import asyncio
import contextlib
import math
import selectors
from unittest import mock


class Clock(selectors.DefaultSelector):
    """Also the event loop's selector, which is how it learns that every task is waiting."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.rests = 0
        """How often every task has come to wait."""
        self._idle = None

    def run(self, coroutine):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("time.monotonic", lambda: self.now))
            stack.enter_context(mock.patch("random.uniform", lambda a, b: (a + b) / 2))  # jitter
            # The scheduler could not step a thread.
            renewal_loop = "redis_sessions._turns.renewal.event_loop"
            stack.enter_context(mock.patch(renewal_loop, asyncio.get_running_loop))
            runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self))
            return stack.enter_context(runner).run(coroutine)

    async def idle(self):
        """Lets every task run until it waits. Returns the seconds until the next timer."""
        self._idle = asyncio.get_running_loop().create_future()
        seconds = await self._idle
        self.rests += 1
        return seconds

    def select(self, timeout=None):
        if timeout == 0:
            return []
        if self._idle and not self._idle.done():
            self._idle.set_result(math.inf if timeout is None else timeout)
        elif timeout is None:
            raise RuntimeError("Every task waits, and no timer is set")
        else:
            self.now += timeout
        return super().select(0)
