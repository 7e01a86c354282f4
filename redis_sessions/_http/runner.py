"""The Runner that ADK's own routes get. The reasoning-engine routes' turns are runs through it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import RunConfig
from google.adk.events import Event
from google.adk.runners import Runner
from google.genai import types

from .. import _adk_server
from .._common.caller import current_caller
from .._runs.live import LiveCall
from .._runs.model import MAX_UNREAD, RunEndedError
from .._runs.request import RunRequest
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
    """The agent itself runs in the plain Runner."""

    def __init__(self, replica: Replica, plain: Runner) -> None:
        super().__init__(
            app=plain.app,
            app_name=plain.app_name,
            session_service=plain.session_service,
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
        replica = self._replica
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
            raise ended.__cause__ or ended  # noqa: B904 - as ADK's own Runner raises it
        except ShuttingDownError:
            raise
        except BaseException:
            await following.cancel(replica, started)
            raise

    async def run_live(self, **arguments: Any) -> AsyncGenerator[Event]:
        """Its route holds the turn, as does that of a rewind."""
        config = self._replica.settings.applied(self.plain, arguments.pop("run_config", None))
        events = self.plain.run_live(**arguments, run_config=config)
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event
        except Exception as error:
            if call := LiveCall.current():
                call.failure = call.failure or error
            raise

    async def rewind_async(self, **arguments: Any) -> None:
        await self.plain.rewind_async(**arguments)
