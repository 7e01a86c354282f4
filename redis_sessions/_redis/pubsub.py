"""Pub/sub for any number of listeners, on one connection for each event loop."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import NamedTuple

from redis.backoff import EqualJitterBackoff
from redis.crc import key_slot
from redis.exceptions import NoPermissionError, RedisError

from .._common import tasks
from .._common.deadline import timeout_despite_lag
from . import transport
from .client import Client
from .transport import PubSubConnection

logger = logging.getLogger("redis_sessions")

_PING_SECONDS = 10.0
_PROBE_SECONDS, _PROBE_STEPS = 0.5, 4
_BACKOFF = EqualJitterBackoff(cap=2, base=0.005)


class Listener(NamedTuple):
    """The callbacks of one who listens."""

    hear: Callable[[bytes, bytes], None]
    """Gets a channel and a message on it."""
    resume: Callable[[bytes], None]
    """Gets a channel whose messages flow from now on; any number may have been missed before."""


class PubSub:
    """Messages can be lost, so a listener uses them only as a cue, or checks that they join up."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._by_loop: dict[asyncio.AbstractEventLoop, _Subscriber] = {}

    @contextlib.asynccontextmanager
    async def listening(
        self, listener: Listener, channels: Collection[bytes]
    ) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._by_loop[loop] = _Subscriber(self._client)
        subscriber = self._by_loop[loop]
        subscriber.add(listener, channels)
        try:
            yield
        finally:
            subscriber.remove(listener, channels)
            if subscriber.idle:
                del self._by_loop[loop]
                await subscriber.close()

    def doubt(self) -> None:
        """A listener has missed a message. The connection is replaced unless it answers at once."""
        if subscriber := self._by_loop.get(asyncio.get_running_loop()):
            subscriber.doubt()


class _Subscriber:
    """Keeps one event loop's connection open, and subscribed to what its listeners want."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._listeners: dict[bytes, set[Listener]] = {}
        self._live: set[bytes] = set()
        self._wanted_changed = asyncio.Event()
        self._heard = asyncio.Event()
        self._doubted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not self._listeners

    def add(self, listener: Listener, channels: Iterable[bytes]) -> None:
        for channel in channels:
            self._listeners.setdefault(channel, set()).add(listener)
            if channel in self._live:
                listener.resume(channel)
        self._wanted_changed.set()
        self._task = self._task or tasks.supervise(self._stay_connected, "listen to pub/sub")

    def remove(self, listener: Listener, channels: Iterable[bytes]) -> None:
        for channel in channels:
            self._listeners[channel].remove(listener)
            if not self._listeners[channel]:
                del self._listeners[channel]
        self._wanted_changed.set()

    def doubt(self) -> None:
        self._doubted.set()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        failures, warned = 0, False
        for attempt in itertools.count():
            try:
                await self._listen(attempt)
            except* NoPermissionError:
                if not warned:
                    logger.warning("This Redis user may not subscribe; changes will arrive late.")
                warned = True
            except* (RedisError, OSError):
                pass
            finally:
                failures = 0 if self._live else failures + 1
                self._live.clear()
            await asyncio.sleep(_BACKOFF.compute(min(failures, 20)))

    async def _listen(self, attempt: int) -> None:
        # In a cluster PUBLISH reaches every node. We start with one that a listener needs anyway,
        # and try the others in turn if that fails.
        topology = self._client.topology
        slots = [key_slot(next(iter(self._listeners), b"")), *topology.slot_per_primary()]
        slot = slots[attempt % len(slots)]
        address = (None if attempt else topology.trusted_primary(slot)) or await topology.primary(
            slot
        )
        async with timeout_despite_lag(self._client.silence_seconds):
            connection = await transport.current().connect_pubsub(self._client.endpoint, address)
        try:
            async with asyncio.TaskGroup() as group:
                for part in self._receive, self._keep_subscribed, self._keep_probing:
                    group.create_task(part(connection), name=f"redis-sessions: {part.__name__}")
        finally:
            await connection.close()
            # A TaskGroup raises its tasks' errors in place of a cancel that comes with them.
            if self.idle:
                raise asyncio.CancelledError

    async def _receive(self, connection: PubSubConnection) -> None:
        while True:
            reply = await connection.receive()
            self._heard.set()
            match reply:
                case [b"message", channel, message]:
                    for listener in self._listeners.get(channel, ()):
                        listener.hear(channel, message)
                case [b"subscribe", channel, _]:
                    self._live.add(channel)
                    for listener in self._listeners.get(channel, ()):
                        listener.resume(channel)
                case [b"unsubscribe", channel, _]:
                    self._live.discard(channel)

    async def _keep_subscribed(self, connection: PubSubConnection) -> None:
        subscribed: set[bytes] = set()
        while True:
            self._wanted_changed.clear()
            wanted = set(self._listeners)
            if joined := wanted - subscribed:
                await connection.send(("SUBSCRIBE", *joined))
            if left := subscribed - wanted:
                await connection.send(("UNSUBSCRIBE", *left))
            subscribed = wanted
            await self._wanted_changed.wait()

    async def _keep_probing(self, connection: PubSubConnection) -> None:
        """Raises TimeoutError once the connection has gone silent."""
        while True:
            self._doubted.clear()
            patience = _PROBE_SECONDS
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await self._doubted.wait()
            except TimeoutError:
                patience = self._client.silence_seconds
            self._heard.clear()
            await connection.send(("PING",))
            # In steps, so that a busy event loop has its turns to read an answer that has come.
            for _ in range(_PROBE_STEPS):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience / _PROBE_STEPS):
                        await self._heard.wait()
            if not self._heard.is_set():
                raise TimeoutError
