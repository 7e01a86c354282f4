"""A client of `/run_sse` on a bare socket, so that many of them leave the CPU to the server."""

import asyncio
import json
import time
from typing import NamedTuple, Self

from replicas import Conversation, Replica, TokenFor, message_for
from support.servers import HOST


class Reply(NamedTuple):
    status: int
    first_frame: float
    """Seconds from the request."""
    is_whole: bool


class Stream(Conversation):
    """A conversation with a connection of its own."""

    async def connect(self, replica: Replica) -> Self:
        self._host = replica.base_url.netloc.decode()
        self._reader, self._writer = await asyncio.open_connection(HOST, replica.base_url.port)
        return self

    def close(self) -> None:
        self._writer.close()

    async def turn(self, **reply: float) -> Reply:
        body, began = json.dumps(self.ids | message_for(**reply)), time.perf_counter()
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        self._writer.write(
            f"POST /run_sse HTTP/1.1\r\nHost: {self._host}\r\nContent-Type: application/json\r\n"
            f"{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        status = int((await self._reader.readuntil(b"\r\n\r\n")).split()[1])
        if status != 200:
            return Reply(status, 0, False)
        text = await self._reader.readuntil(b"data: ")
        first_frame = time.perf_counter() - began
        text += await self._reader.readuntil(b"\r\n0\r\n\r\n")
        has_all = text.count(b'"partial":true') == reply["chunks"] and b"That is all." in text
        return Reply(status, first_frame, has_all and b'"error"' not in text)


async def open_streams(replica: Replica, count: int, token_for: TokenFor = None) -> list[Stream]:
    streams = [await Stream().create(replica, token_for) for _ in range(count)]
    return [await each.connect(replica) for each in streams]
