"""Gives each Session its own copy of state, without decoding shared state again for each."""

import marshal
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache

from .._common.locks import new_mutex
from .._store.keys import Owner
from .._store.types import Records, Scope
from .policies import Policies
from .records import RecordCodec, Stored, version_of
from .revision import Block

_BYTES_PER_SCOPE, _BYTES_PER_FIELD = 640, 64
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class View(NamedTuple):
    """A session's state, and what its marker must remember of it."""

    values: dict[str, Any]
    seen: list[Block]
    versions: dict[Scope, str]


class Known(NamedTuple):
    """An app's or a user's records, which a read need not fetch while they have this version."""

    records: Records
    version: str

    def unless_in(self, reply: Records | bytes) -> Records:
        return self.records if isinstance(reply, bytes) else reply


NOTHING_KNOWN = Known([], "")


class _Decoded(NamedTuple):
    """An app's or a user's state, and the records that it was decoded from."""

    records: Records
    scalars: dict[str, Any]
    """Sessions can share these. The other keys are here as None, to keep the order."""
    containers: bytes
    """Marshalled, which copies at C speed. These bytes never leave the process."""
    seen: Block
    version: str

    def size(self) -> int:
        stored = sum(map(len, self.records)) + _BYTES_PER_FIELD * len(self.records)
        scalars = sum(map(sys.getsizeof, (self.scalars, *self.scalars, *self.scalars.values())))
        return _BYTES_PER_SCOPE + stored + scalars + len(self.containers) + len(self.seen.packed)


class Views:
    """Remembers recent apps' and users' state, for as long as Redis gives the same records."""

    def __init__(self, records: RecordCodec, policies: Policies, max_bytes: int) -> None:
        self._records = records
        self._policies = policies
        self._mutex = new_mutex()
        self._recent: LRUCache[tuple[str, str | None], _Decoded] = LRUCache(
            max_bytes, _Decoded.size
        )

    def of(self, owner: Owner, own: Mapping[str, Stored], user: Records, app: Records) -> View:
        values = {key: each.value for key, each in own.items()}
        view = View(values, [self._seen({key: each}) for key, each in own.items()], {})
        shared: dict[Scope, Records] = {"user": user, "app": app}
        for scope, records in shared.items():
            view.versions[scope] = ""
            if records:
                decoded = self._decoded(owner, owner.user if scope == "user" else None, records)
                view.values.update(decoded.scalars)
                view.values.update(marshal.loads(decoded.containers))
                view.seen.append(decoded.seen)
                view.versions[scope] = decoded.version
        return view

    def known(self, app: str, user_id: str | None = None) -> Known:
        with self._mutex:
            found = self._recent.get((app, user_id))
        return Known(found.records, found.version) if found else NOTHING_KNOWN

    def _decoded(self, owner: Owner, user_id: str | None, records: Records) -> _Decoded:
        with self._mutex:
            known = self._recent.get((owner.app, user_id))
        if known and known.records == records:
            return known
        state = self._records.decode(owner, records)
        values = {key: each.value for key, each in state.items()}
        containers = {key: value for key, value in values.items() if type(value) not in _IMMUTABLE}
        scalars = values | dict.fromkeys(containers)
        decoded = _Decoded(
            records, scalars, marshal.dumps(containers), self._seen(state), version_of(records)
        )
        if decoded.size() <= self._recent.maxsize:
            with self._mutex:
                self._recent[owner.app, user_id] = decoded
        return decoded

    def _seen(self, state: Mapping[str, Stored]) -> Block:
        seen = self._policies.seen
        return Block.of({key: seen(key, each.version, each.value) for key, each in state.items()})
