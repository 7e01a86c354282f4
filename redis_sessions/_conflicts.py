"""Decides what to store when a key was changed after the Session was read."""

import asyncio
import functools
import inspect
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from . import _merging
from ._codec.values import pack, plain, unpack
from ._errors import StateConflictError, StoreUnavailableError
from ._locks import KeyedLocks
from ._marker import ABSENT, UNKNOWN, Seen
from ._merging import MISSING, same
from ._options import Policy
from ._records import Edit, Stored
from ._store.link import backoff
from ._store.messages import Write

logger = logging.getLogger("redis_sessions")

_MOST_WARNINGS = 10_000

Earlier = dict[str, tuple[Any, Any]]
"""For each key that a write has set so far: the value submitted, and the one to be stored."""


class Policies:
    def __init__(self, conflicts: Mapping[str, Policy]) -> None:
        self._conflicts = conflicts
        self._warned: set[str] = set()
        self.of = functools.lru_cache(maxsize=4096)(self._match)

    def _match(self, key: str) -> Policy:
        matches = (policy for glob, policy in self._conflicts.items() if fnmatchcase(key, glob))
        return next(matches, "overwrite")

    def seen(self, key: str, version: str, value: Any) -> Seen:
        # Packed, because tools change values in place.
        return version, None if self.of(key) in ("overwrite", "reject") else pack(value)

    def resolve(
        self,
        delta: Mapping[str, Any],
        seen: Mapping[str, Seen],
        rivals: Mapping[str, Stored | None],
        earlier: Earlier,
    ) -> list[Edit]:
        """The edits for the next delta of a write, given the keys found in conflict."""
        if rivals and not earlier:
            self._check_combinable(rivals, seen)
        edits = []
        for key, ours in delta.items():
            if key in earlier:
                value, lost = self._combine(key, *earlier[key], ours)
                edit = Edit(key, value, "report" if lost else "none", UNKNOWN)
            else:
                edit = self._first_edit(key, ours, seen.get(key), rivals)
            earlier[key] = ours, edit.value
            edits.append(edit if edit.value is ours else edit._replace(merged=True))
        return edits

    def warn_of_overwrites(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(key)
                logger.warning(
                    "A concurrent write to the state key %r was overwritten. To keep both, give "
                    "the key a fitting policy in the `conflicts` option. This is logged once.",
                    key,
                )

    def _check_combinable(self, keys: Iterable[str], seen: Mapping[str, Seen]) -> None:
        if refused := [key for key in keys if not self._can_combine(key, seen)]:
            raise _refusal(refused, seen)

    def _can_combine(self, key: str, seen: Mapping[str, Seen]) -> bool:
        return self.of(key) != "reject" and (key not in seen or seen[key][1] is not None)

    def _first_edit(
        self, key: str, ours: Any, seen: Seen | None, rivals: Mapping[str, Stored | None]
    ) -> Edit:
        version, packed_base = seen or (ABSENT, None)
        if self.of(key) == "overwrite":
            return Edit(key, ours, "none" if version == UNKNOWN else "report", version)
        if key not in rivals:
            return Edit(key, ours, "require", version)
        rival = rivals[key]
        base = MISSING if packed_base is None else unpack(packed_base)
        value, lost = self._combine(key, base, rival.value if rival else MISSING, ours)
        return Edit(
            key, value, "replace" if lost else "require", rival.version if rival else ABSENT
        )

    def _combine(self, key: str, base: Any, theirs: Any, ours: Any) -> tuple[Any, bool]:
        policy = self.of(key)
        if theirs is base or same(theirs, base):
            return ours, False
        lost = False
        if callable(policy):
            # Copies: the function may change its arguments, and may be called again.
            sides = (None if side is MISSING else plain(side) for side in (base, theirs, ours))
            value = plain_result("A conflict policy", policy(*sides))
        elif policy == "merge":
            value, lost = _merging.merge(base, theirs, ours)
        elif (value := _merging.add(base, theirs, ours)) is None:
            raise StateConflictError(
                f"The state key {key!r} was modified in storage, and 'add' needs numbers",
                [key],
            )
        return (ours if pack(value) == pack(ours) else value), lost


def plain_result(function: str, result: Any) -> Any:
    """What a caller's function returned. A coroutine would otherwise be stored, as its repr."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"{function} must be a plain function, not an async one")
    return plain(result)


def _refusal(keys: list[str], seen: Mapping[str, Seen]) -> StateConflictError:
    names = ", ".join(map(repr, sorted(keys)))
    if all(key in seen and seen[key][0] == UNKNOWN for key in keys):
        cause = f"This Session was not read from the store, so it has no base for {names}"
    else:
        cause = f"State was modified in storage since this Session was read: {names}"
    return StateConflictError(f"{cause}. Nothing was written; reload the session.", keys)


class Contention:
    """Repeats a compare-and-set. Losers in one process queue, rather than all racing again."""

    def __init__(self) -> None:
        self._locks = KeyedLocks()

    async def retry(
        self, queue: Hashable, write: Write, attempt: Callable[[], Awaitable[bool]]
    ) -> None:
        # Newcomers join a queue that has formed, or a busy one could starve those in it.
        if not self._locks.is_held(queue) and await attempt():
            return
        async with self._locks.hold(queue):
            for losses in itertools.count():
                if time.monotonic() >= write.deadline:
                    raise StoreUnavailableError("Other writers kept winning until call_timeout")
                if await attempt():
                    return
                # Waiting makes what we know older, so only every third attempt waits.
                if losses % 3 == 2:
                    await asyncio.sleep(backoff(losses // 3, first=0.001, most=0.01))
