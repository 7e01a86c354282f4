"""A run's ticket: the writes that only the replica which answers for a run may make."""

import asyncio
import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._common.errors import IdempotencyError, QueueFullError, SessionBusyError, not_found
from .._common.options import milliseconds
from .._store.types import Outcome
from .._turns.ticket import Ticket
from . import calls
from .model import MAX_QUEUED, Ending, Moves, OnBusy, Run, Settings
from .request import EncodedRequest, RunRequest
from .store import RunStore, digest

NEVER_BEGAN = "Its replica stopped before it began, and it could not move to another"


class RunLostError(Exception):
    """The run has ended, is gone, or has another ticket."""


class FramesLostError(RunLostError):
    """Redis has fewer of the run's frames than it had confirmed."""


class Claim(NamedTuple):
    """A run that has just got the turn, and what its earlier attempts left."""

    run: Run
    sealed_request: bytes
    seconds_running: float
    is_new: bool
    """No earlier ticket has had the turn for it."""
    can_move: bool
    is_undisturbed: bool
    """No turn but this run's has been taken since it started."""
    events_before: int
    frames_written: int
    last_framed_event: str
    birth: str
    """Of its session."""


class RunTicket(Ticket):
    """It gets its run from `accept` or `adopt`, and keeps it until `end` or `hand_over`."""

    def __init__(self, store: RunStore, settings: Settings) -> None:
        super().__init__(store.backend, store.owner, settings.lease, settings.run_timeout)
        self.store = store
        self.run_id = str(uuid.uuid4())
        self.has_asked = asyncio.Event()
        """Set once it has asked for the turn, whatever came of that."""
        self.is_waiting = False
        self.cancelled: asyncio.Future[None] = self._loop.create_future()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._settings = settings
        self._lease_ms = milliseconds(settings.lease)
        self._has_run = False

    async def accept(
        self, request: EncodedRequest, *, on_busy: OnBusy, key: str | None, moves: Moves
    ) -> Run:
        """Gives an earlier run, with another id, if that has the same idempotency key."""
        call = calls.AcceptRun(
            **self._fields(),
            lease_ms=self._lease_ms,
            run_ttl_ms=milliseconds(self._settings.run_ttl),
            stream_ttl_ms=milliseconds(self._settings.stream_ttl),
            request=self.store.seal(request.packed),
            key="" if key is None else digest(key),
            body="" if key is None else digest(key + request.digest),
            on_busy=on_busy,
            max_queued=MAX_QUEUED,
            can_move=moves != "never",
            can_start_elsewhere=moves == "always",
        )
        outcome = await self.store.send(call)
        self.store.has_orphan = bool(outcome.details and outcome.details[-1])
        match outcome.status:
            case "missing":
                raise not_found(self.owner.session)
            case "other_body":
                raise IdempotencyError("This idempotency key was already used for another request")
            case "busy":
                raise SessionBusyError(f"Another turn is under way on {self.owner}")
            case "full":
                raise QueueFullError(f"{MAX_QUEUED} runs are already waiting on {self.owner}")
        self._has_run = outcome.status == "ok"
        return self.store.run_from(*outcome.details[0])

    async def adopt(self, own_tokens: Sequence[str] = ()) -> Run | None:
        """The session's first orphan. If that cannot move, it has been ended instead."""
        call = calls.AdoptRun(
            run_keys=self.store.keys,
            token=self.token,
            lease_ms=self._lease_ms,
            error_if_ended=self.store.seal_error(NEVER_BEGAN),
            own_tokens=own_tokens,
        )
        outcome = await self.store.send(call)
        if outcome.status != "ok":
            return None
        run = self.store.run_from(*outcome.details[0])
        self.run_id, self._has_run = run.id, run.ended_at is None
        return run

    async def ask(self) -> Outcome:
        try:
            call = calls.ClaimRun(**self._fields(), lease_ms=self._lease_ms)
            outcome = _unless_lost(await self.store.send(call))
            self.is_waiting = outcome.status == "waiting"
            return outcome
        finally:
            self.has_asked.set()

    def claim_in(self, granted: Outcome) -> Claim:
        (text, error), request, now, birth = granted.details
        record = json.loads(text)
        if record.get("is_cancelled"):
            self.note_cancel()
        return Claim(
            self.store.run_from(text, error),
            request,
            (now - record["started"]) / 1000,
            record["first_holder"] == self.token,
            record["can_move"],
            record["is_undisturbed"],
            int(record["events_before"]),
            int(record["written"]),
            record.get("last_event", ""),
            birth.decode(),
        )

    def request_in(self, claim: Claim) -> RunRequest:
        return RunRequest.decode(self.store.open(claim.sealed_request))

    async def renew(self) -> None:
        """On any thread. It also finds out whether the run is cancelled or lost."""
        had_run = self._has_run  # or this renewal may overtake the request that gives it one
        call = calls.RenewRun(**self._fields(), lease_ms=self._lease_ms)
        outcome = await self.store.send(call, self._deadline(is_urgent=True))
        if outcome.status == "ok" and outcome.details[0]:
            self._loop.call_soon_threadsafe(self.note_cancel)
        elif outcome.status == "lost" and had_run:
            self._loop.call_soon_threadsafe(self._note_loss)

    async def add_frames(
        self, written: int, frames: Sequence[calls.NewFrame], invocation_id: str | None
    ) -> None:
        call = calls.AddFrames(
            **self._fields(), written=written, frames=frames, invocation_id=invocation_id
        )
        outcome = _unless_lost(await self.store.send(call))
        if outcome.status == "behind":
            raise FramesLostError
        if outcome.details[0]:
            self.note_cancel()

    async def end(self, ending: Ending, invocation_id: str | None) -> None:
        self._has_run = False  # a renewal may now find the run ended, by us
        call = calls.EndRun(
            **self._fields(),
            status=ending.status,
            error=self.store.seal_error(ending.error),
            error_types=ending.error_types,
            invocation_id=invocation_id,
        )
        _unless_lost(await self.store.send(call))

    async def hand_over(self) -> None:
        await self.store.send(calls.HandOverRun(**self._fields()))

    def note_cancel(self) -> None:
        if not self.cancelled.done():
            self.cancelled.set_result(None)

    def _note_loss(self) -> None:
        if self._has_run and not self.lost.done():
            self.lost.set_result(None)

    def _fields(self) -> dict[str, Any]:
        return {"run_keys": self.store.keys, "id": self.run_id, "token": self.token}


def _unless_lost(outcome: Outcome) -> Outcome:
    if outcome.status == "lost":
        raise RunLostError
    return outcome
