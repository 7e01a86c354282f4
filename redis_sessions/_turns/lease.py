"""A lease on one session, so that its turns run one after another across replicas."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from .._common.deadline import Deadline
from .._common.errors import RedisSessionsError, StoreUnavailableError, TurnTimeoutError
from .._common.options import milliseconds
from .._store.calls import Key, ScriptCall
from .._store.executor import Executor
from .._store.keys import Owner
from .._store.types import new_write_id

logger = logging.getLogger("redis_sessions")

_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_SLOWEST_POLL_SECONDS = 0.25

_releasing: set[asyncio.Task[bool]] = set()


@dataclass(kw_only=True, slots=True)
class TakeTurn(ScriptCall):
    LUA = "turns/take_turn.lua"
    SKIPS = ("rights", "types")
    MUST_LAST = True
    token: str
    lease_ms: int
    patience_ms: int
    """How long a silent waiter stays in the queue."""
    leave_receipt: Key


@dataclass(kw_only=True, slots=True)
class RenewTurn(ScriptCall):
    LUA = "turns/renew_turn.lua"
    SKIPS = ("layout", "rights", "types")
    APPLIED = ()  # a lost renewal only shortens the lease
    token: str
    lease_ms: int


@dataclass(kw_only=True, slots=True)
class LeaveTurn(ScriptCall):
    LUA = "turns/leave_turn.lua"
    SKIPS = ("layout", "rights", "types")
    token: str


class Lease:
    """A claim to a session's turn. Whoever has its token can renew it, write under it or end it."""

    def __init__(self, executor: Executor, owner: Owner, seconds: float, token: str = "") -> None:
        self._executor = executor
        self.owner = owner
        self.seconds = seconds
        self.token = token or new_write_id()

    async def take(self, wait: float) -> None:
        """Queues for the turn. If this fails, the lease is spent."""
        try:
            await self._queue(wait)
        except (TurnTimeoutError, asyncio.CancelledError):
            await self.abandon()
            raise
        except StoreUnavailableError as error:
            if error.may_have_landed:
                await self.abandon(within=1)
            error.may_have_landed = False  # nothing of the caller's has
            raise

    async def keep(self) -> None:
        """Renews the lease until it is lost."""
        call = RenewTurn(token=self.token, lease_ms=milliseconds(self.seconds))
        while True:
            await asyncio.sleep(self.seconds / 4)
            with contextlib.suppress(RedisSessionsError):
                if (
                    await self._executor.run(call, self.owner, self._deadline(is_urgent=True))
                ).status == "lost":
                    return

    async def release(self) -> bool:
        """False if the turn had been lost. Goes on even if the caller is cancelled."""
        return await asyncio.shield(self._start_leaving())

    async def abandon(self, within: float = 0.5) -> bool:
        """The same, for a caller that has an error to raise and must not wait long for Redis."""
        done, _ = await asyncio.wait([self._start_leaving()], timeout=within)
        return all(task.result() for task in done)

    def _start_leaving(self) -> asyncio.Task[bool]:
        task = asyncio.create_task(self._leave())
        _releasing.add(task)
        task.add_done_callback(_releasing.discard)
        return task

    def _deadline(self, *, is_urgent: bool = False) -> Deadline:
        """Leaves time to get past a silent connection before the lease runs out."""
        return self._executor.deadline(first_silence=self.seconds / 6, is_urgent=is_urgent)

    async def _queue(self, wait: float) -> None:
        deadline, patience = time.monotonic() + wait, min(self.seconds, _PATIENCE_SECONDS)
        call = TakeTurn(
            token=self.token,
            lease_ms=milliseconds(self.seconds),
            patience_ms=milliseconds(patience),
            leave_receipt=Key(self.owner.keys.receipt + self.token.encode()),
        )
        while (outcome := await self._executor.run(call, self.owner)).status == "waiting":
            left, ahead = deadline - time.monotonic(), outcome.details[0]
            if left <= 0:
                raise TurnTimeoutError(
                    f"The turn on {self.owner} did not become free in {wait:g} s"
                )
            pause = min(_POLL_SECONDS * (1 + ahead), _SLOWEST_POLL_SECONDS, patience / 4, left)
            await asyncio.sleep(pause)

    async def _leave(self) -> bool:
        try:
            async with asyncio.timeout(max(self.seconds, 1)):
                call = LeaveTurn(token=self.token)
                outcome = await self._executor.run(
                    call, self.owner, self._deadline(), receipt=self.token
                )
        except (StoreUnavailableError, TimeoutError):
            logger.warning("The turn on %s could not be released; its lease will end.", self.owner)
            return True
        return outcome.status != "lost"
