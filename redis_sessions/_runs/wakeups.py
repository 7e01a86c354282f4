"""Wakes those who wait on a session's runs. A message is only a cue to read Redis again."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Hashable, Iterator
from typing import Any, TypeVar

from .._common import tasks
from .._redis.pubsub import Listener, PubSub
from .._turns.ticket import STATUS_CUE

T = TypeVar("T")

CHECK_SECONDS = 0.5
"""How often to look without a cue: pub/sub can lose one, and a replica that dies gives none."""
# A conversation's next request then finds the channel, and its connection, still open.
_LINGER_SECONDS = 5.0


class Signal:
    """Counts its firings, so that none is missed between a read and the wait that follows it."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        self.count += 1
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, count: int, seconds: float | None) -> None:
        """Until it has fired more than `count` times, or `seconds` have passed."""
        if self.count == count:
            loop = asyncio.get_running_loop()
            self._waiters.add(waiter := loop.create_future())
            timer = seconds and loop.call_later(seconds, _wake, waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
                if timer:
                    timer.cancel()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Watch:
    """One session's channel, shared by all who wait on it in this process."""

    def __init__(self) -> None:
        self.anything = Signal()
        self.status = Signal()
        self.users = 0
        self.left = Signal()
        self._reads: dict[Hashable, asyncio.Task[Any]] = {}

    def hear(self, channel: bytes, message: bytes = STATUS_CUE) -> None:
        self.anything.fire()
        if message == STATUS_CUE:
            self.status.fire()

    async def share(self, question: Hashable, read: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Followers that are level with each other make one read between them."""
        key = question, self.anything.count  # a read from before a cue does not answer it
        if key not in self._reads:
            self._reads[key] = task = tasks.spawn(read(), "read frames")
            task.add_done_callback(lambda _: self._reads.pop(key))
        result: T = await asyncio.shield(self._reads[key])
        return result


class Wakeups:
    """The watches of one event loop."""

    def __init__(self, pubsub: PubSub) -> None:
        self._pubsub = pubsub
        self._watches: dict[bytes, Watch] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def watch(self, channel: bytes) -> Iterator[Watch]:
        if channel not in self._watches:
            self._watches[channel] = Watch()
            listen = functools.partial(self._listen, channel)
            task = tasks.supervise(listen, "listen for cues", is_detached=True)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        watch = self._watches[channel]
        watch.users += 1
        try:
            yield watch
        finally:
            watch.users -= 1
            watch.left.fire()

    def doubt(self) -> None:
        self._pubsub.doubt()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._watches.clear()

    async def _listen(self, channel: bytes) -> None:
        watch = self._watches[channel]
        async with self._pubsub.listening(Listener(watch.hear, watch.hear), [channel]):
            count = -1
            while watch.users or watch.left.count != count:
                count = watch.left.count
                await watch.left.wait(count, None if watch.users else _LINGER_SECONDS)
            del self._watches[channel]
