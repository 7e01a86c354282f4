"""Deletes rows at once: those of an erased session or user, and those of a failed attempt."""

import logging
from urllib.parse import quote

from .._common.errors import StoreUnavailableError
from .._store.keys import Owner
from .archive import Archive
from .copies import Copy, listed, unlist, unneeded

logger = logging.getLogger("redis_sessions")

_COPIES_PER_STATEMENT = 500


async def erase(archive: Archive, owner: Owner, *, has_ever_archived: bool) -> None:
    """For a session or a user that has just been deleted from Redis."""
    try:
        noted = []
        if has_ever_archived:
            async for copies in listed(archive.backend, owner):
                noted.append(await unneeded(archive.backend, copies, erases=True))
        is_in_use = archive.has_table or (has_ever_archived and await _lists_copies(archive, owner))
        if any(noted) or (is_in_use and owner.session is None):
            await _unlist_deleted(archive, noted, await _delete_rows(archive, owner))
        elif is_in_use:
            await _look_for_unlisted_rows(archive, owner)
    except StoreUnavailableError as error:
        raise StoreUnavailableError(
            "It is deleted from Redis, but its rows in the archive are not erased yet, so delete "
            f"it again. {error.problem}",
            may_have_landed=True,
        ) from None


async def withdraw(archive: Archive, session: Owner, id: str) -> bool:
    """Deletes the caller's own copy. Returns whether it was still the one named for the session."""
    copies = [Copy(session, id, is_pending=True)]
    was_named = not await unneeded(archive.backend, copies)
    if not was_named or await unneeded(archive.backend, copies, stop_archivers=True):
        await archive.table().delete([id])
        await unlist(archive.backend, copies)
    return was_named


async def copies_in_table(archive: Archive, owner: Owner) -> list[Copy]:
    """A Redis that has gone back to a snapshot does not list them all."""
    keys = archive.backend.keys
    stored = await archive.table().copies_of_owner(quote(owner.app), keys.member_prefix(owner))
    return [Copy(keys.session_named(owner.app, each.member.encode()), each.id) for each in stored]


async def _lists_copies(archive: Archive, owner: Owner) -> bool:
    """For any session of the owner's app. A team that has left its archive has none."""
    return bool(await anext(listed(archive.backend, archive.backend.owner(owner.app)), None))


async def _delete_rows(archive: Archive, owner: Owner) -> set[str]:
    table, deleted = archive.table("It may have rows in an archive"), set[str]()
    # A new session with the same id may have been archived already.
    copies = await unneeded(archive.backend, await copies_in_table(archive, owner))
    ids = [copy.id for copy in copies]
    for at in range(0, len(ids), _COPIES_PER_STATEMENT):
        deleted |= await table.delete(ids[at : at + _COPIES_PER_STATEMENT])
    return deleted


async def _look_for_unlisted_rows(archive: Archive, session: Owner) -> None:
    """There are almost never any, so the database being down does not fail a live session."""
    try:
        await _delete_rows(archive, session)
    except StoreUnavailableError as error:
        logger.warning(
            "Redis lists no archived rows for a deleted session, but the archive could not confirm "
            "that. A sweep will find any that it has. %s",
            error.problem,
        )


async def _unlist_deleted(archive: Archive, noted: list[list[Copy]], deleted: set[str]) -> None:
    # This may be the wrong database, so the rest stay listed for the archiver's sweep.
    for copies in noted:
        gone = [copy for copy in copies if copy.id in deleted and copy.is_complete]
        await unlist(archive.backend, gone)
    if any(copy.id not in deleted and not copy.is_pending for each in noted for copy in each):
        logger.warning(
            "The archive at %s had no rows to erase for a deleted session. Either they were "
            "erased already, or this is the wrong database and they are left for the next "
            "`redis-sessions archive`.",
            archive.table(),
        )
