"""The calls of the scripts in lua/runs/."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._store.calls import Key, ScriptCall


class Where(NamedTuple):
    """The keys and the channel of one session's runs."""

    runs: Key
    frames: Key
    schedule: Key
    """The partition's sessions that have unfinished runs, by when the first keeper lapses."""
    attached: Key
    member: str
    channel: bytes


class NewFrame(NamedTuple):
    """A frame as the script takes it."""

    kind: str
    body: bytes
    stored_event: str
    """The digest of the event's id, if the session holds the event too."""

    @property
    def is_partial(self) -> bool:
        return self.kind == "event" and not self.stored_event


@dataclass(kw_only=True, slots=True)
class _KeepersCall(ScriptCall):
    where: Where
    id: str
    token: str


@dataclass(kw_only=True, slots=True)
class AcceptRun(_KeepersCall):
    LUA = "runs/accept_run.lua"
    SKIPS = ("receipt", "types")
    APPLIED = (b"ok", b"repeated")
    lease_ms: int
    run_ttl_ms: int
    stream_ttl_ms: int
    request: bytes
    key: str
    """The digest of the idempotency key, or ""."""
    body: str
    """The digest of the key and the request together, so that no guess can be checked by it."""
    on_busy: str
    max_queued: int
    can_move: bool
    can_start_elsewhere: bool


@dataclass(kw_only=True, slots=True)
class ClaimRun(_KeepersCall):
    LUA = "runs/claim_run.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    lease_ms: int
    patience_ms: int


@dataclass(kw_only=True, slots=True)
class RenewRun(_KeepersCall):
    LUA = "runs/renew_run.lua"
    SKIPS = ("layout", "rights", "types")
    APPLIED = ()  # a lost renewal only shortens the lease
    lease_ms: int


@dataclass(kw_only=True, slots=True)
class HandOverRun(_KeepersCall):
    LUA = "runs/hand_over_run.lua"
    SKIPS = ("layout", "rights", "types")


@dataclass(kw_only=True, slots=True)
class AddFrames(_KeepersCall):
    LUA = "runs/add_frames.lua"
    SKIPS = ("types",)
    written: int
    """How many frames the run's keepers had added before these."""
    frames: Sequence[NewFrame]
    invocation_id: str | None

    def waits_for_replicas(self) -> bool:
        return not all(frame.is_partial for frame in self.frames)


@dataclass(kw_only=True, slots=True)
class EndRun(_KeepersCall):
    LUA = "runs/end_run.lua"
    SKIPS = ("types",)
    status: str
    error: bytes
    invocation_id: str | None


@dataclass(kw_only=True, slots=True)
class AdoptRun(ScriptCall):
    LUA = "runs/adopt_run.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    where: Where
    token: str
    lease_ms: int
    error_if_ended: bytes
    alive: Sequence[str]
    """The tokens of the caller's own keepers, whose leases may have lapsed in an outage."""


@dataclass(kw_only=True, slots=True)
class CancelRun(ScriptCall):
    LUA = "runs/cancel_run.lua"
    SKIPS = ("types",)
    where: Where
    id: str
    withdraws: bool
    """Only if it has not begun, and then its idempotency key is free again."""


@dataclass(kw_only=True, slots=True)
class ReadRuns(ScriptCall):
    LUA = "runs/read_runs.lua"
    where: Where
    id: str | None = None
    before: int | None = None
    limit: int = 1


@dataclass(kw_only=True, slots=True)
class ReadFrames(ScriptCall):
    LUA = "runs/read_frames.lua"
    where: Where
    id: str | None
    after: int | None
    """A frame's number. 0 is before all; None is before the run, or the run under way."""
    after_token: str


@dataclass(kw_only=True, slots=True)
class FindOrphans(ScriptCall):
    LUA = "runs/find_orphans.lua"
    schedule: Key
    limit: int
