"""Keeps secrets out of every reply and stream, and exceptions' text out of an end user's."""

import json
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._common.caller import is_end_user
from .._state.secrets import may_mention_secrets, parse_json, without_secret_state
from . import error_text, sockets
from .scope_keys import CALLER, IS_OURS, RUN_ID

_DATA = b"data:"
_UNREADABLE = b'{"error":"This is withheld, as it could not be checked for secrets"}'


class RedactionMiddleware:
    """Leaves secret keys out, so that a page which sends its state back does not overwrite them.

    Routes that the app's owner adds are left alone.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start, kind = dict[str, object](), ""

        def needs_look(body: bytes) -> bool:
            may_tell_too_much = is_end_user(scope.get(CALLER)) and error_text.may_be_in(body)
            return may_tell_too_much or (IS_OURS in scope and may_mention_secrets(body))

        def cleaned(text: bytes) -> bytes:
            return _cleaned(text, scope) if needs_look(text) else text

        async def send_on(message: Message) -> None:
            nonlocal kind
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                kind = headers.get("content-type", "")
                if "json" in kind and "content-length" in headers:  # which may yet change
                    return start.update(message)
            elif message.get("text"):
                message["text"] = cleaned(message["text"].encode()).decode()
            elif message.get("code") == sockets.INTERNAL_ERROR and is_end_user(scope.get(CALLER)):
                message["reason"] = error_text.SOMETHING_WENT_WRONG
            elif ("json" in kind or "event-stream" in kind) and needs_look(
                body := message.get("body", b"")
            ):
                # A stream's producers all write whole lines.
                message["body"] = _cleaned(body, scope) if start else _each_line(cleaned, body)
                if start:
                    length = int(MutableHeaders(scope=start)["content-length"])
                    length += len(message["body"]) - len(body)
                    MutableHeaders(scope=start)["content-length"] = str(length)
            if start:
                await send(dict(start))
                start.clear()
            await send(message)

        await self._app(scope, receive, send_on)


async def mark_for_redaction(route: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    scope[IS_OURS] = True
    await route(scope, receive, send)


def _each_line(change: Callable[[bytes], bytes], chunk: bytes) -> bytes:
    """Of Server-Sent Events, or of JSON Lines."""
    lines = []
    for line in chunk.splitlines(keepends=True):
        text = line.removeprefix(_DATA).strip()
        lines.append(line.replace(text, change(text)))
    return b"".join(lines)


def _cleaned(text: bytes, scope: Scope) -> bytes:
    try:
        value = parse_json(text)
    except ValueError:
        return _UNREADABLE
    public = without_secret_state(value)
    if is_end_user(scope.get(CALLER)):
        run_id = scope.get(RUN_ID) or scope["path_params"].get("run_id")
        public = error_text.left_out_of_events(public, run_id)
    return text if public == value else json.dumps(public, separators=(",", ":")).encode()
