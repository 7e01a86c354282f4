"""Keeps an index for each recent user in step with the log in Redis, and searches it."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from cachetools import LRUCache
from google.adk.memory.memory_entry import MemoryEntry

from .._codec.events import model_from
from .._common.offloading import off_loop_if
from .._store.keys import Ids
from .index import Index
from .items import DIRECT, ENTRY, ERASURE, NO_SESSION, Item, LogPage, Watermark
from .log import MemoryLog
from .terms import terms_of_entry, terms_of_query

RESULTS = 10
_MOST_ATTEMPTS = 8
# Each can take some ten milliseconds.
_LONG_TEXT, _MANY_POSTINGS = 1024, 10_000


@dataclass(slots=True)
class _Indexed:
    """An index, and how far into the log it goes."""

    index: Index = field(default_factory=Index)
    watermark: Watermark = field(default_factory=Watermark)


class Search:
    """Indexes stay in this process, within a budget, so that Redis holds no word in the clear."""

    def __init__(self, cache_bytes: int) -> None:
        self._lock = threading.Lock()
        self._recent: LRUCache[Ids, _Indexed] = LRUCache(cache_bytes, lambda each: each.index.size)

    async def find(self, log: MemoryLog, query: str) -> list[MemoryEntry]:
        if not (terms := await off_loop_if(len(query) > _LONG_TEXT, terms_of_query, query)):
            return []
        for attempt in range(_MOST_ATTEMPTS):
            indexed, newest = await self._current_index(log)
            is_long = indexed.index.count_postings(terms) > _MANY_POSTINGS
            numbers = await off_loop_if(is_long, indexed.index.best, terms, RESULTS)
            with self._lock:
                watermark = indexed.watermark
            # One that is rewritten without a pause would be gone again by the time it is fetched.
            at_hand = dict(enumerate(newest.items, newest.first)) if attempt else {}
            fetched = iter(await log.numbered([n for n in numbers if n not in at_hand], watermark))
            found = (at_hand.get(number) or next(fetched, None) for number in numbers)
            items = [item for item in found if item and item.kind == ENTRY]
            if len(items) == len(numbers):  # or else one has just been replaced or erased
                break
        return [model_from(log.document_in(item), MemoryEntry) for item in items]

    async def _current_index(self, log: MemoryLog) -> tuple[_Indexed, LogPage]:
        """With the last page that it read."""
        with self._lock:
            indexed = self._recent.get(log.user.ids) or _Indexed()
        while True:
            watermark = indexed.watermark
            found = await log.read_page(watermark)
            texts = [_text(log, item) for item in found.items]
            terms = await off_loop_if(sum(map(len, texts)) > _LONG_TEXT, _terms_of_each, texts)
            with self._lock:
                if found.first != watermark.number + 1:
                    indexed = _Indexed()
                elif indexed.watermark != watermark:
                    continue  # another search got there first
                _extend(indexed, found, terms)
                self._recent.pop(log.user.ids, None)
                if indexed.index.size <= self._recent.maxsize:
                    self._recent[log.user.ids] = indexed
            if found.is_last:
                return indexed, found


def _text(log: MemoryLog, item: Item) -> str:
    if item.kind != ENTRY:
        return ""
    parts = log.document_in(item)["content"]["parts"]
    return " ".join(part.get("text", "") for part in parts)


def _terms_of_each(texts: list[str]) -> list[Counter[str]]:
    return list(map(terms_of_entry, texts))


def _extend(indexed: _Indexed, found: LogPage, terms: list[Counter[str]]) -> None:
    for item, its_terms in zip(found.items, terms, strict=True):
        indexed.index.add(its_terms, None if item.session in (NO_SESSION, DIRECT) else item.session)
        if item.kind == ERASURE:
            indexed.index.remove(int(item.body))
    indexed.watermark = found.end
