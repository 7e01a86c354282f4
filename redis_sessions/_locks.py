"""First-come locks by key that work across event loops, which asyncio's own do not."""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Future


class KeyedLocks:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._waiters: dict[Hashable, list[Future[None]]] = {}

    def hold(self, key: Hashable) -> "_Hold":
        return _Hold(self, key)

    def is_held(self, key: Hashable) -> bool:
        return key in self._waiters

    async def acquire(self, key: Hashable) -> None:
        with self._mutex:
            if key not in self._waiters:
                self._waiters[key] = []
                return
            granted: Future[None] = Future()
            self._waiters[key].append(granted)
        try:
            await asyncio.wrap_future(granted)
        except BaseException:
            if not granted.cancel():  # it was handed over just as we were cancelled
                self.release(key)
            raise

    def release(self, key: Hashable) -> None:
        with self._mutex:
            waiters = self._waiters[key]
            while waiters:
                granted = waiters.pop(0)
                if granted.set_running_or_notify_cancel():
                    granted.set_result(None)
                    return
            del self._waiters[key]


class _Hold:
    def __init__(self, locks: KeyedLocks, key: Hashable) -> None:
        self._locks = locks
        self._key = key

    async def __aenter__(self) -> None:
        await self._locks.acquire(self._key)

    async def __aexit__(self, *_: object) -> None:
        self._locks.release(self._key)
