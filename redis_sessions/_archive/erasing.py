"""Deletes rows at once: those of an erased session or user, and those of a failed attempt."""

import logging
from urllib.parse import quote

from .._backend import Backend
from .._common.errors import StoreUnavailableError
from .._store.keys import Owner
from .copies import Copy, listed, unlist, unneeded

logger = logging.getLogger("redis_sessions")

_COPIES_PER_STATEMENT = 500


async def erase(backend: Backend, owner: Owner, *, has_ever_archived: bool) -> None:
    """For a session or a user that has just been deleted from Redis."""
    try:
        noted = []
        if has_ever_archived:
            async for copies in listed(backend, owner):
                noted.append(await unneeded(backend, copies, erases=True))
        if any(noted) or (backend.options.archive and owner.session is None):
            await _unlist_deleted(backend, noted, await _delete_rows(backend, owner))
        elif backend.options.archive:
            await _look_for_unlisted_rows(backend, owner)
    except StoreUnavailableError as error:
        raise StoreUnavailableError(
            "It is deleted from Redis, but its rows in the archive are not erased yet, so delete "
            f"it again. {error.args[0]}",
            may_have_landed=True,
        ) from None


async def withdraw(backend: Backend, session: Owner, id: str) -> bool:
    """Deletes the caller's own copy. Returns whether it was still the one named for the session."""
    copies = [Copy(session, id, is_pending=True)]
    was_named = not await unneeded(backend, copies)
    if not was_named or await unneeded(backend, copies, stop_archivers=True):
        await backend.archive_table("Archiving needs a database").delete([id])
        await unlist(backend, copies)
    return was_named


async def _delete_rows(backend: Backend, owner: Owner) -> set[str]:
    """By the table's word, as a Redis that has gone back to a snapshot does not list every row."""
    table, deleted = backend.archive_table("It has rows in an archive"), set[str]()
    stored = await table.copies_of_owner(quote(owner.app), backend.keys.member_prefix(owner))
    copies = [Copy.of(backend, owner.app, each.member.encode(), each.id) for each in stored]
    # A new session with the same id may have been archived already.
    ids = [copy.id for copy in await unneeded(backend, copies)]
    for at in range(0, len(ids), _COPIES_PER_STATEMENT):
        deleted |= await table.delete(ids[at : at + _COPIES_PER_STATEMENT])
    return deleted


async def _look_for_unlisted_rows(backend: Backend, session: Owner) -> None:
    """There are almost never any, so the database being down does not fail a live session."""
    try:
        await _delete_rows(backend, session)
    except StoreUnavailableError as error:
        logger.warning(
            "Redis lists no archived rows for a deleted session, but the archive could not confirm "
            "that. A sweep will find any that it has. %s",
            error.args[0],
        )


async def _unlist_deleted(backend: Backend, noted: list[list[Copy]], deleted: set[str]) -> None:
    # This may be the wrong database, so the rest stay listed for the archiver's sweep.
    for copies in noted:
        await unlist(backend, [copy for copy in copies if copy.id in deleted and copy.is_complete])
    if any(copy.id not in deleted and not copy.is_pending for each in noted for copy in each):
        logger.warning(
            "The archive at %s had no rows to erase for a deleted session. Either they were "
            "erased already, or this is the wrong database and they are left for the next "
            "`redis-sessions archive`.",
            backend.archive_table("It has rows in an archive"),
        )
