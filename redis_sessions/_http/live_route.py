"""ADK's `/run_live`, with the session's turn held for the call, and a reason for every close."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from .. import _adk_server
from .._common import tasks
from .._common.errors import TurnLostError
from .._runs.live import LiveCall
from .._runs.observer import Observer
from .._turns.ticket import CallReplacedError
from . import sockets
from .errors import REFUSALS, status_of, told
from .replica import Replica

# The first is ADK's own for a missing session.
_CODES = {404: sockets.PROTOCOL_ERROR, 413: sockets.TOO_BIG, 500: sockets.INTERNAL_ERROR}
_REPLACED = 4409, "A newer connection, or another turn, has taken over this session"


def add_live_route(app: FastAPI, replica: Replica) -> None:
    _adk_server.wrap_route(app, "WEBSOCKET", "/run_live", functools.partial(_serve, replica))


async def _serve(
    replica: Replica, serve: Callable[[], Awaitable[None]], socket: WebSocket, **given: Any
) -> None:
    accept, close = socket.accept, socket.close
    call, closing = LiveCall(replica.service), list[tuple[int, str]]()
    holding, has_accepted = contextlib.AsyncExitStack(), False

    async def accept_in_turn(*args: Any, **options: Any) -> None:
        """Only now, as a connection that ADK refuses must not replace a call."""
        nonlocal has_accepted
        app = given["app_name"] or replica.adk.default_app_name or ""
        Observer.install(await _adk_server.plain_runner(replica.adk, app))
        owner = replica.backend.session(app, given["user_id"], given["session_id"])
        async with replica.drain.limit():
            await holding.enter_async_context(replica.turn(owner, replica.turn_wait, "call"))
        await accept(*args, **options)
        has_accepted = True

    async def close_later(code: int = 1000, reason: str | None = None) -> None:
        """Once the turn is free: a dead socket takes long to close."""
        closing.append((code, reason or ""))

    call.begin()
    _adk_server.intercept(socket, accept=accept_in_turn, close=close_later)
    try:
        async with tasks.ended_by(call.lost_message, "watch for a lost message"), holding:
            await serve()
    except CallReplacedError as error:
        call.failure = error
    except REFUSALS as error:
        call.failure = call.failure or (None if closing else error)  # the call itself went well
    except Exception as error:
        if error is not call.failure:
            raise
    if call.failure:
        closing = [_closing_for(call.failure)]
    with contextlib.suppress(RuntimeError, OSError, WebSocketDisconnect):  # it may be closed
        if call.failure and not has_accepted:
            await accept()  # or the code would be lost
        code, reason = closing[0] if closing else (sockets.TRY_AGAIN_LATER, "")
        await close(code, sockets.fitted(reason))


def _closing_for(error: Exception) -> tuple[int, str]:
    if isinstance(error, TurnLostError):  # a refused write may be the first sign of it
        return _REPLACED
    return _CODES.get(status_of(error), sockets.TRY_AGAIN_LATER), told(error, str(error))
