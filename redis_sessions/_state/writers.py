"""Tells apart the parallel tool calls and branches that share one Session."""

import asyncio
import threading
import weakref
from contextvars import ContextVar

from .. import _adk


class Writer:
    """One task, or one call in a thread. ADK gives each tool call and each branch its own."""

    __slots__ = ("_call", "_life", "_place", "ancestors")

    def __init__(self, place: object, life: object, parent: "Writer | None") -> None:
        self._place, self._life = weakref.ref(place), weakref.ref(life)
        call = _adk.state_in_use()
        self._call = (lambda: None) if call is None else weakref.ref(call)
        self.ancestors: tuple[Writer, ...] = (
            (parent, *(each for each in parent.ancestors if each.is_running)) if parent else ()
        )
        """Those that started it, the nearest first."""

    @classmethod
    def current(cls) -> "Writer":
        try:
            task = asyncio.current_task()
        except RuntimeError:  # this thread has no event loop
            task = None
        place, found = task or threading.current_thread(), _current.get()
        if found is None or found.writer._place() is not place:
            found = _InContext(place, task, found.writer if found else None)
            _current.set(found)
        return found.writer

    @property
    def is_running(self) -> bool:
        life = self._life()
        return life is not None and not (isinstance(life, asyncio.Task) and life.done())

    @property
    def has_left_its_call(self) -> bool:
        """It has finished, and the tool or callback whose state it used may still be going."""
        return not self.is_running and self._call() is not None

    @property
    def serves_this_call(self) -> bool:
        return self._call() is _adk.state_in_use()

    @property
    def is_thread(self) -> bool:
        return isinstance(self._place(), threading.Thread)

    def is_related_to(self, other: "Writer") -> bool:
        """Whether one of the two runs inside the other, rather than beside it."""
        return self is other or self in other.ancestors or other in self.ancestors


class _InContext:
    """A pool's thread outlives its call, but the call's context does not, and so nor does this."""

    def __init__(self, place: object, task: object, parent: Writer | None) -> None:
        self.writer = Writer(place, task or self, parent)


_current: ContextVar[_InContext | None] = ContextVar("redis_sessions_writer", default=None)
