"""A Session's state: a dict that tells its Tracker of each read and write."""

import copy
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from google.adk.events import Event

from .._store.origins import Origin
from .._store.types import Scope
from .merge import MISSING
from .policies import Policies
from .records import TEMP_PREFIX
from .revision import Seen
from .tracker import Plan, Tracker
from .writers import Writer

_NO_POLICIES = Policies({})


class TrackedState(dict[str, Any]):
    """ADK's tool calls and branches all read and write this one dict, some of them from threads."""

    __slots__ = ("_copied_at", "_lock", "_tracker", "on_miss", "origin", "versions")

    def __init__(
        self,
        values: Any = (),
        tracker: Tracker | None = None,
        origin: Origin | None = None,
        versions: dict[Scope, str] | None = None,
    ) -> None:
        """Libraries that copy a dict call its class with the values alone."""
        super().__init__(values)
        self._tracker = tracker or Tracker(_NO_POLICIES, has_read_all=True)
        self._lock = threading.RLock()
        self._copied_at: object = None
        """`dict(state)` calls `keys`, and then gets each key, all from one place in the code."""
        self.on_miss: Callable[[str | None], None] | None = None
        """Is told of a read of a key that is not there, or with None, of the whole state."""
        self.origin = origin
        self.versions = versions or {}
        """Of each state hash that an append may refresh, as of when this had all its values."""
        Writer.current()  # so that the tasks which this one starts know it as their ancestor

    def __getitem__(self, key: str) -> Any:
        if (value := self._read(key, is_by_name=_call_site() != self._copied_at)) is MISSING:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._read(key, is_whole=False) is not MISSING

    def __setitem__(self, key: str, value: Any) -> None:
        with self._lock:
            super().__setitem__(key, self._tracker.prepare(key, self.peek(key), value)())

    def update(self, *others: Any, **more: Any) -> None:
        """If one key is refused, none is set."""
        delta = others[0] if others else None
        with self._lock:
            writes = {
                key: self._tracker.prepare(key, self.peek(key), value, part_of=delta)
                for key, value in dict(*others, **more).items()
            }
            for key, write in writes.items():
                super().__setitem__(key, write())

    def __delitem__(self, key: str) -> None:
        with self._lock:
            super().__delitem__(key)
            self._tracker.forget(key)

    def __iter__(self) -> Iterator[str]:
        self._read_all()
        return super().__iter__()

    def keys(self) -> Any:
        self._copied_at = _call_site()
        self._read_all()
        return super().keys()

    def values(self) -> Any:
        self._read_all()
        return super().values()

    def items(self) -> Any:
        self._read_all()
        return super().items()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    # dict's own would go around the methods above.
    get, setdefault = MutableMapping.get, MutableMapping.setdefault  # type: ignore[assignment]
    popitem, clear = MutableMapping.popitem, MutableMapping.clear

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrackedState":
        tracker = Tracker(self._tracker.policies, has_read_all=True)
        return TrackedState(copy.deepcopy(self.copy(), memo), tracker, self.origin)

    def peek(self, key: str) -> Any:
        """The value or MISSING, for the service itself: it counts as no read."""
        return super().get(key, MISSING)

    def plan(self, event: Event, settled: Container[str]) -> dict[str, Plan]:
        """An earlier attempt to append the event has already judged its `settled` keys."""
        # ADK's services set `temp:` keys first, and a prompt can show the state's order.
        keys = sorted(event.actions.state_delta, key=lambda key: not key.startswith(TEMP_PREFIX))
        with self._lock:
            return {
                key: self._tracker.plan(event, key, self.peek(key), is_settled=key in settled)
                for key in keys
            }

    def commit(self, stored: Iterable[tuple[Event, Mapping[str, Plan]]]) -> None:
        with self._lock:
            by_batch: dict[str, Any] = {}
            for event, plans in stored:
                for key, plan in plans.items():
                    plan = plan._replace(live=by_batch.get(key, plan.live))
                    by_batch[key] = plan.value
                    super().__setitem__(key, self._tracker.commit(event, key, self.peek(key), plan))
                self._tracker.forget_finished(event)

    def refresh(self, key: str, value: Any, before: Seen, *, is_forced: bool = False) -> bool:
        """Takes another writer's value, or MISSING, unless someone here relies on the old one.

        If it `is_forced`, only a write that is yet to be appended keeps the old one.
        """
        with self._lock:
            if self._tracker.may_refresh(key):
                self._tracker.note_refreshed(key, before)
            elif not (is_forced and self._tracker.note_replaced(key, self.peek(key), value)):
                return False
            super().__setitem__(key, value)
            if value is MISSING:
                super().__delitem__(key)
            return True

    def _read(self, key: str, *, is_whole: bool = True, is_by_name: bool = True) -> Any:
        with self._lock:
            if (before := self.peek(key)) is MISSING and self.on_miss:
                self.on_miss(key)
            value = self._tracker.read(key, before, is_whole=is_whole, is_by_name=is_by_name)
            if value is not before:
                super().__setitem__(key, value)
            return value

    def _read_all(self) -> None:
        with self._lock:
            if self.on_miss:
                self.on_miss(None)
            self._tracker.read_all()


def _call_site() -> object:
    """Identifies the instruction that called the function which calls this."""
    frame = sys._getframe(1).f_back
    return frame and (frame.f_code, frame.f_lasti)
