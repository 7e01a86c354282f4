"""Ranks one user's entries by BM25. It holds their terms and numbers, and none of their content."""

import heapq
import math
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

K1, B = 1.2, 0.75
NEIGHBOUR_SHARE = 0.5
"""An entry gets this much of the scores of those beside it: a reply rarely repeats its question."""

_NONE = 0
_BYTES_WHEN_EMPTY, _BYTES_PER_TERM, _BYTES_PER_POSTING, _BYTES_PER_ITEM = 1024, 150, 9, 13


class Index:
    """The items of a log, numbered from 1 as they are there."""

    def __init__(self) -> None:
        self.size = _BYTES_WHEN_EMPTY
        """An estimate, in bytes."""
        self._postings: dict[str, array[int]] = {}
        """For each term: an entry's number, how often it has the term, the next number..."""
        self._lengths, self._before, self._after = (array("I", [_NONE]) for _ in range(3))
        self._latest_in: dict[str, int] = {}
        self._entries = self._total_length = 0

    def add(self, terms: Iterable[str], session: str | None) -> None:
        """Adds the next item. One without terms is never found, and is nobody's neighbour."""
        number, before, counts = len(self._lengths), _NONE, Counter(terms)
        if (length := counts.total()) and session:
            before = self._latest_in.get(session, _NONE)
            self.size += (_BYTES_PER_TERM + sys.getsizeof(session)) * (before == _NONE)
            while before != _NONE and not self._lengths[before]:  # it has been removed
                before = self._before[before]
            self._latest_in[session] = self._after[before] = number
        self._lengths.append(length)
        self._before.append(before)
        self._after.append(_NONE)
        self._entries += bool(length)
        self._total_length += length
        for term, count in counts.items():
            if term not in self._postings:
                self._postings[term] = array("I")
                self.size += _BYTES_PER_TERM + sys.getsizeof(term)
            self._postings[term].extend((number, count))
        self.size += _BYTES_PER_ITEM + _BYTES_PER_POSTING * len(counts)

    def remove(self, number: int) -> None:
        if not self._lengths[number]:
            return
        self._entries -= 1
        self._total_length -= self._lengths[number]
        self._lengths[number] = 0  # which is how a search knows to pass over its postings
        before, after = self._before[number], self._after[number]
        self._after[before], self._before[after] = after, before

    def count_postings(self, terms: Sequence[str]) -> int:
        """How much work `best` has."""
        return sum(len(self._postings.get(term, ())) for term in terms) // 2

    def best(self, terms: Sequence[str], limit: int) -> list[int]:
        """The numbers of the best entries. Of two that score the same, the newer is first.

        Another thread may change the index meanwhile.
        """
        own = self._scores(terms)
        scores = defaultdict(float, own)
        for number, score in own.items():
            scores[self._before[number]] += NEIGHBOUR_SHARE * score
            scores[self._after[number]] += NEIGHBOUR_SHARE * score
        scores.pop(_NONE, None)
        return [number for _, number in heapq.nlargest(limit, ((s, n) for n, s in scores.items()))]

    def _scores(self, terms: Sequence[str]) -> dict[int, float]:
        scores: dict[int, float] = defaultdict(float)
        entries, lengths = self._entries, self._lengths
        base, per_term = K1 * (1 - B), K1 * B * entries / max(1, self._total_length)
        for term in terms:
            pairs = iter(self._postings.get(term, ()))
            found = [(n, count) for n, count in zip(pairs, pairs, strict=True) if lengths[n]]
            weight = (K1 + 1) * math.log(1 + (entries - len(found) + 0.5) / (len(found) + 0.5))
            for number, count in found:
                scores[number] += weight * count / (count + base + per_term * lengths[number])
        return scores
