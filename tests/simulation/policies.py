"""The state keys that the simulation writes, in each scope: one for each policy, three with none.

A note is only ever assigned. A tally and a cart are read first.
"""

from simulation.model import PREFIXES

CONFLICTS = {
    "*count": "add",
    "*list": "merge",
    "*claim": "reject",
    "*best": lambda base, theirs, ours: max(theirs or 0, ours),
}
NAMES = ("count", "count", "list", "claim", "best", "note", "tally", "cart", "cart")
CONTESTED = ("app:claim", "app:tally", "app:cart")


def draw_appended_key(world):
    """Often the world's contested key. Spread evenly, appends would hardly ever clash."""
    return world.contested_key if world.random.random() < 0.4 else draw_key(world)


def draw_key(world, scopes=tuple(PREFIXES), names=NAMES):
    return PREFIXES[world.random.choice(scopes)] + world.random.choice(names)


def edited(world, key, value):
    """What a tool that has read `value` writes. A claim or a note is never written twice."""
    if key.endswith(("count", "tally")):
        return (value or 0) + world.random.randint(1, 9 if key.endswith("count") else 2)
    if key.endswith("best"):
        return world.random.randint(1, 99)
    if key.endswith("list"):
        return [*(item for item in value or () if world.random.random() < 0.8), world.unique()]
    if key.endswith("cart"):  # the last item stays, or the new one would take its place
        *older, last = value or [None]
        kept = [item for item in older if world.random.random() < 0.6]
        return [*kept, *filter(None, [last]), world.unique()]
    return world.unique()


def is_refused(key, base, theirs, ours):
    if theirs == base or not key.endswith(("claim", "tally", "cart")):
        return False
    if key.endswith("cart") and theirs is not None:
        return any(item not in theirs and item not in ours for item in base or ())
    return True


def combined(key, base, theirs, ours):
    """What must be stored when a writer that had read `base` writes `ours` over `theirs`."""
    if theirs == base:
        return ours
    if key.endswith("count"):
        return (theirs or 0) + ours - (base or 0)
    if key.endswith("best"):
        return max(theirs or 0, ours)
    if key.endswith("cart"):
        base = base or []
        return [item for item in theirs if item in ours or item not in base] + [
            item for item in ours if item not in base
        ]
    if key.endswith("list"):
        base, theirs = base or [], theirs or []
        kept = [item for item in theirs if item in ours or item not in base]
        return kept + [item for item in ours if item not in base and item not in theirs]
    return ours
