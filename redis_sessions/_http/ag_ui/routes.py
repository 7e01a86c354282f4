"""The route that runs an agent for an AG-UI page, and the one that stops it."""

import asyncio
import contextlib
import logging
from typing import Any

from ag_ui.core import RunAgentInput, RunErrorEvent
from ag_ui.encoder import EventEncoder
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from starlette.requests import ClientDisconnect

from ... import _adk_server
from ..._store.keys import Owner
from .. import following, sse
from ..bodies import RunReply, run_reply
from ..errors import REFUSALS, bad_input, status_of, told
from ..replica import AG_UI, Replica
from ..scope_keys import RUN_ID, STREAM_ERROR
from ..shutdown import ShuttingDownError
from . import reply, starting

logger = logging.getLogger("redis_sessions")

_ENCODER = EventEncoder()


class StopRequest(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    thread_id: str
    run_id: str | None = None


def add_ag_ui_routes(app: FastAPI, replica: Replica) -> None:
    starting.serve_toolsets()

    def thread_of(app_name: str, user_id: str, thread_id: str) -> Owner:
        if not thread_id.strip():
            raise HTTPException(422, "The threadId is empty")
        return replica.backend.session(app_name, user_id, thread_id)

    @app.post(AG_UI, **sse.IN_SCHEMA)
    async def run_ag_ui(
        app_name: str, user_id: str, body: RunAgentInput, request: Request
    ) -> Response:
        """Runs what is new in a thread, or joins the run with that `runId`, as AG-UI's events."""
        if replica.drain.has_begun:
            raise ShuttingDownError
        thread = thread_of(app_name, user_id, body.thread_id)
        if not body.run_id:
            raise HTTPException(422, "The runId is empty")
        await _adk_server.enter_app(replica.adk, app_name)
        session = await replica.session(thread)
        with bad_input(422):
            runs = await starting.start(replica, thread, body, session)
        if runs:
            request.scope[RUN_ID] = runs[-1].run.id
        request.scope[STREAM_ERROR] = _error_block

        async def produce(stream: sse.Stream) -> None:
            events = reply.Reply(replica, thread, body).events(runs, session)
            async with following.while_wanted(replica, request, runs), contextlib.aclosing(events):
                await stream.open()
                try:
                    async for event in events:
                        await stream.write(_ENCODER.encode(event).encode())
                except ClientDisconnect:
                    raise
                except Exception as error:
                    if not isinstance(error, REFUSALS):
                        logger.exception("An AG-UI stream on %s failed.", thread)
                    await stream.write(_error_block(told(error, str(error)), status_of(error)))

        return sse.EventStream(produce)

    @app.post(AG_UI + "/stop", response_model=list[RunReply])
    async def stop_ag_ui(app_name: str, user_id: str, body: StopRequest) -> list[dict[str, Any]]:
        """Cancels the run with that `runId`, or without one all that the thread has under way."""
        thread, worker = thread_of(app_name, user_id, body.thread_id), replica.worker
        if body.run_id is None:
            runs = await worker.unfinished(thread)
        elif not (runs := (await starting.runs_of(replica, thread, body.run_id))[::-1]):
            raise HTTPException(404, "This thread has no run with that runId")
        stopped = await asyncio.gather(*(worker.cancel(thread, run.id) for run in runs))
        return [*map(run_reply, stopped)]


def _error_block(text: str, status: int) -> bytes:
    """For a stream that cannot go on, though its run may."""
    return _ENCODER.encode(RunErrorEvent(message=text, code=str(status))).encode()
