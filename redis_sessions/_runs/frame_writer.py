"""Sends a run's frames to Redis in order, as many at once as have gathered."""

import asyncio
from collections.abc import Callable

from google.adk.events import Event

from .._codec.values import clean_text
from .calls import NewFrame
from .ledger import Claim, FramesLostError, Keeping, Ledger, digest

_MOST_PENDING_FRAMES = 256
_MOST_PENDING_BYTES = 2**20
_MOST_UNREPLICATED_FRAMES = 1024


class FrameWriter:
    """A frame stays pending until Redis has confirmed it, so a failed flush can be repeated."""

    def __init__(
        self, ledger: Ledger, keeping: Keeping, claim: Claim, on_cancel: Callable[[], None]
    ) -> None:
        self.invocation_id = claim.run.invocation_id
        self._ledger = ledger
        self._keeping = keeping
        self._on_cancel = on_cancel
        self._written = claim.frames_written
        self._last_event = claim.last_framed_event
        self._pending: list[NewFrame] = []
        self._pending_bytes = 0
        self._unreplicated: list[NewFrame] = []
        """The last frames sent, if they are partial: those do not wait for Redis's replicas."""
        self._sending: asyncio.Task[None] | None = None

    async def add(self, event: Event) -> None:
        """A whole event is sent before the run goes on, as a tool may then block the event loop."""
        frame = self._ledger.frame_of(event)
        self._last_event = frame.stored_event or self._last_event
        self.invocation_id = self.invocation_id or clean_text(event.invocation_id) or None
        self._push(frame)
        is_full = len(self._pending) >= _MOST_PENDING_FRAMES
        if is_full or self._pending_bytes >= _MOST_PENDING_BYTES or not event.partial:
            await self.flush()

    def add_restart(self) -> None:
        self._push(NewFrame("restart", b"", ""))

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
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())
            # A failure that no flush waits for comes again in the next one.
            self._sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._sending

    async def _send(self) -> None:
        while batch := list(self._pending):
            try:
                is_cancelled = await self._add(self._written, batch)
            except FramesLostError:
                first = self._written - len(self._unreplicated)
                is_cancelled = await self._add(first, self._unreplicated + batch)
            if is_cancelled:
                self._on_cancel()
            is_replicated = not all(frame.is_partial for frame in batch)
            self._unreplicated = [] if is_replicated else self._unreplicated + batch
            del self._unreplicated[:-_MOST_UNREPLICATED_FRAMES]
            self._written += len(batch)
            self._pending_bytes -= sum(len(frame.body) for frame in batch)
            del self._pending[: len(batch)]

    async def _add(self, written: int, frames: list[NewFrame]) -> bool:
        return await self._ledger.add_frames(self._keeping, written, frames, self.invocation_id)
