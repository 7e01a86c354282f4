"""Server-Sent Events: the one writer, with the keep-alive and the errors of every stream."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from fastapi.sse import format_sse_event
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from .._common import tasks
from .._common.errors import RedisSessionsError, WriteError
from .bodies import as_json
from .errors import REFUSALS, status_of, told

_KEEP_ALIVE_SECONDS = 15.0
_RECONNECT_MS = 2000
_REPORTED: tuple[type[Exception], ...] = *REFUSALS, RedisSessionsError
MEDIA_TYPE = "text/event-stream"
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)
_CONTENT = {MEDIA_TYPE: {"schema": {"type": "string"}}}
IN_SCHEMA: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"description": "Server-Sent Events", "content": _CONTENT}},
}
"""The keywords that declare a route to be a stream."""


def block(data: Any, **fields: Any) -> bytes:
    return format_sse_event(data_str=as_json(data), **fields)


class Stream:
    """A write waits for a slow client, so nothing piles up here."""

    def __init__(self, send: Send, last_id: str | None = None) -> None:
        self._send = send
        self.last_id = last_id
        """From which the client would resume."""
        self.is_open = False
        self._has_sent_headers = asyncio.Event()

    async def open(self, status: int = 200) -> None:
        self.is_open = True
        start = {"type": "http.response.start", "status": status, "headers": [*_HEADERS]}
        sending = tasks.spawn(self._deliver(start), "open a stream")
        try:
            await asyncio.shield(sending)
        finally:
            await sending  # even if we are cancelled, as an error may then be written to the stream
        self._has_sent_headers.set()

    async def send(self, data: Any, *, event: str | None = None, id: str | None = None) -> None:
        await self.send_json(as_json(data), event=event, id=id)

    async def send_json(
        self, text: str, *, event: str | None = None, id: str | None = None
    ) -> None:
        await self.write(format_sse_event(data_str=text, event=event, id=id))
        self.last_id = id

    async def send_id(self, id: str) -> None:
        """It fires no event."""
        await self.write(format_sse_event(id=id))
        self.last_id = id

    async def write(self, body: bytes, *, is_last: bool = False) -> None:
        await self._deliver({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def keep_alive(self) -> None:
        await self._has_sent_headers.wait()
        with contextlib.suppress(ClientDisconnect):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await self.write(format_sse_event(comment="keep-alive"))

    async def _deliver(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:
            raise ClientDisconnect from None


class EventStream(Response):
    """Until `produce` opens the stream, it can still refuse the request by raising."""

    def __init__(self, produce: Callable[[Stream], Awaitable[None]]) -> None:
        super().__init__()
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = Stream(send, Headers(scope=scope).get("last-event-id") or None)
        with tasks.alongside(stream.keep_alive, "keep a stream alive"):
            await self._serve(stream, scope, receive)
        await stream.write(b"", is_last=True)

    async def _serve(self, stream: Stream, scope: Scope, receive: Receive) -> None:
        await self._produce(stream)


class ResumableStream(EventStream):
    """One that lasts until its client leaves, who can come back with `Last-Event-ID`."""

    async def _serve(self, stream: Stream, scope: Scope, receive: Receive) -> None:
        try:
            async with while_connected(receive):
                await self._produce(stream)
        except _REPORTED as error:
            status = status_of(error)
            if not stream.is_open:
                # An EventSource reconnects after a stream that ends, but never after a status.
                if status != 503 or Headers(scope=scope).get("accept") != MEDIA_TYPE:
                    raise
                await stream.open()
            problem = error.problem if isinstance(error, WriteError) else str(error)
            data = {"error": told(error, problem), "status": status}
            await stream.write(block(data, event="error", id=stream.last_id, retry=_RECONNECT_MS))


def while_connected(receive: Receive) -> contextlib.AbstractAsyncContextManager[None]:
    """Ends the block with ClientDisconnect. The request's body must have been read."""

    async def disconnect() -> Exception:
        while (await receive())["type"] != "http.disconnect":
            pass
        return ClientDisconnect()

    return tasks.ended_by(disconnect, "watch for a disconnect")


def for_web_ui(scope: Scope, send: Send) -> Send:
    """ADK's web UI ignores the status of `/run_sse`, and shows only what a `data:` line says."""
    if not scope["path"].endswith("/run_sse"):
        return send
    asked, refusal = Headers(scope=scope), dict[str, Any]()
    page = asked.get("referer", "").partition("?")[0]

    async def send_refusal_as_stream(message: Message) -> None:
        if message.get("status", 0) >= 400:
            refusal.update(message)
        elif not refusal:
            await send(message)
        else:
            headers, detail = MutableHeaders(scope=refusal), message["body"].decode()
            if headers.get("content-type") == "application/json":
                detail = json.loads(detail).get("detail", detail)
            body = block({"error": detail if isinstance(detail, str) else json.dumps(detail)})
            headers.update({"content-type": MEDIA_TYPE, "content-length": str(len(body))})
            await send(refusal)
            await send({"type": "http.response.body", "body": body})

    is_web_ui = asked.get("accept") == MEDIA_TYPE and "/dev-ui/" in page
    return send_refusal_as_stream if is_web_ui else send
