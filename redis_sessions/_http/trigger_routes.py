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
from google.genai import types
from starlette.requests import HTTPConnection

from .. import _adk_server
from .._common.caller import current_caller
from .._runs.model import RunEndedError
from .._runs.recovery.trail import STATUS_KEY
from .._runs.request import RunRequest
from .._runs.worker import Started
from .._store.keys import Owner
from . import following
from .replica import Replica
from .scope_keys import RUN_ID

_PATHS = "/apps/{app_name}/trigger/pubsub", "/apps/{app_name}/trigger/eventarc"
_MESSAGES = uuid.UUID("7b1c0a52-3f0e-4d1d-8a47-6f2f6f1d9e30")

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
    source = fields.get("source") or headers.get("ce-source")
    id = fields.get("id") or headers.get("ce-id") or (req.message and req.message.messageId)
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
    if started := await _join_or_start(replica, replica.backend.session(**ids), request):
        connection.scope[RUN_ID] = started.run.id
        try:
            async with contextlib.aclosing(following.events(replica, started)) as frames:
                async for _ in frames:
                    pass
        except RunEndedError as ended:
            if ended.run.status != "cancelled":  # whoever did that wants no other delivery
                raise ended.__cause__ or ended  # noqa: B904 - ADK goes by the error's type
    return []


async def _join_or_start(replica: Replica, session: Owner, request: RunRequest) -> Started | None:
    """None if the message has been dealt with. It runs again only behind a run that failed."""
    runs = (await replica.worker.page(session, 1, None)).items
    if runs and runs[0].ended_at is None:
        return Started(session, runs[0])
    status = runs[0].status if runs else await _status_of_forgotten_run(replica, session)
    if status in ("succeeded", "cancelled"):
        return None
    if status == "interrupted":
        raise RuntimeError(f"The message's run on {session} was interrupted, and is not repeated")
    key = f"delivery after {runs[0].id if runs else 'none'}"
    return await replica.worker.start(session, request, idempotency_key=key, fingerprint=key)


async def _status_of_forgotten_run(replica: Replica, session: Owner) -> str | None:
    """Pub/Sub keeps a message for longer than we keep a run's record."""
    found = await replica.session(session)
    said = [e for e in (found.events if found else []) if not e.actions.compaction]
    if not said or (await replica.worker.page(session, 1, None)).items:  # a rival's has just begun
        return None
    if stopped := (said[-1].custom_metadata or {}).get(STATUS_KEY):
        return str(stopped)
    has_replied = said[-1].author != "user" and said[-1].is_final_response()
    return "succeeded" if has_replied and not said[-1].error_code else "failed"
