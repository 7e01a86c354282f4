"""Bounds every request's body and time, and gives it an answer whatever went wrong."""

import contextlib
import logging
from collections.abc import Sequence

from fastapi import Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._common.errors import LimitExceededError
from .._store import origins
from . import sse
from .errors import REFUSALS, answer_to
from .item_count import ItemCount
from .replica import LAST_WORDS_SECONDS, Replica

logger = logging.getLogger("redis_sessions")

RUN_ID = "redis_sessions.run_id"
"""The key in a request's ASGI scope for the run that it started."""

_LEAST_BODY_LIMIT = 32 * 2**20
_TOO_BIG, _TRY_AGAIN_LATER = 1009, 1013
_CLIENT_CLOSED_REQUEST = 499


def is_for(routes: Sequence[BaseRoute], scope: Scope) -> bool:
    return any(route.matches(scope)[0] is Match.FULL for route in routes)


class RequestMiddleware:
    """It sits inside ADK's CORS middleware, so that a page can read a refusal."""

    def __init__(
        self, app: ASGIApp, *, replica: Replica, routes: Sequence[BaseRoute], max_content_bytes: int
    ) -> None:
        """Only `routes` get a limit on their bodies, and not those that the app's owner adds."""
        self._app, self._replica, self._routes = app, replica, routes
        # JSON's escapes can triple the text of an event or an artifact.
        self._max_body_bytes = max(_LEAST_BODY_LIMIT, 4 * max_content_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        origins.bind_only_to(None)  # uvicorn can hand on the context of an earlier request
        send, has_begun = sse.for_web_ui(scope, send), False

        async def send_on(message: Message) -> None:
            nonlocal has_begun
            if not has_begun and RUN_ID in scope:
                MutableHeaders(scope=message)["X-Run-Id"] = scope[RUN_ID]
            has_begun = True
            await send(message)

        async def answer(response: Response) -> None:
            if scope["type"] == "http" and not has_begun:
                await response(scope, receive, send_on)

        serve = self._app
        if scope.get("method") != "GET" and is_for(self._routes, scope):
            serve = self._with_body_limit if scope["type"] == "http" else self._with_message_limit
        grace = self._replica.settings.shutdown_grace + LAST_WORDS_SECONDS
        try:
            async with self._replica.drain.limit(grace):
                await serve(scope, receive, send_on)
        except ClientDisconnect:
            await answer(Response(status_code=_CLIENT_CLOSED_REQUEST))
        except HTTPException as error:
            await answer(JSONResponse({"detail": error.detail}, error.status_code))
        except REFUSALS as error:
            logger.warning("A request was not completed: %s", error)
            await answer(answer_to(error))
            if scope["type"] == "websocket":
                with contextlib.suppress(RuntimeError, OSError):  # it may be closed already
                    if not has_begun:
                        await send({"type": "websocket.accept"})  # or the code would be lost
                    await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
        except Exception:
            if not (
                scope["app"].debug or scope["app"].exception_handlers.keys() & {500, Exception}
            ):
                await answer(PlainTextResponse("Internal Server Error", 500))
            raise

    async def _with_body_limit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette counts the bytes. The answer is ours, as its own does not name the limit."""
        limit, items = self._max_body_bytes, self._item_count()

        async def serve(scope: Scope, receive_within_limit: Receive, _: Send) -> None:
            async def receive_or_explain() -> Message:
                try:
                    items.add((message := await receive_within_limit()).get("body", b""))
                    return message
                except LimitExceededError as error:
                    raise HTTPException(413, str(error)) from None
                except HTTPException:
                    detail = f"The request's body is past the limit of {limit} bytes"
                    raise HTTPException(413, detail) from None

            await self._app(scope, receive_or_explain, send)

        await RequestBodyLimitMiddleware(serve, limit)(scope, receive, send)

    async def _with_message_limit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """For a WebSocket. The ASGI server limits the bytes."""

        async def receive_or_close() -> Message:
            try:
                self._item_count().add(((message := await receive()).get("text") or "").encode())
                return message
            except LimitExceededError as error:
                await send({"type": "websocket.close", "code": _TOO_BIG, "reason": str(error)})
                return {"type": "websocket.disconnect", "code": _TOO_BIG}

        await self._app(scope, receive_or_close, send)

    def _item_count(self) -> ItemCount:
        return ItemCount(self._replica.backend.options.max_event_bytes)
