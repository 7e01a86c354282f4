"""Decides what events and explicit memories add to a user's memory, and what rewinds take away."""

import itertools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from google.adk.events import Event
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.platform import uuid as platform_uuid
from google.genai import types

from .._codec.events import document_of
from .._sessions import rewinds
from .calls import ABSENT, ANY_STATE, Addition, Undone
from .items import ANCHOR, DELETED, DIRECT, ENTRY, UNDONE, Item, digest
from .log import MemoryLog


async def add_events(
    log: MemoryLog,
    session_id: str | None,
    events: Sequence[Event],
    metadata: Mapping[str, Any],
    *,
    is_whole_session: bool,
) -> None:
    """Sends only what the log lacks. An older copy of a session takes nothing away."""
    session, events = digest(session_id), [event for event in events if not event.partial]
    rewind_ids = {digest(e.id) for e in events if e.actions.rewind_before_invocation_id}
    earlier = await _earlier_items(log, session, events, is_whole_session)
    live, undone = _after_rewinds(session, earlier, events)
    states = await log.states([*live, *undone], session)
    rewinds_here = [undone[id] for id in undone if id in rewind_ids]
    undoers = {states[each.id][1:] for each in rewinds_here if states[each.id].startswith(UNDONE)}
    if undoers - rewind_ids:
        undone, rewinds_here = {}, []  # a later rewind, which this copy lacks, has undone its own
    # An event is back only if the rewind that undid it has itself been undone.
    wanted = {ABSENT, *(UNDONE + each.id for each in rewinds_here if each.rewind != each.id)}
    await log.add(
        [
            Addition(_item(log, id, session, event, metadata), states[id])
            for id, event in live.items()
            if states[id] in wanted
        ],
        [each for id, each in undone.items() if states[id] not in (UNDONE + each.rewind, DELETED)],
    )


async def add_memories(
    log: MemoryLog, memories: Sequence[MemoryEntry], metadata: Mapping[str, Any]
) -> None:
    """Each replaces an earlier one with its id."""
    additions = []
    for memory in memories:
        if not _has_text(memory.content):
            raise ValueError("A memory needs text that is no thought, or no search could find it")
        filled_in = {
            "id": memory.id or platform_uuid.new_uuid(),
            "content": _without_thoughts(memory.content),
            "custom_metadata": {**metadata, **memory.custom_metadata},
        }
        document = document_of(memory.model_copy(update=filled_in), log.max_bytes)
        item = log.entry(digest(document["id"]), DIRECT, DIRECT, document)
        additions.append(Addition(item, ANY_STATE))
    await log.add(additions)


async def _earlier_items(
    log: MemoryLog, session: str, events: Sequence[Event], is_whole_session: bool
) -> list[Item]:
    """The session's stored items, if a rewind among `events` may reach back into them."""
    targets = {target for e in events if (target := e.actions.rewind_before_invocation_id)}
    if is_whole_session:  # though get_session may have given only its recent events
        targets -= {event.invocation_id for event in events}
    if not targets:
        return []
    stored = [
        item
        async for item in log.items()
        if item.session == session and item.kind in (ENTRY, ANCHOR, DELETED)
    ]
    given = {digest(event.id) for event in events if is_whole_session}
    return list(itertools.takewhile(lambda item: item.id not in given, stored))


def _after_rewinds(
    session: str, earlier: Sequence[Item], events: Sequence[Event]
) -> tuple[dict[str, Event], dict[str, Undone]]:
    """The events that need an item, and those that must have none, by the digest of their ids."""
    ids = [item.id for item in earlier] + [digest(event.id) for event in events]
    invocations = [item.invocation for item in earlier] + [digest(e.invocation_id) for e in events]
    targets = [None] * len(earlier) + [e.actions.rewind_before_invocation_id for e in events]
    undone_by = rewinds.undone(invocations, [target and digest(target) for target in targets])

    live: dict[str, Event] = {}
    begun = {""}
    for index, event in enumerate(events, len(earlier)):
        if index in undone_by:
            continue
        if _has_text(event.content) or event.invocation_id not in begun:
            live.setdefault(ids[index], event)
        begun.add(event.invocation_id)
    surviving = {id for index, id in enumerate(ids) if index not in undone_by}
    return live, {
        ids[index]: Undone(ids[index], session, ids[rewind])
        for index, rewind in undone_by.items()
        if ids[index] not in surviving
    }


def _item(log: MemoryLog, id: str, session: str, event: Event, metadata: Mapping[str, Any]) -> Item:
    if not (event.content and _has_text(event.content)):
        return Item(ANCHOR, id, session, digest(event.invocation_id))
    entry = MemoryEntry(
        id=event.id,
        content=_without_thoughts(event.content),
        author=event.author,
        timestamp=datetime.fromtimestamp(event.timestamp).isoformat(),
        custom_metadata=dict(metadata),
    )
    return log.entry(id, session, digest(event.invocation_id), document_of(entry, log.max_bytes))


def _has_text(content: types.Content | None) -> bool:
    parts = content.parts if content else None
    return any(part.text and not part.thought for part in parts or ())


def _without_thoughts(content: types.Content) -> types.Content:
    parts = [part for part in content.parts or () if not part.thought]
    return content.model_copy(update={"parts": parts})
