"""A fault in one node of a cluster, or in one Sentinel, delays only the calls that need it."""

import asyncio
import contextlib
import os
import signal
import socket

import pytest
from redis.crc import key_slot
from support import servers
from support.helpers import SESSION, USER, event, eventually, take, texts
from support.proxy import Proxy
from support.servers import HOST, Cluster, Server

from redis_sessions import RedisSessionService, StoreUnavailableError

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def hung(*nodes):
    for node in nodes:
        os.kill(node.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for node in nodes:
            os.kill(node.process.pid, signal.SIGCONT)


def sentinel_url(*ports):
    return f"redis+sentinel://{','.join(f'{HOST}:{port}' for port in ports)}/cafe/0"


@pytest.fixture
def sentinels(server):
    watch = f"sentinel monitor cafe {HOST} {server.port} 2"
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server(watch, sentinel=True)) for _ in range(3)]


@pytest.fixture(scope="module")
def cluster(has_server):
    with Cluster() as started:
        yield started


def slot_of(app):
    return key_slot(f"rs:{app}:0".encode())


def open_sockets():
    return len(os.listdir("/dev/fd"))


async def test_a_hung_sentinel_fails_no_call_and_leaks_no_socket(sentinels):
    url, before = sentinel_url(*(each.port for each in sentinels)), open_sockets()
    with hung(sentinels[0]):
        for _ in range(3):
            async with RedisSessionService(url, call_timeout=2.4) as service:
                await service.create_session(**USER)
        await eventually(lambda: open_sockets() <= before)


async def test_a_known_primary_serves_while_every_sentinel_hangs(sentinels, wire):
    url = sentinel_url(*(each.port for each in sentinels))
    async with RedisSessionService(url, call_timeout=2.4) as service:
        session = await service.create_session(**SESSION)
        with hung(*sentinels):
            wire.lose_reply("append")  # which makes it ask them again
            await service.append_event(session, event("stored"))
            assert await service.get_session(**SESSION) == session


async def test_a_distant_sentinel_has_time_to_answer(sentinels):
    with Proxy(sentinels[0].port) as distant:
        distant.delay(0.6)
        async with RedisSessionService(sentinel_url(distant.port)) as service:
            assert await service.ping()


async def test_a_tls_handshake_that_times_out_leaks_no_socket():
    with socket.create_server((HOST, 0)) as silent:
        before = open_sockets()
        for scheme, path in ("rediss", "0"), ("rediss+sentinel", "cafe"), ("rediss+cluster", ""):
            url = f"{scheme}://{HOST}:{silent.getsockname()[1]}/{path}"
            async with RedisSessionService(url, call_timeout=0.3) as service:
                with pytest.raises(StoreUnavailableError, match="in time"):
                    await service.ping()
        await eventually(lambda: open_sockets() <= before)


async def test_a_hung_cluster_node_delays_only_the_calls_for_its_slots(cluster):
    apps = {cluster.owner(slot_of(f"app{n}")): f"app{n}" for n in range(20)}
    stuck = {"app_name": apps[cluster.nodes[0]], "user_id": "ada"}  # the first in the URL
    healthy = {"app_name": apps[cluster.nodes[1]], "user_id": "ada"}
    async with RedisSessionService(cluster.url, call_timeout=2.4) as service:
        with hung(cluster.nodes[0]):
            failing = asyncio.create_task(service.create_session(**stuck))
            async with service.subscribe(**healthy) as changes:
                assert cluster.nodes[1].admin.client_list("pubsub")
                while not failing.done():
                    session = await service.create_session(**healthy)
                    assert (await take(changes, 1))[0].session_id == session.id
        with pytest.raises(StoreUnavailableError):
            await failing
        assert await service.create_session(**stuck)


async def test_a_slot_that_moves_key_by_key_fails_calls_clearly_and_loses_nothing(cluster):
    slot, command = slot_of("cafe"), cluster.command
    source = cluster.owner(slot)
    target = next(node for node in cluster.primaries() if node is not source)
    async with (
        RedisSessionService(cluster.url, call_timeout=0.5) as hasty,
        RedisSessionService(cluster.url, call_timeout=60) as patient,
    ):
        session = await patient.create_session(**SESSION)
        command(target, "SETSLOT", slot, "IMPORTING", command(source, "MYID"))
        command(source, "SETSLOT", slot, "MIGRATING", command(target, "MYID"))
        waiting = asyncio.create_task(patient.append_event(session, event("waited")))
        for call in (hasty.get_session(**SESSION), hasty.create_session(**USER)):
            with pytest.raises(StoreUnavailableError, match=r"key by key.*Nothing was written"):
                await call
        cluster.move_slot(slot)
        await waiting
        assert texts((await hasty.get_session(**SESSION)).events) == ["waited"]
        assert len((await hasty.list_sessions(**USER)).sessions) == 1


def migrates_atomically(name):
    product, version = name.split("-")
    return tuple(map(int, version.split("."))) >= {"redis": (8, 4), "valkey": (9, 0)}[product]


@pytest.mark.parametrize("name", list(filter(migrates_atomically, servers.binaries())))
async def test_a_slot_that_moves_atomically_serves_throughout(name, monkeypatch):
    monkeypatch.setattr(servers, "first_binary", lambda: servers.binaries()[name])
    with Cluster() as cluster:
        slot, source = slot_of("cafe"), cluster.owner(slot_of("cafe"))
        target = next(node for node in cluster.primaries() if node is not source)
        async with RedisSessionService(cluster.url, call_timeout=1) as service:
            session = await service.create_session(**SESSION)
            for _ in range(30):
                await service.create_session(**USER)
            for node in source, target:  # some 65 keys, so the move outlasts call_timeout
                node.admin.config_set("rdb-key-save-delay", 25_000)
            if name.startswith("redis"):
                cluster.command(target, "MIGRATION", "IMPORT", slot, slot)
            else:
                to = "NODE", cluster.command(target, "MYID")
                cluster.command(source, "MIGRATESLOTS", "SLOTSRANGE", slot, slot, *to)
            async with asyncio.timeout(60):
                while cluster.owner(slot) is source:
                    await service.append_event(session, event("during"))
            await service.append_event(session, event("after"))
        async with RedisSessionService(cluster.url) as other:
            assert await other.get_session(**SESSION) == session
        assert len(session.events) > 2
