"""A ticket: a place in a session's one queue, with a lease. The first in the queue has the turn."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Literal, NamedTuple, Self

from .._backend import Backend
from .._common import tasks
from .._common.deadline import Deadline
from .._common.errors import (
    StoreUnavailableError,
    TurnLostError,
    TurnTimeoutError,
    turn_lost,
    turn_timeout,
)
from .._common.options import milliseconds
from .._redis.pubsub import Listener
from .._store.calls import Key, ScriptCall
from .._store.executor import failing_as
from .._store.keys import Owner
from .._store.types import Outcome, new_write_id
from . import fence, renewal, run_keys
from .outages import OutageWatch
from .run_keys import RunKeys

logger = logging.getLogger("redis_sessions")

STATUS_CUE = b"status"
"""Published when a ticket ends, and when a run is accepted, cancelled or adopted."""

# Finds a cue that pub/sub lost, and a holder that has died.
_CHECK_SECONDS = 0.25
_CALL_CHECK_SECONDS = 1.0
# Several of a worker's scans. After that, no replica is likely to come for an orphan.
_ADOPTION_SECONDS = 3.0


Purpose = Literal["turn", "call", "update"]
"""A live call replaces the session's earlier one. An update of state does not wait for a call."""


class CallReplacedError(TurnLostError):
    """For the block of a live call, which it ends."""


class CallUnderWayError(Exception):
    """An update gets no turn, as a live call may keep that for an hour."""


class TakeTurn(ScriptCall):
    LUA = "turns/take_turn.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    token: str
    lease_ms: int
    outage_ms: int
    place: int | None
    leave_receipt: Key
    run_keys: RunKeys
    passes_orphans: bool
    purpose: Purpose
    has_asked: bool


class _Renewal(NamedTuple):
    turn: Key
    turn_queue: Key
    token: str


class RenewTurns(ScriptCall):
    LUA = "turns/renew_turns.lua"
    SKIPS = ("layout", "rights", "types")
    APPLIED = ()  # a lost renewal only shortens the lease
    tickets: Sequence[_Renewal]
    lease_ms: int


class LeaveTurn(ScriptCall):
    LUA = "turns/leave_turn.lua"
    SKIPS = ("layout", "rights", "types")
    token: str
    has_closed_calls: bool


def cue_channel(backend: Backend, session: Owner) -> bytes:
    return backend.keys.channel(session.keys.turn + b":runs")


class Ticket:
    """The waiting and the renewing that every ticket does. A subclass names the two scripts."""

    def __init__(
        self, backend: Backend, owner: Owner, lease: float, longest_stall: float = 3600
    ) -> None:
        """The lease is left to run out once the event loop has been stuck for `longest_stall`."""
        self.owner = owner
        self.partition = backend.keys.partition(owner.app, owner.partition)
        self.token = new_write_id()
        self._backend = backend
        self._lease = lease
        self._longest_stall = longest_stall
        self._outages = OutageWatch(lease)

    async def ask(self, outage_ms: int = 0) -> Outcome:
        """For the turn, once. The status is "waiting" while others are ahead."""
        raise NotImplementedError

    @classmethod
    async def renew_all(cls, tickets: Sequence[Self]) -> object:
        """On any thread. They have one backend, partition and lease."""
        raise NotImplementedError

    def start_renewing(self) -> None:
        """Call it before the ticket is sent, as the loop may block before the reply is read."""
        terms = self.renew_all, self._lease, self._longest_stall
        alike = self._backend, self.owner.app, self.owner.partition, terms
        self._group = renewal.Group.join(self, alike, functools.partial(renewal.Group, *terms))

    def stop_renewing(self) -> None:
        self._group.leave(self)

    async def take(self, wait: float = math.inf) -> Outcome:
        """Asks until it need wait no longer, and gives that reply."""
        deadline = time.monotonic() + wait

        async def ask() -> Outcome:
            with self._outages.asking():
                return await self.ask(self._outages.milliseconds_ago())

        outcome = await ask()
        if outcome.status == "waiting" and wait:
            async with self._cues() as next_cue:
                while outcome.status == "waiting" and (left := deadline - time.monotonic()) > 0:
                    await next_cue(min(left, _CHECK_SECONDS))
                    outcome = await ask()
        if outcome.status == "waiting":
            raise turn_timeout(self.owner, wait)
        return outcome

    @contextlib.asynccontextmanager
    async def _cues(self) -> AsyncIterator[Callable[[float], Awaitable[None]]]:
        """Gives a function that waits for the next status cue, or for so many seconds."""
        cued = asyncio.Event()

        def hear(_: bytes, cue: bytes = STATUS_CUE) -> None:
            if cue == STATUS_CUE:
                cued.set()

        async def next_cue(seconds: float) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await cued.wait()
            cued.clear()

        channel = cue_channel(self._backend, self.owner)
        async with self._backend.pubsub.listening(Listener(hear, hear), [channel]):
            yield next_cue

    def _deadline(self, *, is_urgent: bool = False) -> Deadline:
        """Leaves time to get past a silent connection before the lease runs out."""
        return self._backend.executor.deadline(first_silence=self._lease / 6, is_urgent=is_urgent)

    async def _send_renewal(self, call: ScriptCall) -> Outcome:
        return await self._backend.executor.run(
            call, self.partition, self._deadline(is_urgent=True)
        )


class _BareTicket(Ticket):
    """One that is no run: it ends with its block, or with its lease."""

    def __init__(
        self,
        backend: Backend,
        owner: Owner,
        lease: float,
        purpose: Purpose,
        gives_up: Callable[[float], bool],
    ) -> None:
        """`gives_up` says whether to pass an orphan that it has been behind for so many seconds."""
        super().__init__(backend, owner, lease)
        self._purpose, self._gives_up = purpose, gives_up
        self._has_asked = False
        self._behind_orphan_since: float | None = None
        self._place: int | None = None
        self.has_closed_calls = False

    async def ask(self, outage_ms: int = 0) -> Outcome:
        now = time.monotonic()
        since = now if self._behind_orphan_since is None else self._behind_orphan_since
        call = TakeTurn(
            token=self.token,
            lease_ms=milliseconds(self._lease),
            outage_ms=outage_ms,
            place=self._place,
            leave_receipt=Key(self.owner.keys.receipt + self.token.encode()),
            run_keys=run_keys.of(self.owner),
            passes_orphans=self._gives_up(now - since),
            purpose=self._purpose,
            has_asked=self._has_asked,
        )
        outcome = await self._backend.executor.run(call, self.owner)
        self._has_asked = True
        if outcome.status == "in_call":
            raise CallUnderWayError
        if outcome.status == "replaced":
            raise CallReplacedError(f"The live call on {self.owner} has lost its turn")
        if outcome.status == "waiting":
            self._place, is_behind_orphan = outcome.details
            self._behind_orphan_since = since if is_behind_orphan else None
        return outcome

    @classmethod
    async def renew_all(cls, tickets: Sequence[Self]) -> None:
        renewals = [
            _Renewal(Key(each.owner.keys.turn), Key(each.owner.keys.turn_queue), each.token)
            for each in tickets
        ]
        lease_ms = milliseconds(tickets[0]._lease)
        await tickets[0]._send_renewal(RenewTurns(tickets=renewals, lease_ms=lease_ms))

    async def take_or_leave(self, wait: float) -> Outcome:
        with failing_as(may_have_landed=False):  # nothing of the caller's has
            try:
                return await self.take(wait)
            except (TurnTimeoutError, asyncio.CancelledError):
                await self.leave(within=0.5)
                raise
            except StoreUnavailableError as error:
                if error.may_have_landed or self._place:
                    await self.leave(within=1)
                raise

    async def replacement(self) -> CallReplacedError:
        """Waits until a live call has lost its ticket. Its writes have been refused since then."""
        async with self._cues() as next_cue:
            while True:
                await next_cue(_CALL_CHECK_SECONDS)
                try:
                    with contextlib.suppress(StoreUnavailableError):
                        await self.ask()
                except CallReplacedError as error:
                    return error

    async def leave(self, within: float | None) -> bool:
        """False if the turn had been lost. It goes on if the caller is cancelled, or gives up."""
        leaving = tasks.spawn(self._leave(), "leave a turn")
        done, _ = await asyncio.wait([leaving], timeout=within)
        return not done or leaving.result()

    async def _leave(self) -> bool:
        call = LeaveTurn(token=self.token, has_closed_calls=self.has_closed_calls)
        try:
            async with asyncio.timeout(max(self._lease, 1)):
                outcome = await self._backend.executor.run(
                    call, self.owner, self._deadline(), receipt=self.token
                )
        except (StoreUnavailableError, TimeoutError):
            logger.warning("The turn on %s could not be released; its lease will end.", self.owner)
            return True
        return outcome.status != "lost"


@contextlib.asynccontextmanager
async def turn(
    backend: Backend,
    owner: Owner,
    *,
    wait: float,
    lease: float,
    close_calls: Callable[[int], Awaitable[None]],
    will_adopt: Callable[[], bool],
    purpose: Purpose = "turn",
) -> AsyncIterator[None]:
    """Holds the session's turn with a bare ticket.

    No orphan is passed if this process `will_adopt` it. Finding that out may read the disk, so it
    is asked only when it decides. If a run may have left calls open, `close_calls` is first given
    the number of events before them.
    """
    patience = min(_ADOPTION_SECONDS, wait / 2)
    ticket = _BareTicket(
        backend, owner, lease, purpose, lambda waited: waited >= patience and not will_adopt()
    )
    ticket.start_renewing()
    try:
        granted = await ticket.take_or_leave(wait)
        has_failed = True
        try:
            with fence.writing_under(backend, owner, ticket.token) as block:
                for open_since in granted.details:
                    await close_calls(open_since)
                    ticket.has_closed_calls = purpose != "call"  # which may leave its own open
                if purpose == "call":
                    async with tasks.ended_by(ticket.replacement, "watch for a newer live call"):
                        yield
                else:
                    yield
            has_failed = False
        finally:
            # A caller that has an error to raise does not wait long for Redis.
            if not (was_held := await ticket.leave(within=0.5 if has_failed else None)):
                block.note_loss()
    finally:
        ticket.stop_renewing()
    if not was_held:
        raise turn_lost(owner)
