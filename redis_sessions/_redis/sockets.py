"""Lets go of a connection's socket, at once or after a fork. redis-py has no call for either."""

import asyncio
import contextlib
import os
import socket
import weakref

from redis.asyncio.connection import AbstractConnection


class Socket:
    """An open connection's socket. A forked child leaves it to its parent."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._transport = transport_of(connection)
        self.raw = self._transport.get_extra_info("socket") if self._transport else None
        _sockets.add(self)

    def abort(self) -> None:
        """An orderly close would wait for a peer that may be silent."""
        if self._transport:
            with contextlib.suppress(AttributeError):  # asyncio's TLS, if it is closed already
                self._transport.abort()


def transport_of(connection: AbstractConnection) -> asyncio.Transport | None:
    """Our only use of redis-py's private `_writer`. No command depends on finding it."""
    found = getattr(getattr(connection, "_writer", None), "transport", None)
    return found if hasattr(found, "abort") else None  # fakeredis has one that is no socket


_sockets = weakref.WeakSet[Socket]()
_stand_ins: list[socket.socket] = []


def _leave_to_parent() -> None:
    """Runs in a forked child, where a silent socket takes over the number of each inherited one.

    Closing one would also take it out of the selector that the two processes share, and leaving it
    open would let the child read the parent's replies.
    """
    for each in list(_sockets):
        if each.raw and each.raw.fileno() >= 0:
            _stand_ins[:] = _stand_ins or socket.socketpair()
            _stand_ins[0].setblocking(False)
            os.dup2(_stand_ins[0].fileno(), each.raw.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
