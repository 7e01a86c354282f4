"""How a token travels: in a header, or from a browser's WebSocket as a subprotocol."""

import logging

from starlette.requests import HTTPConnection
from starlette.types import Message, Scope, Send

_SUBPROTOCOL = "bearer"
_SUBPROTOCOL_HEADER = "sec-websocket-protocol"


def with_token_in(header: str, connection: HTTPConnection) -> HTTPConnection:
    """A page offers the subprotocols `["bearer", token]`. A login sees them as its usual header."""
    match connection.scope.get("subprotocols"):
        case [name, token] if name == _SUBPROTOCOL and header not in connection.headers:
            added = header.encode(), f"Bearer {token}".encode()
            return HTTPConnection({**connection.scope, "headers": [*connection.headers.raw, added]})
    return connection


def accepting_subprotocol(scope: Scope, send: Send) -> Send:
    """A browser drops a WebSocket unless the server picks one of those that it offered."""
    if _SUBPROTOCOL not in scope.get("subprotocols", ()):
        return send

    async def send_on(message: Message) -> None:
        is_accept = message["type"] == "websocket.accept"
        await send({**message, "subprotocol": _SUBPROTOCOL} if is_accept else message)

    return send_on


def drop_token(scope: Scope, header: str, token: str | None) -> None:
    """Once it is checked, as the A2A SDK logs a request's headers, and hands them on."""
    names, text = (header.encode(), _SUBPROTOCOL_HEADER.encode()), (token or "").encode()
    scope["headers"] = [
        (name, value)
        for name, value in scope["headers"]
        if name not in names and not (name == b"cookie" and text and text in value)
    ]


class _HeaderFilter(logging.Filter):
    """At debug level, uvicorn logs each header of a WebSocket's handshake."""

    def __init__(self) -> None:
        super().__init__()
        self.names = {_SUBPROTOCOL_HEADER, "cookie"}

    def filter(self, record: logging.LogRecord) -> bool:
        match record.args:
            case (str(name), _) if name.lower() in self.names:
                return False
        return True


_header_filter = _HeaderFilter()


def keep_out_of_logs(header: str) -> None:
    _header_filter.names.add(header)
    logging.getLogger("uvicorn.error").addFilter(_header_filter)
