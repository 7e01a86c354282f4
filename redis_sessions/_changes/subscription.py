"""Delivers changes from pub/sub when they join up, and from the streams when they do not."""

import asyncio
import contextlib
import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter

from .._backend import Backend
from .._codec.cursors import from_cursor, to_cursor
from .._common import tasks
from .._common.errors import FeedGapError, StoreUnavailableError
from .._common.options import milliseconds
from .._redis.pubsub import Listener
from .._state.records import RecordCodec
from .._store.keys import Owner
from .feeds import NO_MARK, FeedEntry, FeedReading, feeds_for, read_feeds
from .model import Checkpoint, Lifetimes, StateChange

logger = logging.getLogger("redis_sessions")

_BUFFER_CHANGES = 256
_BUFFER_BYTES = 2**20
_CHECK_SECONDS = 2.0
_CHECKPOINTS = TypeAdapter(list[Checkpoint])


class _Buffered(NamedTuple):
    change: StateChange
    size: int
    before: tuple[Checkpoint, ...]


class Subscription:
    """An async iterator of StateChange. Cancelling a wait for the next one loses nothing."""

    def __init__(self, backend: Backend, records: RecordCodec, owner: Owner) -> None:
        self._backend = backend
        self._records = records
        self._owner = owner
        self._feeds = feeds_for(backend.keys, owner)
        self._lifetimes = [Lifetimes(milliseconds(backend.options.feed_ttl), {})] * len(self._feeds)
        self._held: dict[int, list[FeedEntry]] = {}
        """Messages from the start of a feed on, which wait until its lifetimes are read again."""
        self._channels = {backend.keys.channel(feed.key): i for i, feed in enumerate(self._feeds)}
        self._subject: tuple[object, ...] = ("changes", owner.app, owner.user, len(self._feeds))
        if owner.session is not None:
            self._subject += (owner.session,)
        self._checkpoints: list[Checkpoint] = []
        self._buffer: deque[_Buffered] = deque()
        self._buffered_bytes = 0
        self._behind: set[int] = set()
        self._silent_channels = set(self._channels)
        self._ending: BaseException | None = None
        self._listening = asyncio.Event()
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._fell_behind = asyncio.Event()

    @property
    def cursor(self) -> str:
        """Resumes behind the last change handed out. It advances while all is quiet."""
        return to_cursor(
            self._subject, self._buffer[0].before if self._buffer else self._checkpoints
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StateChange:
        while not self._buffer:
            if self._ending:
                raise self._ending
            self._has_news.clear()
            await self._has_news.wait()
        change, size, _ = self._buffer.popleft()
        self._buffered_bytes -= size
        if not self._is_full():
            self._has_room.set()
        return change

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        listener = Listener(self._hear, self._resume)
        async with self._backend.pubsub.listening(listener, self._channels):
            repairs = tasks.supervise(self._repair_forever, "repair a subscription")
            try:
                # Only for speed: the streams would supply what pub/sub missed.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await self._listening.wait()
                yield
            finally:
                repairs.cancel()
                self._end(StopAsyncIteration())
                await asyncio.wait([repairs])

    async def _start_from(self, after: str | None) -> None:
        if after is not None:
            self._checkpoints = from_cursor(self._subject, after, _CHECKPOINTS)
            if len(self._checkpoints) != len(self._feeds):
                raise ValueError("The cursor is not valid: it came from a different query")
        for group in self._by_partition(range(len(self._feeds))):
            if after is not None:
                await self._catch_up(group)
                continue
            readings = await read_feeds(self._backend, [(self._feeds[i], "") for i in group])
            for index, reading in zip(group, readings, strict=True):
                self._note_lifetimes(index, reading)
                self._checkpoints.append(Checkpoint(reading.last_mark, reading.now))

    def _hear(self, channel: bytes, message: bytes) -> None:
        index = self._channels[channel]
        # What cannot be read here is read from the stream, where a real fault will show.
        with contextlib.suppress(Exception):
            entry = FeedEntry.from_message(message)
            if self._ending or self._checkpoints[index].has_passed(entry):
                return
            if entry.previous == NO_MARK or index in self._held:
                self._hold(index, entry)
            elif not self._is_full() and self._accept(index, entry):
                return
        self._fall_behind([index])

    def _hold(self, index: int, entry: FeedEntry) -> None:
        """An unheard change may have come and expired before it, under a feed_ttl new to us."""
        held = self._held.setdefault(index, [])
        if len(held) < _BUFFER_CHANGES and sum(len(e.notice or b"") for e in held) < _BUFFER_BYTES:
            held.append(entry)

    def _note_lifetimes(self, index: int, reading: FeedReading) -> None:
        self._lifetimes[index] = self._lifetimes[index]._replace(writers=reading.writers_ttls)

    def _shortest_lifetime(self) -> int:
        pairs = zip(self._lifetimes, self._checkpoints, strict=True)
        return min(
            each.shortest_since(checkpoint.confirmed - each.own) for each, checkpoint in pairs
        )

    def _resume(self, channel: bytes) -> None:
        self._fall_behind([self._channels[channel]])
        self._silent_channels.discard(channel)
        if not self._silent_channels:
            self._listening.set()

    def _fall_behind(self, indexes: Iterable[int]) -> None:
        self._behind.update(indexes)
        self._fell_behind.set()

    async def _repair_forever(self) -> None:
        loop = asyncio.get_running_loop()
        last_check = loop.time()
        while True:
            due = last_check + min(_CHECK_SECONDS, self._shortest_lifetime() / 4000)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._fell_behind.wait()
            if loop.time() >= due:
                # Only the streams can tell of a last message that was lost.
                last_check = loop.time()
                self._behind.update(range(len(self._feeds)))
            self._fell_behind.clear()
            for group in self._by_partition(sorted(self._behind)):
                while self._is_full():
                    self._has_room.clear()
                    await self._has_room.wait()
                self._behind.difference_update(group)
                try:
                    await self._catch_up(group)
                except StoreUnavailableError as error:
                    logger.warning("A subscription is waiting for Redis: %s", error)
                    await asyncio.sleep(_CHECK_SECONDS)
                except Exception as error:
                    return self._end(error)

    async def _catch_up(self, group: list[int]) -> None:
        asked = [self._checkpoints[index] for index in group]
        wanted = [(self._feeds[index], self._checkpoints[index].entry_id) for index in group]
        held = set(self._held)
        readings = await read_feeds(self._backend, wanted)
        for index, checkpoint, reading in zip(group, asked, readings, strict=True):
            self._note_lifetimes(index, reading)
            if reading.entries and self._checkpoints[index] == checkpoint and index not in held:
                self._backend.pubsub.doubt()  # it has not brought these
            if index in held:  # so the lifetimes were read after the first of them was written
                for entry in self._held.pop(index):
                    if not self._is_full() and not self._checkpoints[index].has_passed(entry):
                        self._accept(index, entry)
            if not self._absorb(index, reading, moved=self._checkpoints[index] != checkpoint):
                raise FeedGapError(
                    "Changes may have been missed: the record no longer reaches back to this "
                    "position, or Redis lost it. Subscribe afresh, then reload the state."
                )

    def _absorb(self, index: int, reading: FeedReading, *, moved: bool) -> bool:
        """False for a gap. `moved` says that pub/sub advanced this feed during the read."""
        if self._checkpoints[index].is_too_old(reading.now, self._lifetimes[index]):
            return False
        for entry in reading.entries:
            if self._is_full():
                self._fall_behind([index])
                return True
            if not self._checkpoints[index].has_passed(entry) and not self._accept(index, entry):
                return False
        if reading.entries and reading.entries[-1].mark != reading.last_mark:
            self._fall_behind([index])
        elif confirmed := self._checkpoints[index].confirm(reading, self._lifetimes[index]):
            self._checkpoints[index] = confirmed
        elif not moved:
            return False
        return True

    def _accept(self, index: int, entry: FeedEntry) -> bool:
        checkpoint = self._checkpoints[index].step(entry, self._lifetimes[index])
        if checkpoint is None or entry.notice is None:
            return False
        notice, size = self._records.read_notice(self._owner.app, entry.source, entry.notice)
        overwritten = json.loads(entry.overwritten)
        before = tuple(self._checkpoints)
        self._checkpoints[index] = checkpoint
        if not entry.is_erased and self._wants(notice):
            cursor = to_cursor(self._subject, self._checkpoints)
            change = StateChange(
                app_name=self._owner.app, overwritten=overwritten, cursor=cursor, **notice
            )
            self._buffer.append(_Buffered(change, size, before))
            self._buffered_bytes += size
            self._has_news.set()
        return True

    def _wants(self, notice: dict[str, Any]) -> bool:
        session = self._owner.session
        return session is None or notice["scope"] != "session" or notice["session_id"] == session

    def _is_full(self) -> bool:
        return len(self._buffer) >= _BUFFER_CHANGES or self._buffered_bytes >= _BUFFER_BYTES

    def _end(self, ending: BaseException) -> None:
        self._ending = self._ending or ending
        self._has_news.set()

    def _by_partition(self, indexes: Iterable[int]) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for index in indexes:
            groups.setdefault(self._feeds[index].owner.partition, []).append(index)
        return list(groups.values())


@contextlib.asynccontextmanager
async def subscribe(
    backend: Backend, records: RecordCodec, owner: Owner, after: str | None
) -> AsyncIterator[Subscription]:
    subscription = Subscription(backend, records, owner)
    await subscription._start_from(after)
    async with subscription._running():
        yield subscription
