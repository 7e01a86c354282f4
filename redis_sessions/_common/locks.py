"""Locks that work across event loops and threads, and start free in a forked child."""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from .deadline import Deadline
from .errors import StoreUnavailableError

_mutexes: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_keyed_locks: "weakref.WeakSet[KeyedLocks]" = weakref.WeakSet()


def new_mutex() -> threading.Lock:
    mutex = threading.Lock()
    _mutexes.add(mutex)
    return mutex


def _free_all() -> None:
    """Their holders are threads and tasks of the parent, which will never let go in the child."""
    for mutex in _mutexes:
        if mutex.locked():
            mutex.release()
    for locks in _keyed_locks:
        locks._queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)


@dataclass(slots=True)
class _Queue:
    """The calls that hold one key's lock, or wait for it."""

    holder: Deadline
    waiters: deque[tuple[Future[None], Deadline]] = field(default_factory=deque)
    released_in_time_at: float = 0

    def moved_at(self) -> float:
        """The holder may itself be in a queue that moves."""
        return max(self.released_in_time_at, self.holder.counts_from)


class KeyedLocks:
    """First-come locks by key. Unlike asyncio's own, they are not tied to one event loop."""

    def __init__(self) -> None:
        self._mutex = new_mutex()
        self._queues: dict[Hashable, _Queue] = {}
        _keyed_locks.add(self)

    def hold(self, key: Hashable, deadline: Deadline) -> "_Hold":
        return _Hold(self, key, deadline)

    def is_held(self, key: Hashable) -> bool:
        return key in self._queues

    async def acquire(self, key: Hashable, deadline: Deadline) -> None:
        with self._mutex:
            if (queue := self._queues.get(key)) is None:
                self._queues[key] = _Queue(deadline)
                return
            granted: Future[None] = Future()
            queue.waiters.append((granted, deadline))

        def moved_at() -> float:
            return queue.released_in_time_at if queue.holder is deadline else queue.moved_at()

        try:
            # The holder can overrun its own deadline, if the process was paused.
            await deadline.wait_in_queue(asyncio.wrap_future(granted), moved_at)
        except BaseException as error:
            if not granted.cancel():  # it was handed over just as we were cancelled
                self.release(key)
            if isinstance(error, TimeoutError):
                cause = "It waited behind other calls until call_timeout"
                raise StoreUnavailableError(cause) from None
            raise

    def release(self, key: Hashable) -> None:
        with self._mutex:
            queue = self._queues.get(key)  # None in a forked child
            while queue and queue.waiters:
                granted, deadline = queue.waiters.popleft()
                if granted.set_running_or_notify_cancel():
                    if (now := time.monotonic()) < queue.holder.at:
                        queue.released_in_time_at = now
                    queue.holder = deadline
                    granted.set_result(None)
                    return
            self._queues.pop(key, None)


class _Hold:
    """Holds one key's lock for an `async with` block."""

    def __init__(self, locks: KeyedLocks, key: Hashable, deadline: Deadline) -> None:
        self._locks = locks
        self._key = key
        self._deadline = deadline

    async def __aenter__(self) -> None:
        await self._locks.acquire(self._key, self._deadline)

    async def __aexit__(self, *_: object) -> None:
        self._locks.release(self._key)
