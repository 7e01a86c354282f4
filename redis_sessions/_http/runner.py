"""The Runner that ADK's A2A, trigger and reasoning-engine routes get. Its turns are runs."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import RunConfig
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from google.genai import types

from .. import _adk_server
from .._runs.model import MAX_UNREAD, RunEndedError
from .._runs.request import RunRequest
from .._sessions.compacted.config import for_app_of
from . import following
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
        replica = self._replica
        request = RunRequest(
            new_message=new_message,
            state_delta=state_delta,
            run_config=run_config,
            invocation_id=invocation_id,
        )
        owner = replica.backend.session(self.app_name, user_id, session_id)
        # These callers cannot resume. If the replica stops they are told that it failed, and may
        # send it again; and the agent waits for them, so that they miss no frame.
        pace = asyncio.Semaphore(MAX_UNREAD)
        started = await replica.worker.start(owner, request, moves="never", pace=pace)
        try:
            async with following.events_of(replica, started) as events:
                async for frame in events:
                    if frame.kind == "event":
                        pace.release()
                        yield frame.event()
        except RunEndedError as ended:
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
