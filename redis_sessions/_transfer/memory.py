"""Reads a store's memory as entities, and writes them in, a page of a user's log at a time."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Literal

from .._backend import Backend
from .._codec.values import canonical
from .._memory.calls import ABSENT, Addition
from .._memory.items import ANCHOR, DELETED, ENTRY, Item, Watermark
from .._memory.log import MemoryLog
from .._state.secrets import without_secrets
from .._store import scan
from .._store.keys import Owner
from .model import MemoryEntity, MemoryItem, MismatchError, Result, cause_of

logger = logging.getLogger("redis_sessions")

_KINDS = {"entry": ENTRY, "anchor": ANCHOR, "deleted": DELETED}
_NAMES = {kind: name for name, kind in _KINDS.items()}


async def memory_of(
    backend: Backend, app: str, selects: Callable[[Owner], Awaitable[bool]]
) -> AsyncIterator[MemoryEntity]:
    async for user in scan.owners_with(backend.client, backend.keys, app, "memory"):
        if not await selects(user):
            continue
        log, watermark, is_last = MemoryLog(backend, user), Watermark(), False
        while not is_last:
            _, items, watermark, is_last = await log.read_page(watermark)
            states = await log.all_states([item.id for item in items if item.kind == DELETED])
            # add_memory can use a deleted id again. The old item then marks nothing.
            current = [
                _opened(log, item)
                for item in items
                if item.kind in (ENTRY, ANCHOR)
                or (item.kind == DELETED and states[item.id] is None)
            ]
            if current:
                yield MemoryEntity(app, user.user or "", current)


def _opened(log: MemoryLog, item: Item) -> MemoryItem:
    entry = log.document_in(item) if item.kind == ENTRY else None
    return MemoryItem(_NAMES[item.kind], item.id, item.session, item.invocation, entry)


def _sealed(log: MemoryLog, item: MemoryItem) -> Item:
    if item.entry is None:
        return Item(_KINDS[item.kind], item.id, item.session, item.invocation)
    return log.entry(item.id, item.session, item.invocation, item.entry)


class MemoryImporter:
    """Adds the items that a user's memory lacks, in their order, and changes none that it has."""

    def __init__(self, backend: Backend, dry_run: bool) -> None:
        self._backend = backend
        self._dry_run = dry_run

    def check(self, entity: MemoryEntity) -> None:
        """Raises ValueError for what the store would refuse."""
        log = self._log(entity)
        for item in entity.items:
            _sealed(log, item)

    async def put(self, entity: MemoryEntity) -> Sequence[Result | Literal["failed"]]:
        """A result for each item."""
        log = self._log(entity)
        results: list[Result | Literal["failed"]] = [*await _compare(log, entity)]
        due: dict[int, Addition] = {}
        for index, item in enumerate(entity.items):
            if results[index] == "copied":
                try:
                    due[index] = Addition(_sealed(log, item), ABSENT)
                except ValueError as error:
                    results[index] = "failed"
                    logger.warning("Could not copy %s in %s: %s", item, entity, cause_of(error))
        if due and not self._dry_run:
            added = await log.add(list(due.values()))
            after = await _compare(log, entity)
            if sum(after[index] == "unchanged" for index in due) < added:
                raise MismatchError
            for index in due:  # another writer may have come first
                results[index] = "copied" if after[index] == "unchanged" else "kept"
        return results

    def _log(self, entity: MemoryEntity) -> MemoryLog:
        return MemoryLog(self._backend, self._backend.user(entity.app, entity.user))


async def _compare(log: MemoryLog, entity: MemoryEntity) -> list[Result]:
    """'copied' stands for an item that is yet to be added."""
    states = await log.all_states([item.id for item in entity.items])
    results: list[Result] = []
    places = ((states[item.id] or {}).get(item.session, ABSENT) for item in entity.items)
    numbers = [int(place) for place in places if place.isdecimal()]
    stored = {(each.id, each.session): each for each in await log.numbered(numbers)}
    for item in entity.items:
        sessions = states[item.id]
        if sessions is None:
            results.append("unchanged" if item.kind == "deleted" else "kept")
        elif item.kind == "deleted":
            # The mark covers the id in every session, and would leave an entry there undeletable.
            is_in_use = any(state.isdecimal() for state in sessions.values())
            is_in_use |= any(each.id == item.id and each.kind != "deleted" for each in entity.items)
            results.append("kept" if is_in_use or item.session in sessions else "copied")
        elif item.session not in sessions:
            results.append("copied")
        else:
            present = stored.get((item.id, item.session))
            is_same = present and _is_same(log, present, item, entity.lacks_secrets)
            results.append("unchanged" if is_same else "kept")
    return results


def _is_same(log: MemoryLog, present: Item, item: MemoryItem, lacks_secrets: bool) -> bool:
    if present.kind != _KINDS[item.kind]:
        return False
    entry = _opened(log, present).entry
    return canonical(without_secrets(entry) if lacks_secrets else entry) == canonical(item.entry)
