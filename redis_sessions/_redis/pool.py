"""Connections, kept apart by event loop and closed when their loop ends."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator

from .._common.locks import new_mutex
from .endpoint import Address
from .transport import Connection


class NodePool:
    """One event loop's connections to one server."""

    def __init__(self, size: int) -> None:
        self.permits = asyncio.Semaphore(size)
        """A call holds one for as long as it uses a connection."""
        self.clock_offset = 0.0
        """The server's clock less `time.monotonic()`. Each new connection checks it."""
        self.answered_at = 0.0
        """When a call last got the reply that it waited for."""
        self._idle: list[Connection] = []
        self._closed = False

    async def take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            # Finding a closed one now spares the caller a write whose fate is unknown.
            if await connection.is_open():
                return connection
            await connection.close()
        return None

    async def give_back(self, connection: Connection) -> None:
        if self._closed:
            await connection.close()
        else:
            self._idle.append(connection)

    async def drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def close(self) -> None:
        self._closed = True
        await self.drop_idle()


class Pools:
    """A NodePool for each event loop and server."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._mutex = new_mutex()
        self._nodes: dict[asyncio.AbstractEventLoop, dict[Address, NodePool]] = defaultdict(dict)
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None]] = {}

    async def node(self, address: Address) -> NodePool:
        loop = asyncio.get_running_loop()
        if loop not in self._closers:
            await self._adopt(loop)
        nodes = self._nodes[loop]
        if address not in nodes:
            nodes[address] = NodePool(self._size)
        return nodes[address]

    async def close(self) -> None:
        current = asyncio.get_running_loop()
        for loop in self._closers.copy():
            if loop is current:
                await self._close_nodes(loop)
            elif loop.is_running():
                asyncio.run_coroutine_threadsafe(self._close_nodes(loop), loop)

    async def _adopt(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._mutex:
            # A loop closed by hand skips the closer; dropping its connections closes them.
            for ended in [other for other in self._closers if other.is_closed()]:
                del self._closers[ended]
                self._nodes.pop(ended, None)
            closer = self._closers[loop] = self._close_with(loop)
        await anext(closer)

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None]:
        """asyncio.run finalises open generators: the only notice that a loop is about to end."""
        try:
            yield
        finally:
            await self._close_nodes(loop)

    async def _close_nodes(self, loop: asyncio.AbstractEventLoop) -> None:
        for node in self._nodes.pop(loop, {}).values():
            await node.close()
