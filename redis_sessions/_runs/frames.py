"""A run's frames on their way into Redis, and to the followers in this process."""

import asyncio
import contextlib
from collections import deque

from google.adk.events import Event

from .._codec.values import clean_text
from .._common import tasks
from .calls import NewFrame
from .store import SealedFrame, digest
from .ticket import Claim, FramesLostError, RunTicket

# How far followers on other replicas are behind. Each batch costs a script.
_BATCH_SECONDS = 0.12
_MOST_PENDING_FRAMES = 256
_MOST_PENDING_BYTES = 2**20
_MOST_UNREPLICATED_FRAMES = 1024


class FrameWriter:
    """Sends frames in order. Partial ones gather for a moment, and go together.

    A frame stays pending until Redis has confirmed it, so a failed flush can be repeated.
    """

    def __init__(self, ticket: RunTicket, claim: Claim) -> None:
        self.invocation_id = claim.run.invocation_id
        self._ticket, self._recent = ticket, claim.recent
        self._written = claim.frames_written
        self._last_event = claim.last_framed_event
        self._pending: list[NewFrame] = []
        self._pending_bytes = 0
        self._unreplicated: list[NewFrame] = []
        """The last frames sent, if they are partial: those do not wait for Redis's replicas."""
        self._unshown = deque[tuple[int, SealedFrame]]()
        """Those that followers here have yet to get, and how many must be written before that."""
        self._sending: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def add(self, event: Event) -> None:
        """A whole event is sent before the run goes on, as a tool may then block the event loop."""
        frame = self._ticket.store.frame_of(event)
        self._last_event = frame.stored_event or self._last_event
        self.invocation_id = self.invocation_id or clean_text(event.invocation_id) or None
        self._push(frame, self._rendered(event))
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
            await asyncio.shield(self._start_sending())

    def stop(self) -> None:
        for each in self._timer, self._sending:
            if each:
                each.cancel()

    def _rendered(self, event: Event) -> list[str] | None:
        """Spares a chunk being decoded again. It is done now, as the agent may change its event."""
        if (render := self._ticket.settings.render) and event.partial:
            with contextlib.suppress(Exception):  # only its stored form is sure to be JSON
                return None if event.actions.state_delta else render(event)
        return None

    def _push(self, frame: NewFrame, rendered: list[str] | None = None) -> None:
        self._pending.append(frame)
        self._pending_bytes += len(frame.body)
        if frame.kind != "checkpoint":
            number = self._recent.last + len(self._unshown) + 1
            sealed = self._ticket.own_frame(number, frame.kind, frame.body)
            sealed.rendered = rendered
            needed = 0 if frame.is_partial else self._written + len(self._pending)
            self._unshown.append((needed, sealed))
            self._show()
        if frame.is_partial and not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_BATCH_SECONDS, self._start_sending)

    def _show(self) -> None:
        while self._unshown and self._unshown[0][0] <= self._written:
            self._recent.add(self._unshown.popleft()[1])

    def _start_sending(self) -> asyncio.Task[None]:
        """A failure that no flush waits for comes again in the next one."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._sending is None or self._sending.done():
            self._sending = tasks.spawn(self._send(), "send frames")
        return self._sending

    async def _send(self) -> None:
        """Frames that come meanwhile are left to their timer, unless that has run out too."""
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
            self._show()
            if self._timer:
                return
