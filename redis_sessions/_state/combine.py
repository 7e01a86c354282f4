"""Keeps both of two changes to a key that has no policy, where they do not touch the same thing."""

from collections import defaultdict, deque
from typing import Any

from .merge import MISSING, identity, same

_Aligned = list[int | None]
"""For each item of a changed list, its index in the base, or None if it is new."""


class ClashError(Exception):
    """Both writers changed the same item, field or scalar."""


def combine(base: Any, theirs: Any, ours: Any, shared: Any) -> Any:
    """`shared` is the object that both writers read, as it is now.

    Where that was changed in place, each may have seen the other's changes: equal ones count once.
    """
    if same(ours, base):
        return theirs
    if same(theirs, base):
        return ours
    may_overlap = not same(shared, base)
    for kind in list, dict:
        start: Any = kind() if base is MISSING or base is None else base
        if all(isinstance(side, kind) for side in (start, theirs, ours)):
            if kind is list:
                return _combine_lists(start, theirs, ours, may_overlap)
            return _combine_dicts(start, theirs, ours, shared if may_overlap else start)
    if same(theirs, ours) and (may_overlap or _is_no_count(ours)):
        return ours
    raise ClashError


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_no_count(value: Any) -> bool:
    """Two writers who both make 4 into 5 may each have meant one more."""
    return value is None or isinstance(value, str | bool)


def _combine_dicts(base: Any, theirs: Any, ours: Any, shared: Any) -> dict[str, Any]:
    shared = shared if isinstance(shared, dict) else {}
    fields = {
        name: combine(*(side.get(name, MISSING) for side in (base, theirs, ours, shared)))
        for name in theirs | ours
    }
    if (base.keys() & shared.keys()) - fields.keys():  # both may think that they took it
        raise ClashError
    return {name: value for name, value in fields.items() if value is not MISSING}


def _combine_lists(base: Any, theirs: Any, ours: Any, may_overlap: bool) -> list[Any]:
    was, their_ids, our_ids = ([*map(identity, side)] for side in (base, theirs, ours))
    if their_ids == our_ids and len(was) == len(ours):
        replacing = (item for item, new, old in zip(ours, our_ids, was, strict=True) if new != old)
        if all(map(_is_no_count, replacing)):
            return list(ours)
    sides = [_align(was, their_ids), _align(was, our_ids)]
    removed = [set(range(len(was))).difference(side) for side in sides]
    if removed[0] & removed[1] and not may_overlap:
        raise ClashError
    placed = [
        _placed(side, items, gone)
        for side, items, gone in zip(sides, (theirs, ours), removed, strict=True)
    ]
    if may_overlap:
        placed[1] = _without_additions_of(placed[0], placed[1])

    # The kept items are in the order of the side that has changed it, if one has.
    lead = 0 if _is_in_order(sides[1]) else 1
    kept = [each for each in placed[lead] if each[1] not in removed[1 - lead]]
    added = [each for each in placed[1 - lead] if each[1] is None]
    items = kept + added
    if _is_in_order(sides[lead]):
        items.sort(key=lambda each: each[0])
    return [item for _, _, item in items]


_Placed = tuple[float, int | None, Any]
"""An item's place among those of the base, its index there if it has one, and the item."""


def _placed(side: _Aligned, items: list[Any], removed: set[int]) -> list[_Placed]:
    """A new item takes the place of one that it replaces, or else follows the one before it."""
    placed: list[_Placed] = []
    behind = -1
    for index, item in zip(side, items, strict=True):
        if index is None and behind + 1 not in removed:
            placed.append((behind + 0.5, None, item))
        else:
            behind = behind + 1 if index is None else index
            placed.append((behind, index, item))
    return placed


def _without_additions_of(theirs: list[_Placed], ours: list[_Placed]) -> list[_Placed]:
    known, left = [identity(item) for _, index, item in theirs if index is None], []
    for each in ours:
        if each[1] is None and identity(each[2]) in known:
            known.remove(identity(each[2]))
        else:
            left.append(each)
    return left


def _is_in_order(side: _Aligned) -> bool:
    kept = [index for index in side if index is not None]
    return kept == sorted(kept)


def _align(base: list[bytes], changed: list[bytes]) -> _Aligned:
    """By content, so that sorting a list or passing it through a set removes nothing."""
    aligned: _Aligned = [None] * len(changed)
    free: dict[bytes, deque[int]] = defaultdict(deque)
    for index, item in enumerate(base):
        if len(changed) == len(base) and changed[index] == item:
            aligned[index] = index  # of equal items, it is the one in the same slot
        else:
            free[item].append(index)
    for position, item in enumerate(changed):
        if aligned[position] is None and free[item]:
            aligned[position] = free[item].popleft()
    return aligned
