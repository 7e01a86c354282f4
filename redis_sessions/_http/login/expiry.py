"""Ends a stream when its caller's token expires. The client comes back with a new one."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..._common.caller import Caller
from .. import sse
from ..scope_keys import STREAM_ERROR
from ..sockets import POLICY_VIOLATION

CLOCK_SKEW_SECONDS = 30

_TIMEOUT = "redis_sessions.expiry"
_EXPIRED = "The token has expired. Connect again with a new one"


def has_passed(scope: Scope) -> bool:
    """Whether that is why the request is being cancelled."""
    return _TIMEOUT in scope and bool(scope[_TIMEOUT].expired())


async def serve_until_expiry(
    serve: ASGIApp, caller: Caller, scope: Scope, receive: Receive, send: Send
) -> None:
    expires = caller.claims.get("exp")
    if not isinstance(expires, int | float):
        return await serve(scope, receive, send)
    if expires <= time.time():  # it was let in all the same, as clocks differ
        expires += CLOCK_SKEW_SECONDS

    async def send_on(message: Message) -> None:
        if not timeout.expired() and (_opens_stream(message) or _is_last(message)):
            at = asyncio.get_running_loop().time() + expires - time.time()
            timeout.reschedule(None if _is_last(message) else at)
        await send(message)

    try:
        async with asyncio.timeout(None) as timeout:
            scope[_TIMEOUT] = timeout
            await serve(scope, receive, send_on)
    except TimeoutError:
        if not timeout.expired():
            raise
        if scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": POLICY_VIOLATION, "reason": _EXPIRED})
        else:
            last = scope.get(STREAM_ERROR, _error_block)(_EXPIRED, 401)
            await send({"type": "http.response.body", "body": last})


def _error_block(text: str, status: int) -> bytes:
    return sse.block({"error": text, "status": status}, event="error")


def _opens_stream(message: Message) -> bool:
    if message["type"] == "http.response.start":
        return sse.MEDIA_TYPE in Headers(raw=message.get("headers", [])).get("content-type", "")
    return bool(message["type"] == "websocket.accept")


def _is_last(message: Message) -> bool:
    is_last_body = message["type"] == "http.response.body" and not message.get("more_body")
    return is_last_body or message["type"] == "websocket.close"
