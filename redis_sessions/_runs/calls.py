"""The calls of the scripts in lua/runs/ and lua/tasks/."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._store.calls import Key, ScriptCall
from .._turns.run_keys import RunKeys


class NewFrame(NamedTuple):
    """A frame, or a checkpoint, as the script takes it."""

    kind: Literal["event", "restart", "checkpoint"]
    body: bytes
    stored_event: str
    """The digest of the event's id, if the session holds the event too."""

    @property
    def is_partial(self) -> bool:
        return self.kind == "event" and not self.stored_event


class Confirmed(NamedTuple):
    """What Redis has confirmed to the ticket that has the turn, and must still have."""

    frames: int
    events: int


class TaskMessage(NamedTuple):
    """It makes a run the next turn of an A2A task."""

    task_id: str
    id: str | None
    answers: Sequence[str]
    """The digests of the ids of the calls that it answers."""


class TaskResult(NamedTuple):
    """How an agent has left its task."""

    outcome: str
    waits: Sequence[str]


class _RunsCall(ScriptCall):
    run_keys: RunKeys


class _TicketCall(_RunsCall):
    id: str
    token: str


class _HolderCall(_TicketCall):
    confirmed: Confirmed | None


class AcceptRun(_TicketCall):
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
    is_answer: bool
    task: TaskMessage | None
    page_ids: Sequence[str]
    """The digests of a page's ids for the text in its message."""
    replica: str


class ClaimRun(_TicketCall):
    LUA = "runs/claim_run.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    lease_ms: int
    outage_ms: int
    max_attempts: int


class TicketKeys(NamedTuple):
    """One of the tickets that a call on a partition acts for."""

    head: Key
    turn: Key
    turn_queue: Key
    run_keys: RunKeys
    id: str
    token: str
    confirmed: Confirmed | None


class RenewRuns(ScriptCall):
    LUA = "runs/renew_runs.lua"
    SKIPS = ("layout", "rights", "types")
    APPLIED = ()  # a lost renewal only shortens the lease
    tickets: Sequence[TicketKeys]
    lease_ms: int
    replication_id: str
    """One that the last reply gave, or ""."""


class HandOverRun(_HolderCall):
    LUA = "runs/hand_over_run.lua"
    SKIPS = ("layout", "rights", "types")


class FrameBatch(NamedTuple):
    """One run's next frames."""

    ticket: TicketKeys
    written: int
    """How many frames had been added to the run before these."""
    frames: Sequence[NewFrame]
    invocation_id: str | None


class AddFrames(ScriptCall):
    LUA = "runs/add_frames.lua"
    SKIPS = ("types",)
    batches: Sequence[FrameBatch]

    def waits_for_replicas(self) -> bool:
        return not all(frame.is_partial for batch in self.batches for frame in batch.frames)


class EndRun(_HolderCall):
    LUA = "runs/end_run.lua"
    SKIPS = ("types",)
    status: str
    ending: bytes
    error_types: Sequence[str]
    waits: Sequence[str]
    """The digests of the ids of its calls that wait for an answer."""
    has_closed_calls: bool
    last_frame: int
    """The number of the last one that followers in this process have been given."""
    invocation_id: str | None
    task_result: TaskResult | None


class AdoptRun(_RunsCall):
    LUA = "runs/adopt_run.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    token: str
    replica: str
    lease_ms: int
    outage_ms: int
    error_if_tied: bytes
    error_if_rolled_back: bytes
    own_tokens: Sequence[str]
    """Those of the runs that the caller has, whose leases may have lapsed in an outage."""


class CancelRun(_RunsCall):
    LUA = "runs/cancel_run.lua"
    SKIPS = ("types",)
    id: str
    withdraws: bool
    """Only if it has not begun."""


class ReadRuns(_RunsCall):
    LUA = "runs/read_runs.lua"
    id: str | None = None
    key: str | None = None
    """The digest of an idempotency key."""
    only_unfinished: bool = False
    before: int | None = None
    limit: int = 1


class IndexRange(NamedTuple):
    least: bytes
    below: bytes


class PageRunIndex(ScriptCall):
    LUA = "runs/page_run_index.lua"
    ranges: Sequence[IndexRange]
    limit: int


class ScanUnlisted(ScriptCall):
    LUA = "runs/scan_unlisted.lua"
    schedule: Key
    cursor: bytes


class ListedRun(NamedTuple):
    head: Key
    waiting: Key
    run_keys: RunKeys
    id: bytes
    entry: bytes


class ReadListedRuns(ScriptCall):
    LUA = "runs/read_listed_runs.lua"
    IS_PART_OF_A_READ = True
    SKIPS = ("rights", "types")
    APPLIED = ()  # an entry that comes back is only unlisted again
    runs: Sequence[ListedRun]


class ReadFrames(_RunsCall):
    LUA = "runs/read_frames.lua"
    id: str | None
    after: int | None
    """A frame's number. 0 is before all; None is before the run, or the run under way."""
    after_token: str
    after_run: str


class FindOrphans(ScriptCall):
    LUA = "runs/find_orphans.lua"
    SKIPS = ("layout",)  # an adoption checks it
    schedule: Key
    limit: int


class ReadTask(ScriptCall):
    LUA = "tasks/read_task.lua"
    key: Key
    id: str


class ScanTasks(ScriptCall):
    LUA = "tasks/scan_tasks.lua"
    hashes: Sequence[Key]
    cursor: bytes


class CancelTask(ScriptCall):
    LUA = "tasks/cancel_task.lua"
    SKIPS = ("types",)
    id: str
