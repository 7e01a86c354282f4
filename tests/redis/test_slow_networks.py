"""Slow links, silent connections and blocked event loops."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import pytest
from support.helpers import APP, SESSION, USER, event, eventually, image, take, write
from support.proxy import REPLIES, REQUESTS, Proxy

from redis_sessions import RedisSessionService, StoreUnavailableError, TurnTimeoutError
from redis_sessions._state.operations import State


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as started:
        yield started


@contextlib.contextmanager
def hung(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.process.pid, signal.SIGCONT)


def silence(proxy):
    """The present connections, as when a firewall forgets them. New ones work."""
    for connection in proxy.connections:
        connection.stall()


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
async def test_a_transfer_that_keeps_moving_may_outlast_call_timeout(proxy, direction):
    async with RedisSessionService(proxy.url, call_timeout=1.2, cache_bytes=0) as service:
        session = await service.create_session(**SESSION)
        await service.append_event(session, event("loads the script"))
        (connection,) = proxy.connections
        proxy.throttle(6_000_000, direction)
        await service.append_event(session, image(12_000_000))
        assert await service.get_session(**SESSION) == session
        assert connection.delivered[direction] > 12_000_000


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
async def test_one_that_stops_moving_is_tried_again(proxy, direction):
    async with RedisSessionService(proxy.url, call_timeout=6, cache_bytes=0) as service:
        session = await service.create_session(**SESSION)
        (connection,) = proxy.connections
        connection.throttle(200_000, direction)

        async def stall_halfway():
            await eventually(lambda: connection.delivered[direction] > 50_000)
            connection.stall()

        stalling = asyncio.create_task(stall_halfway())
        await service.append_event(session, image(100_000))
        assert await service.get_session(**SESSION) == session
        await stalling


async def outlast_the_lease(server):
    async with RedisSessionService(server.url) as rival:
        with pytest.raises(TurnTimeoutError):
            async with rival.turn(**SESSION, wait=2.5):
                pytest.fail("the live holder lost its turn")


async def test_a_holder_keeps_its_turn_when_its_connections_go_silent(server, proxy):
    async with RedisSessionService(proxy.url) as service, service.turn(**SESSION, lease=1.8):
        key = server.admin.keys("*:turn:*")[0]
        first = server.admin.hget(key, "until")
        await eventually(lambda: server.admin.hget(key, "until") != first)
        silence(proxy)
        await outlast_the_lease(server)


async def test_so_does_one_whose_first_renewal_gets_no_reply(server, proxy):
    async with RedisSessionService(proxy.url) as service, service.turn(**SESSION, lease=1.8):
        proxy.delay(0.1, REPLIES)
        key = server.admin.keys("*:turn:*")[0]
        first = server.admin.hget(key, "until")
        await eventually(lambda: server.admin.hget(key, "until") != first)
        silence(proxy)
        proxy.delay(0)
        await outlast_the_lease(server)


async def test_a_renewal_does_not_wait_behind_the_holders_own_calls(server, wire):
    async with RedisSessionService(server.url, max_connections=1) as service:
        wire.after("read_state", lambda: outlast_the_lease(server))
        async with service.turn(**SESSION, lease=1.5):
            await service.get_app_state(**APP)


@pytest.mark.parametrize("is_inside", [True, False], ids=["holding", "waiting"])
async def test_cancelling_a_turn_does_not_wait_for_a_hung_redis(server, is_inside):
    service, entered = RedisSessionService(server.url), asyncio.Event()

    async def hold():
        async with service.turn(**SESSION, lease=600):
            entered.set()
            await asyncio.Future()

    holder = asyncio.create_task(hold())
    await entered.wait()
    waiter = asyncio.create_task(hold())
    await eventually(lambda: server.admin.keys("*:queue"))
    first, second = (holder, waiter) if is_inside else (waiter, holder)
    with hung(server):
        first.cancel()
        await asyncio.wait([first], timeout=5)  # it waited for call_timeout
        assert first.cancelled()
    second.cancel()
    await asyncio.wait([second])
    await eventually(lambda: not server.admin.keys("*:turn:*"))
    await service.close()


@pytest.mark.parametrize("steps_before_the_block", [1, 3, 8])
@pytest.mark.parametrize("is_connected", [True, False])
async def test_a_blocked_event_loop_fails_no_call(server, is_connected, steps_before_the_block):
    async with RedisSessionService(server.url, call_timeout=0.45, partitions=2) as service:
        session = await service.create_session(**SESSION)
        if not is_connected:
            await service.close()
        calls = asyncio.gather(
            write(service, session, {"app:k": 1}), service.get_user_state(**USER)
        )
        for _ in range(steps_before_the_block):
            await asyncio.sleep(0)
        time.sleep(0.6)  # a synchronous tool
        await calls
        assert await service.get_app_state(**APP) == {"k": 1}


async def test_a_call_that_fails_after_a_blocked_loop_says_so(server):
    async with RedisSessionService(server.url, call_timeout=0.3) as service:
        await service.ping()
        with hung(server):
            asyncio.get_running_loop().call_soon(time.sleep, 0.6)
            with pytest.raises(StoreUnavailableError, match="event loop was blocked"):
                await service.get_app_state(**APP)


@pytest.mark.parametrize("blocked_after", ["CLUSTER", "open_intent"])
async def test_a_blocked_loop_stalls_no_call_on_another(partitioned, wire, blocked_after):
    service, is_blocked, is_done = partitioned.service(), threading.Event(), threading.Event()
    wire.after(blocked_after, lambda: is_blocked.set() or is_done.wait(60))
    blocked = asyncio.create_task(
        asyncio.to_thread(asyncio.run, service.update_state(**USER, delta={"app:a": 1}))
    )
    await asyncio.to_thread(is_blocked.wait, 20)
    try:
        await asyncio.wait_for(service.update_state(**USER, delta={"app:b": 1}), 12)
    finally:
        is_done.set()
    await blocked
    assert await service.get_app_state(**APP) == {"a": 1, "b": 1}


async def test_a_subscriber_replaces_its_silent_connections(server, proxy):
    # So long that neither the usual timeout nor the usual ping can be what saves it.
    async with (
        RedisSessionService(proxy.url, call_timeout=600) as service,
        RedisSessionService(server.url) as writer,
        service.subscribe(**USER) as changes,
    ):
        (silent,) = server.admin.client_list("pubsub")
        silence(proxy)
        await writer.update_state(**USER, delta={"user:n": 1})
        assert (await take(changes, 1))[0].delta == {"user:n": 1}
        await eventually(
            lambda: any(each["id"] != silent["id"] for each in server.admin.client_list("pubsub"))
        )


async def test_modify_state_reads_and_writes_by_one_deadline(server, monkeypatch):
    read = State.read_records

    async def read_and_be_paused(self, owner, key, deadline):
        found = await read(self, owner, key, deadline)
        await eventually(lambda: time.monotonic() > deadline.at)
        return found

    async with RedisSessionService(server.url, call_timeout=0.5) as service:
        await service.create_session(**SESSION, state={"count": 1})
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
            patch.setattr(State, "read_records", read_and_be_paused)
            await service.modify_state(**SESSION, key="count", change=lambda count: count + 1)
        assert (await service.get_session(**SESSION)).state == {"count": 1}
