"""Brings requests to an end after SIGTERM, within the 10 s that Cloud Run allows."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any


class ShuttingDownError(Exception):
    """Ends a request that the replica has no time left for."""

    def __init__(self) -> None:
        super().__init__("This replica is shutting down")


class Drain:
    """Limits how long requests may go on once a shutdown has begun."""

    def __init__(self, on_begin: Callable[[], None]) -> None:
        self._on_begin = on_begin
        self._began: float | None = None
        self._limits: dict[asyncio.Timeout, float] = {}

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """An ASGI server tells its app of a shutdown only once all requests have ended."""
        loop, theirs = asyncio.get_running_loop(), dict[int, Any]()

        def handle(number: int, frame: object) -> None:
            loop.call_soon_threadsafe(self.begin)
            theirs[number](number, frame)

        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, signal.SIGINT:
                if callable(signal.getsignal(number)):
                    theirs[number] = signal.signal(number, handle)
        try:
            yield
        finally:
            for each, handler in theirs.items():
                signal.signal(each, handler)

    def begin(self) -> None:
        if self._began is None:
            self._began = asyncio.get_running_loop().time()
            for timeout, grace in self._limits.items():
                timeout.reschedule(self._began + grace)
            self._on_begin()

    @contextlib.asynccontextmanager
    async def limit(self, grace: float = 0) -> AsyncIterator[None]:
        """Ends the block with ShuttingDownError `grace` seconds after the signal."""
        timeout = asyncio.timeout_at(None if self._began is None else self._began + grace)
        try:
            async with timeout:
                self._limits[timeout] = grace
                yield
        except TimeoutError:
            if timeout.expired():
                raise ShuttingDownError from None
            raise
        finally:
            del self._limits[timeout]
