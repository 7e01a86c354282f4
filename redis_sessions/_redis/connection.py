"""A redis-py connection that never reconnects by itself, and is timed by its silences."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any

import hiredis
from redis import exceptions as redis_errors
from redis.asyncio.connection import AbstractConnection, DefaultParser

from .._common.deadline import SLOWEST_BYTES_PER_SECOND
from . import compat
from .sockets import Socket

Command = tuple[Any, ...]

_PIECE_BYTES = SLOWEST_BYTES_PER_SECOND
# Buffers on the way can hold this much of a request, and we cannot see it move through them.
_MOST_UNSEEN_BYTES = 8 * 2**20
_LAST_LOOK_SECONDS = 0.005
# An idle transport buffers this much without making its writer wait.
_NEVER_WAITS_BYTES = 32 * 1024


class _TimedParser(DefaultParser):  # type: ignore[misc,valid-type]
    """Times each wait for bytes. redis-py's own timeout would cut a long reply that still moves."""

    silence: float | None = None
    extra_seconds = 0.0
    """For the next wait only, while the end of the request may still be on its way."""

    async def read_from_socket(self) -> Any:
        seconds, self.extra_seconds = self.silence and self.silence + self.extra_seconds, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await super().read_from_socket()
        # If the event loop was blocked, the reply may have arrived, and only needs to be read.
        async with asyncio.timeout(_LAST_LOOK_SECONDS):
            return await super().read_from_socket()


class RedisConnection:
    """Carries round trips or pub/sub. transport.py says what each method promises."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self._process = os.getpid()
        self.socket: Socket | None = None
        connection.set_parser(self._new_parser)  # type: ignore[arg-type]

    def _new_parser(self, socket_read_size: int) -> _TimedParser:
        self._parser = _TimedParser(socket_read_size)
        return self._parser

    async def connect(self) -> None:
        try:
            await self._connection.connect()
        except BaseException:
            await self.close()
            raise
        self.socket = Socket(self._connection)

    async def is_open(self) -> bool:
        if self._process == os.getpid() and self._connection.is_connected:
            with contextlib.suppress(redis_errors.RedisError):
                if not await compat.can_read(self._connection):
                    return True
        await self.close()
        return False

    async def exchange(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        if not self._connection.is_connected:  # redis-py would open a new one
            raise redis_errors.ConnectionError("The connection is closed")
        # hiredis packs a script's many arguments several times faster than redis-py.
        await self._send_request(b"".join(map(hiredis.pack_command, commands)), seconds)
        replies = [await self._read_reply() for _ in commands]
        if await self._has_more():
            raise redis_errors.ConnectionError("Redis sent a reply that no call waits for")
        return replies

    async def send(self, command: Command) -> None:
        await self._connection.send_command(*command, check_health=False)

    async def receive(self) -> Any:
        return await self._connection.read_response(push_request=True)

    async def close(self) -> None:
        if self.socket:
            self.socket.abort()
        with contextlib.suppress(redis_errors.RedisError, OSError):
            await self._connection.disconnect(nowait=True)

    async def _send_request(self, request: bytes, silence: float) -> None:
        """In pieces, so that a long one is cut only if it stops moving."""
        if len(request) <= _NEVER_WAITS_BYTES:
            await self._connection.send_packed_command(request, check_health=False)
        else:
            for start in range(0, len(request), _PIECE_BYTES):
                piece = request[start : start + _PIECE_BYTES]
                async with asyncio.timeout(silence + _seconds_in_buffers(start)):
                    await self._connection.send_packed_command(piece, check_health=False)
        self._parser.silence = silence
        self._parser.extra_seconds = _seconds_in_buffers(len(request))

    async def _read_reply(self) -> Any:
        while True:
            try:
                reply = await self._connection.read_response()
            except redis_errors.ResponseError as error:
                return error
            except redis_errors.TimeoutError:  # redis-py's name for our parser's
                raise TimeoutError from None
            if type(reply) is not hiredis.PushNotification:  # redis-py 5 takes one for a reply
                return reply

    async def _has_more(self) -> bool:
        try:
            return await compat.can_read(self._connection)
        except redis_errors.ConnectionError:  # the server hung up behind its reply
            return False


def _seconds_in_buffers(sent_bytes: int) -> float:
    return min(sent_bytes, _MOST_UNSEEN_BYTES) / SLOWEST_BYTES_PER_SECOND
