"""The stream that answers one request: from `RUN_STARTED` to `RUN_FINISHED` or `RUN_ERROR`."""

import contextlib
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from ag_ui import core
from ag_ui.core import BaseEvent, Interrupt, RunAgentInput
from google.adk.events import Event
from google.adk.sessions import Session

from ... import _adk
from ..._common.caller import is_for_end_user
from ..._common.errors import FramesGoneError, not_found
from ..._runs.model import Run, RunEndedError
from ..._runs.page import Mark
from ..._runs.worker import Started
from ..._sessions import open_calls
from ..._store.keys import Owner
from .. import following
from ..bodies import public_event, run_reply, until_next_message
from ..replica import Replica
from . import news
from .state import PageState
from .transcript import Transcript

_REASONS = {
    _adk.CONFIRMATION_CALL: "confirmation",
    _adk.CREDENTIAL_CALL: "auth_required",
    _adk.INPUT_CALL: "input_required",
}
_CONFIRMATION_SCHEMA = {
    "type": "object",
    "properties": {"confirmed": {"type": "boolean"}},
    "required": ["confirmed"],
}


class Reply:
    def __init__(self, replica: Replica, thread: Owner, request: RunAgentInput) -> None:
        self._replica, self._thread, self._request = replica, thread, request
        self._state = PageState(replica.rights)
        # A client from before interrupts, or a page that declares the call, gets it as a tool's.
        declared = {each.name for each in request.tools or ()}
        self._interrupting = _REASONS.keys() - declared if request.protocol_version else set()
        self._transcript = Transcript(request.messages, self._interrupting)
        self._run: Run | None = None
        self._has_caught_up = False
        self._given: set[str] = set()

    async def events(
        self, runs: Sequence[Started], session: Session | None
    ) -> AsyncGenerator[BaseEvent]:
        """`session` is as it was before the runs."""
        request = self._request
        yield core.RunStartedEvent(thread_id=request.thread_id, run_id=request.run_id)
        yield self._state.snapshot(session.state if session else {})
        unsuccessful = None
        for started in runs:
            async with contextlib.aclosing(self._follow(started)) as events:
                async for event in events:
                    yield event
            if self._run and self._run.status != "succeeded":
                unsuccessful = unsuccessful or self._run
        self._run = unsuccessful or self._run
        session = await self._session() if runs else session
        last, stored = self._run, session.events if session else []
        if not last or (last.status == "succeeded" and not _events_of(last.id, stored)):
            if session:  # the request has nothing new, or another has had the same news
                async with contextlib.aclosing(self._catch_up()) as events:
                    async for event in events:
                        yield event
                session = await self._session()
            self._has_caught_up = True
        for event in self._finish(session):
            yield event

    async def _catch_up(self) -> AsyncGenerator[BaseEvent]:
        """Gives the page the thread's messages, and follows whatever is under way."""
        worker = self._replica.worker
        while True:
            unfinished = await worker.unfinished(self._thread)
            stored = (await self._session()).events
            for event in self._transcript.history(news.active(stored), news.known_ids(stored)):
                yield event
            if not unfinished:
                break
            async with contextlib.aclosing(
                self._follow(Started(self._thread, unfinished[-1]))
            ) as events:
                async for event in events:
                    yield event
        # A page that asks about its last message is told how that ended.
        last = next(filter(None, map(Mark.on, reversed(stored))), None)
        is_asked_about = last and not _ids_in(self._request).isdisjoint(last.ids)
        self._run = await worker.get(self._thread, last.run_id) if last and is_asked_about else None

    async def _follow(self, started: Started) -> AsyncGenerator[BaseEvent]:
        run_id, transcript = started.run.id, self._transcript
        for event in transcript.without(run_id) if not started.is_new else ():
            yield event
        try:
            async with contextlib.aclosing(following.events(self._replica, started)) as frames:
                async for frame in frames:
                    is_restart = frame.kind == "restart"
                    for event in (
                        transcript.restart() if is_restart else self._add(frame.event(), run_id)
                    ):
                        yield event
            self._run = dataclasses.replace(started.run, status="succeeded")
        except RunEndedError as ended:
            self._run = ended.run
            for stored in _events_of(run_id, (await self._session()).events):
                if stored.id not in self._given:  # a full Redis takes no frames
                    for event in transcript.add(stored, run_id):
                        yield event
        except FramesGoneError:
            self._run = await self._replica.worker.wait_for_end(self._thread, run_id)
            async for event in self._replay(run_id):
                yield event
        is_cut_off = (
            transcript.has_unfinished_text and self._run and self._run.status != "succeeded"
        )
        for event in transcript.restart() if is_cut_off else transcript.close():
            yield event

    async def _replay(self, run_id: str) -> AsyncGenerator[BaseEvent]:
        """From the session, which keeps whole events for longer than there are frames."""
        stored = _events_of(run_id, (await self._session()).events)
        added = (self._transcript.add(each, run_id) for each in stored)
        for event in itertools.chain(self._transcript.without(run_id), *added):
            yield event

    def _add(self, event: Event, run_id: str) -> Iterator[BaseEvent]:
        yield from self._transcript.add(event, run_id)
        if not event.partial:
            self._given.add(event.id)
            yield from filter(None, [self._state.delta(event.actions.state_delta)])

    def _finish(self, session: Session | None) -> Iterator[BaseEvent]:
        stored, run = session.events if session else [], self._run
        run_id = run.id if run else None
        own = _events_of(run_id, stored) if run_id else []
        if session:  # others may have changed it, and a delta from before this request is stale
            yield self._state.snapshot(session.state if session else {})
        if run and run.status in ("failed", "interrupted"):
            yield core.RunErrorEvent(message=run_reply(run)["error"] or run.status, code=run.status)
        elif not (run and run.status == "cancelled") and (error := open_calls.last_error(own)):
            error = public_event(error, run_id)
            yield core.RunErrorEvent(
                message=error.error_message or "It failed", code=error.error_code
            )
        else:
            yield core.RunFinishedEvent(
                thread_id=self._request.thread_id,
                run_id=self._request.run_id,
                outcome=self._outcome(own, stored, run_id),
                result=_output_in(own, run_id),
            )

    def _outcome(
        self, own: Sequence[Event], stored: Sequence[Event], run_id: str | None
    ) -> core.RunFinishedOutcome:
        if self._run and self._run.status == "cancelled":
            return core.RunFinishedCancelledOutcome()
        latest = {each.invocation_id for each in (stored if self._has_caught_up else own)}
        resumed = {each.interrupt_id for each in self._request.resume or ()}
        interrupts = [
            _interrupt_for(each, run_id)
            for each in open_calls.waiting_for_client(news.active(stored))
            if each.event.invocation_id in latest
            and each.id not in resumed
            and each.call.name in self._interrupting
            # A client takes no new message until it has answered each interrupt.
            and (not is_for_end_user() or self._replica.rights.may_answer(each))
        ]
        if interrupts:
            return core.RunFinishedInterruptOutcome(interrupts=interrupts)
        return core.RunFinishedSuccessOutcome()

    async def _session(self) -> Session:
        if not (session := await self._replica.session(self._thread)):
            raise not_found(self._thread.session)
        return session


def _events_of(run_id: str, events: Sequence[Event]) -> list[Event]:
    """Its message, and all until the next."""
    own = [*itertools.dropwhile(lambda e: not (m := Mark.on(e)) or m.run_id != run_id, events)]
    return until_next_message(own)


def _ids_in(request: RunAgentInput) -> set[str]:
    ids = {m.tool_call_id if isinstance(m, core.ToolMessage) else m.id for m in request.messages}
    return ids | {each.interrupt_id for each in request.resume or ()}


def _output_in(events: Sequence[Event], run_id: str | None) -> Any:
    """A workflow's result is no message."""
    last = next((e for e in reversed(events) if e.output is not None or e.content), None)
    return public_event(last, run_id).output if last else None


def _interrupt_for(waiting: open_calls.Call, run_id: str | None) -> Interrupt:
    calls = public_event(waiting.event, run_id).get_function_calls()
    call = next(each for each in calls if each.id == waiting.id)
    args, is_confirmation = call.args or {}, call.name == _adk.CONFIRMATION_CALL
    return Interrupt(
        id=waiting.id,
        reason=_REASONS[call.name or ""],
        message=(args.get("toolConfirmation") or {}).get("hint") or args.get("message"),
        tool_call_id=open_calls.asked_about(call),
        response_schema=_CONFIRMATION_SCHEMA if is_confirmation else args.get("response_schema"),
        metadata={"adk": args},
    )
