"""ADK's Pub/Sub and Eventarc triggers. A message has one session, however often it is delivered."""

import contextlib
import functools
import json
import uuid
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from fastapi import FastAPI
from google.adk.agents import RunConfig
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types
from starlette.requests import HTTPConnection

from .. import _adk_server
from .._common.caller import current_caller
from .._runs.model import RunEndedError, Status
from .._runs.request import RunRequest
from .._runs.worker import Started
from .._store.keys import Owner
from . import following
from .replica import Replica
from .scope_keys import RUN_ID

_PATHS = "/apps/{app_name}/trigger/pubsub", "/apps/{app_name}/trigger/eventarc"
_MESSAGES = uuid.UUID("7b1c0a52-3f0e-4d1d-8a47-6f2f6f1d9e30")

_STATUS_KEY = "trigger_status"
"""In the session's state, as Pub/Sub keeps a message for longer than we keep a run's record."""

_delivery: ContextVar[tuple[HTTPConnection, str | None]] = ContextVar("redis_sessions_delivery")
"""The request, and the session of its message, if that has an id."""


def add_trigger_routes(app: FastAPI, replica: Replica) -> None:
    served = [path for path in _PATHS if any(vars(r).get("path") == path for r in app.routes)]
    if served:
        _adk_server.run_triggers_with(app, served[0], functools.partial(_run, replica))
    for path in served:
        _adk_server.wrap_route(app, "POST", path, _note_delivery)


async def _note_delivery(
    serve: Callable[[], Awaitable[Any]], connection: HTTPConnection, req: Any, **_: Any
) -> Any:
    """An id is unique only for its subscription, or its source."""
    headers, fields = connection.headers, vars(req)
    # With these headers, the body is the event's own data, which may have any fields.
    source = headers.get("ce-source") or fields.get("source")
    id = headers.get("ce-id") or fields.get("id") or (req.message and req.message.messageId)
    name = json.dumps([req.subscription, source, id])
    _delivery.set((connection, str(uuid.uuid5(_MESSAGES, name)) if id else None))
    return await serve()


async def _run(
    replica: Replica,
    *,
    app_name: str,
    user_id: str,
    message_text: str,
    session_id: str,
    session_state: dict[str, Any] | None = None,
) -> list[Event]:
    """ADK calls it again after a model's 429, and answers any other exception with a 500."""
    connection, of_message = _delivery.get()
    ids = {"app_name": app_name, "user_id": user_id, "session_id": of_message or session_id}
    await _adk_server.enter_app(replica.adk, app_name)
    with contextlib.suppress(AlreadyExistsError):
        await replica.service.create_session(**ids, state=session_state)
    limit = _adk_server.max_llm_calls(replica.adk)
    request = RunRequest(
        new_message=types.Content(role="user", parts=[types.Part(text=message_text)]),
        run_config=None if limit is None else RunConfig(max_llm_calls=limit),
        caller=current_caller(),
    )
    session = replica.backend.session(**ids)
    found = await replica.service.get_session(**ids, config=GetSessionConfig(num_recent_events=0))
    if not (status := found and found.state.get(_STATUS_KEY)):
        started = await _join_or_start(replica, session, request)
        connection.scope[RUN_ID] = started.run.id
        status = await _status_at_end(replica, started)
        await replica.service.update_state(**ids, delta={_STATUS_KEY: status})
    if status == "interrupted":
        raise RuntimeError("The message's run was interrupted, and is not repeated")
    return []


async def _join_or_start(replica: Replica, session: Owner, request: RunRequest) -> Started:
    """The message runs again only behind a run that failed."""
    runs = (await replica.worker.page(session, 1, None)).items
    if runs and runs[0].status != "failed":
        return Started(session, runs[0])
    key = f"delivery after {runs[0].id if runs else 'none'}"
    return await replica.worker.start(session, request, idempotency_key=key, fingerprint=key)


async def _status_at_end(replica: Replica, started: Started) -> Status:
    """Raises what a run has failed with."""
    if started.run.ended_at is not None and started.run.status != "failed":
        return started.run.status  # and its frames may be gone
    try:
        async with contextlib.aclosing(following.events(replica, started)) as frames:
            async for _ in frames:
                pass
    except RunEndedError as ended:
        if ended.run.status == "failed":
            raise ended.__cause__ or ended  # noqa: B904 - ADK goes by the error's type
        return ended.run.status
    return "succeeded"
