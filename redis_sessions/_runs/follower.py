"""Gives a follower each frame once and in order: from memory where it can, or else from Redis."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from .._codec.cursors import from_cursor
from .._common.errors import frames_gone
from .recent import RecentFrames
from .store import FrameReading, RunStore, SealedFrame
from .wakeups import CHECK_SECONDS, Wakeups, Watch


class _LastFrame(NamedTuple):
    """The last frame that a follower got. Number 0 is the end of a run that never began."""

    number: Annotated[int, Field(ge=0, lt=10**14)] | None
    token: Annotated[str, Field(pattern=r"^[0-9]{0,18}$")]
    run_id: str


_LAST_FRAME = TypeAdapter(_LastFrame)


@dataclass
class Follower:
    """Of one run, or with no `run_id` of the run under way and every later one."""

    store: RunStore
    run_id: str | None
    wakeups: Wakeups
    in_memory: Callable[[], RecentFrames | None]
    """Those of the session's attempt in this process."""
    adopt_if_told: Callable[[RunStore], Awaitable[None]]

    async def frames(
        self, after: str | None, *, is_own: bool = False
    ) -> AsyncGenerator[SealedFrame | None]:
        """It gives None once, when it has found that the cursor and the run are good.

        A caller whose run `is_own` has started it in this process, and needs no such check.
        """
        self._last, is_checked, was_quiet, watch = self._parse(after), False, False, None
        if is_own and after is None and (recent := self.in_memory()):
            self._last, is_checked = self._last._replace(number=recent.before), True
            yield None
        with contextlib.ExitStack() as watching:
            while True:
                if is_checked and (recent := self._recent()):
                    async with contextlib.aclosing(recent.after(self._last.number or 0)) as frames:
                        async for frame in frames:
                            yield self._noted(frame)
                            if self.run_id and frame.kind == "end":
                                return
                if not watch and (is_checked or not self.in_memory()):
                    watch = watching.enter_context(self.wakeups.watch(self.store.channel))
                count = watch.anything.count if watch else 0
                reading = await self._read(watch)
                if not is_checked:
                    if reading.before is None and after is not None:
                        raise frames_gone()
                    is_checked = True
                    yield None
                if watch and was_quiet and reading.frames and watch.anything.count == count:
                    self.wakeups.doubt()
                for frame in self._frames_in(reading, is_from_start=after is None):
                    yield self._noted(frame)
                    if self.run_id and frame.kind == "end":
                        return
                if not reading.frames and self._has_ended(reading):
                    return
                was_quiet = False
                if watch and not reading.is_cut_short and not self._recent():
                    await watch.anything.wait(count, CHECK_SECONDS)
                    was_quiet = watch.anything.count == count

    def _parse(self, cursor: str | None) -> _LastFrame:
        if cursor is None:
            return _LastFrame(None, "", self.run_id or "")
        last = from_cursor(self.store.subject, cursor, _LAST_FRAME)
        if (self.run_id or last.run_id) != last.run_id or not (self.run_id or last.number):
            raise ValueError("The cursor is not valid: it came from a different query")
        return last

    def _noted(self, frame: SealedFrame) -> SealedFrame:
        self._last = _LastFrame(frame.number, frame.token, frame.run_id)
        return frame

    def _recent(self) -> RecentFrames | None:
        """If this follower can go on with them."""
        recent, (number, token, _) = self.in_memory(), self._last
        is_wanted = recent and number and self.run_id in (None, recent.run_id)
        return recent if recent and is_wanted and recent.continues(number or 0, token) else None

    async def _read(self, watch: Watch | None) -> FrameReading:
        async def read(last: _LastFrame) -> FrameReading:
            reading = await self.store.read_frames(self.run_id, *last)
            await self.adopt_if_told(self.store)
            return reading

        if not watch:
            return await read(self._last)
        return await watch.share((self.run_id, self._last), functools.partial(read, self._last))

    def _frames_in(self, reading: FrameReading, *, is_from_start: bool) -> list[SealedFrame]:
        store, last, before = self.store, self._last, reading.before or 0
        if reading.frames:
            # It has had partial frames that their replica never stored.
            is_ahead = last.token and before < (last.number or 0)
            if is_ahead and reading.frames[0].kind != "restart":
                return [SealedFrame(store, before, "", "restart", last.run_id), *reading.frames]
        elif not self.run_id:
            if reading.before != last.number:
                self._last = _LastFrame(before, "", "")
        elif is_from_start and not before and self._has_ended(reading):  # it never began
            return [SealedFrame(store, 0, "", "end", self.run_id, *reading.record)]
        return reading.frames

    def _has_ended(self, reading: FrameReading) -> bool:
        return bool(reading.record) and self.store.run_from(*reading.record).ended_at is not None
