"""Archives all of an app's idle sessions, or brings them all back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from google.adk.platform import time as platform_time

from .._common.errors import DamagedSessionError, StoreUnavailableError
from .._store.index import scan_index
from .._store.keys import Owner
from . import restoring, sweeping
from .archive import Archive
from .archiving import archive_session
from .copies import copies_of, needed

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


class Archiver:
    """Makes one pass over one or more apps, and keeps a tally of it."""

    def __init__(
        self,
        archive: Archive,
        *,
        grace: float,
        dry_run: bool = False,
        after_each: Callable[[], None] = lambda: None,
    ) -> None:
        self.tally = Tally()
        self._archive = archive
        self._backend = archive.backend
        self._grace = grace
        self._dry_run = dry_run
        self._after_each = after_each

    async def archive_idle(self, app: Owner, idle: float) -> None:
        await self._check(app)
        keys, idle_since = self._backend.keys, float(platform_time.get_time()) - idle
        for number in keys.partitions:
            async for times in scan_index(self._backend.executor, keys.partition(app.app, number)):
                members = [member for member, time in times.items() if time <= idle_since]
                sessions = [keys.session_named(app.app, member) for member in members]
                copies = await copies_of(self._backend, sessions)
                for session, copy in zip(sessions, copies, strict=True):
                    if not copy:
                        await self._move(session, idle_since)
        await self._sweep(app, stop_archivers=False)

    async def restore_all(self, app: Owner) -> None:
        await self._check(app)
        async for copy in needed(self._backend, app):
            try:
                if not self._dry_run:
                    await restoring.restore(self._archive, copy.session, copy.id)
                self.tally.sessions += 1
            except (StoreUnavailableError, DamagedSessionError) as error:
                if not await restoring.has_bad_row(self._archive, copy.session):
                    raise
                logger.warning("%s", error)
                self.tally.failed += 1
            self._after_each()
        await self._sweep(app, stop_archivers=True)

    async def _check(self, app: Owner) -> None:
        await self._backend.client.refuse_eviction()
        await sweeping.check_pairing(self._archive, app)

    async def _move(self, session: Owner, idle_since: float) -> None:
        try:
            size = await archive_session(self._archive, session, idle_since, dry_run=self._dry_run)
        except DamagedSessionError:
            logger.warning("The %s is damaged, and is not archived.", session)
            return
        if size:
            self.tally.sessions += 1
            self.tally.bytes += size
            self._after_each()

    async def _sweep(self, app: Owner, *, stop_archivers: bool) -> None:
        if not self._dry_run:
            deleted, in_grace = await sweeping.sweep(
                self._archive, app, self._grace, stop_archivers=stop_archivers
            )
            self.tally.swept += deleted
            self.tally.in_grace += in_grace
