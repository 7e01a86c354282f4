"""The one interface through which bytes reach Redis. Tests put their own in front, with `using`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from .connection import Command, RedisConnection
from .endpoint import Address, Endpoint


class Connection(Protocol):
    """Carries one round trip at a time. After any exception it is closed, and not used again."""

    async def is_open(self) -> bool:
        """False once the server has hung up, or has spoken unasked."""

    async def exchange(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        """Sends the commands together, and gives one reply for each.

        An error that Redis replies with is given, not raised. A broken connection raises
        redis-py's ConnectionError, and `seconds` of silence raise TimeoutError. A long transfer
        that keeps moving is not cut.
        """

    async def close(self) -> None: ...


class PubSubConnection(Protocol):
    """Carries pub/sub, where Redis speaks unasked."""

    async def send(self, command: Command) -> None: ...

    async def receive(self) -> Any:
        """The next push, such as `[b"message", channel, payload]`."""

    async def close(self) -> None: ...


class Transport(Protocol):
    """Opens connections that are logged in and ready. It neither retries nor routes."""

    async def connect(self, endpoint: Endpoint, address: Address) -> Connection: ...

    async def connect_pubsub(self, endpoint: Endpoint, address: Address) -> PubSubConnection: ...


class NetworkTransport:
    """The real one."""

    async def connect(self, endpoint: Endpoint, address: Address) -> RedisConnection:
        connection = RedisConnection(endpoint.connection(address))
        await connection.connect()
        return connection

    connect_pubsub = connect


_current: Transport = NetworkTransport()


def current() -> Transport:
    return _current


@contextlib.contextmanager
def using(transport: Transport) -> Iterator[None]:
    """Every connection that this process opens inside the block comes from `transport`."""
    global _current
    outer, _current = _current, transport
    try:
        yield
    finally:
        _current = outer
