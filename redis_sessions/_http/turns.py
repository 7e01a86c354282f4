"""Gives the session's turn to each request that appends to it and is no run."""

import contextlib
import json
from collections import deque
from collections.abc import Mapping
from typing import Any

from google.adk.events import Event
from pydantic import TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Match, Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._codec.values import clean_text
from .._common.errors import StoreUnavailableError, TurnLostError
from .._common.limits import check_name
from .._sessions.drafts import draft
from .._sessions.service import backend_of
from .adk_server import CAN_REWIND
from .hosting import SESSION, SESSIONS, Hosting
from .refusals import bad_input
from .streaming import while_connected

_IDS = ("app_name", "user_id", "session_id")
_EVENTS = TypeAdapter(list[Event])
_RUNS_PER_PAGE = 50
_LAST_WORDS_SECONDS = 0.25


def _unserved() -> None:
    """These routes only recognise requests; ADK's own serve them."""


_REWIND = Route(SESSION + "/rewind", _unserved, methods=["POST"])
_CREATE = Route(SESSIONS, _unserved, methods=["POST"])
APPENDING_ROUTES: tuple[BaseRoute, ...] = (
    WebSocketRoute("/run_live", _unserved),
    _CREATE,
    Route(SESSION, _unserved, methods=["PATCH"]),
    *([_REWIND] if CAN_REWIND else []),
)


class TurnMiddleware:
    """Holds a session's turn for as long as a request that appends to it runs."""

    def __init__(self, app: ASGIApp, *, hosting: Hosting) -> None:
        self._app = app
        self._hosting = hosting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        route, given = _match(scope)
        body, replay = b"", receive
        if route and scope["type"] == "http":
            body, replay = await _read_body(receive)
        if route is _CREATE:
            self._check_first_events(body)
        ids = self._session_of(scope, body, given) if route else {}
        if not ids:
            return await self._serve(route, scope, replay, send)
        wait = self._hosting.turn_wait
        if route is _REWIND and self._hosting.on_busy == "reject":
            wait = 0
        elif route is _REWIND and self._hosting.on_busy == "interrupt":
            await self._make_way_for_rewind(ids, body)

        # A reply is held back until the turn is free, or the client's next request could meet it.
        held: list[Message] = []

        async def hold(message: Message) -> None:
            held.append(message)

        try:
            async with contextlib.AsyncExitStack() as stack:
                await self._take_turn(
                    stack, ids, wait, receive if scope["type"] == "http" else None
                )
                await self._serve(route, scope, replay, hold if scope["type"] == "http" else send)
        except (TurnLostError, StoreUnavailableError):
            if not held:  # otherwise the work is done, and only the release failed
                raise
        for message in held:
            await send(message)

    async def _serve(
        self, route: BaseRoute | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # A moment more than our own routes take, so that they can end their streams in words.
        grace = self._hosting.settings.shutdown_grace + _LAST_WORDS_SECONDS
        try:
            async with self._hosting.drain.limit(grace):
                await self._app(scope, receive, send)
        except StoreUnavailableError as error:
            # These make several calls, and the one that failed need not be the first write.
            error.may_have_landed |= route in (_CREATE, _REWIND)
            raise

    async def _take_turn(
        self,
        stack: contextlib.AsyncExitStack,
        ids: dict[str, Any],
        wait: float,
        receive: Receive | None,
    ) -> None:
        hosting = self._hosting
        turn = hosting.service.turn(**ids, wait=wait, lease=hosting.settings.lease)
        async with contextlib.AsyncExitStack() as waiting:
            await waiting.enter_async_context(hosting.drain.limit())
            if receive and hosting.on_disconnect == "abort":
                await waiting.enter_async_context(while_connected(receive))
            await stack.enter_async_context(turn)

    def _check_first_events(self, body: bytes) -> None:
        """ADK creates the session and then appends each event, so a bad one would leave a part."""
        try:
            events = _EVENTS.validate_python(_fields_in(body, "events")["events"] or [])
        except ValidationError:
            return  # ADK refuses it
        with bad_input(422):
            for event in events:
                draft(event, backend_of(self._hosting.service).options.max_event_bytes)

    async def _make_way_for_rewind(self, ids: dict[str, Any], body: bytes) -> None:
        """Cancels the session's runs, the last first, unless the rewind is sure to be refused."""
        (target,) = _fields_in(body, "rewind_before_invocation_id").values()
        if not isinstance(target, str):
            raise HTTPException(422, "rewindBeforeInvocationId must be a string")
        if not (session := await self._hosting.service.get_session(**ids)):
            return
        if all(event.invocation_id != target for event in session.events):
            raise HTTPException(404, f"Invocation ID not found: {clean_text(target)}")
        supervisor, owner, cursor = self._hosting.supervisor, self._hosting.session(**ids), None
        while True:
            page = await supervisor.page(owner, _RUNS_PER_PAGE, cursor)
            for run in page.items:
                if run.ended_at is None:
                    await supervisor.cancel(owner, run.id)
                if run.started_at is not None:  # so all before it have ended
                    return
            if not (cursor := page.next_cursor):
                return

    def _session_of(self, scope: Scope, body: bytes, in_path: dict[str, Any]) -> dict[str, Any]:
        """No ids for a malformed request, which ADK will refuse."""
        if scope["type"] == "websocket":
            given: dict[str, Any] = dict(QueryParams(scope["query_string"]))
        else:
            given = in_path if "session_id" in in_path else _fields_in(body, *_IDS) | in_path
        given["app_name"] = given.get("app_name") or self._hosting.adk.default_app_name
        if not all(isinstance(given.get(name), str) for name in _IDS):
            return {}
        return {name: check_name(name, given[name]) for name in _IDS}


def _match(scope: Scope) -> tuple[BaseRoute | None, dict[str, Any]]:
    for route in APPENDING_ROUTES:
        match, found = route.matches(scope)
        if match is Match.FULL:
            return route, found["path_params"]
    return None, {}


async def _read_body(receive: Receive) -> tuple[bytes, Receive]:
    """The body, and a way to receive it again."""
    messages = deque([await receive()])
    while messages[-1].get("more_body"):
        messages.append(await receive())
    if messages[-1]["type"] == "http.disconnect":
        raise ClientDisconnect

    async def replay() -> Message:
        return messages.popleft() if messages else await receive()

    return b"".join(message.get("body", b"") for message in messages), replay


def _fields_in(body: bytes, *names: str) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, Mapping):
        fields = {}
    return {name: fields.get(to_camel(name), fields.get(name)) for name in names}
