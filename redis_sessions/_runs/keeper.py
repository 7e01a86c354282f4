"""Sees one run through in this process: waits for its turn, runs or recovers it, and ends it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from google.adk.errors import StaleSessionError
from google.adk.runners import Runner
from google.adk.sessions import Session

from .._common import telemetry
from .._common.errors import RedisSessionsError, StoreUnavailableError, TurnLostError, WriteError
from .._sessions.service import RedisSessionService, backend_of, turns_of
from .._store import origins
from .._turns.lease import Lease
from . import recovery
from .attempt import Attempt
from .frame_writer import FrameWriter
from .ledger import Claim, Keeping, Ledger, RunLostError
from .model import MAX_ATTEMPTS, Settings, Status
from .renewal import RenewalThread
from .request import RunRequest
from .wakeups import Wakeups, Watch

logger = logging.getLogger("redis_sessions")

T = TypeVar("T")

_CHECK_SECONDS = 0.5
_TURN_POLL_SECONDS = 0.025  # a turn that is no run does not announce its end
_HAND_OVER_SECONDS = 1.0


@dataclass
class Host:
    """What the keepers of one process share."""

    service: RedisSessionService
    settings: Settings
    runner_for: Callable[[str], Awaitable[Runner]]
    wakeups: Wakeups
    renewals: RenewalThread
    adopt_orphans: Callable[[Ledger], Awaitable[None]]


class _Ending(NamedTuple):
    status: Status
    error: str | None = None
    closes_calls: bool = True


class Keeper:
    """Holds a run's lease from when it is accepted or adopted until it ends or is handed over."""

    def __init__(
        self, host: Host, ledger: Ledger, keeping: Keeping, own: RunRequest | None
    ) -> None:
        """`own` is the request as its caller gave it, or None for a run that is being adopted."""
        self.task: asyncio.Task[None] | None = None
        self.has_turn = False
        self.has_asked = asyncio.Event()
        """Set once it has asked for the turn, whatever came of that."""
        self.failure: Exception | None = None
        """What the agent raised, for a caller in this process."""
        self._host, self._ledger, self._keeping, self._own = host, ledger, keeping, own
        self._lease = Lease(
            backend_of(host.service).executor, ledger.owner, host.settings.lease, keeping.token
        )
        self._loop = asyncio.get_running_loop()
        self._cancelled: asyncio.Future[None] = self._loop.create_future()
        self._leaves_if_kept_waiting = self._is_waiting = self._is_leaving = self._is_ending = False
        self._renew_until = time.monotonic() + host.settings.run_timeout
        # From now: the loop may be blocked before the reply that accepts the run is read.
        self._renewal = host.renewals.submit(self._renew())

    def token_on(self, ledger: Ledger) -> str | None:
        """Its token, if its run is in that ledger."""
        return self._keeping.token if ledger.channel == self._ledger.channel else None

    def begin(self) -> asyncio.Task[None]:
        self.task = asyncio.create_task(self._keep())
        self.task.add_done_callback(lambda _: self.has_asked.set())
        return self.task

    def discard(self) -> None:
        """For a run that was not accepted after all."""
        self._renewal.cancel()

    def cancel(self) -> None:
        """Needs no Redis. A run that has not begun ends when its turn comes, with nothing done."""
        if not self._cancelled.done():
            self._cancelled.set_result(None)

    def hand_over(self) -> None:
        if self.task and not self._is_leaving:
            self._is_leaving = True
            # Soon rather than now, as a task that is cancelled before it starts does nothing.
            self._loop.call_soon(self.task.cancel)

    def hand_over_unless_running(self) -> None:
        """A run that started now would be cut off, and one that waits can start elsewhere."""
        self._leaves_if_kept_waiting = True
        if self._is_waiting:
            self.hand_over()

    async def _keep(self) -> None:
        try:
            with self._host.wakeups.watch(self._ledger.channel) as watch:
                claim = await self._wait_for_turn(watch)
                await self._see_through(claim, watch)
                return
        except (RunLostError, asyncio.CancelledError):
            self._is_leaving = True
        except Exception:
            logger.exception("A run on %s is left to its lease.", self._ledger.owner)
            return
        finally:
            self._renewal.cancel()
        with contextlib.suppress(RedisSessionsError, TimeoutError):  # or the lease will run out
            async with asyncio.timeout(_HAND_OVER_SECONDS):
                await self._ledger.hand_over(self._keeping)
                # A run that is cancelled in the queue is ended by the script, which counts nothing.
                run = None if self.has_turn else await self._ledger.get(self._keeping.run_id)
                if run and run.status == "cancelled" and run.started_at is None:
                    telemetry.run_outcomes.add(1, {"status": run.status})

    async def _wait_for_turn(self, watch: Watch) -> Claim:
        while True:
            count = watch.status.count
            self._renew_until = time.monotonic() + self._host.settings.run_timeout
            claim = await _despite_outages(self._claim)
            if isinstance(claim, Claim):
                self.has_turn, self._is_waiting = True, False
                return claim
            self._is_waiting = True
            if self._leaves_if_kept_waiting:
                raise RunLostError
            if self._ledger.has_orphan:
                await self._host.adopt_orphans(self._ledger)
            pause = _TURN_POLL_SECONDS if claim == "behind_turn" else _CHECK_SECONDS
            await watch.status.wait(count, pause)

    async def _claim(self) -> Claim | str:
        try:
            return await self._ledger.claim(self._keeping)
        finally:
            self.has_asked.set()

    async def _see_through(self, claim: Claim, watch: Watch) -> None:
        settings, began = self._host.settings, time.monotonic() - claim.seconds_running
        # If the loop is still blocked by then, the lease lapses and another replica ends the run.
        self._renew_until = max(began + settings.run_timeout, time.monotonic()) + settings.lease
        if claim.run.started_at and claim.is_new:
            telemetry.run_queue_time.record(claim.run.started_at - claim.run.created_at)
        frames = FrameWriter(self._ledger, self._keeping, claim, self.cancel)
        listening = asyncio.create_task(self._listen_for_cancel(watch))
        try:
            with turns_of(self._host.service).writing_under(self._lease):
                ending = await self._reach_ending(claim, frames, began + settings.run_timeout)
                if ending.closes_calls:
                    await self._close_calls(claim, frames, ending.status)
            with contextlib.suppress(RedisSessionsError):  # a full store must not stop the end
                await _despite_outages(frames.flush)
            status, error, _ = ending
            self._is_ending = True  # a renewal may now find the run ended, by us
            await _despite_outages(
                lambda: self._ledger.end(self._keeping, status, error, frames.invocation_id)
            )
        finally:
            listening.cancel()
            frames.stop()
        telemetry.run_duration.record(time.monotonic() - began, {"status": status})
        telemetry.run_outcomes.add(1, {"status": status})

    async def _reach_ending(self, claim: Claim, frames: FrameWriter, deadline: float) -> _Ending:
        if claim.is_cancelled or self._cancelled.done():
            return _Ending("cancelled")
        try:
            runner = await self._host.runner_for(self._ledger.owner.app)
            request = self._own or self._ledger.request_in(claim)
            if not claim.is_new:
                step = await self._recover(runner, claim, request, frames, deadline)
                if isinstance(step, _Ending):
                    return step
                request = step
            # The agent writes for this session alone, and for nothing once it is deleted.
            executor = backend_of(self._host.service).executor
            origins.bind_only_to(origins.Origin(executor, self._ledger.owner, claim.birth))
            return await self._attempt(runner, request, frames, deadline)
        except (RunLostError, TurnLostError):
            raise RunLostError from None
        except Exception as error:
            self.failure = error
            is_stores = isinstance(error, RedisSessionsError | StaleSessionError)
            logger.error("A run on %s failed.", self._ledger.owner, exc_info=error)
            # When the store refused a tool's result, the model must learn that the tool has run.
            return _Ending("failed", describe(error), closes_calls=is_stores)

    async def _recover(
        self,
        runner: Runner,
        claim: Claim,
        request: RunRequest,
        frames: FrameWriter,
        deadline: float,
    ) -> RunRequest | _Ending:
        """After a takeover: what to ask the Runner for, or else how the run ends."""
        session = await _despite_outages(self._session)
        trail = recovery.Trail(session.events, claim, request, frames.invocation_id)
        is_resumable = bool(runner.resumability_config and runner.resumability_config.is_resumable)
        if is_resumable and (trail.is_finished(runner.agent) or trail.waits_for_person()):
            return _Ending("succeeded")
        if time.monotonic() >= deadline:
            return self._timed_out()
        obstacles = {
            "its temp: keys or its run_config were only in that process": not claim.can_move,
            f"so did those of all {MAX_ATTEMPTS} attempts": claim.run.attempt >= MAX_ATTEMPTS,
            "the app is not resumable": trail.has_begun and not is_resumable,
            "a node of its workflow would call a tool again": trail.has_begun
            and trail.would_forget_a_call(runner.agent, self._host.settings.repeatable_tools),
            "another turn has been taken since": trail.has_begun
            and (trail.is_overtaken or not trail.invocation_id),
        }
        for obstacle in (text for text, applies in obstacles.items() if applies):
            return _Ending("interrupted", f"Its replica stopped, and {obstacle}")
        frames.add_restart()
        await _despite_outages(frames.flush)
        if not trail.has_begun:
            return request
        await self._close_calls(claim, frames, "interrupted", self._host.settings.repeatable_tools)
        if checkpoints := trail.missing_checkpoints(runner.agent):
            await self._host.service.append_events(await self._session(), checkpoints)
        delta = None if trail.own else request.state_delta
        return replace(
            request, new_message=None, state_delta=delta, invocation_id=trail.invocation_id
        )

    async def _attempt(
        self, runner: Runner, request: RunRequest, frames: FrameWriter, deadline: float
    ) -> _Ending:
        attempt = Attempt(runner, request, turns_of(self._host.service), self._lease, frames)
        try:
            await asyncio.wait(
                [attempt.task, self._cancelled],
                timeout=deadline - time.monotonic(),
                return_when=asyncio.FIRST_COMPLETED,
            )
            if attempt.task.cancelled():
                return _Ending("failed", "The agent's task was cancelled from inside")
            if attempt.task.done():
                attempt.task.result()
                return _Ending("succeeded", closes_calls=False)
            if not self._cancelled.done():
                return self._timed_out()
            await attempt.abort()
            return _Ending("cancelled")
        finally:
            attempt.drop()

    async def _close_calls(
        self,
        claim: Claim,
        frames: FrameWriter,
        status: Status,
        repeatable: tuple[str, ...] | None = None,
    ) -> None:
        """With `repeatable`, the run is to go on, so it must not if this fails."""
        how = "cancelled" if status == "cancelled" else "interrupted"

        async def close() -> None:
            session, request = await self._session(), self._own or self._ledger.request_in(claim)
            trail = recovery.Trail(session.events, claim, request, frames.invocation_id)
            frames.invocation_id = trail.invocation_id
            calls = recovery.calls_to_close(trail.open_calls(), repeatable or ())
            closing = recovery.closing_events(calls, how)
            await self._host.service.append_events(session, closing)
            for event in [*frames.unframed(trail.own, trail.new), *closing]:
                await frames.add(event)
            await frames.flush()

        try:
            await _despite_outages(close, StaleSessionError)
        except TurnLostError:
            raise RunLostError from None
        except (RedisSessionsError, ValueError) as error:
            if repeatable is not None:
                raise
            logger.warning("A run's open calls on %s stay open: %s", self._ledger.owner, error)

    async def _session(self) -> Session:
        app, user, session_id = self._ledger.owner.ids
        assert user is not None and session_id is not None
        service = self._host.service
        if session := await service.get_session(app_name=app, user_id=user, session_id=session_id):
            return session
        raise RunLostError

    def _timed_out(self) -> _Ending:
        limit = self._host.settings.run_timeout
        return _Ending(
            "failed", f"TimeoutError: The run took longer than run_timeout ({limit:g} s)"
        )

    async def _listen_for_cancel(self, watch: Watch) -> None:
        while True:
            count = watch.status.count
            await self._renew_once()
            await watch.status.wait(count, None)

    async def _renew(self) -> None:
        """On the renewal thread."""
        while time.monotonic() < self._renew_until:
            await asyncio.sleep(self._host.settings.lease / 4)
            await self._renew_once()

    async def _renew_once(self) -> None:
        is_accepted = self.task is not None
        try:
            if await self._ledger.renew(self._keeping):
                self._loop.call_soon_threadsafe(self.cancel)
        except RunLostError:
            if is_accepted:
                self._loop.call_soon_threadsafe(self._note_loss)
        except RedisSessionsError:
            pass  # the next renewal tries again

    def _note_loss(self) -> None:
        if not self._is_ending:
            self.hand_over()


def describe(error: Exception) -> str:
    """The store's errors speak of one write, but the turn's earlier events are stored."""
    if isinstance(error, WriteError):
        text = f"{error.problem} The turn stopped there; its earlier events are stored."
        return f"{type(error).__name__}: {text}"
    return f"{type(error).__name__}: {error}"


async def _despite_outages(step: Callable[[], Awaitable[T]], *passing: type[Exception]) -> T:
    """A run must reach its end, so its keeper waits for Redis for as long as it keeps the run."""
    passing = StoreUnavailableError, *passing
    while True:
        try:
            return await step()
        except TurnLostError:
            raise
        except passing as error:
            logger.warning("A run is waiting for Redis: %s", error)
            await asyncio.sleep(_CHECK_SECONDS)
