"""Remembers the state that an Event was computed from, once its append has failed.

A delta such as `["soy"]` means something only beside the value that it was computed from. The
caller may reload the session and append the same Event, and it must not then pass for a decision
made on the newer state.
"""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from google.adk.events import Event

from .._codec.values import canonical, pack, unpack
from .._store.keys import Owner
from .merge import MISSING, same
from .policies import KeyWrite, WriteKind
from .records import state_binding
from .revision import ABSENT, UNKNOWN, Seen

# The version of a value that only an earlier event of the failed batch had set.
_NEVER_STORED = "-"


class Submitted(Protocol):
    """An event that a caller asked to append."""

    event: Event
    digest: bytes
    delta: dict[str, Any]
    writes: dict[str, KeyWrite]


class OriginalBase(NamedTuple):
    """What one key's value was computed from."""

    kind: WriteKind
    base: Seen


@dataclass
class _Failure:
    """The state that one event's delta was computed from."""

    bases: dict[object, OriginalBase] = field(default_factory=dict)
    """By the key's binding and the value submitted: a caller who changes that has decided anew."""


# For the process, since the caller may try again on another service. An entry lives as long as
# its Event, and until then also covers copies of it.
_by_event: dict[int, _Failure] = {}
_by_digest: weakref.WeakValueDictionary[bytes, _Failure] = weakref.WeakValueDictionary()


def remember(owner: Owner, batch: Iterable[Submitted], seen: Mapping[str, Seen] | None) -> None:
    """`seen` is what the Session knew of the store, or None if it was not read from there."""
    earlier: dict[str, Seen] = {}
    for each in (each for each in batch if each.delta):
        failure = _find(each) or _Failure()
        if id(each.event) not in _by_event:
            weakref.finalize(each.event, _by_event.pop, id(each.event), None)
        _by_event[id(each.event)] = _by_digest[each.digest] = failure
        for key, value in each.delta.items():
            write = each.writes.get(key, KeyWrite(value, "update"))
            if seen is None or write.value is not value:  # or it built on a parallel writer's
                base: Seen = UNKNOWN, None
            else:
                base = write.base or seen.get(key, (ABSENT, None))
            first = OriginalBase(write.kind, earlier.get(key, base))
            failure.bases.setdefault(_name(owner, key, value), first)
            earlier[key] = _NEVER_STORED, pack(value)


def recall(owner: Owner, submitted: Submitted, state: dict[str, Any]) -> dict[str, OriginalBase]:
    """The bases to use in place of those of a Session that has `state`."""
    if not _by_event or not (failure := _find(submitted)):
        return {}
    bases = {}
    for key, value in submitted.delta.items():
        first = failure.bases.get(_name(owner, key, value))
        # dict's own method, as ours would count as a read.
        if first and not _has_been_stored_since(first.base, dict.get(state, key, MISSING)):
            bases[key] = first
    return bases


def forget(batch: Iterable[Submitted]) -> None:
    if _by_event:
        for failure in filter(None, map(_find, batch)):
            failure.bases.clear()


def _find(submitted: Submitted) -> _Failure | None:
    return _by_event.get(id(submitted.event)) or _by_digest.get(submitted.digest)


def _name(owner: Owner, key: str, value: Any) -> object:
    return state_binding(owner, key), canonical(value)


def _has_been_stored_since(base: Seen, value: Any) -> bool:
    version, packed = base
    return version == _NEVER_STORED and packed is not None and same(unpack(packed), value)
