"""Whatever goes wrong, a subscriber gets every change or FeedGapError."""

import asyncio
import os
import signal

import pytest
from support.backend import Backend
from support.helpers import (
    APP,
    SESSION,
    USER,
    eventually,
    in_processes,
    processes,
    run_async,
    take,
    write,
)

from redis_sessions import FeedGapError, RedisSessionService
from redis_sessions._redis.connection import RedisConnection
from redis_sessions._redis.pubsub import Listener

FILTERS = pytest.mark.parametrize("ids", [USER, APP], ids=["user", "app"])


async def count(service, *numbers, user=USER):
    for number in numbers:
        await service.update_state(**user, delta={"user:n": number})


async def numbers(changes, how_many):
    return [change.delta["user:n"] for change in await take(changes, how_many)]


async def cursor_now(service, ids):
    async with service.subscribe(**ids) as changes:
        return changes.cursor


async def expect_gap(service, ids, cursor):
    with pytest.raises(FeedGapError, match="reload"):
        async with service.subscribe(**ids, after=cursor) as changes:
            await take(changes, 1)


def kill_subscribers(backend):
    return sum(admin.client_kill_filter(_type="pubsub") for admin in backend.admins)


@FILTERS
async def test_lost_messages_are_repaired_even_the_last(extremes, wire, ids):
    wire.loses_message = iter([False, True, False, True]).__next__
    service = extremes.service()
    async with service.subscribe(**ids) as changes:
        await count(service, 0, 1, 2)
        assert await numbers(changes, 3) == [0, 1, 2]
        await count(service, 3)
        assert await numbers(changes, 1) == [3]


@FILTERS
async def test_a_trimmed_feed_is_a_gap(backend, ids):
    service = backend.service(feed_length=3)
    from_the_start = await cursor_now(service, ids)
    await count(service, 0)
    after_first = await cursor_now(service, ids)
    await count(service, 1, 2, 3)
    await expect_gap(service, ids, from_the_start)
    async with service.subscribe(**ids, after=after_first) as changes:
        assert await numbers(changes, 3) == [1, 2, 3]
    await count(service, 4)
    await expect_gap(service, ids, after_first)


async def test_other_users_do_not_shorten_the_resume_window(backend):
    service = backend.service(feed_length=1)
    cursor = await cursor_now(service, USER)
    await count(service, 0)
    await count(service, *range(120), user={**APP, "user_id": "bob"})
    async with service.subscribe(**USER, after=cursor) as changes:
        assert await numbers(changes, 1) == [0]


@FILTERS
async def test_an_expired_feed_is_a_gap_but_not_to_one_who_stayed(extremes, ids):
    service = extremes.service(feed_ttl=1.5)
    async with service.subscribe(**ids) as quiet:
        away = quiet.cursor
        await count(service, 0)
        assert await numbers(quiet, 1) == [0]
        await eventually(lambda: not extremes.keys("*:feed:*"))
        advanced = quiet.cursor
        await expect_gap(service, ids, away)
        await expect_gap(extremes.service(feed_ttl=3600), ids, away)
        await count(service, 1)
        assert await numbers(quiet, 1) == [1]
    async with service.subscribe(**ids, after=advanced) as resumed:
        assert await numbers(resumed, 1) == [1]


@FILTERS
async def test_a_restart_with_aof_is_repaired(start_server, ids):
    server = start_server("appendonly yes", "appendfsync always")
    async with RedisSessionService(server.url) as service, service.subscribe(**ids) as changes:
        await count(service, 0)
        server.restart()
        await count(service, 1, 2)
        assert await numbers(changes, 3) == [0, 1, 2]


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize("written_since", [0, 3])
async def test_a_rewound_feed_is_a_gap(start_server, kept, written_since):
    server = start_server()
    async with RedisSessionService(server.url) as service, service.subscribe(**USER) as changes:
        await count(service, *range(kept))
        server.admin.save()
        await count(service, 7)
        assert (await numbers(changes, kept + 1))[-1] == 7
        server.restart()
        await count(service, *range(written_since))
        with pytest.raises(FeedGapError):
            await take(changes, 1)


async def report_numbers(url, queue):
    async with RedisSessionService(url).subscribe(**USER) as changes:
        queue.put("entered")
        queue.put(await numbers(changes, 500))


async def test_a_frozen_process_catches_up(start_server):
    server = start_server("client-output-buffer-limit pubsub 32kb 0 0")
    queue = processes.Queue()
    process = processes.Process(
        target=run_async, args=(report_numbers, server.url, queue), daemon=True
    )
    process.start()
    assert queue.get(timeout=60) == "entered"
    async with Backend.on(server) as backend, RedisSessionService(server.url) as service:
        os.kill(process.pid, signal.SIGSTOP)
        try:
            await count(service, *range(250))
            kill_subscribers(backend)
            await count(service, *range(250, 500))
        finally:
            os.kill(process.pid, signal.SIGCONT)
    assert queue.get(timeout=60) == list(range(500))


async def make_changes(number, url):
    async with RedisSessionService(url) as service:
        session = await service.create_session(**USER, session_id=f"w{number}")
        for step in range(1, 1251):
            await write(service, session, {"step": step, "user:last": [number, step]})


@pytest.mark.slow
@pytest.mark.one_backend("partitioned")
async def test_ten_thousand_changes_through_twenty_kills(extremes):
    extremes.url += "&feed_length=11000"
    service, got, kills = extremes.service(), [], 0
    async with service.subscribe(**APP) as changes:
        writers = asyncio.ensure_future(in_processes(4, make_changes, extremes.url))
        while len(got) < 10_004:
            got += await take(changes, min(400, 10_004 - len(got)), 60)
            if kills < 20:
                kills += await eventually(lambda: kill_subscribers(extremes))
        await writers
        await count(service, "end")
        assert await numbers(changes, 1) == ["end"]

    assert kills == 20
    for number in range(4):
        own = [change.delta for change in got if change.session_id == f"w{number}"]
        steps = ([{"step": step}, {"user:last": [number, step]}] for step in range(1, 1251))
        assert own == [{}, *(delta for pair in steps for delta in pair)]
        folded = {"user:n": "end"}
        for change in got:
            if change.scope == "user" or change.session_id == f"w{number}":
                folded |= change.delta
        assert folded == (await service.get_session(**USER, session_id=f"w{number}")).state


@FILTERS
@pytest.mark.parametrize("then_a_usual_write", [False, True])
@pytest.mark.parametrize("call", ["delete_user", "delete_session", "update_state"])
async def test_a_change_that_a_replica_let_expire_early_is_a_gap(
    simple, ids, call, then_a_usual_write
):
    service, hasty = simple.service(), simple.service(feed_ttl=0.05)
    await service.create_session(**SESSION)
    for key, admin in (simple.keys("*:feed:*") | simple.keys("*:pointers")).items():
        admin.delete(key)  # as after a quiet hour
    cursor = await cursor_now(service, ids)
    arguments = {"delete_user": USER, "delete_session": SESSION}
    await getattr(hasty, call)(**arguments.get(call, USER | {"delta": {"user:n": 0}}))
    await eventually(lambda: not simple.keys("*:feed:*") and not simple.keys("*:pointers"))
    if then_a_usual_write:
        await count(service, 1)
    await expect_gap(service, ids, cursor)


async def test_an_unheard_change_that_expired_early_is_a_gap_to_one_who_stayed(extremes, wire):
    service = extremes.service()
    await service.update_state(**USER, delta={"app:k": 1})
    async with service.subscribe(**USER) as changes:
        wire.loses_message = iter([True, False]).__next__
        await count(extremes.service(feed_ttl=0.05), 0)
        await eventually(lambda: not extremes.keys("*:feed:" + "?" * 32))
        await count(service, 1)
        with pytest.raises(FeedGapError):
            await take(changes, 1)


@FILTERS
async def test_deleting_a_session_erases_its_values_and_no_others(backend, ids):
    service = backend.service()
    cursor = await cursor_now(service, ids)
    session = await service.create_session(**SESSION, state={"k": "hush"})
    await service.create_session(**USER, session_id="other", state={"k": "stays"})
    await write(service, session, {"k": "hush again", "user:k": "stays"})
    await service.update_state(**SESSION, delta={"hush": 1})
    await service.delete_session(**SESSION)
    await service.create_session(**SESSION, state={"k": "hush"})
    await service.delete_session(**SESSION)
    assert backend.mentions("hush") == []
    async with service.subscribe(**ids, after=cursor) as changes:
        assert [(each.kind, each.session_id, each.delta) for each in await take(changes, 4)] == [
            ("session_created", "other", {"k": "stays"}),
            ("updated", "s1", {"user:k": "stays"}),
            ("session_deleted", "s1", {}),
            ("session_deleted", "s1", {}),
        ]
    key, admin = backend.key("*:feed:*")
    assert admin.ttl(key) > 0


async def test_deleting_a_session_that_has_expired_erases_its_values_too(simple):
    service = simple.service(ttl=0.05)
    await service.create_session(**SESSION, state={"k": "hush"})
    await eventually(lambda: not simple.keys("*:head"))
    await service.delete_session(**SESSION)
    assert simple.mentions("hush") == []


@pytest.mark.parametrize("error", [ConnectionError, KeyError])
async def test_leaving_just_as_the_connection_fails_does_not_hang(server, monkeypatch, error):
    has_failed = asyncio.Event()

    async def fail(_):
        has_failed.set()
        raise error

    async def subscribe_and_leave(pubsub, turns_later):
        has_failed.clear()
        async with pubsub.listening(Listener(print, print), [b"channel"]):
            await has_failed.wait()
            for _ in range(turns_later):
                await asyncio.sleep(0)

    monkeypatch.setattr(RedisConnection, "receive", fail)
    async with RedisSessionService(server.url) as service, asyncio.timeout(20):
        for turns_later in range(8):
            await subscribe_and_leave(service._backend.pubsub, turns_later)
    await eventually(lambda: not server.admin.client_list("pubsub"))
