"""Lists sessions from the indexes, a slice at a time."""

import heapq
import itertools
import logging
import math
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from google.adk.sessions import Session
from pydantic import Field, TypeAdapter

from .._backend import Backend
from .._codec.cursors import Page, from_cursor, to_cursor
from .._state.operations import State
from .._state.views import Views
from .._store.executor import CheckLayout
from .._store.index import scan_index
from .._store.keys import Owner, by_partition
from .calls import CountSessions, PageIndex, ReadSnapshots, SessionKeys
from .snapshot import Snapshot, build_session

logger = logging.getLogger("redis_sessions")

_IndexEntry = tuple[float, bytes]

_SESSIONS_PER_READ = 100
_SHARED_STATE_BYTES = 64 * 2**20
_INDEX_ENTRY: TypeAdapter[_IndexEntry] = TypeAdapter(
    tuple[Annotated[float, Field(allow_inf_nan=False)], bytes]
)


class Listing:
    """The sessions of an app or a user, with their state and without their events."""

    def __init__(self, backend: Backend, state: State) -> None:
        self._executor = backend.executor
        self._keys = backend.keys
        self._state = state

    async def all(self, owner: Owner) -> list[Session]:
        found: dict[bytes, Session] = {}
        async for members in self._members(owner):
            found |= await self._read(owner.app, members)
        return sorted(found.values(), key=lambda s: (s.last_update_time, s.user_id, s.id))

    async def owners(self, owner: Owner) -> AsyncIterator[Owner]:
        """Every session that exists throughout, at least once. It decodes nothing."""
        async for members in self._members(owner):
            for member in members:
                yield self._keys.session_named(owner.app, member)

    async def count(self, app: Owner) -> int:
        await self._executor.run(CheckLayout(), app)
        counts = [await self._executor.run(CountSessions(), each) for each in self._indexes(app)]
        return sum(outcome.details[0] for outcome in counts)

    async def page(self, owner: Owner, limit: int, cursor: str | None) -> Page[Session]:
        subject = ("sessions", owner.app, owner.user)
        position = (math.inf, b"") if cursor is None else from_cursor(subject, cursor, _INDEX_ENTRY)
        items: list[Session] = []
        # An index may still list sessions that have expired, so one pass may not fill the page.
        while wanted := limit - len(items):
            ranked = [await self._behind(position, i, wanted + 1) for i in self._indexes(owner)]
            entries = heapq.nlargest(wanted + 1, itertools.chain.from_iterable(ranked))
            found = await self._read(owner.app, [member for _, member in entries[:wanted]])
            items += (found[member] for _, member in entries[:wanted] if member in found)
            if len(entries) <= wanted:
                return Page(items, None)
            position = entries[wanted - 1]
        return Page(items, to_cursor(subject, position))

    def _indexes(self, owner: Owner) -> list[Owner]:
        if owner.user is not None:
            return [owner]
        return [self._keys.partition(owner.app, number) for number in self._keys.partitions]

    async def _members(self, owner: Owner) -> AsyncIterator[list[bytes]]:
        for index in self._indexes(owner):
            async for times in scan_index(self._executor, index):
                yield [*times]

    async def _behind(self, entry: _IndexEntry, index: Owner, limit: int) -> list[_IndexEntry]:
        call = PageIndex(limit=limit, time=repr(entry[0]), member=entry[1])
        (found,) = (await self._executor.run(call, index)).details
        return list(zip(map(float, found[1::2]), found[::2], strict=True))

    async def _read(self, app: str, members: Sequence[bytes]) -> dict[bytes, Session]:
        named = [self._keys.session_named(app, member) for member in members]
        # Its own, so that it works with the cache off, and pushes no active user out of it.
        views = Views(self._state.records, self._state.policies, _SHARED_STATE_BYTES)
        found = {}
        for owners in by_partition(named, lambda owner: owner, _SESSIONS_PER_READ):
            while owners:
                sessions = await self._read_first_few(owners, views)
                for owner, session in zip(owners, sessions, strict=False):
                    if session:
                        found[owner.member.encode()] = session
                del owners[: len(sessions)]
        return found

    async def _read_first_few(self, owners: Sequence[Owner], views: Views) -> list[Session | None]:
        partition = self._keys.partition(owners[0].app, owners[0].partition)
        keys = [
            SessionKeys(*(getattr(o.keys, name) for name in SessionKeys._fields)) for o in owners
        ]
        outcome = await self._executor.run(ReadSnapshots(sessions=keys), partition)
        app_records = await self._state.app_records(partition, outcome.details[0])
        sessions: list[Session | None] = []
        for owner, (status, *fields) in zip(owners, outcome.details[1], strict=False):
            if status == b"ok":
                snapshot = Snapshot.parse(fields, app_records)
                own = self._state.records.decode(owner, snapshot.own_records)
                view = views.of(owner, own, snapshot.user_records, app_records)
                sessions.append(build_session(Session, self._state, owner, snapshot, view, []))
                continue
            sessions.append(None)
            if status == b"damaged":
                logger.warning("The %s is damaged, and is left out of listings.", owner)
        return sessions
