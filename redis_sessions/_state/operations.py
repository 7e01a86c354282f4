"""Reads and changes state from outside a turn, with no event."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from google.adk.platform import time as platform_time

from .._backend import Backend
from .._common import telemetry
from .._common.deadline import Deadline
from .._common.errors import not_found
from .._common.limits import check_key_count
from .._common.locks import KeyedLocks
from .._store import origins
from .._store.keys import Owner
from .._store.types import Change, Outcome, Records, Write
from .calls import ReadState, Update
from .contention import Contender
from .policies import Policies, plain_result
from .records import TEMP_PREFIX, Cause, Edit, RecordCodec, Stored, scope_of, storable, storable_key
from .revision import ABSENT
from .tracked import TrackedState
from .tracker import Tracker
from .views import NOTHING_KNOWN, Known, View, Views


class State:
    """The state of one store, with what appends need to write it too."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.records = RecordCodec(backend.envelope, backend.options.max_event_bytes)
        self.policies = Policies(backend.options.conflicts)
        self.contention_queues = KeyedLocks()
        self.views = Views(self.records, self.policies, backend.options.cache_bytes // 8)

    def tracked(self, session: Owner, birth: str, view: View) -> TrackedState:
        versions = view.versions
        if self._backend.keys.partitioned:  # an append's script cannot reach the app's state
            versions = {scope: version for scope, version in versions.items() if scope != "app"}
        origin = origins.Origin(self._backend.executor, session, birth)
        return TrackedState(view.values, Tracker(self.policies), origin, versions)

    async def read(self, owner: Owner, key: str | None = None) -> dict[str, Stored]:
        """The state that `owner` has of its own: all of it, or one key."""
        return self.records.decode(owner, await self.read_records(owner, key))

    async def read_records(
        self,
        owner: Owner,
        key: str | None = None,
        deadline: Deadline | None = None,
        known: Known = NOTHING_KNOWN,
    ) -> Records:
        executor = self._backend.executor
        outcome = await executor.run(ReadState(key=key, version=known.version), owner, deadline)
        if outcome.status == "missing":
            raise not_found(owner.session)
        records, pending, has_layout = outcome.details
        if owner.user is None and not has_layout:
            executor.doubt_layout(owner.app)
        if pending:
            is_committed = await self._backend.cross_slot.is_committed(owner, pending, deadline)
            # Whatever the verdict: the intent may have been applied, and followed by another.
            call = ReadState(key=key, committed_intent=pending[0] if is_committed else None)
            records = (await executor.run(call, owner, deadline)).details[0]
        return list(known.unless_in(records))

    async def app_records(
        self, owner: Owner, found_beside: Records, deadline: Deadline | None = None
    ) -> Records:
        """The app's state, to go with what was just read from `owner`.

        It is read second, so that it includes the changes of every event read first.
        """
        if not self._backend.keys.partitioned:
            return found_beside
        app, known = self._backend.keys.owner(owner.app), self.views.known(owner.app)
        return await self.read_records(app, None, deadline, known)

    async def read_unprefixed(self, owner: Owner) -> dict[str, Any]:
        state = await self.read(owner)
        return {key.partition(":")[2]: stored.value for key, stored in state.items()}

    def owner_of(self, owner: Owner, key: str) -> Owner:
        """The app, user or session whose state holds `key`."""
        scope = scope_of(key)
        if scope == "app":
            return self._backend.keys.owner(owner.app)
        if scope == "user" and owner.user is not None:
            return self._backend.keys.owner(owner.app, owner.user)
        if owner.session is None:
            needed = "a user_id" if scope == "user" else "a user_id and a session_id"
            raise ValueError(f"The state key {key!r} belongs to a {scope}, and needs {needed}")
        return owner

    async def update(
        self, owner: Owner, delta: Mapping[str, Any] | None, remove: Iterable[str] | None
    ) -> None:
        if isinstance(remove, str):
            raise TypeError("remove must be a list of keys, not a str")
        values = storable({} if delta is None else delta, self._backend.options.max_event_bytes)
        named = dict.fromkeys(map(storable_key, remove or ()))
        removals = [key for key in named if not key.startswith(TEMP_PREFIX)]
        check_key_count(len(values) + len(removals))
        if both := values.keys() & removals:
            raise ValueError(f"The state key {min(both)!r} is both set and removed")
        for key in (*values, *removals):
            self.owner_of(owner, key)
        if values or removals:
            edits = [Edit(key, value) for key, value in values.items()]
            await self._write_edits(owner, self._backend.executor.begin_write(), edits, removals)

    async def modify(self, owner: Owner, key: str, change: Callable[[Any], Any]) -> Any:
        key = storable_key(key)
        if key.startswith(TEMP_PREFIX):
            raise ValueError(f"The state key {key!r} is never stored, so it cannot be modified")
        write = self._backend.executor.begin_write()
        home = self.owner_of(owner, key)
        found = await self.read_records(home, key, write.deadline)
        current = self.records.decode(home, found).get(key)
        contender = Contender(self.contention_queues, owner, [key], write.deadline)
        with contextlib.closing(contender):
            while True:
                await contender.ready()
                value = plain_result("change", change(current.value if current else None))
                edit = Edit(key, value, "require", current.version if current else ABSENT)
                outcome = await self._write_edits(owner, write, [edit])
                if outcome.status != "conflict":
                    return value
                telemetry.conflicts.add(1, {"policy": "modify_state"})
                current = self.records.decode(owner, outcome.details[0]).get(key)

    async def write(self, owner: Owner, write: Write, changes: Sequence[Change]) -> Outcome:
        cross_slot = self._backend.cross_slot
        sets_keys = any(change.assignments for change in changes)
        call = Update(
            write_id=write.id,
            changes=changes,
            member=owner.member,
            sets_keys=sets_keys,
            origins=await origins.preconditions(self._backend.executor, owner),
        )
        for attempt in itertools.count():
            outcome = await cross_slot.write(call, owner, write.deadline)
            if outcome.status != "busy":
                break
            await cross_slot.make_way(owner, outcome.details[0], write.deadline, attempt)
        if outcome.status == "missing":
            raise not_found(owner.session)
        return outcome

    async def _write_edits(
        self, owner: Owner, write: Write, edits: Sequence[Edit], removals: Sequence[str] = ()
    ) -> Outcome:
        cause = Cause("update", platform_time.get_time())
        changes = self.records.changes(owner, write.id, cause, edits, removals)
        return await self.write(owner, write, changes)
