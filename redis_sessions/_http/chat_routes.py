"""`/run` and `/run_sse`: each starts a run, and follows it on the request that asked."""

import contextlib
import time
import traceback
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from google.adk.cli.api_server import RunAgentRequest
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from starlette.requests import ClientDisconnect

from .. import _adk_server
from .._codec.values import clean_text
from .._common.caller import is_for_end_user
from .._runs.model import Moves, RunEndedError, message_in_mid_turn
from .._runs.store import SealedFrame
from .._runs.worker import Started
from . import bodies, following, sse
from .errors import REFUSALS, answer_to, status_of, told
from .replica import Replica
from .run_routes import OptionalHeader, start_run
from .shutdown import ShuttingDownError
from .sse import EventStream, Stream

_PATHS = ("/run", "/run_sse")


def add_chat_routes(app: FastAPI, replica: Replica) -> None:
    for path in _PATHS:
        _adk_server.remove_route(app, "POST", path)

    async def start(
        body: RunAgentRequest, request: Request, key: str | None, *, can_stream: bool
    ) -> Started:
        if not (app_name := body.app_name or replica.adk.default_app_name):
            raise HTTPException(400, "app_name is required when ADK_DEFAULT_APP_NAME is not set")
        if replica.drain.has_begun:
            raise ShuttingDownError
        owner = replica.backend.session(app_name, body.user_id, body.session_id)
        asked = bodies.request_in(body, replica.adk, can_stream=can_stream)
        moves: Moves = "once begun" if replica.on_disconnect == "abort" else "always"
        try:
            return await start_run(
                replica, request, owner, asked, on_busy=replica.on_busy, key=key, moves=moves
            )
        except SessionNotFoundError:
            raise HTTPException(404, f"Session not found: {body.session_id}") from None

    @contextlib.asynccontextmanager
    async def follow(
        started: Started, request: Request
    ) -> AsyncIterator[AsyncIterator[SealedFrame]]:
        async with (
            following.while_wanted(replica, request, [started]),
            following.events_of(replica, started) as events,
        ):
            yield events

    @app.post("/run", response_model=list[Event], response_model_exclude_none=True)
    async def run_agent(
        req: RunAgentRequest, request: Request, idempotency_key: OptionalHeader = None
    ) -> Response:
        """Runs a turn, and answers with its events."""
        started = await start(req, request, idempotency_key, can_stream=False)
        async with follow(started, request) as events:
            try:
                found = [each.event() async for each in events if each.kind == "event"]
                return bodies.json_reply([*map(_adk_server.for_client, found)])
            except RunEndedError as ended:
                if not ended.is_of(Exception):  # nothing was raised
                    return answer_to(ended, ended.run.error)
                if status_of(ended) != 500 or is_for_end_user():
                    return answer_to(ended)
                if ended.is_of(ValueError) and not (req.new_message or req.invocation_id):
                    raise HTTPException(422, bodies.NO_MESSAGE) from ended  # the agent needed one
                if ended.__cause__:
                    raise ended.__cause__  # noqa: B904 - for the app's own exception handlers
                return PlainTextResponse("Internal Server Error", 500)
            except REFUSALS as error:
                return answer_to(error, message_in_mid_turn(error))

    @app.post("/run_sse", **sse.IN_SCHEMA)
    async def run_agent_sse(
        req: RunAgentRequest, request: Request, idempotency_key: OptionalHeader = None
    ) -> Response:
        """Runs a turn, and streams its events."""
        started = await start(req, request, idempotency_key, can_stream=True)

        async def produce(stream: Stream) -> None:
            """Only `data:` lines, as ADK sends: its clients need not know any other kind."""
            async with follow(started, request) as events:
                await stream.open()
                try:
                    await _send_events(
                        stream, events, splits=not req.function_call_event_id, streams=req.streaming
                    )
                except ClientDisconnect:
                    raise
                except Exception as error:
                    await stream.send(_error_frame(error))

        return EventStream(produce)

    for path in _PATHS:  # each request is tried against the routes in order
        app.router.routes.insert(0, _adk_server.remove_route(app, "POST", path))


async def _send_events(
    stream: Stream, frames: AsyncIterator[SealedFrame], *, splits: bool, streams: bool
) -> None:
    last = None
    async for frame in frames:
        if frame.kind == "restart":
            if last and streams:  # ADK's clients know this mark of a reply that is broken off
                cut = last.event()
                mark = Event(author=cut.author, invocation_id=cut.invocation_id, branch=cut.branch)
                mark.partial = mark.interrupted = True
                await stream.send(_adk_server.for_client(mark))
        elif splits:
            for text in bodies.rendered(frame):
                await stream.send_json(text)
        else:
            await stream.send(_adk_server.for_client(frame.event()))
        last = frame if frame.kind == "event" else None


def _error_frame(error: BaseException) -> dict[str, Any]:
    """As ADK's own route reports a failure."""
    if is_for_end_user():
        return {"error": told(error, message_in_mid_turn(error))}
    if isinstance(error, RunEndedError):
        error = error.__cause__ or error  # whose text is whole, where the stored one may be cut
    kind = error.type_name if isinstance(error, RunEndedError) else type(error).__name__
    message = clean_text(message_in_mid_turn(error))
    details = {"error_type": kind, "error_message": message, "timestamp": time.time()}
    if _adk_server.shows_tracebacks():
        details["stacktrace"] = clean_text("".join(traceback.format_exception(error)))
    return {"error": f"{kind}: {message}", "error_details": details}
