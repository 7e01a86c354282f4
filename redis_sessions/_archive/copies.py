"""The copies in SQL as Redis knows them: which it lists, and which of them a session needs."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from .._backend import Backend
from .._store.calls import Key
from .._store.keys import Owner, split_member
from .._store.types import new_write_id
from .calls import CondemnCopies, Judged, ListCopies, Lists, UnlistCopies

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

    @classmethod
    def of(cls, backend: Backend, app: str, member: bytes, id: str) -> "Copy":
        return cls(backend.keys.owner(app, *split_member(member)), id)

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
                    Copy.of(backend, owner.app, member, id.decode())._replace(
                        is_pending=key == lists.pending, is_erased=bool(is_erased)
                    )
                    for (member, _, id), is_erased in zip(named, erased, strict=True)
                ]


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
    found = []
    for partition in {copy.session.partition for copy in copies}:
        inside = [copy for copy in copies if copy.session.partition == partition]
        for at in range(0, len(inside), _COPIES_PER_CALL):
            batch = inside[at : at + _COPIES_PER_CALL]
            judged = [
                Judged(Key(c.session.keys.head), c.id, c.entry, stop_archivers or c.is_overdue)
                for c in batch
            ]
            call = CondemnCopies(lists=Lists.of(batch[0].session), copies=judged, erases=erases)
            (verdicts,) = (await backend.executor.run(call, batch[0].session)).details
            found += [copy for copy, verdict in zip(batch, verdicts, strict=True) if verdict]
    return found


async def unlist(backend: Backend, copies: Sequence[Copy]) -> None:
    """They are of one partition, and their rows are gone."""
    if copies:
        session = copies[0].session
        call = UnlistCopies(lists=Lists.of(session), entries=[copy.entry for copy in copies])
        await backend.executor.run(call, session)
