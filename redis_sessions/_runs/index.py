"""Lists runs across sessions, from the index that lua/runs/lib/index.lua keeps."""

import contextlib
import heapq
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple, get_args

from google.adk.errors.session_not_found_error import SessionNotFoundError
from pydantic import TypeAdapter

from .._backend import Backend
from .._codec.cursors import Page, from_cursor, to_cursor
from .._common import times
from .._common.limits import MAX_PAGE, check_page_limit
from .._store.calls import Key
from .._store.keys import Owner, by_partition
from .._turns import run_keys
from . import calls
from .model import Run, Status
from .store import RunStore

_RUNS_PER_READ = 100
_LAST_MILLISECOND = 10**13 - 1
_ABOVE_ALL = b"\x7f"
_PLACE: TypeAdapter[bytes] = TypeAdapter(bytes)


class RunFilter(NamedTuple):
    """Which runs to list. Each field that is None or empty lets all pass."""

    statuses: frozenset[Status] = frozenset()
    waiting: bool | None = None
    since: float | None = None
    """Of their `created_at`."""

    @classmethod
    def checked(
        cls, statuses: Iterable[str], waiting: bool | None, since: float | str | None
    ) -> "RunFilter":
        """A text among `statuses` may name several, with commas between."""
        texts = [statuses] if isinstance(statuses, str) else statuses
        given = {name.strip() for text in texts for name in text.split(",") if name}
        if not given <= {*get_args(Status)}:
            raise ValueError(f"status must be one of {', '.join(get_args(Status))}")
        known = frozenset(each for each in get_args(Status) if each in given)
        return cls(known, waiting, times.moment(since) if isinstance(since, str) else since)

    @property
    def groups(self) -> list[bytes]:
        marks = {None: ("", "+"), False: ("",), True: ("+",)}[self.waiting]
        statuses = sorted(self.statuses or get_args(Status))
        return [(mark + status).encode() for status in statuses for mark in marks]

    @property
    def least_place(self) -> bytes:
        return b"%013d" % min(max(0, self.since or 0) * 1000, _LAST_MILLISECOND)

    def admits(self, run: Run) -> bool:
        has_status = not self.statuses or run.status in self.statuses
        return has_status and self.waiting in (None, bool(run.waiting_for))


class _Entry(NamedTuple):
    place: bytes
    """ACCEPTED:USER:SESSION:ID. It orders runs, and stays the same when one changes its group."""
    group: bytes


class RunIndex:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._keys = backend, backend.keys

    async def page(
        self, app: Owner, wanted: RunFilter, limit: int, cursor: str | None
    ) -> Page[Run]:
        """Newest first."""
        check_page_limit(limit)
        subject = "app's runs", app.app, wanted.groups
        below = _ABOVE_ALL if cursor is None else from_cursor(subject, cursor, _PLACE)
        items: list[Run] = []
        # The index may list runs that are gone, so one pass may not fill the page.
        while missing := limit - len(items):
            entries = await self._newest(app, wanted, below, missing + 1)
            items += filter(wanted.admits, await self._read(app, entries[:missing]))
            if len(entries) <= missing:
                return Page(items, None)
            below = entries[missing - 1].place
        return Page(items, to_cursor(subject, below))

    async def newest(self, owner: Owner, wanted: RunFilter, size: int) -> AsyncIterator[Run]:
        """Of an app, a user or a session, read `size` at a time.

        Unlike `page`, it has the runs that format 1 left unfinished before a replica adopts them.
        """
        unlisted = sorted(await self._unlisted(owner, wanted), key=lambda run: run.created_at)
        ids = {run.id for run in unlisted}  # a replica may adopt them meanwhile
        async for run in self._indexed(owner, wanted, size):
            while unlisted and unlisted[-1].created_at > run.created_at:
                yield unlisted.pop()
            if run.id not in ids:
                yield run
        for run in reversed(unlisted):
            yield run

    async def count(self, owner: Owner, wanted: RunFilter, most: int) -> Counter[str]:
        """The newest `most` entries by status, whether or not their sessions are still there.

        It reads no run, and so needs no encryption key.
        """
        if owner.user is None:
            entries = await self._newest(owner, wanted, _ABOVE_ALL, most)
        else:
            entries = (await self._matching(owner, wanted))[:most]
        return Counter(entry.group.removeprefix(b"+").decode() for entry in entries)

    async def _indexed(self, owner: Owner, wanted: RunFilter, size: int) -> AsyncIterator[Run]:
        if owner.user is None:
            page = await self.page(owner, wanted, size, None)
            while True:
                for run in page.items:
                    yield run
                if page.next_cursor is None:
                    return
                page = await self.page(owner, wanted, size, page.next_cursor)
        entries = await self._matching(owner, wanted)
        for start in range(0, len(entries), size):
            for run in await self._read(owner, entries[start : start + size]):
                if wanted.admits(run):
                    yield run

    async def _unlisted(self, owner: Owner, wanted: RunFilter) -> list[Run]:
        if not {b"queued", b"running"}.intersection(wanted.groups):
            return []
        members, found = set[bytes](), list[Run]()
        for number in self._keys.partitions if owner.user is None else [owner.partition]:
            partition, cursor = self._keys.partition(owner.app, number), None
            schedule = run_keys.schedule(partition)
            while cursor != b"0":
                call = calls.ScanUnlisted(schedule=schedule, cursor=cursor or b"0")
                cursor, some = (await self._backend.executor.run(call, partition)).details
                members.update(some)
        for member in members:
            if (member + b":").startswith(self._keys.member_prefix(owner).encode()):
                store = RunStore(self._backend, self._keys.session_named(owner.app, member))
                with contextlib.suppress(SessionNotFoundError):
                    found += await store.unfinished()
        return [
            run for run in found if wanted.admits(run) and run.created_at >= (wanted.since or 0)
        ]

    async def _matching(self, owner: Owner, wanted: RunFilter) -> list[_Entry]:
        """Of a user or a session, newest first."""
        groups, least = wanted.groups, wanted.least_place
        entries = [e async for e in self._all_of(owner) if e.group in groups and e.place >= least]
        return sorted(entries, reverse=True)

    async def _newest(
        self, app: Owner, wanted: RunFilter, below: bytes, limit: int
    ) -> list[_Entry]:
        ranges = [
            calls.IndexRange(group + b":" + wanted.least_place, group + b":" + below)
            for group in wanted.groups
        ]
        call, entries = calls.PageRunIndex(ranges=ranges, limit=limit), []
        for number in self._keys.partitions:
            outcome = await self._backend.executor.run(call, self._keys.partition(app.app, number))
            for entry in itertools.chain(*outcome.details[0]):
                group, _, place = entry.partition(b":")
                entries.append(_Entry(place, group))
        return heapq.nlargest(limit, entries)

    async def _all_of(self, owner: Owner) -> AsyncIterator[_Entry]:
        least = b"@" + self._keys.member_prefix(owner).encode()
        partition, below = self._keys.partition(owner.app, owner.partition), least + _ABOVE_ALL
        while True:
            call = calls.PageRunIndex(ranges=[calls.IndexRange(least, below)], limit=MAX_PAGE)
            ((found,),) = (await self._backend.executor.run(call, partition)).details
            for entry in found:
                user, session, group, accepted, run_id = entry[1:].split(b":")
                yield _Entry(b":".join([accepted, user, session, run_id]), group)
            if len(found) < MAX_PAGE:
                return
            below = found[-1]

    async def _read(self, owner: Owner, entries: Sequence[_Entry]) -> list[Run]:
        """In their order, without those that are gone."""
        sessions = {
            entry: self._keys.session_named(owner.app, b":".join(entry.place.split(b":")[1:3]))
            for entry in entries
        }
        found = {}
        for some in by_partition(entries, sessions.__getitem__, _RUNS_PER_READ):
            call = calls.ReadListedRuns(runs=[_listed(each, sessions[each]) for each in some])
            partition = self._keys.partition(owner.app, sessions[some[0]].partition)
            (records,) = (await self._backend.executor.run(call, partition)).details
            for entry, record in zip(some, records, strict=True):
                if record:
                    found[entry] = RunStore(self._backend, sessions[entry]).run_from(*record)
        return [found[entry] for entry in entries if entry in found]


def _listed(entry: _Entry, session: Owner) -> calls.ListedRun:
    head, waiting = Key(session.keys.head), Key(session.keys.waiting)
    run_id, text = entry.place.rpartition(b":")[2], entry.group + b":" + entry.place
    return calls.ListedRun(head, waiting, run_keys.of(session), run_id, text)
