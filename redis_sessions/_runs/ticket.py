"""A run's ticket: the writes that only the replica which answers for a run may make."""

import asyncio
import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from .._codec.values import digest
from .._common import log, telemetry
from .._common.errors import IdempotencyError, QueueFullError, SessionBusyError, not_found
from .._common.options import milliseconds
from .._store.calls import Key
from .._store.types import Outcome
from .._turns.ticket import Ticket
from . import calls
from .model import MAX_ATTEMPTS, MAX_QUEUED, Ending, FrameKind, Moves, OnBusy, Run, Settings
from .recent import RecentFrames
from .request import EncodedRequest, RunRequest
from .store import RunStore, SealedFrame
from .task_store import TaskRefusesError

NEVER_BEGAN = "Its replica stopped before it began, and it could not move to another"
ROLLED_BACK = (
    "Redis restarted or failed over, and may have lost what this run did. Its tools may have run"
)


class RunLostError(Exception):
    """The run has ended, is gone, or has another ticket."""


class FramesLostError(RunLostError):
    """Redis has fewer of the run's frames than it had confirmed."""


class Claim(NamedTuple):
    """A run that has just got the turn, and what its earlier attempts left."""

    run: Run
    sealed_request: bytes
    sealed_checkpoint: bytes
    keeps_checkpoints: bool
    """False for a run of format 1, where the lack of one says nothing."""
    seconds_running: float
    number: int
    """Among the run's claims, from 1."""
    can_move: bool
    may_be_rolled_back: bool
    is_undisturbed: bool
    """No turn but this run's has been taken since it started."""
    events_before: int
    earlier_open_since: int | None
    """The events behind so many may have a call that an earlier run could not close."""
    frames_written: int
    last_framed_event: str
    birth: str
    """Of its session."""
    recent: RecentFrames

    @property
    def is_new(self) -> bool:
        return self.number == 1


class RunTicket(Ticket):
    """It gets its run from `accept` or `adopt`, and keeps it until `end` or `hand_over`."""

    def __init__(self, store: RunStore, settings: Settings) -> None:
        super().__init__(store.backend, store.owner, settings.lease, settings.run_timeout)
        self.store = store
        self.run_id = str(uuid.uuid4())
        self.has_asked = asyncio.Event()
        """Set once it has asked for the turn, whatever came of that."""
        self.is_waiting = False
        self.claim: Claim | None = None
        """None until it has the turn."""
        self._loop = asyncio.get_running_loop()
        self.cancelled: asyncio.Future[None] = self._loop.create_future()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self.confirmed: calls.Confirmed | None = None
        self.settings = settings
        self._lease_ms = milliseconds(settings.lease)
        self._has_run = False

    @property
    def label(self) -> log.RunLabel:
        return log.RunLabel(self.run_id, *self.owner.ids)

    async def accept(
        self,
        request: EncodedRequest,
        *,
        on_busy: OnBusy,
        key: str | None,
        moves: Moves,
        no_room: QueueFullError | None = None,
        task: calls.TaskMessage | None = None,
    ) -> Run:
        """Gives an earlier run, with another id, if that has the same idempotency key.

        If the replica has `no_room`, it gives only such a run, or raises that.
        """
        sealed = self.store.seal(request.packed)
        call = calls.AcceptRun(
            **self._fields(),
            lease_ms=self._lease_ms,
            run_ttl_ms=milliseconds(self.settings.run_ttl),
            stream_ttl_ms=milliseconds(self.settings.stream_ttl),
            request=sealed,
            key="" if key is None else digest(key),
            body="" if key is None else digest(key + request.digest),
            on_busy=on_busy,
            max_queued=-1 if no_room else MAX_QUEUED,
            can_move=moves != "never",
            can_start_elsewhere=moves == "always",
            is_answer=bool(request.answers),
            task=task,
            page_ids=[*map(digest, request.page_ids)],
            replica=log.replica_name(),
        )
        outcome = await self.store.send(call)
        self.store.has_orphan = bool(outcome.details and outcome.details[-1])
        match outcome.status:
            case "missing":
                raise not_found(self.owner.session)
            case "other_body":
                raise IdempotencyError("This idempotency key was already used for another request")
            case "task_refuses":
                raise TaskRefusesError
            case "busy":
                raise SessionBusyError(f"Another turn is under way on {self.owner}")
            case "full" if no_room:
                raise no_room
            case "full":
                raise QueueFullError(f"{MAX_QUEUED} runs are already waiting on {self.owner}")
        self._has_run = outcome.status == "ok"
        if self._has_run and outcome.details[1]:
            self.has_asked.set()
            return self.claim_in(outcome.details[0], outcome.details[1], sealed).run
        return self.store.run_from(*outcome.details[0])

    async def adopt(self, own_tokens: Sequence[str] = (), outage_ms: int = 0) -> Run | None:
        """The session's first orphan. If that cannot move, it has been ended instead."""
        call = calls.AdoptRun(
            run_keys=self.store.keys,
            token=self.token,
            replica=log.replica_name(),
            lease_ms=self._lease_ms,
            outage_ms=outage_ms,
            error_if_tied=self.store.seal_ending(NEVER_BEGAN),
            error_if_rolled_back=self.store.seal_ending(ROLLED_BACK),
            own_tokens=own_tokens,
        )
        outcome = await self.store.send(call)
        if outcome.status != "ok":
            return None
        run = self.store.run_from(*outcome.details[0])
        self.run_id, self._has_run = run.id, run.ended_at is None
        last_replica, was_handed_over = outcome.details[1:] or (b"", 0)
        telemetry.count_takeover(self.owner.app, "handover" if was_handed_over else "lease")
        if self._has_run:
            last = f"replica {last_replica.decode()}" if last_replica else "its last replica"
            cause = f"{last} handed it over" if was_handed_over else f"the lease of {last} ran out"
            log.of_run("takeover", self.label, f"is taken over: {cause}")
        else:
            log.of_run("interrupted", self.label, f"was interrupted: {run.error}")
        return run

    async def ask(self, outage_ms: int = 0) -> Outcome:
        try:
            call = calls.ClaimRun(
                **self._fields(),
                lease_ms=self._lease_ms,
                outage_ms=outage_ms,
                max_attempts=MAX_ATTEMPTS,
            )
            outcome = _unless_lost(await self.store.send(call))
            self.is_waiting = outcome.status == "waiting"
            return outcome
        finally:
            self.has_asked.set()

    def claim_in(
        self, run: Sequence[bytes], claim: Sequence[Any], request: bytes, checkpoint: bytes = b""
    ) -> Claim:
        """From the details of the reply that gave it the turn."""
        (text, ending), (now, birth, last_frame) = run, claim
        record = json.loads(text)
        if record.get("is_cancelled"):
            self.note_cancel()
        self.confirmed = calls.Confirmed(0, int(record["events_before"]))
        is_new = "claims" not in record
        recent = RecentFrames(self.run_id, self.token, last_frame - is_new)
        if is_new:
            recent.add(self.own_frame(last_frame, "start", text))
        self.claim = Claim(
            run=self.store.run_from(text, ending),
            sealed_request=request,
            sealed_checkpoint=checkpoint,
            keeps_checkpoints="is_answer" in record,  # which every record of format 2 has
            seconds_running=(now - record["started"]) / 1000,
            number=int(record.get("claims", 1)),
            can_move=record["can_move"],
            may_be_rolled_back=record.get("may_be_rolled_back", False),
            is_undisturbed=record["is_undisturbed"],
            events_before=int(record["events_before"]),
            earlier_open_since=record.get("earlier_open_since"),
            frames_written=int(record["written"]),
            last_framed_event=record.get("last_event", ""),
            birth=birth.decode(),
            recent=recent,
        )
        return self.claim

    def own_frame(self, number: int, kind: FrameKind, *body_and_ending: bytes) -> SealedFrame:
        return SealedFrame(self.store, number, self.token, kind, self.run_id, *body_and_ending)

    def let_followers_go(self) -> None:
        """Those in this process then read Redis, and so learn what has become of it and the run."""
        if self.claim:
            self.claim.recent.close()

    def note_confirmed(self, **counts: int) -> None:
        self.confirmed = self.confirmed and self.confirmed._replace(**counts)

    def request_in(self, claim: Claim) -> RunRequest:
        return RunRequest.decode(self.store.open(claim.sealed_request))

    async def renew(self) -> bool:
        """False if the run is lost."""
        return (await self.renew_all([self]))[0]

    @classmethod
    async def renew_all(cls, tickets: Sequence[Self], replication_id: str = "") -> list[bool]:
        """It also finds out which runs are cancelled. False for one that is lost."""
        had_run = [each._has_run for each in tickets]  # or this may overtake what gives it one
        call = calls.RenewRuns(
            tickets=[each.keys() for each in tickets],
            lease_ms=tickets[0]._lease_ms,
            replication_id=replication_id,
        )
        (replies,), new_id = (await tickets[0]._send_renewal(call)).details, b""
        for ticket, had_one, (status, *details) in zip(tickets, had_run, replies, strict=True):
            if status == b"ok":
                new_id = new_id or details[1]
                if details[0]:
                    ticket._loop.call_soon_threadsafe(ticket.note_cancel)
            elif had_one and ticket._has_run:
                ticket._loop.call_soon_threadsafe(ticket._note_loss)
        if new_id and not replication_id:
            return await cls.renew_all(tickets, new_id.decode())
        return [status == b"ok" for status, *_ in replies]

    async def add_frames(
        self, written: int, frames: Sequence[calls.NewFrame], invocation_id: str | None
    ) -> None:
        batch = calls.FrameBatch(self.keys(), written, frames, invocation_id)
        (status,) = await self.add_frames_of([self], [batch])
        if status != b"ok":
            raise FramesLostError if status == b"behind" else RunLostError

    @staticmethod
    async def add_frames_of(
        tickets: Sequence["RunTicket"], batches: Sequence[calls.FrameBatch]
    ) -> list[bytes]:
        """They are of one partition. Returns the status of each."""
        executor, partition = tickets[0]._backend.executor, tickets[0].partition
        (replies,) = (await executor.run(calls.AddFrames(batches=batches), partition)).details
        for ticket, (_, *is_cancelled) in zip(tickets, replies, strict=True):
            if any(is_cancelled):
                ticket.note_cancel()
        return [status for status, *_ in replies]

    async def end(
        self,
        ending: Ending,
        invocation_id: str | None,
        *,
        has_closed_calls: bool,
        task_result: calls.TaskResult | None = None,
    ) -> None:
        self._has_run = False  # a renewal may now find the run ended, by us
        recent = self.claim and self.claim.recent
        call = calls.EndRun(
            **self._holder_fields(),
            has_closed_calls=has_closed_calls,
            last_frame=recent.last if recent else 0,
            status=ending.status,
            ending=self.store.seal_ending(ending.error, ending.waiting_for),
            waits=[digest(call.id or "") for call in ending.waiting_for],
            error_types=ending.error_types,
            invocation_id=invocation_id,
            task_result=task_result,
        )
        (run,) = _unless_lost(await self.store.send(call)).details
        if recent and run and json.loads(run[0])["last"] == recent.last + 1:
            recent.add(self.own_frame(recent.last + 1, "end", *run))

    async def hand_over(self) -> bool:
        """False if the run was no longer this ticket's."""
        return (await self.store.send(calls.HandOverRun(**self._holder_fields()))).status == "ok"

    def note_cancel(self) -> None:
        if not self.cancelled.done():
            self.cancelled.set_result(None)

    def _note_loss(self) -> None:
        if self._has_run and not self.lost.done():
            self.lost.set_result(None)

    def keys(self) -> calls.TicketKeys:
        keys = self.owner.keys
        return calls.TicketKeys(
            Key(keys.head), Key(keys.turn), Key(keys.turn_queue), **self._holder_fields()
        )

    def _fields(self) -> dict[str, Any]:
        return {"run_keys": self.store.keys, "id": self.run_id, "token": self.token}

    def _holder_fields(self) -> dict[str, Any]:
        return {**self._fields(), "confirmed": self.confirmed}


def _unless_lost(outcome: Outcome) -> Outcome:
    if outcome.status == "lost":
        raise RunLostError
    return outcome
