"""Whatever happens to the connection or the server, a write is applied once or not at all."""

import asyncio
import os
import signal

import pytest
from support.backend import Backend
from support.helpers import SESSION, USER, event, eventually, take, texts, write

from redis_sessions import (
    DamagedSessionError,
    RedisSessionsError,
    StoreFullError,
    StoreUnavailableError,
)

EVERY_SCOPE = {"k": 1, "user:k": 1, "app:k": 1}


@pytest.fixture
async def own(start_server):
    """A back end on a server that the test may break."""
    server = start_server("appendonly yes", "appendfsync always")
    async with Backend.on(server) as backend:
        backend.server = server
        yield backend


async def test_a_lost_reply_to_create_and_append(real, wire):
    service = real.service()
    async with service.subscribe(**USER) as changes:
        wire.lose_reply("create")
        session = await service.create_session(**SESSION, state={"user:n": 1})
        wire.lose_reply("append")
        await service.append_events(session, [event("a", {"user:n": 2}), event("b")])
        await write(service, session, {"user:n": 3})
        heard = [change.delta for change in await take(changes, 4)]
    assert heard == [{}, {"user:n": 1}, {"user:n": 2}, {"user:n": 3}]
    assert await real.service().get_session(**SESSION) == session


async def test_a_resend_does_not_undo_what_came_between(real, wire):
    service, rival = real.service(), real.service()
    await service.create_session(**SESSION)

    wire.lose_reply("update", lambda: rival.update_state(**SESSION, delta={"k": "later"}))
    await service.update_state(**SESSION, delta={"k": "first"})
    assert (await service.get_session(**SESSION)).state == {"k": "later"}

    wire.lose_reply("set_ttl", lambda: rival.set_ttl(**SESSION, ttl=None))
    await service.set_ttl(**SESSION, ttl=100)
    key, admin = real.key("*:head")
    assert admin.ttl(key) == -1

    wire.lose_reply("delete_session", lambda: rival.create_session(**SESSION))
    await service.delete_session(**SESSION)
    assert await service.get_session(**SESSION)

    await service.delete_session(**SESSION)
    wire.lose_reply("delete_user", lambda: rival.create_session(**SESSION, state={"user:k": 1}))
    await service.delete_user(**USER)
    assert (await service.get_session(**SESSION)).state == {"user:k": 1}


async def test_a_cancelled_append_can_be_repeated(real, wire):
    service = real.service(conflicts={"*": "add"})
    session, cancelled = await service.create_session(**SESSION), event("once", EVERY_SCOPE)
    appending = asyncio.create_task(service.append_event(session, cancelled))
    wire.after("append", lambda: appending.cancel() and asyncio.Event().wait())
    with pytest.raises(asyncio.CancelledError):
        await appending
    assert session.events == []
    await service.append_event(session, cancelled)
    await service.append_event(session, event("next"))
    stored = await real.service().get_session(**SESSION)
    assert (texts(stored.events), stored.state) == (["once", "next"], EVERY_SCOPE)


async def test_closed_connections_flushed_scripts_and_a_restart(own):
    service, admin = own.service(), own.server.admin
    session = await service.create_session(**SESSION)
    for fault in (
        lambda: admin.client_kill_filter(_type="normal", skipme=True),
        admin.script_flush,
    ):
        fault()
        await write(service, session, EVERY_SCOPE)

    own.server.kill()
    appending = asyncio.create_task(service.append_event(session, event("during")))
    await asyncio.to_thread(own.server.start)
    await appending
    assert len(session.events) == 3
    assert await own.service().get_session(**SESSION) == session


async def test_a_restart_between_the_commit_and_its_reply(own, wire):
    service = own.service()
    await service.create_session(**SESSION)
    wire.lose_reply("update", own.server.restart)
    assert await service.modify_state(**SESSION, key="n", change=lambda n: (n or 0) + 1) == 1
    assert (await service.get_session(**SESSION)).state == {"n": 1}


async def test_past_the_deadline_the_error_says_whether_the_write_may_have_landed(own):
    service = own.service(call_timeout=0.6)
    session, doubtful = await service.create_session(**SESSION), event("a")

    os.kill(own.server.process.pid, signal.SIGSTOP)
    with pytest.raises(StoreUnavailableError, match="may have landed") as silent:
        await service.append_event(session, doubtful)
    os.kill(own.server.process.pid, signal.SIGCONT)
    await service.append_event(session, doubtful)
    assert texts((await own.service().get_session(**SESSION)).events) == ["a"]

    await service.close()
    own.server.kill()
    with pytest.raises(StoreUnavailableError, match="Nothing was written") as refused:
        await service.append_event(session, event("b"))
    assert (silent.value.may_have_landed, refused.value.may_have_landed) == (True, False)


@pytest.mark.parametrize("partitions", [1, 2])
async def test_full_memory_refuses_whole_writes_and_allows_reads_and_deletes(
    start_server, partitions
):
    server = start_server()
    async with Backend.on(server, partitions) as backend:
        service = backend.service()
        session = await service.create_session(**SESSION, state=EVERY_SCOPE)
        server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + 2**20)
        with pytest.raises(StoreFullError):
            while True:
                await write(service, session, dict.fromkeys(EVERY_SCOPE, os.urandom(9000).hex()))
        server.admin.config_set("maxmemory", 1)
        before = backend.data()
        for call in (
            service.create_session(**USER),
            service.update_state(**USER, remove=["user:k"]),
        ):
            with pytest.raises(StoreFullError, match="Nothing was written"):
                await call
        assert backend.data() == before
        async with service.turn(**SESSION):
            assert await backend.service().get_session(**SESSION) == session
        assert len((await service.list_sessions(**USER)).sessions) == 1
        await service.delete_user(**USER)
        assert not backend.keys("*:session:*")


@pytest.mark.parametrize("part", ["head", "state", "events", "digests"])
async def test_a_session_that_lost_a_key_is_damaged(backend, part, caplog):
    service = backend.service()
    session = await service.create_session(**SESSION, state={"old": 1})
    await service.append_event(session, event("old"))
    key, admin = backend.key(f"*:session:*:{part}")
    admin.delete(key)

    for call in (
        service.get_session(**SESSION),
        service.page_events(**SESSION),
        write(service, session, {"k": 1}),
        service.update_state(**SESSION, delta={"k": 1}),
    ):
        with pytest.raises(DamagedSessionError, match="noeviction"):
            await call
    assert (await service.list_sessions(**USER)).sessions == []
    assert "damaged" in caplog.text

    if part != "head":  # without its head, the id is free as it is
        await service.delete_session(**SESSION)
    await service.create_session(**SESSION)
    fresh = await service.get_session(**SESSION)
    assert (fresh.events, fresh.state) == ([], {})


async def test_under_real_eviction_no_partial_session_passes_for_whole(start_server):
    server = start_server("maxmemory-policy volatile-lru")
    async with Backend.on(server) as backend:
        service, sessions = backend.service(ttl=3600, cache_bytes=0, allow_eviction=True), []
        for _ in range(300):
            sessions.append(await service.create_session(**USER, state={"k": 1}))
            await service.append_event(sessions[-1], event(os.urandom(1500).hex()))
        used = server.admin.info()["used_memory"]
        server.admin.config_set("maxmemory", used - 400_000)
        await eventually(lambda: server.admin.info()["evicted_keys"] > 100)
        server.admin.config_set("maxmemory", 0)
        damaged = 0
        for session in sessions:
            try:
                assert await service.get_session(**USER, session_id=session.id) in (session, None)
            except DamagedSessionError:
                damaged += 1
    assert damaged


@pytest.mark.parametrize("part", ["user:ada:state", "user:ada:sessions", "pointers", "feed:app"])
async def test_another_programs_key_stops_a_write_before_it_starts(real, part):
    service = real.service()
    session = await service.create_session(**SESSION, state=EVERY_SCOPE)
    key, admin = real.key(f"*}}:{part}")
    admin.set(key, "foreign")
    before = real.data()
    with pytest.raises(RedisSessionsError, match="another program"):
        await write(service, session, EVERY_SCOPE)
    assert real.data() == before
