"""Keeps secret state out of every reply and stream, whichever route of ADK's or ours sends it."""

import json
from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._state.secrets import may_mention_secrets, parse_json, without_secret_state
from .middleware import is_for

_DATA = b"data:"
_UNREADABLE = b'{"error":"This is withheld, as it could not be checked for secrets"}'


class SecretsMiddleware:
    """Leaves the keys out, so that a page which sends its state back does not overwrite them.

    Routes that the app's owner adds are left alone.
    """

    def __init__(self, app: ASGIApp, *, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        as_asked, start, kind = dict(scope), dict[str, object](), ""

        def needs_look(body: bytes) -> bool:
            return may_mention_secrets(body) and is_for(self._routes, as_asked)

        async def send_on(message: Message) -> None:
            nonlocal kind
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                kind = headers.get("content-type", "")
                if "json" in kind and "content-length" in headers:  # which may yet change
                    return start.update(message)
            elif message.get("text"):
                if needs_look(text := message["text"].encode()):
                    message["text"] = _cleaned(text).decode()
            elif ("json" in kind or "event-stream" in kind) and needs_look(
                body := message.get("body", b"")
            ):
                # A stream's producers all write whole lines.
                message["body"] = _cleaned(body) if start else _cleaned_lines(body)
                if start:
                    length = int(MutableHeaders(scope=start)["content-length"])
                    length += len(message["body"]) - len(body)
                    MutableHeaders(scope=start)["content-length"] = str(length)
            if start:
                await send(dict(start))
                start.clear()
            await send(message)

        await self._app(scope, receive, send_on)


def _cleaned_lines(chunk: bytes) -> bytes:
    """Of Server-Sent Events, or of JSON Lines."""
    lines = []
    for line in chunk.splitlines(keepends=True):
        text = line.removeprefix(_DATA).strip()
        lines.append(line.replace(text, _cleaned(text)) if may_mention_secrets(text) else line)
    return b"".join(lines)


def _cleaned(text: bytes) -> bytes:
    try:
        value = parse_json(text)
    except ValueError:
        return _UNREADABLE
    public = without_secret_state(value)
    return text if public == value else json.dumps(public, separators=(",", ":")).encode()
