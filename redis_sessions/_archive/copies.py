"""The copies in SQL as Redis knows them: which it lists, and which of them a session needs."""

import itertools
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from .._backend import Backend
from .._store.calls import Key
from .._store.keys import Owner, by_partition
from .._store.types import new_write_id
from .calls import CondemnCopies, FindArchived, Judged, ListCopies, Lists, UnlistCopies

# An archiver that has been at one session for this long counts as dead.
_OVERDUE_SECONDS = 3600
_TIME_DIGITS = 10
_AFTER_ALL = b"\xff"
_COPIES_PER_CALL = 100


class Copy(NamedTuple):
    """One attempt's rows in SQL."""

    session: Owner
    id: str
    is_pending: bool = False
    is_erased: bool = False

    @property
    def is_overdue(self) -> bool:
        return int(self.id[:_TIME_DIGITS]) < time.time() - _OVERDUE_SECONDS

    @property
    def is_complete(self) -> bool:
        """An archiver that has lost its session may yet insert a row, and then die."""
        return not self.is_pending or self.is_overdue

    @property
    def entry(self) -> bytes:
        return f"{self.session.member}:{self.id}".encode()


def new_copy_id() -> str:
    return f"{int(time.time()):0{_TIME_DIGITS}d}{new_write_id()}"


async def listed(backend: Backend, owner: Owner) -> AsyncIterator[list[Copy]]:
    """An app's, a user's or one session's copies, a few of one partition at a time."""
    numbers = backend.keys.partitions if owner.user is None else [owner.partition]
    for number in numbers:
        partition = backend.keys.partition(owner.app, number)
        lists, start = Lists.of(partition), backend.keys.member_prefix(owner).encode()
        for key in lists.pending, lists.committed:
            call = ListCopies(list=key, erased=lists.erased, after=start, before=start + _AFTER_ALL)
            while True:
                entries, erased, _ = (await backend.executor.run(call, partition)).details
                if not entries:
                    break
                call.after = entries[-1]
                named = (entry.rpartition(b":") for entry in entries)
                yield [
                    Copy(
                        backend.keys.session_named(owner.app, member),
                        id.decode(),
                        is_pending=key == lists.pending,
                        is_erased=bool(is_erased),
                    )
                    for (member, _, id), is_erased in zip(named, erased, strict=True)
                ]


async def needed(backend: Backend, app: Owner) -> AsyncIterator[Copy]:
    """The copy of each archived session."""
    async for copies in listed(backend, app):
        named = await copies_of(backend, [copy.session for copy in copies])
        for copy, id in zip(copies, named, strict=True):
            if copy.id == id:
                yield copy


async def copies_of(backend: Backend, sessions: Sequence[Owner]) -> list[str]:
    """For each of an app's sessions, the copy that has its events, or "" if it is not archived."""
    found: dict[Owner, str] = {}
    for batch in by_partition(sessions, lambda session: session, _COPIES_PER_CALL):
        call = FindArchived(heads=[Key(each.keys.head) for each in batch])
        partition = backend.keys.partition(batch[0].app, batch[0].partition)
        (ids,) = (await backend.executor.run(call, partition)).details
        found.update(zip(batch, map(bytes.decode, ids), strict=True))
    return [found[each] for each in sessions]


async def store_id(backend: Backend, partition: Owner) -> str:
    """What the partition's rows in SQL carry, or "" if it has never archived."""
    lists = Lists.of(partition)
    call = ListCopies(list=lists.committed, erased=lists.erased, after=b"", before=b"")
    found: bytes = (await backend.executor.run(call, partition)).details[2]
    return found.decode()


async def unneeded(
    backend: Backend, copies: Sequence[Copy], *, stop_archivers: bool = False, erases: bool = False
) -> list[Copy]:
    """Those that no session needs, or ever will unless Redis goes back to an earlier moment."""
    found: list[Copy] = []
    for batch in by_partition(copies, lambda copy: copy.session, _COPIES_PER_CALL):
        judged = [
            Judged(Key(c.session.keys.head), c.id, c.entry, stop_archivers or c.is_overdue)
            for c in batch
        ]
        call = CondemnCopies(lists=Lists.of(batch[0].session), copies=judged, erases=erases)
        (verdicts,) = (await backend.executor.run(call, batch[0].session)).details
        found += itertools.compress(batch, verdicts)
    return found


async def unlist(backend: Backend, copies: Sequence[Copy]) -> None:
    """They are of one partition, and their rows are gone."""
    if copies:
        session = copies[0].session
        call = UnlistCopies(lists=Lists.of(session), entries=[copy.entry for copy in copies])
        await backend.executor.run(call, session)
