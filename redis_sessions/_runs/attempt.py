"""What one replica does with a run's turn: recovers the run, runs the agent and stores the end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from google.adk.errors import StaleSessionError
from google.adk.runners import Runner
from google.adk.sessions import Session

from .. import _adk
from .._common import tasks, telemetry
from .._common.errors import RedisSessionsError, StoreUnavailableError, TurnLostError
from .._sessions.compacted.config import skipping_compacted
from .._sessions.service import RedisSessionService
from .._store import origins
from .._turns import fence
from . import recovery
from .frames import FrameWriter
from .model import MAX_ATTEMPTS, Ending, Settings
from .request import RunRequest
from .ticket import Claim, RunLostError, RunTicket
from .wakeups import CHECK_SECONDS

logger = logging.getLogger("redis_sessions")

T = TypeVar("T")
RunnerFor = Callable[[str], Awaitable[Runner]]

# How long a cancelled agent may take to record that, before it is fenced off.
_WIND_DOWN_SECONDS = 2.0


class Attempt:
    """Raises RunLostError from any step once the run is no longer this ticket's."""

    def __init__(
        self,
        service: RedisSessionService,
        runner_for: RunnerFor,
        settings: Settings,
        ticket: RunTicket,
        own_request: RunRequest | None,
        pace: asyncio.Semaphore | None,
        claim: Claim,
    ) -> None:
        """`own_request` is as its caller gave it, or None for a run that was adopted."""
        self.exception: Exception | None = None
        """What the run has failed with. Redis gets only its types and its text."""
        self.has_ending = False
        self._pace = pace
        self._service, self._runner_for, self._settings = service, runner_for, settings
        self._ticket, self._own_request, self._claim = ticket, own_request, claim
        self._backend, self._owner = ticket.store.backend, ticket.owner
        self._frames = FrameWriter(ticket, claim)
        self._began = time.monotonic() - claim.seconds_running

    async def run_to_end(self) -> None:
        run, frames = self._claim.run, self._frames
        if run.started_at and self._claim.is_new:
            telemetry.run_queue_time.record(run.started_at - run.created_at)
        try:
            with fence.writing_under(self._backend, self._owner, self._ticket.token):
                ending, self.has_ending = await self._reach_ending(), True
                if ending.closes_calls:
                    await self._close_calls_if_possible(ending)
            with contextlib.suppress(RedisSessionsError):  # a full store must not stop the end
                await despite_outages(frames.flush)
            await despite_outages(lambda: self._ticket.end(ending, frames.invocation_id))
        except TurnLostError:
            raise RunLostError from None
        finally:
            frames.stop()
        telemetry.run_duration.record(time.monotonic() - self._began, {"status": ending.status})
        telemetry.run_outcomes.add(1, {"status": ending.status})

    async def _reach_ending(self) -> Ending:
        if self._ticket.cancelled.done():
            return Ending("cancelled")
        try:
            runner = await self._runner_for(self._owner.app)
            step = self._request() if self._claim.is_new else await self._recover(runner)
            return step if isinstance(step, Ending) else await self._run_agent(runner, step)
        except (RunLostError, TurnLostError):
            raise
        except Exception as error:
            self.exception = error
            logger.error("A run on %s failed.", self._owner, exc_info=error)
            # When the store refused a tool's result, the model must learn that the tool has run.
            is_stores = isinstance(error, RedisSessionsError | StaleSessionError)
            return Ending.failed(error, closes_calls=is_stores)

    async def _recover(self, runner: Runner) -> RunRequest | Ending:
        """After a takeover: what to ask the Runner for, or else how the run ends."""
        claim, request, repeatable = self._claim, self._request(), self._settings.repeatable_tools
        trail = self._trail(await despite_outages(self._session))
        is_resumable = bool(runner.resumability_config and runner.resumability_config.is_resumable)
        if is_resumable and (trail.is_finished(runner.agent) or trail.waits_for_person()):
            return Ending("succeeded")
        if self._seconds_left() <= 0:
            return self._timed_out()
        obstacles = {
            "its caller, temp: keys or run_config were only in that process": not claim.can_move,
            f"so did those of all {MAX_ATTEMPTS} attempts": claim.run.attempt >= MAX_ATTEMPTS,
            "the app is not resumable": trail.has_begun and not is_resumable,
            "a node of its workflow would call a tool again": trail.has_begun
            and trail.would_forget_a_call(runner.agent, repeatable),
            "another turn has been taken since": trail.has_begun
            and (trail.is_overtaken or not trail.invocation_id),
        }
        for obstacle in (text for text, applies in obstacles.items() if applies):
            return Ending("interrupted", f"Its replica stopped, and {obstacle}")
        self._frames.add_restart()
        await despite_outages(self._frames.flush)
        if not trail.has_begun:
            return request
        await self._close_calls("interrupted", repeatable)
        if checkpoints := trail.missing_checkpoints(runner.agent):
            await self._service.append_events(await self._session(), checkpoints)
        delta = None if trail.own else request.state_delta
        return replace(
            request, new_message=None, state_delta=delta, invocation_id=trail.invocation_id
        )

    async def _run_agent(self, runner: Runner, request: RunRequest) -> Ending:
        """In a task of its own, so that it can be stopped and fenced from outside."""
        if self._settings.skip_compacted:  # this replica's setting, so no part of the request
            request = replace(request, run_config=skipping_compacted(runner, request.run_config))
        abort, blocks = asyncio.Event(), list[fence.Block]()
        ids: dict[str, Any] = {"user_id": self._owner.user, "session_id": self._owner.session}
        arguments = ids | vars(request) | _adk.abort_argument(runner, abort)

        async def run() -> None:
            with fence.writing_under(self._backend, self._owner, self._ticket.token) as block:
                blocks.append(block)
                async with contextlib.aclosing(runner.run_async(**arguments)) as events:
                    async for event in events:
                        await self._frames.add(event)
                        if self._pace:
                            await self._pace.acquire()
            await self._frames.flush()

        # The agent writes for this session alone, and for nothing once it is deleted.
        origins.bind_only_to(origins.Origin(self._backend.executor, self._owner, self._claim.birth))
        agent = tasks.spawn(run(), f"the agent of run {self._ticket.run_id}")
        try:
            ends = [agent, self._ticket.cancelled]
            await asyncio.wait(ends, timeout=self._seconds_left(), return_when="FIRST_COMPLETED")
            if agent.cancelled():
                return Ending(
                    "failed", "CancelledError: The agent's task was cancelled from inside"
                )
            if agent.done():
                agent.result()
                return Ending("succeeded", closes_calls=False)
            if not self._ticket.cancelled.done():
                return self._timed_out()
            abort.set()  # ADK records this in the session, as it would a client's leaving
            agent.cancel()  # a SequentialAgent looks at the signal only between events
            await asyncio.wait([agent], timeout=_WIND_DOWN_SECONDS)
            return Ending("cancelled")
        finally:
            # From here it can store nothing, not even that it was aborted.
            for block in blocks:
                block.revoke()
            agent.cancel()

    async def _close_calls_if_possible(self, ending: Ending) -> None:
        try:
            await self._close_calls("cancelled" if ending.status == "cancelled" else "interrupted")
        except TurnLostError:
            raise
        except (RedisSessionsError, ValueError) as error:
            logger.warning("A run's open calls on %s stay open: %s", self._owner, error)

    async def _close_calls(self, how: str, repeatable: tuple[str, ...] = ()) -> None:
        frames = self._frames

        async def close() -> None:
            trail = self._trail(session := await self._session())
            frames.invocation_id = trail.invocation_id
            calls = recovery.calls_to_close(trail.open_calls(), repeatable)
            closing = recovery.closing_events(calls, how)
            await self._service.append_events(session, closing)
            for event in [*frames.unframed(trail.own, trail.new), *closing]:
                await frames.add(event)
            await frames.flush()

        await despite_outages(close, StaleSessionError)

    def _request(self) -> RunRequest:
        return self._own_request or self._ticket.request_in(self._claim)

    def _trail(self, session: Session) -> recovery.Trail:
        invocation_id = self._frames.invocation_id
        return recovery.Trail(session.events, self._claim, self._request(), invocation_id)

    async def _session(self) -> Session:
        app, user, session_id = self._owner.ids
        assert user is not None and session_id is not None
        session = await self._service.get_session(app_name=app, user_id=user, session_id=session_id)
        if session is None:
            raise RunLostError
        return session

    def _seconds_left(self) -> float:
        return self._began + self._settings.run_timeout - time.monotonic()

    def _timed_out(self) -> Ending:
        limit = self._settings.run_timeout
        return Ending("failed", f"TimeoutError: The run took longer than run_timeout ({limit:g} s)")


async def despite_outages(step: Callable[[], Awaitable[T]], *passing: type[Exception]) -> T:
    """A run must reach its end, so it waits for Redis for as long as this replica has it."""
    passing = StoreUnavailableError, *passing
    while True:
        try:
            return await step()
        except TurnLostError:
            raise
        except passing as error:
            logger.warning("A run is waiting for Redis: %s", error)
            await asyncio.sleep(CHECK_SECONDS)
