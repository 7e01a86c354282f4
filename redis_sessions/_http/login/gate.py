"""Stands in front of every route of ADK's and ours, and decides who gets through."""

import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from fastapi import FastAPI, HTTPException
from google.adk.agents.live_request_queue import LiveRequest
from pydantic import BaseModel, ValidationError
from starlette.authentication import SimpleUser
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ... import _adk_server
from ..._common.caller import Caller, act_for, current_caller, is_end_user
from .. import sockets
from ..replica import AG_UI, Replica
from ..scope_keys import CALLER
from . import expiry, tokens
from .access import Access, access_to, method_of
from .jwt_auth import JwtAuth
from .refusals import forbidden, not_logged_in, not_yours
from .rights import fields_in

Authenticate = Callable[[HTTPConnection], Awaitable[Caller | None]]

_OWNERS = Access.OWNER, Access.OWNER_STREAM
_MAX_REQUESTS = 100
"""Of one end user at once, besides streams. A browser sends no more on one connection."""

_ANYONE = Caller("anyone")


class Gate:
    """It wraps each route itself, so the route that it judges is the one that would run."""

    def __init__(
        self, replica: Replica, auth: Authenticate, max_streams: int, *, triggers_have_login: bool
    ) -> None:
        self._replica, self._auth, self._triggers_have_login = replica, auth, triggers_have_login
        self._most_open = {Access.OWNER: _MAX_REQUESTS, Access.OWNER_STREAM: max_streams}
        self._open = Counter[tuple[str, Access]]()
        self.header = auth.header if isinstance(auth, JwtAuth) else "authorization"
        tokens.keep_out_of_logs(self.header)

    def check_bodies(self, app: FastAPI) -> None:
        """As FastAPI has parsed them, so that we see what the handler would. And frames."""
        for route in list(app.routes):
            if method_of(route) == "WEBSOCKET":
                _adk_server.wrap_requests(route, self._check_frames)
            if vars(route).get("path") == AG_UI:  # it checks the messages that it makes of a body
                continue
            if access_to(route) in _OWNERS and (body := getattr(route, "body_field", None)):
                check = functools.partial(self._check_body, body.name)
                _adk_server.wrap_route(app, method_of(route), vars(route)["path"], check)

    def guard(self, app: FastAPI) -> None:
        for route in app.routes:
            if (access := access_to(route)) is Access.OPEN:
                _adk_server.wrap_requests(route, _serve_anyone)
            else:
                _adk_server.wrap_requests(route, functools.partial(self._serve, access))

    async def caller_of(self, connection: HTTPConnection) -> Caller:
        """Raises a 401 for anyone who has not logged in."""
        caller = await self._auth(tokens.with_token_in(self.header, connection))
        if caller is None:
            raise not_logged_in(
                f"This needs a login, such as a token in the header {self.header} (--auth-header). "
                "Only a server with --no-auth asks for none"
            )
        if not isinstance(caller, Caller):
            raise TypeError(f"auth must give a Caller or None, not {type(caller).__name__}")
        return caller

    async def _serve(
        self, access: Access, route: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        connection = HTTPConnection(scope)
        try:
            caller = await self.caller_of(connection)
        except HTTPException:
            if access is Access.TRIGGER and self._triggers_have_login:
                return await route(scope, receive, send)
            raise
        send = tokens.accepting_subprotocol(scope, send)
        if access is not Access.TRIGGER:
            tokens.drop_token(scope, self.header, caller.token)
        scope[CALLER], scope["user"] = caller, SimpleUser(caller.user_id)  # A2A reads the latter
        act_for(caller)
        with contextlib.ExitStack() as admitted:
            if not caller.is_operator:
                _check_address(access, connection, caller)
                admitted.enter_context(self._counting(access, caller))
                if scope.get("method") == "POST" and (
                    app := connection.path_params.get("app_name")
                ):
                    # A 404, or they could store data under a name that nobody would think to erase.
                    await _adk_server.plain_runner(self._replica.adk, app)
            await expiry.serve_until_expiry(route, caller, scope, receive, send)

    def counting_stream(self) -> contextlib.AbstractContextManager[None]:
        """For a request that turns out to be one."""
        if is_end_user(caller := current_caller()):
            return self._counting(Access.OWNER_STREAM, caller)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _counting(self, access: Access, caller: Caller) -> Iterator[None]:
        key, most = (caller.user_id, access), self._most_open[access]
        if self._open[key] >= most:
            what = "requests" if access is Access.OWNER else "streams (--max-per-user)"
            detail = f"You have as many open {what} as one user may, {most}. Try again shortly"
            raise HTTPException(429, detail, {"Retry-After": "1"})
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

    async def _check_body(
        self,
        name: str,
        serve: Callable[[], Awaitable[Any]],
        connection: HTTPConnection,
        **arguments: Any,
    ) -> Any:
        if (body := arguments[name]) and not connection.scope[CALLER].is_operator:
            fields = fields_in(body) if isinstance(body, BaseModel) else {name: body}
            await self._check(connection, connection.path_params | fields)
            if hasattr(body, "new_message") and not (body.new_message and body.new_message.parts):
                raise forbidden("start a run with no message")
        return await serve()

    async def _check_frames(
        self, route: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if scope["type"] == "websocket" and is_end_user(scope.get(CALLER)):
            receive = functools.partial(self._checked_frame, HTTPConnection(scope), receive, send)
        await route(scope, receive, send)

    async def _checked_frame(
        self, connection: HTTPConnection, receive: Receive, send: Send
    ) -> Message:
        message, query = await receive(), connection.query_params
        ids = {name: query[name] for name in ("app_name", "session_id") if query.get(name)}
        try:
            with contextlib.suppress(ValidationError):  # ADK refuses it in the same way
                frame = LiveRequest.model_validate_json(message.get("text") or "{}")
                await self._check(connection, {"session_id": ""} | ids | fields_in(frame))
        except HTTPException as refusal:
            return await sockets.refuse_frame(send, sockets.POLICY_VIOLATION, refusal.detail)
        return message

    async def _check(self, connection: HTTPConnection, fields: dict[str, Any]) -> None:
        default = {"app_name": self._replica.adk.default_app_name or ""}
        has_key = connection.scope["type"] == "http" and "idempotency-key" in connection.headers
        caller = connection.scope[CALLER]
        await self._replica.rights.check(caller, default | fields, may_be_retry=has_key)


async def _serve_anyone(route: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """An error is worded as for an end user, since its text may have Redis's address."""
    try:
        await route(scope, receive, send)
    except Exception:
        act_for(_ANYONE)
        raise


def _check_address(access: Access, connection: HTTPConnection, caller: Caller) -> None:
    if access not in _OWNERS:
        raise forbidden("use this route")
    in_path = connection.path_params.get("user_id", caller.user_id)
    if {in_path, *connection.query_params.getlist("user_id")} != {caller.user_id}:
        raise not_yours()
