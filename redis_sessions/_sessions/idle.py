"""Archives all of an app's idle sessions, or brings them all back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from google.adk.platform import time as platform_time

from .._archive import archiving, restoring, sweeping
from .._archive.copies import listed
from .._backend import Backend
from .._common.errors import DamagedSessionError, StoreUnavailableError
from .._store.keys import Owner, split_member
from .calls import ScanIndex

logger = logging.getLogger("redis_sessions")


@dataclass(slots=True)
class Tally:
    """What one pass has done so far."""

    sessions: int = 0
    bytes: int = 0
    """Of events and their digests, as they are stored."""
    swept: int = 0
    """Copies in SQL that were deleted."""
    in_grace: int = 0
    """Copies that no session needs, and that are kept for now."""
    failed: int = 0
    """Sessions that could not be restored."""


async def archive_idle(
    backend: Backend,
    app: Owner,
    idle: float,
    *,
    grace: float = sweeping.GRACE_SECONDS,
    dry_run: bool = False,
    progress: Callable[[Tally], None] = lambda _: None,
) -> Tally:
    await backend.client.refuse_eviction()
    await sweeping.check_pairing(backend, app)
    tally, idle_since = Tally(), float(platform_time.get_time()) - idle
    for number in backend.keys.partitions:
        partition, cursor = backend.keys.partition(app.app, number), None
        while cursor != b"0":
            scanned = await backend.executor.run(ScanIndex(cursor=cursor or b"0"), partition)
            cursor, found = scanned.details
            sessions = [
                backend.keys.owner(app.app, *split_member(member))
                for member, time in zip(found[::2], found[1::2], strict=True)
                if float(time) <= idle_since
            ]
            for session, copy in zip(
                sessions, await restoring.copies_of(backend, sessions), strict=True
            ):
                if not copy and (size := await _archive(backend, session, idle_since, dry_run)):
                    tally.sessions += 1
                    tally.bytes += size
                    progress(tally)
    if not dry_run:
        tally.swept, tally.in_grace = await sweeping.sweep(backend, app, grace)
    return tally


async def restore_all(
    backend: Backend,
    app: Owner,
    *,
    grace: float = sweeping.GRACE_SECONDS,
    dry_run: bool = False,
    progress: Callable[[Tally], None] = lambda _: None,
) -> Tally:
    await backend.client.refuse_eviction()
    await sweeping.check_pairing(backend, app)
    tally = Tally()
    async for copies in listed(backend, app):
        named = await restoring.copies_of(backend, [copy.session for copy in copies])
        for copy, id in zip(copies, named, strict=True):
            if copy.id == id:
                if dry_run or await _restore(backend, copy.session, id):
                    tally.sessions += 1
                else:
                    tally.failed += 1
                progress(tally)
    if not dry_run:
        tally.swept, tally.in_grace = await sweeping.sweep(backend, app, grace, stop_archivers=True)
    return tally


async def has_bad_row(backend: Backend, session: Owner) -> bool:
    """After a failed read: whether its own rows are to blame. It raises if a store is down."""
    (copy,) = await restoring.copies_of(backend, [session])
    if copy:
        await backend.archive_table(f"The {session} is archived").read(copy, 0)
    return bool(copy)


async def _restore(backend: Backend, session: Owner, copy: str) -> bool:
    try:
        await restoring.restore(backend, session, copy)
    except (StoreUnavailableError, DamagedSessionError) as error:
        if not await has_bad_row(backend, session):
            raise
        logger.warning("%s", error)
        return False
    return True


async def _archive(
    backend: Backend, session: Owner, idle_since: float, dry_run: bool
) -> int | None:
    try:
        return await archiving.archive(backend, session, idle_since, dry_run=dry_run)
    except DamagedSessionError:
        logger.warning("The %s is damaged, and is not archived.", session)
        return None
