"""Pages of sessions and events, and a turn for each of ADK's routes that append and are no run."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from google.adk.events import Event
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from starlette.requests import HTTPConnection

from .. import _adk_server
from .._codec.values import clean_text
from .._common.errors import TurnLostError, not_found
from .._common.limits import MAX_PAGE
from .._runs.client import CANCEL_SECONDS
from .._sessions.drafts import draft
from .._store.executor import failing_as
from .._store.keys import Owner
from .._turns.ticket import CallUnderWayError, Purpose
from .bodies import DEFAULT_LIMIT, PAGE_RESPONSES, Limit, json_reply, page_reply
from .errors import bad_input
from .replica import SESSION, SESSIONS, Replica
from .sse import while_connected

Serve = Callable[[], Awaitable[Any]]


def add_paging_routes(app: FastAPI, replica: Replica) -> None:
    service, list_all = replica.service, _adk_server.remove_route(app, "GET", SESSIONS).endpoint

    @app.get(
        SESSIONS,
        response_model=list[Session],
        response_model_exclude_none=True,
        responses=PAGE_RESPONSES,
    )
    async def list_sessions(
        app_name: str,
        user_id: str,
        request: Request,
        limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE)] = None,
        cursor: str | None = None,
    ) -> Any:
        """All of a user's sessions, or with `limit` a page, the most recently updated first."""
        if limit is None and cursor is None:
            return await list_all(app_name=app_name, user_id=user_id)
        limit = limit or DEFAULT_LIMIT
        with bad_input(400):
            page = await service.page_sessions(
                app_name=app_name, user_id=user_id, limit=limit, cursor=cursor
            )
        items = (
            _adk_server.for_client(each)
            for each in page.items
            if not _adk_server.is_from_eval(each)
        )
        return page_reply(replica.adk, request, items, limit, page.next_cursor)

    @app.get(SESSION + "/events", response_model=list[Event], responses=PAGE_RESPONSES)
    async def page_events(
        app_name: str,
        user_id: str,
        session_id: str,
        request: Request,
        limit: Limit = DEFAULT_LIMIT,
        cursor: str | None = None,
    ) -> Response:
        """A page of the session's events, the last appended first."""
        with bad_input(400):
            page = await service.page_events(
                app_name=app_name,
                user_id=user_id,
                session_id=session_id,
                limit=limit,
                cursor=cursor,
            )
        items = map(_adk_server.for_client, page.items)
        return page_reply(replica.adk, request, items, limit, page.next_cursor)


class AppendingRoutes:
    """ADK's handlers, each with a bare ticket around it. The turn is free before they answer."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.wrappers: dict[tuple[str, str], Callable[..., Awaitable[Any]]] = {
            ("POST", SESSIONS): self._create,
            ("PATCH", SESSION): self._update,
        }
        if _adk_server.can_rewind():
            self.wrappers["POST", SESSION + "/rewind"] = self._rewind

    def add_to(self, app: FastAPI) -> None:
        for (method, path), wrapper in self.wrappers.items():
            _adk_server.wrap_route(app, method, path, wrapper)

    async def _update(self, serve: Serve, connection: HTTPConnection, req: Any, **ids: Any) -> Any:
        replica, owner = self._replica, self._replica.backend.session(**ids)
        with contextlib.suppress(CallUnderWayError):
            return await self._in_turn(serve, connection, owner, replica.turn_wait, "update")
        # With no event, which would make the call's Session stale.
        await replica.service.update_state(**ids, delta=req.state_delta)
        if not (session := await replica.service.get_session(**ids)):
            raise not_found(owner.session)
        return json_reply(_adk_server.for_client(session))

    async def _create(self, serve: Serve, connection: HTTPConnection, req: Any, **ids: str) -> Any:
        # ADK creates the session and then appends each event, so a bad one would leave a part.
        with bad_input(422):
            for event in (req and req.events) or ():
                draft(event, self._replica.backend.options.max_event_bytes)
        serve = _in_several_writes(serve)
        if req is None or req.session_id is None:
            return await serve()
        owner = self._replica.backend.session(**ids, session_id=req.session_id)
        # Clients create a session before each message, and that must not wait for its reply.
        if await self._replica.service.get_session(
            **ids, session_id=req.session_id, config=GetSessionConfig(num_recent_events=0)
        ):
            raise HTTPException(409, f"Session already exists: {req.session_id}")
        return await self._in_turn(serve, connection, owner, self._replica.turn_wait)

    async def _rewind(self, serve: Serve, connection: HTTPConnection, req: Any, **ids: str) -> Any:
        replica = self._replica
        owner, wait = replica.backend.session(**ids), replica.turn_wait
        if replica.on_busy == "reject":
            wait = 0
        elif replica.on_busy == "interrupt":
            await self._cancel_runs(owner, ids, req.rewind_before_invocation_id)
            wait += CANCEL_SECONDS
        return await self._in_turn(_in_several_writes(serve), connection, owner, wait)

    async def _cancel_runs(self, owner: Owner, ids: dict[str, Any], target: str) -> None:
        """The last first, unless the rewind is sure to be refused."""
        if not (session := await self._replica.service.get_session(**ids)):
            return
        if all(event.invocation_id != target for event in session.events):
            raise HTTPException(404, f"Invocation ID not found: {clean_text(target)}")
        for run in await self._replica.worker.unfinished(owner):
            # With no wait, or a message sent meanwhile would get ahead of the rewind.
            await self._replica.worker.cancel(owner, run.id, wait=0)

    async def _in_turn(
        self,
        serve: Serve,
        connection: HTTPConnection,
        owner: Owner,
        wait: float,
        purpose: Purpose = "turn",
    ) -> Any:
        replica = self._replica
        async with contextlib.AsyncExitStack() as holding:
            async with contextlib.AsyncExitStack() as waiting:
                await waiting.enter_async_context(replica.drain.limit())
                if replica.on_disconnect == "abort" and isinstance(connection, Request):
                    await waiting.enter_async_context(while_connected(connection.receive))
                await holding.enter_async_context(replica.turn(owner, wait, purpose))
            reply = await serve()
            with contextlib.suppress(TurnLostError):  # the work is done all the same
                await holding.aclose()
            return reply


def _in_several_writes(serve: Serve) -> Serve:
    """The call that fails need not be the first write."""

    async def relabelled() -> Any:
        with failing_as(may_have_landed=True):
            return await serve()

    return relabelled
