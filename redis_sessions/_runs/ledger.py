"""One session's runs in Redis: a typed method for each script."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.adk.events import Event

from .._backend import Backend
from .._codec.events import to_document, validate
from .._codec.values import clean_text, pack, unpack
from .._common.errors import (
    FramesGoneError,
    IdempotencyError,
    QueueFullError,
    RunNotFoundError,
    SessionBusyError,
    not_found,
)
from .._common.options import milliseconds
from .._state.records import storable
from .._store import attachments
from .._store.calls import Key
from .._store.keys import Owner
from .._store.types import Outcome
from . import calls
from .model import MAX_QUEUED, FrameKind, OnBusy, Run, Settings, Status
from .request import EncodedRequest, RunRequest

_ORPHANS_PER_LOOK = 100
_PATIENCE_MS = 3000
_LONGEST_ERROR = 2000
NEVER_BEGAN = "Its replica stopped before it began, and it could not move to another"


class RunLostError(Exception):
    """The run has ended, is gone, or has another keeper."""


class FramesLostError(RunLostError):
    """Redis has fewer of the run's frames than it had confirmed."""


class Keeping(NamedTuple):
    """A run, and the token with which this process answers for it."""

    run_id: str
    token: str


class Claim(NamedTuple):
    """A run that has just got the turn, and what its earlier keepers left."""

    run: Run
    sealed_request: bytes
    seconds_running: float
    is_new: bool
    """No earlier keeper has had the turn for it."""
    can_move: bool
    is_cancelled: bool
    is_undisturbed: bool
    """No turn but this run's has been taken since it started."""
    events_before: int
    frames_written: int
    last_framed_event: str
    birth: str
    """Of its session."""


class StoredFrame(NamedTuple):
    """A frame, still sealed."""

    number: int
    token: str
    kind: FrameKind
    run_id: str
    body: bytes
    error: bytes


class FrameReading(NamedTuple):
    """What one read of a session's frames found."""

    run: Run | None
    before: int | None
    """The number of the frame before the first of these. None if the session has no runs."""
    frames: list[StoredFrame]
    is_cut_short: bool = False
    """More frames follow these."""


def digest(text: str) -> str:
    return hashlib.blake2b(clean_text(text).encode(), digest_size=16).hexdigest()


async def sessions_with_orphans(backend: Backend, app: str) -> list[Owner]:
    found = []
    for number in backend.keys.partitions:
        partition = backend.keys.partition(app, number)
        schedule = Key(partition.key(attachments.RUN_SCHEDULE))
        call = calls.FindOrphans(schedule=schedule, limit=_ORPHANS_PER_LOOK)
        found += (await backend.executor.run(call, partition)).details[0]
    return [backend.keys.session_named(app, member) for member in found]


class Ledger:
    """The record of one session's runs, and the stream of their frames."""

    def __init__(self, backend: Backend, owner: Owner, settings: Settings) -> None:
        self.owner = owner
        self.has_orphan = False
        """Whether the last reply told of a run whose keeper is gone."""
        self.channel = attachments.run_channel(backend.keys, owner)
        self._executor = backend.executor
        self._envelope = backend.envelope
        self._settings = settings
        self._lease_ms = milliseconds(settings.lease)
        self._where = calls.Where(
            runs=attachments.of_session(owner, attachments.RUNS),
            frames=attachments.of_session(owner, attachments.FRAMES),
            schedule=Key(owner.key(attachments.RUN_SCHEDULE)),
            attached=attachments.index_of(owner),
            member=owner.member,
            channel=self.channel,
        )

    async def accept(
        self,
        keeping: Keeping,
        request: EncodedRequest,
        *,
        on_busy: OnBusy,
        idempotency_key: str | None,
        is_tied: bool,
    ) -> Run:
        """Gives an earlier run, with another id, if that has the same key."""
        call = calls.AcceptRun(
            **self._as(keeping),
            lease_ms=self._lease_ms,
            run_ttl_ms=milliseconds(self._settings.run_ttl),
            stream_ttl_ms=milliseconds(self._settings.stream_ttl),
            request=self._seal(request.packed),
            key="" if idempotency_key is None else digest(idempotency_key),
            body="" if idempotency_key is None else digest(idempotency_key + request.digest),
            on_busy=on_busy,
            max_queued=MAX_QUEUED,
            can_move=request.is_whole,
            can_start_elsewhere=request.is_whole and not is_tied,
        )
        outcome = await self._executor.run(call, self.owner)
        self.has_orphan = bool(outcome.details and outcome.details[-1])
        match outcome.status:
            case "missing":
                raise not_found(self.owner.session)
            case "other_body":
                raise IdempotencyError("This idempotency key was already used for another request")
            case "busy":
                raise SessionBusyError(f"Another turn is under way on {self.owner}")
            case "full":
                raise QueueFullError(f"{MAX_QUEUED} runs are already waiting on {self.owner}")
        return self._run(*outcome.details[0])

    async def claim(self, keeping: Keeping) -> Claim | str:
        """If it must wait: "behind_run" or "behind_turn"."""
        patience_ms = min(self._lease_ms, _PATIENCE_MS)
        call = calls.ClaimRun(**self._as(keeping), lease_ms=self._lease_ms, patience_ms=patience_ms)
        outcome = _unless_lost(await self._executor.run(call, self.owner))
        if outcome.status != "ok":
            self.has_orphan = bool(outcome.details and outcome.details[0])
            return outcome.status
        (text, error), request, now, birth = outcome.details
        record = json.loads(text)
        return Claim(
            self._run(text, error),
            request,
            (now - record["started"]) / 1000,
            record["first_holder"] == keeping.token,
            record["can_move"],
            record.get("is_cancelled", False),
            record["is_undisturbed"],
            int(record["events_before"]),
            int(record["written"]),
            record.get("last_event", ""),
            birth.decode(),
        )

    async def renew(self, keeping: Keeping) -> bool:
        """Returns whether the run is to be cancelled."""
        call = calls.RenewRun(**self._as(keeping), lease_ms=self._lease_ms)
        deadline = self._executor.deadline(first_silence=self._settings.lease / 6, is_urgent=True)
        return bool(_unless_lost(await self._executor.run(call, self.owner, deadline)).details[0])

    async def add_frames(
        self,
        keeping: Keeping,
        written: int,
        frames: Sequence[calls.NewFrame],
        invocation_id: str | None,
    ) -> bool:
        """Returns whether the run is to be cancelled."""
        call = calls.AddFrames(
            **self._as(keeping), written=written, frames=frames, invocation_id=invocation_id
        )
        outcome = _unless_lost(await self._executor.run(call, self.owner))
        if outcome.status == "behind":
            raise FramesLostError
        return bool(outcome.details[0])

    async def end(
        self, keeping: Keeping, status: Status, error: str | None, invocation_id: str | None
    ) -> None:
        sealed = self._seal_error(error) if error else b""
        call = calls.EndRun(
            **self._as(keeping), status=status, error=sealed, invocation_id=invocation_id
        )
        _unless_lost(await self._executor.run(call, self.owner))

    async def hand_over(self, keeping: Keeping) -> None:
        await self._executor.run(calls.HandOverRun(**self._as(keeping)), self.owner)

    async def adopt(self, token: str, alive: Sequence[str] = ()) -> Run | None:
        """The run that is now kept with `token`, or one that was ended as it cannot move."""
        error = self._seal_error(NEVER_BEGAN)
        call = calls.AdoptRun(
            where=self._where,
            token=token,
            lease_ms=self._lease_ms,
            error_if_ended=error,
            alive=alive,
        )
        outcome = await self._executor.run(call, self.owner)
        return self._run(*outcome.details[0]) if outcome.status == "ok" else None

    async def cancel(self, run_id: str, *, withdraws: bool = False) -> Run:
        call = calls.CancelRun(where=self._where, id=run_id, withdraws=withdraws)
        outcome = await self._executor.run(call, self.owner)
        if outcome.status == "missing":
            raise self._no_run(run_id)
        self.has_orphan = bool(outcome.details[1])
        return self._run(*outcome.details[0])

    async def get(self, run_id: str) -> Run | None:
        outcome = await self._executor.run(calls.ReadRuns(where=self._where, id=run_id), self.owner)
        return next((run for _, run in self._numbered(outcome)), None)

    async def newest(self, limit: int, before: int | None) -> list[tuple[int, Run]]:
        """Each with its number."""
        call = calls.ReadRuns(where=self._where, before=before, limit=limit)
        outcome = await self._executor.run(call, self.owner)
        if outcome.status == "missing":
            raise not_found(self.owner.session)
        return self._numbered(outcome)

    async def read_frames(self, run_id: str | None, after: int | None, token: str) -> FrameReading:
        call = calls.ReadFrames(where=self._where, id=run_id, after=after, after_token=token)
        outcome = await self._executor.run(call, self.owner)
        match outcome.status:
            case "missing" | "no_run":
                raise not_found(self.owner.session) if run_id is None else self._no_run(run_id)
            case "no_runs":
                return FrameReading(None, None, [])
            case "gone":
                raise frames_gone()
        run, before, entries, left, has_orphan = outcome.details
        self.has_orphan = bool(has_orphan)
        frames = []
        for entry_id, (_, kind, _, of_run, _, _, _, body, _, error) in entries:
            number, token = entry_id.decode().split("-")
            frames.append(
                StoredFrame(int(number), token, kind.decode(), of_run.decode(), body, error)
            )
        return FrameReading(self._run(*run) if run else None, before, frames, left > 0)

    def frame_of(self, event: Event) -> calls.NewFrame:
        document = to_document(event, storable(event.actions.state_delta))
        stored_event = "" if event.partial else digest(str(event.id))
        return calls.NewFrame("event", self._seal(pack(document)), stored_event)

    def event_in(self, frame: StoredFrame) -> Event:
        return validate(unpack(self._open(frame.body)))

    def run_in(self, frame: StoredFrame) -> Run:
        return self._run(frame.body, frame.error)

    def request_in(self, claim: Claim) -> RunRequest:
        return RunRequest.decode(self._open(claim.sealed_request))

    def _as(self, keeping: Keeping) -> dict[str, Any]:
        return {"where": self._where, "id": keeping.run_id, "token": keeping.token}

    def _numbered(self, outcome: Outcome) -> list[tuple[int, Run]]:
        found, has_orphan = outcome.details or ([], 0)
        self.has_orphan = bool(has_orphan)
        return [(int(json.loads(text)["number"]), self._run(text, error)) for text, error in found]

    def _run(self, text: bytes, error: bytes) -> Run:
        record = json.loads(text)
        started, ended = (record[n] / 1000 if n in record else None for n in ("started", "ended"))
        return Run(
            id=record["id"],
            status=record["status"],
            attempt=int(record["attempt"]),
            invocation_id=record.get("invocation_id"),
            created_at=record["accepted"] / 1000,
            started_at=started,
            ended_at=ended,
            error=unpack(self._open(error)) if error else None,
        )

    def _no_run(self, run_id: str) -> RunNotFoundError:
        return RunNotFoundError(f"There is no run {run_id!r} on {self.owner}")

    def _seal_error(self, error: str) -> bytes:
        return self._seal(pack(clean_text(error[:_LONGEST_ERROR])))

    def _seal(self, packed: bytes) -> bytes:
        return self._envelope.seal(packed, ("run", *self.owner.ids))

    def _open(self, sealed: bytes) -> bytes:
        return self._envelope.open(sealed, ("run", *self.owner.ids))


def frames_gone() -> FramesGoneError:
    return FramesGoneError(
        "These frames are no longer kept. The run's whole events are in the session: reload it."
    )


def _unless_lost(outcome: Outcome) -> Outcome:
    if outcome.status == "lost":
        raise RunLostError
    return outcome
