"""Follows the reads and writes of one Session's state, to know what each write was based on.

docs/internals/architecture.md has the rules. The values are in the TrackedState that calls it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.adk.events import Event

from .._common.errors import StateConflictError
from . import adk_writes
from .merge import MISSING
from .policies import Policies, WriteKind
from .readings import Readings, Value, is_container, likeliest_base
from .revision import Seen
from .rounds import Rounds
from .writers import Writer


@dataclass(slots=True)
class _Pending:
    """A key that has been set in the Session, and is not appended yet."""

    kind: WriteKind
    before: Value
    has_overwritten: bool = False


class Plan(NamedTuple):
    """How one key of an event's delta is to be stored."""

    value: Any
    kind: WriteKind
    base: Seen | None = None
    """In place of the one in the Session's marker."""
    has_overwritten: bool = False
    """It replaces what a parallel writer had set."""
    was_offered: bool = False
    """It was set through the state, rather than put straight into the delta."""
    replaces_offer: bool = False
    """The event has one writer's value, or ADK's fold of several, in place of this one."""
    is_combined: bool = False
    """The event's value is one of two changes that make up this one."""
    live: Any = MISSING
    """What the Session had when this was planned."""


class Tracker:
    """It is not thread-safe: its TrackedState has the lock."""

    def __init__(self, policies: Policies, *, has_read_all: bool = False) -> None:
        self.policies = policies
        self._has_read_all = has_read_all
        self._keys: dict[str, Readings] = {}
        self._rounds = Rounds()
        self._read: set[str] = set()
        """The keys that some writer has read by name."""
        self._copiers: set[Writer] = set()
        """The writers that have taken all the keys at once."""
        self._pending: dict[str, _Pending] = {}
        self._older: dict[str, Seen] = {}
        """The base of each key that was refreshed, until someone reads the new value."""

    def read(self, key: str, live: Any, *, is_whole: bool, is_by_name: bool) -> Any:
        """Returns the key's value from now on. `is_whole` is false for a look at its presence."""
        writer = Writer.current()
        if key not in self._pending:
            self._older.pop(key, None)
            if writer not in self._copiers:
                self._read.add(key)
        if writer in self._copiers and key not in self._keys:
            return live
        readings = self._readings(key, live)
        if not is_whole and readings.own(writer):
            return live
        if (changed := readings.stranded(writer)) is not MISSING:  # ADK would drop that change
            live = self.prepare(key, live, changed)()
        readings.note_read(writer, is_by_name=is_by_name)
        return live

    def read_all(self) -> None:
        self._copiers.add(writer := Writer.current())
        self._older = {key: seen for key, seen in self._older.items() if key in self._pending}
        for readings in self._keys.values():
            readings.note_read(writer, is_by_name=False)

    def prepare(self, key: str, live: Any, ours: Any, *, part_of: Any = None) -> Callable[[], Any]:
        """Raises if `ours` clashes. Otherwise gives the step that records the write.

        That returns what the key gets: `ours`, with what parallel writers have changed meanwhile.
        """
        writer, readings = Writer.current(), self._readings(key, live)
        reading = readings.behind(writer, not_from=self._copiers)
        has_read = bool(reading and reading.has_read)
        kind: WriteKind = "update" if has_read else "assignment"
        # AgentTool gives its child a copy, and puts back what the child set: perhaps an output_key.
        is_copied_back = part_of is not None and writer in self._copiers
        is_output = is_copied_back and adk_writes.forwards_an_assignment(part_of, key)
        if is_copied_back:
            kind = "assignment" if is_output else "uncertain"

        pending = self._pending.get(key)
        seen = reading.values if reading else [readings.current]
        is_blind = not reading or (reading.since == "followed" and seen == [readings.current])
        # Under `add`, the other may be an earlier step of this call, and would be counted twice.
        if is_blind and pending and readings.has_offer_beside(writer):
            kind = kind if is_copied_back else "assignment"
            seen = seen if self.policies.of(key) == "add" else [pending.before]
        value, lost = self._combined(key, kind, likeliest_base(seen, ours), readings, ours)

        is_read = kind == "assignment" and (self._has_read_all or key in self._read)
        first = _Pending("update" if is_read and not is_output else kind, readings.current)

        def record() -> Any:
            self._pending.setdefault(key, first).has_overwritten |= lost
            related = filter(writer.is_related_to, readings.running()) if is_copied_back else ()
            readings.replace(value, [*writer.ancestors, *related])
            readings.note_accounted_for(ours)
            readings.note_write(writer, ours, has_read=has_read)
            readings.offer(writer, ours, self._rounds.note_write())
            return value

        return record

    def forget(self, key: str) -> None:
        self._keys.pop(key, None)
        self._pending.pop(key, None)

    def plan(self, event: Event, key: str, live: Any, *, is_settled: bool) -> Plan:
        """Raises StateConflictError if the event's value clashes with a parallel writer's."""
        ours, readings = event.actions.state_delta[key], self._keys.get(key)
        plan = Plan(ours, self._kind_of(event, key), self._older.get(key), live=live)
        if is_settled or not readings:
            return plan
        pending, responses = self._pending.get(key), adk_writes.count_results(event)
        # With nothing pending, a parallel writer's event has already stored this one's change.
        offered = plan._replace(
            kind=pending.kind if pending else "uncertain",
            has_overwritten=bool(pending and pending.has_overwritten),
            was_offered=True,
        )
        since_round = self._rounds.first_carried_by(event)
        is_of_tool = bool(responses) and readings.has_offers(since_round)
        if readings.take_offer(ours, responses, since_round):
            return offered._replace(value=live, replaces_offer=live is not ours)
        if is_of_tool:  # ADK has converted it, or a plugin has changed it
            return offered
        if plan.kind == "assignment":
            return plan
        value, lost = self._combined_delta(event, key, readings)
        return plan._replace(value=value, has_overwritten=lost, is_combined=value is not ours)

    def commit(self, event: Event, key: str, live: Any, plan: Plan) -> Any:
        """Once the event is stored. Returns the key's value from now on."""
        self._older.pop(key, None)
        if live is not plan.live:  # a writer has set it while the event was on its way
            if plan.was_offered:
                return live
            value = live
            with contextlib.suppress(StateConflictError):  # the event is stored; theirs is later
                value, _ = self.policies.between_parallel_writers(
                    key, "uncertain", plan.live, plan.value, live, shared=plan.live
                )
            self._readings(key, live).replace(value)
            return value
        self._pending.pop(key, None)
        readings = self._keys.get(key)
        if readings and plan.was_offered:
            if plan.value is not live:
                readings.replace(plan.value)
        elif readings:
            appender, readers = Writer.current(), readings.running()
            authors = readers if event.branch else [appender]
            followers = [each for each in readers if all(map(each.is_related_to, authors))]
            readings.replace(plan.value, readers if plan.kind == "assignment" else followers)
            readings.note_offers_replaced(appender)
            if not event.branch and (own := readings.own(appender)):
                readings.note_write(appender, event.actions.state_delta[key], has_read=own.has_read)
        if not (readings and readings.is_relied_on):
            self._read.discard(key)
        return plan.value

    def forget_finished(self, event: Event) -> None:
        """After each append."""
        self._rounds.note_appended(event)
        open_round = self._rounds.oldest_open
        self._copiers = {each for each in self._copiers if each.is_running}
        self._keys = {
            key: readings
            for key, readings in self._keys.items()
            if readings.forget_finished(is_in_branch=bool(event.branch), open_round=open_round)
        }

    def may_refresh(self, key: str) -> bool:
        is_known = key in self._read or key in self._pending or key in self._keys
        return not (is_known or self._copiers or self._has_read_all)

    def note_refreshed(self, key: str, before: Seen) -> None:
        self._older.setdefault(key, before)

    def note_replaced(self, key: str, old: Any, new: Any) -> bool:
        """As by a parallel writer, except for the task that does it and those that started it."""
        if key in self._pending:
            return False
        writer, readings = Writer.current(), self._readings(key, old)
        readings.replace(new, [writer, *writer.ancestors])
        self._older.pop(key, None)
        return True

    def _readings(self, key: str, live: Any) -> Readings:
        if key not in self._keys:
            self._keys[key] = Readings(live, self._copiers)
        return self._keys[key]

    def _kind_of(self, event: Event, key: str) -> WriteKind:
        """For a value that was put straight into a delta."""
        if adk_writes.assigns(event, key):
            return "assignment"
        has_copy = self._has_read_all or bool(self._copiers)
        is_read = key in self._read or (has_copy and not adk_writes.is_from_request(event))
        return "update" if is_read else "assignment"

    def _combined_delta(self, event: Event, key: str, readings: Readings) -> tuple[Any, bool]:
        ours = event.actions.state_delta[key]
        if not event.branch:
            if not (own := readings.own(Writer.current())):
                return ours, False
            return self._combined(key, "update", likeliest_base(own.values, ours), readings, ours)
        # The Runner appends for all branches, so which of the readers made the event is not known.
        seen = [value for each in readings.running().values() for value in each.values]
        if not (open_values := [value for value in seen if value.unanswered > 0]):
            return ours, any(value is not readings.current for value in seen)
        base = likeliest_base(open_values, ours)
        base.unanswered -= 1
        return self._combined(key, "uncertain", base, readings, ours)

    def _combined(
        self, key: str, kind: WriteKind, base: Value, readings: Readings, ours: Any
    ) -> tuple[Any, bool]:
        theirs = readings.current.held
        if base is readings.current or (is_container(ours) and ours is theirs):
            return ours, False
        if base.was_changed_in_place and base.is_behind(theirs, ours):
            return ours, False
        return self.policies.between_parallel_writers(
            key, kind, base.at_first, theirs, ours, shared=base.held
        )
