"""A run's frames on their way into Redis, and out again to followers on any replica."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, NamedTuple

from google.adk.events import Event
from pydantic import Field, TypeAdapter

from .._codec.cursors import from_cursor, to_cursor
from .._codec.values import clean_text
from .._common import tasks
from .._common.errors import frames_gone
from .calls import NewFrame
from .model import Frame
from .store import FrameReading, RunStore, StoredFrame, digest
from .ticket import Claim, FramesLostError, RunTicket
from .wakeups import CHECK_SECONDS, Wakeups

_MOST_PENDING_FRAMES = 256
_MOST_PENDING_BYTES = 2**20
_MOST_UNREPLICATED_FRAMES = 1024


class FrameWriter:
    """Sends frames in order, as many at once as have gathered.

    A frame stays pending until Redis has confirmed it, so a failed flush can be repeated.
    """

    def __init__(self, ticket: RunTicket, claim: Claim) -> None:
        self.invocation_id = claim.run.invocation_id
        self._ticket = ticket
        self._written = claim.frames_written
        self._last_event = claim.last_framed_event
        self._pending: list[NewFrame] = []
        self._pending_bytes = 0
        self._unreplicated: list[NewFrame] = []
        """The last frames sent, if they are partial: those do not wait for Redis's replicas."""
        self._sending: asyncio.Task[None] | None = None

    async def add(self, event: Event) -> None:
        """A whole event is sent before the run goes on, as a tool may then block the event loop."""
        frame = self._ticket.store.frame_of(event)
        self._last_event = frame.stored_event or self._last_event
        self.invocation_id = self.invocation_id or clean_text(event.invocation_id) or None
        self._push(frame)
        is_full = len(self._pending) >= _MOST_PENDING_FRAMES
        if is_full or self._pending_bytes >= _MOST_PENDING_BYTES or not event.partial:
            await self.flush()

    def add_restart(self) -> None:
        self._push(NewFrame("restart", b"", ""))

    async def add_checkpoint(self, packed: bytes) -> None:
        self._push(NewFrame("checkpoint", self._ticket.store.seal(packed), ""))
        await self.flush()

    def unframed(self, events: list[Event], among: list[Event]) -> list[Event]:
        """Those of a run's stored events that the Runner gives out, and that have no frame yet.

        `among` is all that was stored since the run began, under whichever invocation id.
        """
        digests = [digest(str(event.id)) for event in among]
        if self._last_event in digests:
            later = among[len(digests) - digests[::-1].index(self._last_event) :]
            later_ids = {each.id for each in later}
            events = [each for each in events if each.id in later_ids]
        return [each for each in events if each.author != "user" and not each.actions.compaction]

    async def flush(self) -> None:
        while self._pending:
            await asyncio.shield(self._send_soon())

    def stop(self) -> None:
        if self._sending:
            self._sending.cancel()

    def _push(self, frame: NewFrame) -> None:
        self._pending.append(frame)
        self._pending_bytes += len(frame.body)
        self._send_soon()

    def _send_soon(self) -> asyncio.Task[None]:
        """A failure that no flush waits for comes again in the next one."""
        if self._sending is None or self._sending.done():
            self._sending = tasks.spawn(self._send(), "send frames")
        return self._sending

    async def _send(self) -> None:
        while batch := list(self._pending):
            try:
                await self._ticket.add_frames(self._written, batch, self.invocation_id)
            except FramesLostError:
                first = self._written - len(self._unreplicated)
                await self._ticket.add_frames(first, self._unreplicated + batch, self.invocation_id)
            is_replicated = not all(frame.is_partial for frame in batch)
            self._unreplicated = [] if is_replicated else self._unreplicated + batch
            del self._unreplicated[:-_MOST_UNREPLICATED_FRAMES]
            self._written += len(batch)
            if is_replicated:
                self._ticket.note_confirmed(frames=self._written)
            self._pending_bytes -= sum(len(frame.body) for frame in batch)
            del self._pending[: len(batch)]


class _LastFrame(NamedTuple):
    """The last frame that a follower got. Number 0 is the end of a run that never began."""

    number: Annotated[int, Field(ge=0, lt=10**14)] | None
    token: Annotated[str, Field(pattern=r"^[0-9]{0,18}$")]
    run_id: str


_LAST_FRAME = TypeAdapter(_LastFrame)


async def follow(
    store: RunStore,
    wakeups: Wakeups,
    run_id: str | None,
    after: str | None,
    adopt_if_told: Callable[[RunStore], Awaitable[None]],
) -> AsyncGenerator[Frame | None]:
    """One run's frames, or with no `run_id` those of the run under way and every later one.

    It gives None once, after the first read, so that a caller can learn of a bad cursor or a
    missing run without waiting for a frame.
    """

    async def read(last: _LastFrame) -> FrameReading:
        reading = await store.read_frames(run_id, last.number, last.token)
        await adopt_if_told(store)
        return reading

    subject, last = ("frames", *store.owner.ids), _LastFrame(None, "", run_id or "")
    if after is not None:
        last = from_cursor(subject, after, _LAST_FRAME)
        if (run_id or last.run_id) != last.run_id or not (run_id or last.number):
            raise ValueError("The cursor is not valid: it came from a different query")
    with wakeups.watch(store.channel) as watch:
        is_first, was_quiet = True, False
        while True:
            count, question = watch.anything.count, (run_id, last.number, last.token)
            reading = await watch.share(question, functools.partial(read, last))
            if reading.before is None and is_first and after is not None:
                raise frames_gone()
            if is_first:
                is_first = False
                yield None
            if was_quiet and reading.frames and watch.anything.count == count:
                wakeups.doubt()
            if not run_id and not reading.frames and reading.before != last.number:
                last = _LastFrame(reading.before or 0, "", "")
            for stored in reading.frames:
                last = _LastFrame(stored.number, stored.token, stored.run_id)
                yield _opened(store, stored, to_cursor(subject, last))
                if run_id and stored.kind == "end":
                    return
            if (run := reading.run) and run.ended_at is not None and not reading.frames:
                if run.started_at is None and after is None:
                    yield Frame(kind="end", cursor=to_cursor(subject, (0, "", run.id)), run=run)
                return
            if was_quiet := not reading.is_cut_short:
                await watch.anything.wait(count, CHECK_SECONDS)
                was_quiet = watch.anything.count == count


def _opened(store: RunStore, stored: StoredFrame, cursor: str) -> Frame:
    if stored.kind == "event":
        return Frame(kind="event", cursor=cursor, event=store.event_in(stored))
    run = None if stored.kind == "restart" else store.run_from(stored.body, stored.error)
    return Frame(kind=stored.kind, cursor=cursor, run=run)
