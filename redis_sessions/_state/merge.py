"""The three-way merges of the policies `merge` and `add`."""

from collections import Counter
from typing import Any, Final

from .._codec.values import canonical, plain

MISSING: Final = object()


def identity(value: Any) -> bytes:
    """Equal for values that would be stored alike."""
    return canonical(plain(value))


def same(one: Any, other: Any) -> bool:
    if one is MISSING or other is MISSING:
        return one is other
    return one is other or identity(one) == identity(other)


def merge(base: Any, theirs: Any, ours: Any) -> tuple[Any, bool]:
    """Returns the merged value, and whether any of their change was overwritten."""
    kind = type(ours)
    if kind not in (list, dict) or (theirs is not MISSING and type(theirs) is not kind):
        return ours, not same(theirs, ours)
    if kind is dict and theirs is MISSING and base is not MISSING:
        return ours, True  # as below, for a key that update_state removed
    base = base if type(base) is kind else kind()
    theirs = kind() if theirs is MISSING else theirs
    if kind is list:
        return _merge_lists(base, theirs, ours), False
    return _merge_dicts(base, theirs, ours)


def _merge_lists(base: list[Any], theirs: list[Any], ours: list[Any]) -> list[Any]:
    their_items, our_items = ([identity(item) for item in side] for side in (theirs, ours))
    in_base, in_theirs, in_ours = map(Counter, (map(identity, base), their_items, our_items))
    # What both sides added, or both removed, counts once.
    added = (in_theirs - in_base) | (in_ours - in_base)
    removed = (in_base - in_theirs) | (in_base - in_ours)
    wanted = in_base + added - removed

    merged = []
    for name, item in zip(their_items, theirs, strict=True):
        if wanted[name] > 0:
            wanted[name] -= 1
            merged.append(item)
    # From the end, since of several equal items it is the later ones that we added.
    additions = []
    for name, item in zip(reversed(our_items), reversed(ours), strict=True):
        if wanted[name] > 0:
            wanted[name] -= 1
            additions.append(item)
    return merged + additions[::-1]


def _merge_dicts(
    base: dict[str, Any], theirs: dict[str, Any], ours: dict[str, Any]
) -> tuple[dict[str, Any], bool]:
    merged, overwrote = {}, False
    for key in theirs | ours:
        was, their, our = (side.get(key, MISSING) for side in (base, theirs, ours))
        if same(our, was):
            value = their
        elif same(their, was):
            value = our
        elif their is MISSING:  # they deleted it, and our changes alone would be only part of it
            value, overwrote = our, overwrote or our is not MISSING
        else:
            value, lost = merge(was, their, our)
            overwrote |= lost
        if value is not MISSING:
            merged[key] = value
    return merged, overwrote


def add(base: Any, theirs: Any, ours: Any) -> int | float | None:
    """None unless all three are numbers. What is missing, or null, in the store counts as 0."""
    base, theirs = (0 if value is MISSING or value is None else value for value in (base, theirs))
    if any(type(value) not in (int, float) for value in (base, theirs, ours)):
        return None
    total: int | float = theirs + (ours - base)
    return total
