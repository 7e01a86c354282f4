"""Gives every request an answer that its client can read, whatever went wrong."""

import contextlib
import json
import logging
from collections.abc import Sequence

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._store import origins
from .refusals import REFUSALS, RUN_ID, answer_to
from .streaming import block

logger = logging.getLogger("redis_sessions")

_LEAST_BODY_LIMIT = 32 * 2**20
_TRY_AGAIN_LATER = 1013
_CLIENT_CLOSED_REQUEST = 499


def body_limit(max_content_bytes: int) -> int:
    """JSON's escapes can triple the text of an event or an artifact."""
    return max(_LEAST_BODY_LIMIT, 4 * max_content_bytes)


def expose_headers(app: FastAPI) -> None:
    """ADK lets an allowed origin send any header, but read none."""
    for middleware in app.user_middleware:
        if middleware.cls is CORSMiddleware:  # type: ignore[comparison-overlap]
            middleware.kwargs["expose_headers"] = ["X-Run-Id", "Link", "Retry-After"]


class AnswerMiddleware:
    """Limits the bodies of `routes`, and turns errors into replies inside ADK's CORS middleware."""

    def __init__(self, app: ASGIApp, *, routes: Sequence[BaseRoute], max_body_bytes: int) -> None:
        self._app = app
        self._routes = routes
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        origins.bind_only_to(None)  # uvicorn can hand on the context of an earlier request
        has_begun = False
        if _is_web_uis_message(scope):
            send = _refusing_in_stream(send)

        async def send_on(message: Message) -> None:
            nonlocal has_begun
            if not has_begun and RUN_ID in scope:
                MutableHeaders(scope=message)["X-Run-Id"] = scope[RUN_ID]
            has_begun = True
            await send(message)

        async def answer(response: Response) -> None:
            if scope["type"] == "http" and not has_begun:
                await response(scope, receive, send_on)

        try:
            await self._app(scope, self._limited(scope, receive), send_on)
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

    def _limited(self, scope: Scope, receive: Receive) -> Receive:
        """Routes that the app's owner adds are left alone."""
        stated, received, as_asked = Headers(scope=scope).get("content-length", ""), 0, dict(scope)

        def check(size: int) -> None:
            if size > self._max_body_bytes and any(
                route.matches(as_asked)[0] is Match.FULL for route in self._routes
            ):
                limit = self._max_body_bytes
                raise HTTPException(413, f"The request's body is past the limit of {limit} bytes")

        async def receive_on() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(int(stated) if stated.isdecimal() else 0)
        return receive_on


def _is_web_uis_message(scope: Scope) -> bool:
    """Other clients that ask for a stream keep the JSON body of a refusal."""
    if not scope["path"].endswith("/run_sse"):
        return False
    headers = Headers(scope=scope)
    page = headers.get("referer", "").partition("?")[0]
    return headers.get("accept") == "text/event-stream" and "/dev-ui/" in page


def _refusing_in_stream(send: Send) -> Send:
    """ADK's web UI ignores the status, and shows only what a `data:` line says."""
    refusal: Message = {}

    async def send_on(message: Message) -> None:
        if message.get("status", 0) >= 400:
            refusal.update(message)
        elif not refusal:
            await send(message)
        else:
            headers, detail = MutableHeaders(scope=refusal), message["body"].decode()
            if headers.get("content-type") == "application/json":
                detail = json.loads(detail).get("detail", detail)
            body = block({"error": detail if isinstance(detail, str) else json.dumps(detail)})
            headers.update({"content-type": "text/event-stream", "content-length": str(len(body))})
            await send(refusal)
            await send({"type": "http.response.body", "body": body})

    return send_on
