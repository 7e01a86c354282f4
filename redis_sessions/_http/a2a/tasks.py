"""One app's tasks as a client sees them: read from their records and sessions, and followed."""

import contextlib
from collections.abc import AsyncGenerator
from typing import NamedTuple

from a2a.types import Task, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent
from a2a.utils.errors import TaskNotFoundError
from google.adk.events import Event

from ..._common.caller import current_caller
from ..._common.errors import FramesGoneError, RunNotFoundError
from ..._runs.model import RunEndedError
from ..._runs.task_store import StoredTask, TaskStore, is_task_id
from ..._runs.worker import Started
from ..._store.keys import Owner
from .. import error_text, following
from ..replica import Replica
from . import translation
from .copies import Copies
from .translation import ANONYMOUS

Update = Task | TaskStatusUpdateEvent | TaskArtifactUpdateEvent

UNDER_WAY = TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING
WAITING = TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED


class Reading(NamedTuple):
    """A task at one moment."""

    session: Owner
    task: Task
    stored: StoredTask | None
    """None for one that only the task store has."""
    events: dict[str, list[Event]]
    """By the id of each of its runs."""

    @property
    def state(self) -> TaskState:
        return self.task.status.state

    @property
    def has_ended(self) -> bool:
        return self.state not in (*UNDER_WAY, *WAITING)

    def event_ids(self, without_run: str | None = None) -> set[str]:
        return {e.id for run, events in self.events.items() if run != without_run for e in events}


class Tasks:
    def __init__(self, replica: Replica, app: str, copies: Copies | None) -> None:
        self.store, self.copies = TaskStore(replica.backend), copies
        self._replica, self._app = replica, app

    async def find(self, task_id: str, user: str) -> Reading | None:
        """By its id alone. `user` has logged in, or is empty."""
        if stored := await self.store.find(self._app, task_id):
            return await self.read(stored)
        if not (self.copies and (copy := await self.copies.get(task_id, self._app, user))):
            return None
        if is_task_id(task_id):  # it has expired, or was deleted past the server
            await self.copies.delete(task_id, user)
            return None
        user = user or ANONYMOUS + copy.context_id
        session = self._replica.backend.session(self._app, user, copy.context_id)
        if stored := await self.store.get(session, task_id):
            return await self.read(stored)
        if copy.status.state in UNDER_WAY:  # on a replica of ADK's own, which is gone
            copy.status.state = TaskState.TASK_STATE_FAILED
        return Reading(session, copy, None, {})

    async def get(self, session: Owner, task_id: str) -> Reading:
        stored = await self.store.get(session, task_id)
        if not (reading := stored and await self.read(stored)):
            raise TaskNotFoundError
        return reading

    async def read(self, stored: StoredTask) -> Reading | None:
        owner, record = stored.session, stored.record
        error = await self._check_runs(stored)
        events: dict[str, list[Event]] = {turn.run_id or "": [] for turn in record.turns}
        for turn in record.turns:
            if turn.run_id and turn.events_before is not None:
                reader = self._replica.service._reader
                stretch = await reader.between(owner, turn.events_before, turn.events_after)
                if stretch is None:
                    return None
                events[turn.run_id] = translation.events_of(turn, stretch)
        task = translation.task_of(stored, events, error)
        if self.copies:
            await self._copy(self.copies, task, owner)
        return Reading(owner, task, stored, events)

    async def cancel(self, reading: Reading, wait: float) -> None:
        """It may have moved on meanwhile, so the caller must read it again."""
        if not (stored := reading.stored):
            assert self.copies
            reading.task.status.state = TaskState.TASK_STATE_CANCELED
            await self.copies.save(reading.task, reading.session.user or "")
        elif not (runs := stored.record.unfinished):
            await self.store.cancel_waiting(stored)
        else:
            for run_id in reversed(runs):
                await self._replica.worker.cancel(reading.session, run_id, wait)

    async def settled(self, reading: Reading) -> Reading:
        """Once it has ended, or waits for an answer."""
        while reading.stored and (runs := reading.stored.record.unfinished):
            async with self._replica.drain.limit(self._replica.settings.shutdown_grace):
                await self._replica.worker.wait_for_end(reading.session, runs[-1])
            reading = await self.get(reading.session, reading.task.id)
        return reading

    async def updates(self, reading: Reading, told: set[str]) -> AsyncGenerator[Update]:
        """For the events that the client has not been `told`, until the task ends or waits."""
        while True:
            for run_id, events in reading.events.items():
                for event in (each for each in events if each.id not in told):
                    told.add(event.id)
                    if update := _update_for(event, reading, run_id):
                        yield update
            if not (reading.stored and (runs := reading.stored.record.unfinished)):
                break
            async with contextlib.aclosing(self._new_events(reading, runs[0])) as new:
                async for event in new:
                    if not event.partial:
                        told.add(event.id)
                    if update := _update_for(event, reading, runs[0]):
                        yield update
            reading = await self.get(reading.session, reading.task.id)
        task = reading.task
        for artifact in task.artifacts:
            yield TaskArtifactUpdateEvent(
                task_id=task.id, context_id=task.context_id, artifact=artifact, last_chunk=True
            )
        yield translation.status_update(task, task.status)

    async def _new_events(self, reading: Reading, run_id: str) -> AsyncGenerator[Event]:
        """Until the run ends. Whatever its frames lack, the session has then."""
        worker, session = self._replica.worker, reading.session
        behind = {e.id for e in reading.events[run_id] if e.author != "user"}
        known = {each.id for each in reading.events[run_id]}
        with contextlib.suppress(RunEndedError, FramesGoneError, RunNotFoundError):
            if run := await worker.get(session, run_id):
                frames = following.events(self._replica, Started(session, run))
                async with contextlib.aclosing(frames):
                    async for event in (f.event() async for f in frames if f.kind == "event"):
                        if not event.partial:
                            behind.discard(event.id)
                        is_new = not behind if event.partial else event.id not in known
                        if is_new:
                            yield event
        await worker.wait_for_end(session, run_id)

    async def moved_on(self, reading: Reading) -> Reading:
        """For one that waits: once it has an answer, or is cancelled."""
        session, task_id = reading.session, reading.task.id
        changes = self._replica.worker.status_changes(session)
        async with self._replica.drain.limit(), contextlib.aclosing(changes):
            async for _ in changes:
                now = await self.store.get(session, task_id)
                if (now and now.record) != (reading.stored and reading.stored.record):
                    break
        return await self.get(session, task_id)

    async def _check_runs(self, stored: StoredTask) -> str:
        """Gives the error of the last. A look at a run that has lost its replica adopts it."""
        worker, session, last = self._replica.worker, stored.session, stored.record.turns[-1]
        for turn in stored.record.turns:
            if turn.run_id and not turn.outcome and not await worker.get(session, turn.run_id):
                # No replica came for it in time, or it was imported.
                turn.outcome, turn.has_run_failed = "failed", True
        if last.run_id and last.has_run_failed and (run := await worker.get(session, last.run_id)):
            # Without a login the caller may be anyone, and ADK's server hides it too.
            caller = current_caller()
            return (run.error or "") if caller and caller.is_operator else error_text.of_run(run)
        return ""

    async def _copy(self, copies: Copies, task: Task, session: Owner) -> None:
        user = session.user or ""
        if not is_task_id(task.id) and (copy := await copies.get(task.id, self._app, user)):
            ours = {each.message_id for each in task.history}
            history = [*(m for m in copy.history if m.message_id not in ours), *task.history]
            del task.history[:]
            task.history.extend(history)
        await copies.save(task, user)
        if not await self.store.get(session, task.id):  # it was erased meanwhile
            await copies.delete(task.id, user)


def _update_for(event: Event, reading: Reading, run_id: str) -> TaskStatusUpdateEvent | None:
    return None if event.author == "user" else translation.update_for(event, reading.task, run_id)
