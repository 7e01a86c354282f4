"""Why a WebSocket is closed."""

from starlette.types import Message, Send

PROTOCOL_ERROR, POLICY_VIOLATION, TOO_BIG = 1002, 1008, 1009
INTERNAL_ERROR, TRY_AGAIN_LATER = 1011, 1013

_LONGEST_REASON_BYTES = 123


def fitted(reason: str) -> str:
    """With a longer one, the client would get no code at all."""
    return reason.encode(errors="replace")[:_LONGEST_REASON_BYTES].decode(errors="ignore")


async def refuse_frame(send: Send, code: int, reason: str) -> Message:
    """Closes the socket, and gives what the route is to receive in place of the frame."""
    await send({"type": "websocket.close", "code": code, "reason": fitted(reason)})
    return {"type": "websocket.disconnect", "code": code}
