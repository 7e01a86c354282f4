"""For one key of a Session's state: what each of the writers that share it has seen and set."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .combine import is_number
from .merge import MISSING, identity
from .writers import Writer


class Value:
    """One of the values that the key has had. Readers get the object itself, as they do in ADK."""

    __slots__ = ("at_first", "held", "unanswered", "when_replaced")

    def __init__(self, held: Any) -> None:
        self.held = held
        self.at_first = _copy(held, {})
        self.when_replaced: Any = MISSING
        self.unanswered = 0
        """How many writers have read it, less the deltas that were put down to one of them."""

    @property
    def was_changed_in_place(self) -> bool:
        return not _equal(self.held, self.at_first)

    def is_behind(self, earlier: Any, later: Any) -> bool:
        """Whether both are copies of this object, which writers take turns to change in place."""
        return _equal(self.when_replaced, earlier) and _equal(self.held, later)


@dataclass(slots=True)
class Reading:
    """The values that a writer may compute its next write from, the latest last."""

    values: list[Value]
    has_read: bool = True
    """False if it has only assigned the key."""
    since: Literal["read", "lent", "written", "followed"] = "read"
    """What last happened. A writer follows the writes of the tasks that it has started."""
    is_by_name: bool = False
    is_provisional: bool = False
    """It only looked at what its own tasks have set, as ADK does after each tool."""

    @property
    def may_serve_its_call(self) -> bool:
        """So may a write: ADK answers the call's next read from the delta, unseen by us."""
        return self.since in ("read", "written")


@dataclass(slots=True)
class _Offer:
    """What a writer set, until the event that carries it is appended."""

    value: Any
    round: int
    may_be_spent: bool = False
    """An append since may have stored or replaced it, so only a tool's result can carry it now."""


class Readings:
    """It is not thread-safe: its TrackedState has the lock."""

    def __init__(self, live: Any, readers: Iterable[Writer]) -> None:
        self.current = Value(live)
        self._by_writer: dict[Writer, Reading] = {}
        self._set_aside: dict[Writer, Reading] = {}
        self._offers: dict[Writer, _Offer] = {}
        for each in readers:
            self.note_read(each, is_by_name=False)

    def note_read(self, writer: Writer, *, is_by_name: bool) -> None:
        offering = (each for each, offer in self._offers.items() if not offer.may_be_spent)
        is_own = any(map(writer.is_related_to, offering))
        reading = self._by_writer.setdefault(writer, Reading([], is_provisional=is_own))
        if not is_own:
            reading.has_read, reading.is_provisional = True, False
        if reading.is_by_name and not is_by_name and reading.since == "read":
            # A later copy of the whole state is more often for a log than to compute from.
            if is_container(self.current.held) and self.current not in reading.values:
                reading.values.insert(-1, self.current)
            return
        reading.is_by_name = is_by_name
        if reading.values[-1:] != [self.current]:
            self.current.unanswered += 1
            # ADK reads a list or a dict again by itself, so the first reading may still count.
            first = reading.values[:1] if is_container(self.current.held) else []
            reading.values, reading.since = [*first, self.current], "read"

    def own(self, writer: Writer) -> Reading | None:
        return self._by_writer.get(writer)

    def behind(self, writer: Writer, not_from: Container[Writer]) -> Reading | None:
        """Its own reading, or else one that a task or a thread may have made on its behalf."""
        if own := self.own(writer):
            return own
        for each, reading in (self._by_writer | self._set_aside).items():
            if reading.may_serve_its_call and each.has_left_its_call and each.serves_this_call:
                reading.since = "lent"
                return reading
        others = {
            each: reading for each, reading in self._by_writer.items() if each not in not_from
        }
        helpers = [
            each
            for each, reading in others.items()
            if reading.since == "read"
            and (not each.is_running or each.is_thread > writer.is_thread)
        ]
        for each in sorted(helpers, key=lambda each: each not in writer.ancestors):
            others[each].since = "lent"
            return others[each]
        return next((others[each] for each in writer.ancestors if each in others), None)

    def running(self) -> dict[Writer, Reading]:
        return {writer: each for writer, each in self._by_writer.items() if writer.is_running}

    @property
    def is_relied_on(self) -> bool:
        """Whether a writer that has read the key may yet write it."""
        return any(each.has_read and not each.is_provisional for each in self.running().values())

    def replace(self, live: Any, followers: Iterable[Writer] = ()) -> None:
        """The key gets a new value, which counts as seen by `followers`."""
        old, self.current = self.current.held, Value(live)
        self.note_accounted_for(old)
        for reading in filter(None, map(self.own, followers)):
            reading.values, reading.since = [self.current], "followed"

    def note_accounted_for(self, held: Any) -> None:
        """What has been changed in place in `held`, or in its original, needs no rescue now."""
        seen = (value for each in self._by_writer.values() for value in each.values)
        values = [each for each in seen if is_container(held) and _equal(each.held, held)]
        copy = _copy(held, {}) if values else None
        for value in values:
            value.when_replaced = copy

    def stranded(self, writer: Writer) -> Any:
        """The writer's list or dict, if it has changed that in place after another replaced it."""
        value = reading.values[-1] if (reading := self.own(writer)) else self.current
        is_replaced = value.held is not self.current.held and value.when_replaced is not MISSING
        return (
            value.held if is_replaced and not _equal(value.held, value.when_replaced) else MISSING
        )

    def note_write(self, writer: Writer, ours: Any, *, has_read: bool) -> None:
        values = [self.current if ours is self.current.held else Value(ours)]
        # ADK sets a list that others have changed in place, in the name of each who has read it.
        if is_container(ours) and (own := self.own(writer)) and own.values[0].held is ours:
            values.insert(0, own.values[0])
        self._by_writer[writer] = Reading(values, has_read, "written")

    def offer(self, writer: Writer, ours: Any, round: int) -> None:
        for each in writer.ancestors:
            self._offers.pop(each, None)
        self._offers[writer] = _Offer(ours, round)

    def has_offer_beside(self, writer: Writer) -> bool:
        return not all(map(writer.is_related_to, self._offers))

    def has_offers(self, since_round: int) -> bool:
        return any(each.round >= since_round for each in self._offers.values())

    def take_offer(self, value: Any, responses: int, since_round: int) -> bool:
        """Whether `value`, in the delta of an event with so many tool results, was set by a writer.

        ADK folds parallel calls' deltas in the order of the calls, and copies them as it does.
        """
        offers = {w: each for w, each in self._offers.items() if each.round >= since_round}
        is_contested = any(each.value is not self.current.held for each in offers.values())
        is_found = responses > 1 and is_contested and is_container(value)
        for writer, each in offers.items():
            if (responses or not each.may_be_spent) and _equal(each.value, value):
                # A result may repeat what a tool's own event had, or a fold that was refused.
                each.may_be_spent = is_found = True
                if responses == 1:
                    del self._offers[writer]
                break
        for writer, each in offers.items():
            each.may_be_spent |= responses > 1 and not writer.is_running
        return is_found

    def note_offers_replaced(self, appender: Writer) -> None:
        self._offers.pop(appender, None)
        for each in self._offers.values():
            each.may_be_spent = True

    def forget_finished(self, *, is_in_branch: bool, open_round: int | None) -> bool:
        """After an append. Returns whether anything is left.

        A finished writer counts while branches go on, and until its parallel calls' results come.
        """
        are_events_to_come = is_in_branch or open_round is not None
        self._set_aside = {
            writer: each
            for writer, each in (self._set_aside | self._by_writer).items()
            if are_events_to_come and each.may_serve_its_call and writer.has_left_its_call
        }
        self._by_writer = {w: r for w, r in self.running().items() if not r.is_provisional}
        for writer, each in self._offers.items():
            each.may_be_spent |= not (is_in_branch or writer.is_running)
        self._offers = {
            writer: each
            for writer, each in self._offers.items()
            if not each.may_be_spent or (open_round is not None and open_round <= each.round)
        }
        return bool(self._by_writer or self._offers or self._set_aside)


def likeliest_base(values: Sequence[Value], ours: Any) -> Value:
    """Of values that a writer may have started from, the one that it changed the least."""
    if len(values) == 1 or (is_container(ours) and not ours):  # it empties whatever it saw last
        return values[-1]
    if is_container(ours) and (held := [each for each in values if each.held is ours]):
        return held[0]
    return min(reversed(values), key=lambda each: _distance(each.at_first, ours) or float("inf"))


def is_container(value: Any) -> bool:
    return isinstance(value, list | dict)


def _distance(base: Any, ours: Any) -> float:
    if is_number(ours):
        return float(abs(ours - (base if is_number(base) else 0)))
    before, after = (Counter(_parts(side)) for side in (base, ours))
    return (before - after).total() + (after - before).total()


def _parts(value: Any) -> list[object]:
    if isinstance(value, dict):
        return [(name, part) for name, item in value.items() for part in _parts(item)]
    if isinstance(value, list):
        return [*map(identity, value)]
    return [] if value is MISSING else [identity(value)]


def _equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # an array has no single truth value
        return one is other or (isinstance(one, bool) == isinstance(other, bool) and one == other)
    return False


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Of the lists and dicts only: a `temp:` key may hold a client, which must not be copied."""
    if not is_container(value):
        return value
    if id(value) not in copies:
        if isinstance(value, list):
            copies[id(value)] = items = list[Any]()
            items += [_copy(item, copies) for item in value]
        else:
            copies[id(value)] = fields = dict[Any, Any]()
            fields |= {name: _copy(item, copies) for name, item in value.items()}
    return copies[id(value)]
