"""The Runner that ADK's A2A, trigger and reasoning-engine routes get. Its turns are runs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import HTTPException
from google.adk.agents import RunConfig
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from google.genai import types

from .. import _adk_server
from .._common.caller import current_caller, is_end_user
from .._runs.model import MAX_UNREAD, RunEndedError
from .._runs.request import RunRequest
from .._sessions.compacted.config import for_app_of
from .._store.keys import Owner
from . import error_text, following
from .errors import REFUSALS, status_of, told
from .login.rights import fields_in
from .replica import Replica
from .shutdown import ShuttingDownError


def lend_runners(replica: Replica) -> None:
    lent: dict[str, _ServedRunner] = {}

    async def runner_for(app_name: str) -> Runner:
        plain = await _adk_server.plain_runner(replica.adk, app_name)
        if app_name not in lent or lent[app_name].plain is not plain:  # ADK may reload an app
            lent[app_name] = _ServedRunner(replica, plain)
        return lent[app_name]

    _adk_server.lend_runners(replica.adk, runner_for)


class _ServedRunner(Runner):
    """The agent itself runs in the plain Runner, and sees only that one's session service."""

    def __init__(self, replica: Replica, plain: Runner) -> None:
        reading = for_app_of(plain) if replica.settings.skip_compacted else None
        super().__init__(
            app=plain.app,
            app_name=plain.app_name,
            session_service=_SessionsBeforeTurn(replica.service, reading),
            artifact_service=plain.artifact_service,
            memory_service=plain.memory_service,
            credential_service=plain.credential_service,
        )
        self.plain, self._replica = plain, replica

    async def run_async(  # type: ignore[override]
        self,
        *,
        user_id: str,
        session_id: str,
        new_message: types.Content | None = None,
        invocation_id: str | None = None,
        state_delta: dict[str, Any] | None = None,
        run_config: RunConfig | None = None,
    ) -> AsyncGenerator[Event]:
        """It takes no `abort_signal`, so ADK stops it by cancelling its task."""
        request = RunRequest(
            new_message=new_message,
            state_delta=state_delta,
            run_config=run_config,
            invocation_id=invocation_id,
            caller=current_caller(),
        )
        owner = self._replica.backend.session(self.app_name, user_id, session_id)
        turn = self._turn_of_end_user if is_end_user(request.caller) else self._turn
        async with contextlib.aclosing(turn(owner, request)) as events:
            async for event in events:
                yield event

    async def _turn_of_end_user(self, owner: Owner, request: RunRequest) -> AsyncGenerator[Event]:
        """By A2A, whose task fails with the text of an error event, and keeps that text."""
        assert request.caller
        asked = request.for_runner() | {"run_config": None}  # ADK's executor builds that
        fields = dict(zip(("app_name", "user_id", "session_id"), owner.ids, strict=True))
        try:
            await self._replica.rights.check(request.caller, fields | fields_in(asked.items()))
            async with contextlib.aclosing(self._turn(owner, request)) as events:
                async for event in events:
                    yield event
            return
        except HTTPException as refusal:
            code, text = str(refusal.status_code), refusal.detail
        except REFUSALS as error:
            code, text = str(status_of(error)), told(error, str(error))
        yield Event(author=self.agent.name, error_code=code, error_message=text)

    async def _turn(self, owner: Owner, request: RunRequest) -> AsyncGenerator[Event]:
        replica, is_for_end_user = self._replica, is_end_user(request.caller)
        # These callers cannot resume. If the replica stops they are told that it failed, and may
        # send it again; and the agent waits for them, so that they miss no frame.
        pace = asyncio.Semaphore(MAX_UNREAD)
        started = await replica.worker.start(owner, request, moves="never", pace=pace)
        try:
            async with following.events_of(replica, started) as events:
                async for frame in events:
                    if frame.kind == "event":
                        pace.release()
                        event = frame.event()
                        yield _plain(event, started.run.id) if is_for_end_user else event
        except RunEndedError as ended:
            if is_for_end_user:
                raise
            raise ended.__cause__ or ended  # noqa: B904 - a trigger retries some types of error
        except ShuttingDownError:
            raise
        except BaseException:
            await following.cancel(replica, started)
            raise

    def run_live(self, **arguments: Any) -> AsyncGenerator[Event]:
        """Its route holds the turn, as does that of a rewind."""
        config = self._replica.settings.applied(self.plain, arguments.pop("run_config", None))
        return self.plain.run_live(**arguments, run_config=config)

    async def rewind_async(self, **arguments: Any) -> None:
        await self.plain.rewind_async(**arguments)


def _plain(event: Event, run_id: str) -> Event:
    fields = event.model_dump(by_alias=True, exclude_none=True)
    plain = error_text.left_out_of_events(fields, run_id)
    return event if plain == fields else Event.model_validate(plain)


class _SessionsBeforeTurn(BaseSessionService):
    """For the A2A executors, which look for their session and create it before they ask to run."""

    def __init__(self, service: BaseSessionService, reading: GetSessionConfig | None) -> None:
        self._service, self._reading = service, reading

    async def get_session(self, **arguments: Any) -> Session | None:
        """One of them reads the whole session, only to see that it exists."""
        arguments.setdefault("config", self._reading)
        return await self._service.get_session(**arguments)

    async def create_session(self, *, state: Any = None, **ids: Any) -> Session:
        """Two first messages to one context both create it, and the second must get the first's."""
        try:
            return await self._service.create_session(**ids, state=state)
        except AlreadyExistsError:
            if found := await self._service.get_session(**ids):
                return found
            raise

    async def list_sessions(self, **ids: Any) -> ListSessionsResponse:
        return await self._service.list_sessions(**ids)

    async def delete_session(self, **ids: Any) -> None:
        await self._service.delete_session(**ids)

    async def append_event(self, session: Session, event: Event) -> Event:
        return await self._service.append_event(session, event)
