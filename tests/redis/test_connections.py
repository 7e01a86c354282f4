"""A call gets its own reply or an error, in its own time, from a bounded pool."""

import asyncio
import dataclasses
import time

import pytest
from redis.asyncio.connection import Connection
from redis.exceptions import ConnectionError
from support.backend import Backend
from support.helpers import SESSION, USER, eventually

from redis_sessions import RedisSessionService, StoreUnavailableError
from redis_sessions._redis import endpoint, sockets
from redis_sessions._redis.transport import NetworkTransport

PING, SILENCE = ("PING",), ("BLPOP", "nothing", 0)


async def connect(server, **changes):
    where = dataclasses.replace(endpoint.from_url(server.url)[0], **changes)
    return await NetworkTransport().connect(where, where.addresses[0])


async def is_closed(connection):
    return not await connection.is_open()


@pytest.fixture
async def connection(server):
    opened = await connect(server)
    yield opened
    await opened.close()


async def test_a_call_outlives_the_deadline_of_the_one_before(connection):
    await connection.exchange([PING], 1)
    assert await connection.exchange([("BLPOP", "nothing", 1.2), PING], 20) == [None, b"PONG"]


@pytest.mark.parametrize("earlier", [1, 600])
async def test_silence_ends_at_the_calls_own_deadline(connection, earlier):
    await connection.exchange([PING], earlier)
    answer = asyncio.create_task(connection.exchange([SILENCE], 1.2))
    await asyncio.wait([answer], timeout=20)
    assert isinstance(answer.exception(), TimeoutError)
    assert not await connection.is_open()


async def test_a_reply_that_came_while_the_loop_was_blocked_is_read(connection):
    asyncio.get_running_loop().call_soon(time.sleep, 1)
    assert await connection.exchange([("BLPOP", "nothing", 0.01)], 0.3) == [None]


async def test_a_reply_that_no_call_waits_for_closes_the_connection(connection, server):
    assert await connection.exchange([("SUBSCRIBE", "news")], 20)
    server.admin.publish("news", "unasked")
    await eventually(lambda: is_closed(connection))
    with pytest.raises(ConnectionError):
        await connection.exchange([PING], 20)


async def test_a_push_is_not_taken_for_a_reply(connection):
    await connection.exchange([("HELLO", 3), ("CLIENT", "TRACKING", "ON"), ("GET", "k")], 20)
    assert await connection.exchange([("SET", "k", 1), PING], 20) == [b"OK", b"PONG"]
    assert await connection.exchange([("GET", "k")], 20) == [b"1"]


async def test_more_replies_than_commands_are_refused(connection):
    with pytest.raises(ConnectionError, match="no call waits"):
        await connection.exchange([("SUBSCRIBE", "one", "other")], 20)


async def test_a_cancelled_calls_reply_never_reaches_the_next(server):
    async with Backend.on(server) as backend:
        service = backend.service(max_connections=1)
        await service.update_state(**USER, delta={"user:whose": "user", "app:whose": "app"})
        await service.get_user_state(**USER)
        server.admin.client_pause(300)
        cancelled = asyncio.create_task(service.get_user_state(**USER))
        await asyncio.sleep(0)  # it has sent
        assert cancelled.cancel()
        assert await service.get_app_state(app_name=USER["app_name"]) == {"whose": "app"}


async def test_a_write_is_not_sent_on_a_connection_known_to_be_closed(server, wire):
    async with Backend.on(server) as backend:
        service = backend.service(call_timeout=0.5)
        await service.ping()
        (idle,) = wire.connections
        server.kill()
        await eventually(lambda: is_closed(idle))
        with pytest.raises(StoreUnavailableError) as refused:
            await service.create_session(**SESSION)
    assert not refused.value.may_have_landed


@pytest.mark.every_backend
async def test_a_full_server_is_named_as_the_cause(start_server):
    server = start_server()
    server.admin.config_set("maxclients", 1)
    async with Backend.on(server) as backend:
        with pytest.raises(StoreUnavailableError, match="cannot be reached: max number of clients"):
            await backend.service().ping()


async def test_a_refusal_that_comes_before_the_first_command_is_not_missed(server):
    class Slow(Connection):
        async def connect(self):
            await super().connect()
            await eventually(lambda: self._reader._buffer)

    server.admin.config_set("maxclients", 1)
    refused = await connect(server, connection_class=Slow)
    with pytest.raises(ConnectionError, match="max number of clients"):
        await refused.exchange([PING], 20)


@pytest.mark.parametrize("reply", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"$100\r\nhalf", b""])
async def test_a_server_that_is_not_redis_or_hangs_up_is_unavailable(reply):
    async def answer(reader, writer):
        await reader.read(1000)
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as impostor:
        service = RedisSessionService(f"redis://127.0.0.1:{impostor.sockets[0].getsockname()[1]}")
        with pytest.raises(StoreUnavailableError, match="cannot be reached"):
            await service.ping()


async def test_calls_share_max_connections(server):
    async with Backend.on(server) as backend:
        service = backend.service(max_connections=3)
        before = server.admin.info()["total_connections_received"]
        for _ in range(2):
            await asyncio.gather(*(service.create_session(**USER) for _ in range(50)))
        assert server.admin.info()["total_connections_received"] - before == 3


async def test_a_cancelled_waiter_passes_its_permit_to_the_next_in_the_queue(server, wire):
    async with Backend.on(server) as backend:
        service, answered = backend.service(max_connections=1), asyncio.Event()
        wire.after("PING", answered.wait)
        first, second, third = (asyncio.create_task(service.ping()) for _ in range(3))
        await eventually(lambda: wire.trips)
        second.cancel()
        answered.set()
        assert await asyncio.wait_for(asyncio.gather(first, third), 20) == [True, True]


async def test_without_redis_pys_private_socket_its_public_calls_serve(server, monkeypatch):
    monkeypatch.setattr(sockets, "transport_of", lambda connection: None)
    async with Backend.on(server) as backend:
        service = backend.service(call_timeout=0.6)
        async with service.subscribe(**USER) as changes:
            session = await service.create_session(**SESSION, state={"k": 1})
            assert (await anext(changes)).delta == {"k": 1}
        server.admin.script_flush()
        assert await service.get_session(**SESSION) == session
        server.admin.client_pause(3000)
        with pytest.raises(StoreUnavailableError, match="in time"):
            await service.ping()
