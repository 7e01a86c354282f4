"""Decides what a key gets when another writer has changed it since this one saw it."""

import functools
import glob
import inspect
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from .._codec.values import pack, plain, unpack
from .._common import telemetry
from .._common.errors import StateConflictError
from .._common.options import Policy
from . import merge
from .adk_writes import is_adks_own
from .combine import ClashError, combine, is_number
from .merge import MISSING, same
from .records import TEMP_PREFIX, Edit, Stored, scope_of
from .revision import ABSENT, UNKNOWN, Seen

logger = logging.getLogger("redis_sessions")

WriteKind = Literal["assignment", "update", "uncertain"]
"""Whether the writer had read the key. If that is uncertain, text is taken as assigned."""

_MOST_WARNINGS = 10_000

_OVERWRITTEN = (
    "A concurrent write to the state key %r was overwritten. To keep both, give the key a fitting "
    "policy in the `conflicts` option. This is logged once."
)
_OVERWRITTEN_DESPITE = (
    "A write to the state key %r may have been overwritten despite the key's policy: two writers "
    "changed the same part of it, or a request's stateDelta replaced it. This is logged once."
)
_REMEDY = "Reload the session, and decide again in a new Event"

_Earlier = dict[str, tuple[Any, Any]]
"""For each key that a write has set so far: the value submitted, and the one to be stored."""


class KeyWrite(NamedTuple):
    """One key of an event's delta, and what is known of the state that it was computed from."""

    value: Any
    kind: WriteKind
    base: Seen | None = None
    """In place of the Session's."""
    has_overwritten: bool = False
    is_from_request: bool = False
    """Its sender may have read the state long before the Session was."""


class Policies:
    """The `conflicts` option, and the rule for the keys that it does not match."""

    def __init__(self, conflicts: Mapping[str, Policy]) -> None:
        self._conflicts = conflicts
        self._warned: set[str] = set()
        self.of = functools.lru_cache(maxsize=4096)(self._match)

    def _match(self, key: str) -> Policy | None:
        return next(
            (each for glob, each in self._conflicts.items() if fnmatchcase(key, glob)), None
        )

    def seen(self, key: str, version: str, value: Any) -> Seen:
        # Packed, because tools change values in place.
        return version, None if self.of(key) == "overwrite" else pack(value)

    def infer_seen(self, key: str, stored: Stored | None, held: Any, written: Any) -> Seen:
        """For a Session with no marker, which has `held` and is about to append `written`."""
        current = self.seen(key, stored.version, stored.value) if stored else (ABSENT, None)
        is_current = same(held, stored.value if stored else MISSING)
        if self.of(key) is not None:
            return current if is_current and written is MISSING else (UNKNOWN, None)
        if scope_of(key) == "session":  # its revision is the latest
            return current
        if held is not MISSING and same(held, written):  # it was set there, over its base
            is_harmless = stored is None or (is_current and not is_number(written))
            return current if is_harmless else (UNKNOWN, None)
        if is_current:
            return current
        return (ABSENT, None) if held is MISSING else (UNKNOWN, pack(plain(held)))

    def resolve(
        self,
        deltas: Sequence[Mapping[str, KeyWrite]],
        seen: Mapping[str, Seen],
        rivals: Mapping[str, Stored | None],
    ) -> list[list[Edit]]:
        """The edits for each delta of one append, given the keys found in conflict."""
        if rivals:
            self._check_combinable(deltas, seen, rivals)
        earlier: _Earlier = {}
        return [
            [self._edit(key, write, seen, rivals, earlier) for key, write in delta.items()]
            for delta in deltas
        ]

    def between_parallel_writers(
        self, key: str, kind: WriteKind, base: Any, theirs: Any, ours: Any, *, shared: Any
    ) -> tuple[Any, bool]:
        """The value, and whether it overwrites. These are the Session's objects, not plain ones."""
        if is_adks_own(key, ours):
            return ours, False
        if key.startswith(TEMP_PREFIX) and self.of(key) is None:
            # Most hold a token or a client, which each call makes if it finds none.
            if not (is_number(ours) or isinstance(ours, list | dict)):
                return ours, False
            kind = "uncertain" if kind == "update" else kind
        if self._is_assignment(key, kind, ours):
            return ours, not (same(theirs, ours) or same(theirs, base))
        self.count_conflict(key)
        if self.of(key) == "reject":
            raise StateConflictError(f"A parallel call has changed the state key {key!r}", [key])
        if not key.startswith(TEMP_PREFIX):  # those are never stored, and keep their objects
            sides = base, theirs, ours, shared
            base, theirs, ours, shared = (s if s is MISSING else plain(s) for s in sides)
        return self._combine(key, kind, base, theirs, ours, shared)

    def warn_of_overwrites(self, keys: Iterable[str]) -> None:
        for key in keys:
            is_plain = self.of(key) in (None, "overwrite")
            if is_plain:
                self.count_conflict(key)
            if key not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(key)
                logger.warning(_OVERWRITTEN if is_plain else _OVERWRITTEN_DESPITE, key)

    def count_conflict(self, key: str) -> None:
        policy = self.of(key) or "none"
        telemetry.conflicts.add(1, {"policy": "function" if callable(policy) else policy})

    def _is_assignment(self, key: str, kind: WriteKind, value: Any) -> bool:
        policy = self.of(key)
        if policy is None:
            return kind == "assignment" or is_adks_own(key, value)
        return policy == "overwrite"

    def _check_combinable(
        self,
        deltas: Sequence[Mapping[str, KeyWrite]],
        seen: Mapping[str, Seen],
        keys: Iterable[str],
    ) -> None:
        first = {key: write for delta in reversed(deltas) for key, write in delta.items()}
        bases = {key: _base(key, first[key], seen) for key in keys}
        refused = {
            key: version
            for key, (version, packed) in bases.items()
            if self.of(key) == "reject" or (version != ABSENT and packed is None)
        }
        if refused:
            raise _refusal(refused)

    def _edit(
        self,
        key: str,
        write: KeyWrite,
        seen: Mapping[str, Seen],
        rivals: Mapping[str, Stored | None],
        earlier: _Earlier,
    ) -> Edit:
        policy, ours = self.of(key), write.value
        version, packed = _base(key, write, seen)
        if self._is_assignment(key, write.kind, ours):
            is_checked = version != UNKNOWN and key not in earlier
            earlier[key] = ours, ours
            if write.has_overwritten:
                return Edit(key, ours, "report", UNKNOWN)
            return Edit(key, ours, "report" if is_checked else "none", version)

        base, may_be_old = MISSING, write.is_from_request and policy is not None
        if key in earlier and (policy == "reject" or write.base is None):
            base = earlier[key][0]
        elif packed is not None and (key in earlier or key in rivals or may_be_old):
            base = unpack(packed)
        value, lost = ours, False
        if key in earlier:
            value, lost = self._combine(key, write.kind, base, earlier[key][1], ours, base)
        elif key in rivals:
            rival = rivals[key]
            version, theirs = (rival.version, rival.value) if rival else (ABSENT, MISSING)
            value, lost = self._combine(key, write.kind, base, theirs, ours, base)
        lost |= write.has_overwritten or (may_be_old and not (base is MISSING or same(base, ours)))
        if key in earlier:
            edit = Edit(key, value, "report" if lost else "none", UNKNOWN, value is not ours)
        else:
            edit = Edit(key, value, "replace" if lost else "require", version, value is not ours)
        earlier[key] = ours, value
        return edit

    def _combine(
        self, key: str, kind: WriteKind, base: Any, theirs: Any, ours: Any, shared: Any
    ) -> tuple[Any, bool]:
        policy, lost = self.of(key), False
        if same(theirs, base):
            return ours, False
        if callable(policy):
            # Copies: the function may change its arguments, and may be called again.
            sides = (None if side is MISSING else plain(side) for side in (base, theirs, ours))
            value = plain_result("A conflict policy", policy(*sides))
        elif policy == "merge":
            value, lost = merge.merge(base, theirs, ours)
        elif policy == "add":
            if (value := merge.add(base, theirs, ours)) is None:
                raise StateConflictError(
                    f"The state key {key!r} was modified in storage, and 'add' needs numbers", [key]
                )
        else:
            try:
                value = combine(base, theirs, ours, shared)
            except ClashError:
                has_items = isinstance(ours, list | dict) and not key.startswith(TEMP_PREFIX)
                if kind == "update" or is_number(ours) or has_items:
                    raise _clash(key, kind, ours) from None
                return ours, True
            if value is MISSING:  # they removed it, and we wrote it back as it was
                return ours, True
        return (ours if same(value, ours) else value), lost


def plain_result(function: str, result: Any) -> Any:
    """What a caller's function returned. A coroutine would otherwise be stored, as its repr."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"{function} must be a plain function, not an async one")
    return plain(result)


def _base(key: str, write: KeyWrite, seen: Mapping[str, Seen]) -> Seen:
    return write.base or seen.get(key) or (ABSENT, None)


def _clash(key: str, kind: WriteKind, ours: Any) -> StateConflictError:
    def choice(policy: str) -> str:
        pattern = glob.escape(key)
        option = json.dumps({pattern: policy}, ensure_ascii=not key.isprintable())
        return f"{policy}={quote(pattern, safe=':')} in the URL, or conflicts={option}"

    advice = f"To keep the later value, set {choice('overwrite')}"
    if is_number(ours):
        advice = f"To count both changes, set {choice('add')}. If it is no count, use overwrite"
    elif isinstance(ours, list | dict):
        advice = (
            f"To keep both where they differ, and else the later one, set {choice('merge')}. "
            "That adds up no number inside it: give a count a key of its own, with add"
        )
    read = "had read it" if kind == "update" else "may have read it"
    return StateConflictError(
        f"The state key {key!r} was modified in storage or by a parallel call after this writer "
        f"{read}, and the two changes clash. {advice}",
        [key],
    )


def _refusal(versions: Mapping[str, str]) -> StateConflictError:
    names = ", ".join(map(repr, sorted(versions)))
    if set(versions.values()) == {UNKNOWN}:
        cause = f"The event's Session was not read from the store, so it has no base for {names}"
    else:
        cause = f"State was modified in storage since the event's Session was read: {names}"
    return StateConflictError(f"{cause}. {_REMEDY}", versions)
