"""Sees one run through in this process: waits for its turn, makes an attempt, and ends it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from .._common import tasks, telemetry
from .._common.errors import RedisSessionsError
from . import watchdog
from .attempt import Attempt
from .patience import despite_outages
from .ticket import Claim, RunLostError, RunTicket

logger = logging.getLogger("redis_sessions")

_HAND_OVER_SECONDS = 1.0


class Execution:
    """Lasts from when a run is accepted or adopted until it ends or is handed over."""

    def __init__(
        self,
        ticket: RunTicket,
        new_attempt: Callable[[Claim], Attempt],
        *,
        is_adopted: bool,
        can_start_elsewhere: bool,
    ) -> None:
        self.ticket = ticket
        self._new_attempt = new_attempt
        self._can_start_elsewhere = can_start_elsewhere
        self.attempt: Attempt | None = None
        self._is_leaving = False
        self.task = tasks.spawn(self._run(), f"run {ticket.run_id}", is_detached=is_adopted)
        ticket.lost.add_done_callback(lambda _: self.hand_over())

    @property
    def is_in_agent(self) -> bool:
        """It has the turn, and it is not yet known how it will end."""
        return bool(self.attempt and not self.attempt.has_ending and not self.task.done())

    def hand_over(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            # Soon rather than now, as a task that is cancelled before it starts does nothing.
            self.task.get_loop().call_soon(self.task.cancel)

    async def hand_over_by(self, deadline: float) -> None:
        """At once if it waits: it could start elsewhere, and here it would be cut off."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.ticket.has_asked.wait()
                if not (self.ticket.is_waiting and self._can_start_elsewhere):
                    await asyncio.wait([self.task])
        self.hand_over()

    async def _run(self) -> None:
        watchdog.current_run.set(self.ticket)
        try:
            return await self._see_through()
        except (RunLostError, asyncio.CancelledError):
            self._is_leaving = True
        except Exception:
            return logger.exception("A run on %s is left to its lease.", self.ticket.owner)
        finally:
            self.ticket.stop_renewing()
            self.ticket.has_asked.set()
            self.ticket.let_followers_go()
        with contextlib.suppress(RedisSessionsError, TimeoutError):  # or the lease will run out
            async with asyncio.timeout(_HAND_OVER_SECONDS):
                await self.ticket.hand_over()
                # A run that is cancelled in the queue is ended by the script, which counts nothing.
                run = None if self.attempt else await self.ticket.store.get(self.ticket.run_id)
                if run and run.status == "cancelled" and run.started_at is None:
                    telemetry.run_outcomes.add(1, {"status": run.status})

    async def _see_through(self) -> None:
        ticket = self.ticket
        if not (claim := ticket.claim):
            granted = await despite_outages(ticket, ticket.take, waits_it_out=True)
            claim = ticket.claim_in(*granted.details)
        self.attempt = self._new_attempt(claim)
        await self.attempt.run_to_end()
