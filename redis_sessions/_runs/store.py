"""One session's runs in Redis: what any replica may read or ask of them, and their stored form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.adk.events import Event
from google.genai.types import FunctionCall

from .._backend import Backend
from .._codec.cursors import to_cursor
from .._codec.events import to_document, validate
from .._codec.values import clean_text, digest, pack, plain, unpack
from .._common.deadline import Deadline
from .._common.errors import frames_gone, no_run, not_found
from .._state.records import storable
from .._state.secrets import without_secret_state
from .._store.bindings import run_binding
from .._store.calls import ScriptCall
from .._store.keys import Owner
from .._store.types import Outcome
from .._turns import run_keys
from .._turns.ticket import cue_channel
from . import calls, chunks
from .model import MAX_QUEUED, Frame, FrameKind, Run

_LONGEST_ERROR = 2000
_LARGEST_ARGUMENTS = 32 * 1024
_RECENT = 2 * MAX_QUEUED


@dataclass(slots=True)
class SealedFrame:
    """A frame as it is stored. The followers in one process may share it."""

    store: "RunStore"
    number: int
    token: str
    kind: FrameKind
    run_id: str
    body: bytes = b""
    ending: bytes = b""
    rendered: list[str] | None = field(default=None, kw_only=True)
    """Its event as the server sends it, once someone has worked that out."""

    @property
    def cursor(self) -> str:
        return to_cursor(self.store.subject, (self.number, self.token, self.run_id))

    def event(self) -> Event:
        """A new copy."""
        found = self.chunk_or_event()
        return validate(json.loads(found)) if isinstance(found, str) else found

    def chunk_or_event(self) -> str | Event:
        """A chunk of text stays JSON."""
        body = self.store.open(self.body)
        return body.decode() if chunks.is_json(body) else validate(unpack(body))

    def run(self) -> Run:
        """Of a start or an end."""
        return self.store.run_from(self.body, self.ending)

    def opened(self) -> Frame:
        if self.kind == "event":
            return Frame(kind="event", cursor=self.cursor, event=self.event())
        run = None if self.kind == "restart" else self.run()
        return Frame(kind=self.kind, cursor=self.cursor, run=run)


class FrameReading(NamedTuple):
    """What one read of a session's frames found."""

    record: Sequence[bytes]
    """The run's, with its sealed ending. Empty for a follower of a session."""
    before: int | None
    """The number of the frame before the first of these. None if the session has no runs."""
    frames: list[SealedFrame]
    is_cut_short: bool = False
    """More frames follow these."""


class RunStore:
    """The records of one session's runs, and the stream of their frames."""

    def __init__(self, backend: Backend, owner: Owner) -> None:
        self.backend, self.owner = backend, owner
        self.keys = run_keys.of(owner)
        self.channel = cue_channel(backend, owner)
        self.subject = "frames", *owner.ids
        """Of its frames' cursors."""
        self.has_orphan = False
        """Whether the last reply told of a run that has lost its replica."""

    async def send(self, call: ScriptCall, deadline: Deadline | None = None) -> Outcome:
        return await self.backend.executor.run(call, self.owner, deadline)

    async def cancel(self, run_id: str, *, withdraws: bool = False) -> Run:
        call = calls.CancelRun(run_keys=self.keys, id=run_id, withdraws=withdraws)
        outcome = await self.send(call)
        if outcome.status == "missing":
            raise no_run(run_id, self.owner)
        self.has_orphan = bool(outcome.details[1])
        return self.run_from(*outcome.details[0])

    async def get(self, run_id: str) -> Run | None:
        return await self._one(calls.ReadRuns(run_keys=self.keys, id=run_id))

    async def with_key(self, key: str) -> Run | None:
        return await self._one(calls.ReadRuns(run_keys=self.keys, key=digest(key)))

    async def _one(self, call: calls.ReadRuns) -> Run | None:
        found = self._records(await self.send(call))
        return self.run_from(*found[0]) if found else None

    async def newest(self, limit: int, before: int | None) -> list[tuple[int, Run]]:
        """Each with its number."""
        outcome = await self.send(calls.ReadRuns(run_keys=self.keys, before=before, limit=limit))
        if outcome.status == "missing":
            raise not_found(self.owner.session)
        return [
            (int(json.loads(record)["number"]), self.run_from(record, ending))
            for record, ending in self._records(outcome)
        ]

    async def unfinished(self) -> list[Run]:
        """Newest first. They have no ending, so reading them needs no encryption key."""
        outcome = await self.send(calls.ReadRuns(run_keys=self.keys, only_unfinished=True))
        if outcome.status == "missing":
            raise not_found(self.owner.session)
        return [self.run_from(*each) for each in self._records(outcome)]

    async def stopped_messages(self) -> dict[str, Run]:
        """By the digest of its id, each of a page's recent messages whose run was cancelled."""
        found = self._records(await self.send(calls.ReadRuns(run_keys=self.keys, limit=_RECENT)))
        cancelled = (each for each in found if json.loads(each[0])["status"] == "cancelled")
        return {
            id: self.run_from(record, ending)
            for record, ending in cancelled
            for id in json.loads(record).get("page_ids", ())
        }

    async def read_frames(
        self, run_id: str | None, after: int | None, token: str, of_run: str = ""
    ) -> FrameReading:
        """`after`, `token` and `of_run` are of the last frame that the caller has."""
        call = calls.ReadFrames(
            run_keys=self.keys, id=run_id, after=after, after_token=token, after_run=of_run
        )
        outcome = await self.send(call)
        match outcome.status:
            case "missing" | "no_run":
                session = self.owner
                raise not_found(session.session) if run_id is None else no_run(run_id, session)
            case "no_runs":
                return FrameReading((), None, [])
            case "gone":
                raise frames_gone()
        run, before, entries, left, has_orphan = outcome.details
        self.has_orphan = bool(has_orphan)
        frames = []
        for entry_id, (_, kind, _, its_run, _, _, _, body, _, ending) in entries:
            number, token = entry_id.decode().split("-")
            frames.append(
                SealedFrame(self, int(number), token, kind.decode(), its_run.decode(), body, ending)
            )
        return FrameReading(run, before, frames, left > 0)

    def frame_of(self, event: Event) -> calls.NewFrame:
        if chunk := chunks.json_of(event):
            return calls.NewFrame("event", self.seal(chunk), "")
        document = to_document(event, storable(event.actions.state_delta))
        stored_event = "" if event.partial else digest(str(event.id))
        return calls.NewFrame("event", self.seal(pack(document)), stored_event)

    def run_from(self, record: bytes, sealed_ending: bytes) -> Run:
        fields = json.loads(record)
        ending = unpack(self.open(sealed_ending)) if sealed_ending else None
        error, asked = ending if isinstance(ending, list) else (ending, [])
        waiting = [each for each in asked if digest(each["id"]) in fields.get("waits", ())]
        started, ended = (fields[n] / 1000 if n in fields else None for n in ("started", "ended"))
        return Run(
            id=fields["id"],
            status=fields["status"],
            attempt=int(fields["attempt"]),
            invocation_id=fields.get("invocation_id"),
            created_at=fields["accepted"] / 1000,
            started_at=started,
            ended_at=ended,
            error=error,
            task_id=fields.get("task"),
            user_id=self.owner.user or "",
            session_id=self.owner.session or "",
            replica=fields.get("replica"),
            waiting_for=[FunctionCall(**each) for each in waiting],
        )

    def seal_ending(self, error: str | None, waiting_for: Sequence[FunctionCall] = ()) -> bytes:
        error = clean_text(error[:_LONGEST_ERROR]) if error else None
        if waiting_for:
            return self.seal(pack([error, [*map(_for_listing, waiting_for)]]))
        return self.seal(pack(error)) if error else b""

    def seal(self, packed: bytes) -> bytes:
        return self.backend.envelope.seal(packed, run_binding(self.owner))

    def open(self, sealed: bytes) -> bytes:
        return self.backend.envelope.open(sealed, run_binding(self.owner))

    def _records(self, reading: Outcome) -> list[tuple[bytes, bytes]]:
        found, has_orphan = reading.details or ([], 0)
        self.has_orphan = bool(has_orphan)
        return list(found)


def _for_listing(call: FunctionCall) -> dict[str, Any]:
    """The session has the whole call."""
    args = without_secret_state(plain(call.args))
    fits = len(pack(args)) <= _LARGEST_ARGUMENTS
    return dict(plain({"id": call.id or "", "name": call.name}), args=args if fits else None)
