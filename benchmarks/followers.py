"""What followers cost one replica: connections to Redis, and a slow one's memory and delay."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

import psutil
from replicas import FOR_EVER, Conversation, Replica, ours, read_until
from support.servers import HOST, Server
from timing import Samples, interleave, timed

CHUNKS, CHUNK_BYTES = 20, 100_000


async def redis_connections(server: Server, followers: int, sessions: int) -> int:
    """The most that a new replica has, while each follower gets a run from its start to its end."""
    async with ours(server.url) as keeper, ours(server.url) as replica:
        talks = [await Conversation().create(keeper) for _ in range(sessions)]
        runs = [await talk.start(keeper, seconds=FOR_EVER) for talk in talks]
        async with contextlib.AsyncExitStack() as stack:
            readers = [
                await _follow(stack, replica, f"{runs[number % sessions]}/events")
                for number in range(followers)
            ]
            await asyncio.gather(*(reader.readuntil(b'"partial"') for reader in readers))
            await asyncio.gather(*(keeper.post(f"{run}/cancel") for run in runs))
            await asyncio.gather(*(reader.readuntil(b"event: end") for reader in readers))
            keeper.process.kill()
            keeper.process.wait()
            server.admin.ping()  # Redis has now seen the other replica's connections close
            return len(server.admin.client_list()) - 1


async def slow_follower(url: str, rounds: int) -> tuple[dict[str, Samples], int, int]:
    """A follower's time for a run, alone and beside one that reads nothing of its session.

    Also the bytes that the slow one left unread, and how far the replica's memory grew meanwhile.
    """
    async with ours(url) as keeper, ours(url) as replica, contextlib.AsyncExitStack() as stack:

        def sampler(talk: Conversation) -> Callable[[], Awaitable[float]]:
            async def follow_a_run() -> None:
                run = await talk.start(keeper, chunks=CHUNKS, size=CHUNK_BYTES)
                await read_until(replica, run, "event: end")

            return lambda: timed(follow_a_run())

        talks = {name: await Conversation().create(keeper) for name in ("alone", "beside")}
        samplers = {name: sampler(talk) for name, talk in talks.items()}
        await interleave(samplers, 3)
        before = _memory(replica)
        reader = await _follow(stack, replica, f"{talks['beside'].path}/live", buffer=4096)
        await reader.readuntil(b"200 OK")
        times = await interleave(samplers, rounds)
        return times, rounds * CHUNKS * CHUNK_BYTES, _memory(replica) - before


async def _follow(
    stack: contextlib.AsyncExitStack, replica: Replica, path: str, buffer: int = 2**16
) -> asyncio.StreamReader:
    """A bare socket, which reads no more than `buffer` ahead."""
    bare = socket.socket()
    bare.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    bare.connect((HOST, replica.base_url.port))
    reader, writer = await asyncio.open_connection(sock=bare, limit=buffer)
    stack.callback(writer.close)
    writer.write(
        f"GET {path} HTTP/1.1\r\nHost: {replica.base_url.netloc.decode()}\r\n\r\n".encode()
    )
    return reader


def _memory(replica: Replica) -> int:
    return psutil.Process(replica.process.pid).memory_info().rss
