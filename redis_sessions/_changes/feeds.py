"""Reads the feeds: the capped streams that record changes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._backend import Backend
from .._store.calls import Key, ScriptCall
from .._store.keys import KeySpace, Owner

NO_MARK = "-"
# When pub/sub has gone silent, the pooled connections probably have too.
_FIRST_SILENCE_SECONDS = 0.5


class EntryName(NamedTuple):
    """An entry's id, and the feed that it is in."""

    feed: Key
    id: str


class ReadFeeds(ScriptCall):
    LUA = "changes/read_feeds.lua"
    after: Sequence[EntryName]
    """An id of "" asks for no entries, only for where the feed ends."""


class FollowPointers(ScriptCall):
    LUA = "changes/follow_pointers.lua"
    targets: Sequence[EntryName]


class Feed(NamedTuple):
    """One stream of changes, or of pointers to them."""

    owner: Owner
    key: bytes

    @property
    def holds_pointers(self) -> bool:
        return self.key == self.owner.keys.pointers


class FeedEntry(NamedTuple):
    """One change, still sealed, with the marks that join it to the one before."""

    mark: str
    previous: str
    source: str
    overwritten: bytes
    notice: bytes | None
    """None when a pointer has outlived its entry."""
    is_erased: bool = False
    """Its session was deleted later, and it only keeps the marks joined up."""

    @classmethod
    def from_message(cls, message: bytes) -> "FeedEntry":
        header, notice = message.split(b"\n", 1)
        mark, previous, source, overwritten = header.split(b" ", 3)
        return cls(mark.decode(), previous.decode(), source.decode(), overwritten, notice)


class FeedReading(NamedTuple):
    """What one read found in a feed."""

    now: int
    writers_ttls: dict[int, int]
    """Each feed_ttl that writers have had, and when it was last used."""
    last_mark: str
    entries: list[FeedEntry]


def feeds_for(keys: KeySpace, owner: Owner) -> list[Feed]:
    """The feeds that together hold what a subscriber to `owner` may see."""
    app = keys.owner(owner.app)
    if owner.user is not None:
        return [Feed(owner, owner.keys.user_feed), Feed(app, app.keys.app_feed)]
    partitions = (keys.partition(owner.app, number) for number in keys.partitions)
    return [*(Feed(each, each.keys.pointers) for each in partitions), Feed(app, app.keys.app_feed)]


async def read_feeds(backend: Backend, wanted: Sequence[tuple[Feed, str]]) -> list[FeedReading]:
    """Reads feeds of one partition, each after the given entry id ('' for no entries)."""
    partition = backend.keys.partition(wanted[0][0].owner.app, wanted[0][0].owner.partition)
    call = ReadFeeds(after=[EntryName(Key(feed.key), after) for feed, after in wanted])
    deadline = backend.executor.deadline(first_silence=_FIRST_SILENCE_SECONDS)
    now, layout, pending, found = (await backend.executor.run(call, partition, deadline)).details
    writers_ttls = _writers_ttls(dict(zip(layout[::2], layout[1::2], strict=True)), now)
    if pending:
        # Its writer may have crashed after committing, with no other to finish the write.
        await backend.cross_slot.try_to_settle(partition, pending)
    readings = []
    for (feed, _), (last_mark, stored) in zip(wanted, found, strict=True):
        if feed.holds_pointers and stored:
            entries = await _follow(backend, feed.owner, stored)
        else:
            entries = [_entry(each, feed.owner.source, each[1]) for each in stored]
        readings.append(FeedReading(now, writers_ttls, last_mark.decode(), entries))
    return readings


def _writers_ttls(layout: Mapping[bytes, bytes], now: int) -> dict[int, int]:
    noted = {
        int(name.partition(b":")[2]): int(moment)
        for name, moment in layout.items()
        if name.startswith(b"feed_ttl:")
    }
    # The latest writer's is in use until a writer with another replaces it.
    return noted | {int(layout[b"feed_ttl"]): now} if b"feed_ttl" in layout else noted


async def _follow(backend: Backend, partition: Owner, pointers: Sequence[Any]) -> list[FeedEntry]:
    named = [(fields[5].decode(), fields[7].decode()) for _, fields in pointers]
    call = FollowPointers(targets=[EntryName(Key(partition.feed_of(s)), id) for s, id in named])
    (targets,) = (await backend.executor.run(call, partition)).details
    return [
        _entry(pointer, source, target)
        for pointer, (source, _), target in zip(pointers, named, targets, strict=False)
    ]


def _entry(stored: Sequence[Any], source: str, target: list[bytes]) -> FeedEntry:
    """`stored` gives the entry's marks, and `target` its content."""
    entry_id, (_, write, _, previous, *_) = stored
    mark = (entry_id + b"/" + write).decode()
    if target[1:2] != [write]:
        return FeedEntry(mark, previous.decode(), source, b"[]", None)
    is_erased = target[11:12] == [b"erased"]
    return FeedEntry(mark, previous.decode(), source, target[7], target[9], is_erased)
