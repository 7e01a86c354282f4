"""A change as subscribers get it, and the rules that prove none was missed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from .feeds import NO_MARK, FeedEntry, FeedReading


@dataclass(frozen=True, kw_only=True, slots=True)
class StateChange:
    """What one write did to one scope. Keys keep their prefixes."""

    kind: Literal["updated", "session_created", "session_deleted", "user_deleted"]
    scope: Literal["session", "user", "app"]
    app_name: str
    user_id: str | None = None
    session_id: str | None = None
    event_id: str | None = None
    author: str | None = None
    delta: dict[str, Any] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    """Keys that were set, but whose values are secret or too large to carry."""
    overwritten: list[str] = field(default_factory=list)
    """Keys on which this write replaced a concurrent one."""
    cursor: str
    """Give it as `after` to resume right behind this change."""


def _order(mark: str) -> tuple[int, int]:
    """An entry's time in milliseconds, and its number within that millisecond."""
    if mark == NO_MARK:
        return 0, 0
    moment, number = mark.partition("/")[0].split("-")
    return int(moment), int(number)


class Lifetimes(NamedTuple):
    """How long a feed's entries may have been kept, in milliseconds. Writers can differ in that."""

    own: int
    writers: Mapping[int, int]
    """Each writer's feed_ttl, and when it was last used."""

    def shortest_since(self, moment: int) -> int:
        return min([self.own, *(ttl for ttl, used in self.writers.items() if used >= moment)])


class Checkpoint(NamedTuple):
    """A place in one feed. Times are in milliseconds, by the clock of that feed's server."""

    mark: Annotated[str, Field(pattern=r"^(-|[0-9]{1,15}-[0-9]{1,15}/[0-9]{18})$")]
    """The last entry seen."""
    confirmed: int
    """Whatever comes next was written no earlier than this."""

    @property
    def entry_id(self) -> str:
        return "{}-{}".format(*_order(self.mark))

    def has_passed(self, entry: FeedEntry) -> bool:
        return _order(entry.mark) <= _order(self.mark)

    def step(self, entry: FeedEntry, lifetimes: Lifetimes) -> "Checkpoint | None":
        """The checkpoint after `entry`, or None if something may lie between."""
        moment = _order(entry.mark)[0]
        starts_feed = entry.previous == NO_MARK
        if self._was_idle_until(moment, lifetimes) if starts_feed else entry.previous == self.mark:
            return Checkpoint(entry.mark, max(moment, self.confirmed))
        return None

    def confirm(self, reading: FeedReading, lifetimes: Lifetimes) -> "Checkpoint | None":
        """The checkpoint at the end of the feed, or None if the feed ends somewhere else."""
        last, now = reading.last_mark, reading.now
        if self._was_idle_until(now, lifetimes) if last == NO_MARK else last == self.mark:
            return Checkpoint(last, now)
        return None

    def is_too_old(self, now: int, lifetimes: Lifetimes) -> bool:
        return now - self.confirmed >= lifetimes.shortest_since(self.confirmed)

    def _was_idle_until(self, moment: int, lifetimes: Lifetimes) -> bool:
        """Whether age alone explains a feed that was empty at `moment`.

        Our last entry must have been due to expire, and no later one can have been.
        """
        written = _order(self.mark)[0]
        was_due = written + lifetimes.shortest_since(written) <= moment
        return was_due and not self.is_too_old(moment, lifetimes)
