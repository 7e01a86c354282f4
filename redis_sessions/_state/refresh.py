"""Brings a Session's unread keys up to date from an append's reply, so that fewer writes clash."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._common.errors import RedisSessionsError
from .._store.keys import Owner
from .._store.types import WRITE_ID_LENGTH, Records, Scope
from .merge import MISSING
from .operations import State
from .records import scope_of, version_of, without_version
from .revision import ABSENT, UNKNOWN, Marker, Seen
from .tracked import TrackedState

# Fetching more again, whenever any of it changes, would cost more than the clashes that it saves.
_MOST_STATE_BYTES = 256 * 1024


class KnownVersion(NamedTuple):
    """The version of a state hash that the Session has all the values of."""

    scope: Scope
    version: str


def known_versions(values: object, marker: Marker) -> list[KnownVersion]:
    if not isinstance(values, TrackedState) or len(marker.packed_seen) > _MOST_STATE_BYTES:
        return []
    return [KnownVersion(*each) for each in values.versions.items()]


def note_own_write(values: TrackedState, scopes: Iterable[Scope], write_id: str) -> None:
    values.versions |= dict.fromkeys(values.versions.keys() & scopes, write_id)


def refresh(
    state: State, owner: Owner, values: TrackedState, seen: dict[str, Seen], hashes: Sequence[Any]
) -> None:
    """Updates `seen` along with `values`. `hashes` has each changed scope with its records."""
    for name, records in hashes:
        scope = name.decode()
        values.versions[scope] = UNKNOWN  # so that it comes again, if a key cannot be taken yet
        with contextlib.suppress(RedisSessionsError):  # the append has succeeded, key or no key
            if take(state, owner, values, seen, scope, records):
                values.versions[scope] = version_of(records)


def take(
    state: State,
    owner: Owner,
    values: TrackedState,
    seen: dict[str, Seen],
    scope: Scope,
    records: Records,
    *,
    is_forced: bool = False,
) -> bool:
    """Returns whether it could take every change."""
    records = without_version(records)
    stored = dict(zip(map(bytes.decode, records[::2]), records[1::2], strict=True))
    is_whole = True
    for key in stored.keys() | {key for key in seen if scope_of(key) == scope}:
        record, before = stored.get(key, b""), seen.get(key, (ABSENT, None))
        if record[:WRITE_ID_LENGTH].decode() == before[0]:
            continue
        found = state.records.decode(owner, [key.encode(), record]).get(key)
        if not values.refresh(key, found.value if found else MISSING, before, is_forced=is_forced):
            is_whole = False
        elif found:
            seen[key] = state.policies.seen(key, found.version, found.value)
        else:
            del seen[key]
    return is_whole
