"""ADK's FastAPI app on a RedisSessionService, safe to run on many replicas."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, get_args

from fastapi import FastAPI, Header, Response
from fastapi.exceptions import RequestValidationError
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.errors.input_validation_error import InputValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from ._artifacts.service import RedisArtifactService, max_bytes_of
from ._common.errors import StoreUnavailableError
from ._common.options import seconds, wait_seconds
from ._http import answering, refusals
from ._http.adk_server import api_server_of
from ._http.attended import add_attended_routes
from ._http.changes import stream_changes
from ._http.draining import Drain
from ._http.hosting import Hosting, OnDisconnect
from ._http.paging import add_paging_routes
from ._http.run_routes import add_run_routes
from ._http.runners import make_runners_take_turns
from ._http.services import check_nothing_is_left_on_disk, companions_of, service_uris
from ._http.skipping import give_whole_sessions_to
from ._http.turns import TurnMiddleware
from ._http.withholding import WithholdingMiddleware
from ._runs.model import OnBusy, Settings, check_on_busy
from ._sessions.service import RedisSessionService, archive_of, backend_of

__all__ = ["create_app"]

_READY_SECONDS = 2.0


def create_app(
    *,
    agents_dir: str | os.PathLike[str],
    service: RedisSessionService,
    archive: str | None = None,
    share_all: bool = True,
    skip_compacted: bool = False,
    turn_wait: float | timedelta = 30,
    turn_lease: float | timedelta = 10,
    shutdown_grace: float | timedelta = 7,
    on_disconnect: OnDisconnect = "continue",
    on_busy: OnBusy = "enqueue",
    run_timeout: float | timedelta = 3600,
    repeatable_tools: Iterable[str] = (),
    **adk_options: Any,
) -> FastAPI:
    """Use it in place of ADK's `get_fast_api_app`. Like that app, it has no login.

    Args:
        agents_dir: A folder of agents, or one agent's folder.
        service: Where the sessions are kept.
        archive: The URL of the SQL archive, which `service` then uses in place of its own.
        share_all: Keep artifacts and memory there too, unless `artifact_service_uri` or
            `memory_service_uri` names another place. Those take our URLs as well as ADK's.
        skip_compacted: Run every agent with `SkipCompacted`, and the overlap of its app.
        turn_wait: Seconds that a request waits for its session's turn before it gets a 409.
        turn_lease: Seconds after this replica dies until another may take its turns and runs.
        shutdown_grace: Seconds that the turns under way get to finish after SIGTERM.
        on_disconnect: Whether a run of `/run` or `/run_sse` goes on when its client leaves.
        on_busy: What a run or a rewind does when its session has a turn under way.
        run_timeout: Seconds that a run may take, over all its attempts.
        repeatable_tools: Names or globs of tools that may run again after an interruption.
        **adk_options: For `get_fast_api_app`. `web` is False by default.
    """
    if not isinstance(service, RedisSessionService):
        raise TypeError(f"service must be a RedisSessionService, not {type(service).__name__}")
    if "session_service_uri" in adk_options:
        raise TypeError("create_app takes service= in place of session_service_uri")
    wait, folder = wait_seconds("turn_wait", turn_wait), Path(agents_dir).resolve()
    check_on_busy(on_busy)
    if on_disconnect not in get_args(OnDisconnect):
        raise ValueError(f"on_disconnect must be one of {', '.join(get_args(OnDisconnect))}")
    settings = Settings.checked(
        repeatable_tools,
        lease=seconds("turn_lease", turn_lease),
        run_timeout=run_timeout,
        shutdown_grace=shutdown_grace,
    )

    if archive:
        archive_of(service).use(archive)
    if share_all:
        check_nothing_is_left_on_disk(folder, backend_of(service), adk_options)
    adk_options |= service_uris(service, adk_options, share_all=share_all)
    adk_options.setdefault("web", False)
    app = get_fast_api_app(agents_dir=str(folder), **adk_options)

    hosting = Hosting(
        service=service,
        adk=api_server_of(app),
        settings=settings,
        turn_wait=wait,
        on_busy=on_busy,
        on_disconnect=on_disconnect,
        skip_compacted=skip_compacted,
    )
    if skip_compacted:
        give_whole_sessions_to(hosting.adk.memory_service)
    _add_routes(app, service, hosting.drain)
    add_attended_routes(app, hosting)
    add_run_routes(app, hosting)
    add_paging_routes(app, hosting)
    _add_middleware(app, hosting)
    _extend_lifespan(app, hosting)
    make_runners_take_turns(app, hosting)
    return app


def _add_middleware(app: FastAPI, hosting: Hosting) -> None:
    largest = backend_of(hosting.service).options.max_event_bytes
    if isinstance(hosting.adk.artifact_service, RedisArtifactService):
        largest = max(largest, max_bytes_of(hosting.adk.artifact_service))
    limit = answering.body_limit(largest)
    # Innermost, so that a request has passed ADK's own checks before it can hold a turn.
    app.user_middleware += [
        Middleware(WithholdingMiddleware, routes=list(app.routes)),
        Middleware(answering.AnswerMiddleware, routes=list(app.routes), max_body_bytes=limit),
        Middleware(TurnMiddleware, hosting=hosting),
    ]
    answering.expose_headers(app)
    app.add_exception_handler(HTTPException, refusals.unwrap)
    app.add_exception_handler(InputValidationError, refusals.refuse_artifact_request)
    app.add_exception_handler(RequestValidationError, refusals.name_invalid_fields)


def _add_routes(app: FastAPI, service: RedisSessionService, drain: Drain) -> None:
    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """200 if Redis answers and will take writes, otherwise 503."""
        try:
            async with drain.limit(), asyncio.timeout(_READY_SECONDS):
                await backend_of(service).client.refuse_eviction()
        except TimeoutError:
            raise StoreUnavailableError("Redis did not answer in time") from None
        return {"status": "ready"}

    @app.get("/apps/{app_name}/users/{user_id}/changes")
    async def changes(
        app_name: str,
        user_id: str,
        session_id: str | None = None,
        last_event_id: Annotated[str | None, Header()] = None,
    ) -> Response:
        """Server-Sent Events for the state that a user, or one session of theirs, sees."""
        ids = app_name, user_id, session_id
        return await stream_changes(service, drain, ids, last_event_id or None)


def _extend_lifespan(app: FastAPI, hosting: Hosting) -> None:
    adk_lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as closing:
            for companion in companions_of(hosting.adk):
                closing.push_async_callback(companion.close)
            # Ours ends first, as ADK's closes the runners.
            async with adk_lifespan(app) as state, hosting.lifespan():
                yield state

    app.router.lifespan_context = lifespan
