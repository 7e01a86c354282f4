"""The event cache saves work, and is never the reason for a wrong answer."""

import asyncio
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.sessions.base_session_service import GetSessionConfig
from support.backend import Backend
from support.helpers import NO_EVENTS, SESSION, USER, event, eventually, run_async, texts, write

from redis_sessions._codec.envelope import Envelope
from redis_sessions._codec.fast_copy import plans
from redis_sessions._sessions.cache import EventCache
from redis_sessions._state.revision import Marker
from redis_sessions._store.keys import KeySpace

SHARING = pytest.mark.parametrize("share", [False, True], ids=["copied", "shared"])


@pytest.fixture
def decoded(monkeypatch):
    documents, prepare = [], plans.prepare
    monkeypatch.setattr(plans, "prepare", lambda each: documents.append(each) or prepare(each))
    return documents


async def conversation(service, *lines, **ids):
    session = await service.create_session(**SESSION | ids)
    await service.append_events(session, [event(line) for line in lines])
    return session


async def read(service, **config):
    session = await service.get_session(**SESSION, config=GetSessionConfig(**config))
    return session and texts(session.events)


@SHARING
async def test_a_read_fetches_and_decodes_only_what_it_has_not_seen(backend, wire, decoded, share):
    writer, reader = backend.service(cache_bytes=0), backend.service(share_events=share)
    session = await conversation(writer, "first", "second")
    await read(reader)
    await writer.append_event(session, event("third"))
    decoded.clear()
    wire.reset()
    for _ in range(2):
        assert await read(reader) == ["first", "second", "third"]
    assert await read(reader, num_recent_events=2) == ["second", "third"]
    assert len(decoded) == repr(wire.replies).count("third") == 1
    assert "second" not in repr(wire.replies)


@SHARING
async def test_own_appends_are_never_fetched_and_decoded_once(backend, wire, decoded, share):
    service = backend.service(share_events=share)
    await conversation(service, "mine", "mine too")
    wire.reset()
    assert await read(service, num_recent_events=1) == ["mine too"]
    assert len(decoded) == 1
    for _ in range(2):
        assert await read(service) == ["mine", "mine too"]
    assert len(decoded) == 2
    assert "mine" not in repr(wire.replies)


async def test_no_event_is_copied_twice(real, monkeypatch):
    service, built, build = real.service(), [], plans.build
    lines = [str(number) for number in range(100)]
    await conversation(service, *lines)
    monkeypatch.setattr(plans, "build", lambda plan: built.append(plan) or build(plan))
    assert await read(service) == lines
    assert len(built) == 100


@SHARING
async def test_only_the_events_since_the_last_read_are_decoded(real, decoded, share):
    service, rival = real.service(share_events=share), real.service(cache_bytes=0)
    lines = [str(number) for number in range(100)]
    session = await conversation(service, *lines)
    await read(service)
    await service.append_event(session, event("mine"))
    await rival.append_event(session, event("theirs"))
    decoded.clear()
    assert await read(service) == [*lines, "mine", "theirs"]
    assert len(decoded) == 2


async def test_each_call_is_one_round_trip(start_server, wire):
    async with Backend.on(start_server()) as backend:
        service = backend.service()
        session = await service.create_session(**SESSION, state={"user:a": 1, "app:b": 1})
        await write(service, session, {"k": 1, "user:a": 2, "app:b": 2})
        await service.append_events(session, [event("a"), event("b")])
        await backend.service().get_session(**SESSION)
        await service.get_session(**SESSION)
        await service.get_user_state(**USER)
        await service.update_state(**SESSION, delta={"k": 2, "app:b": 3})
        await service.delete_session(**SESSION)
    assert wire.trips == [
        *("create", "append", "append", "read_session", "read_session"),
        *("read_state", "update", "delete_session"),
    ]


async def test_tail_reads_and_appends_do_the_same_work_at_any_length(start_server, decoded):
    server = start_server()

    async def work(length):
        async with Backend.on(server) as backend:
            await conversation(backend.service(), *map(str, range(length)))
            service = backend.service()
            await service.ping()
            server.admin.config_resetstat()
            decoded.clear()
            session = await service.get_session(**SESSION, config=NO_EVENTS)
            assert len(await read(service, num_recent_events=3)) == 3
            await service.append_event(session, event("last"))
        calls = server.admin.info("commandstats")
        return len(decoded), {name: each["calls"] for name, each in calls.items()}

    await work(5)  # loads the scripts
    assert await work(5) == await work(3000)


async def test_an_event_that_sets_no_key_leaves_the_versions_packed(simple, monkeypatch):
    service = simple.service(conflicts={"user:n": "reject"})
    session = await service.create_session(**SESSION, state={"a key": 1, "user:n": 1})
    with monkeypatch.context() as patch:
        patch.delattr(Marker, "seen")
        patch.delattr(Marker, "of")
        await service.append_event(session, event("a"))
    await write(service, session, {"user:n": 2})  # refused, had its version been dropped
    assert await service.get_session(**SESSION) == session


@pytest.mark.parametrize("lines", [["x"], ["x", "y"], ["x", "y", "z"], []])
async def test_a_recreated_session_is_never_read_from_the_cache(backend, lines):
    reader, rival = backend.service(), backend.service()
    await conversation(reader, "a", "b")
    await rival.delete_session(**SESSION)
    await conversation(rival, *lines)
    assert await read(reader) == lines


async def test_an_expired_session_is_never_read_from_the_cache(backend):
    reader, rival = backend.service(), backend.service()
    await conversation(reader, "a")
    await rival.set_ttl(**SESSION, ttl=0.01)
    await eventually(lambda: not backend.keys("*:session:*"))
    await conversation(rival, "x")
    assert await read(reader) == ["x"]


async def test_a_cached_tail_does_not_pass_for_the_whole(backend):
    await conversation(backend.service(), *"abcde")
    reader = backend.service()
    assert await read(reader, num_recent_events=2) == ["d", "e"]
    assert await read(reader, num_recent_events=3) == ["c", "d", "e"]
    assert await read(reader) == list("abcde")


async def test_only_share_events_hands_out_the_same_objects(backend):
    await conversation(backend.service(), "a")
    for share in (False, True):
        service = backend.service(share_events=share)
        one, other = [await service.get_session(**SESSION) for _ in range(2)]
        assert (one.events[0] is other.events[0]) is share
        one.events.clear()
        assert await read(service) == ["a"]


@SHARING
@pytest.mark.parametrize(
    "text",
    [" ", "tea " * 350, "café " * 300, "茶" * 300],
    ids=["short", "ascii", "latin", "chinese"],
)
async def test_cache_bytes_bounds_real_memory(start_server, share, text):
    limit = 300_000
    async with Backend.on(start_server()) as backend:
        writer = backend.service(cache_bytes=0)
        for number in range(100):
            lines = (f"{line}{text}" for line in range(20))
            await conversation(writer, *lines, session_id=str(number))
        reader = backend.service(cache_bytes=limit, share_events=share)
        tracemalloc.start()
        try:
            for number in range(100):
                # Once a text has been made JSON, Python keeps its UTF-8 beside it.
                (await reader.get_session(**USER, session_id=str(number))).model_dump_json()
            gc.collect()
            full = tracemalloc.get_traced_memory()[0]
            reader._cache._entries.clear()
            gc.collect()
            held = full - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert limit / 5 < held <= limit


@SHARING
async def test_own_appends_weigh_the_same_as_fetched_events_once_read(backend, share):
    writer, reader = (backend.service(share_events=share) for _ in range(2))
    await conversation(writer, *"abcdef")
    unread = writer._cache.size
    await asyncio.gather(read(writer), read(writer), read(reader))
    assert unread < writer._cache.size == reader._cache.size


def test_the_slower_of_two_threads_that_decode_an_event_changes_nothing():
    cache, place = EventCache(10_000), KeySpace("rs", 1, 0).owner("app", "user", "session")
    cache.put(place, "birth", 1, "last", [b"packed"])
    items, first, second = cache.get(place).items, event("茶" * 100), event("茶" * 100)
    cache.settle(place, items, {0: first})
    size = cache.size
    first.model_dump_json()
    cache.settle(place, items, {0: second})
    assert cache.size == size
    assert items[0] is first


async def test_a_session_larger_than_the_cache_is_still_read_whole(backend):
    service = backend.service(cache_bytes=5000)
    session = await conversation(service, "a")
    await service.append_event(session, event("b" * 9000))
    for _ in range(2):
        assert await read(service) == ["a", "b" * 9000]


@SHARING
async def test_a_session_larger_than_the_cache_keeps_its_newest_events_there(
    backend, decoded, share
):
    service, lines = backend.service(cache_bytes=100_000, share_events=share), []
    await conversation(service, "another", session_id="other")
    session = await conversation(service)
    for _ in range(3):
        lines += [f"{len(lines) + number} {'x' * 1000}" for number in range(100)]
        await service.append_events(session, [event(line) for line in lines[-100:]])
        assert await read(service) == lines
        decoded.clear()
        assert await read(service) == lines
        assert 0 < len(decoded) < len(lines) - 8
        assert service._cache.size <= 100_000


async def test_the_older_part_of_a_session_that_was_replaced_is_not_mixed_in(wire, real):
    service, rival = real.service(), real.service()
    await conversation(rival, *"abcd")
    assert await read(service, num_recent_events=2) == ["c", "d"]

    async def replace():
        await rival.delete_session(**SESSION)
        await conversation(rival, *"wxyz")

    wire.before("read_events", replace)
    assert await read(service) == list("wxyz")


async def test_a_long_read_lets_other_tasks_run(simple, monkeypatch):
    service, steps, longest = simple.service(), [0], [0]
    await conversation(service, *map(str, range(3000)))

    def counted(function):
        def step(*arguments):
            steps[0] += 1
            longest[0] = max(longest[0], steps[0])
            return function(*arguments)

        return step

    async def other_task():
        while True:
            steps[0] = 0
            await asyncio.sleep(0)

    for name in ("prepare", "build"):
        monkeypatch.setattr(plans, name, counted(getattr(plans, name)))
    other = asyncio.create_task(other_task())
    for reader in (service, service, simple.service()):
        assert len(await read(reader)) == 3000
    other.cancel()
    assert 0 < longest[0] <= 600


async def test_shared_state_is_decoded_once_until_it_changes_and_stays_detached(
    simple, monkeypatch
):
    service, opened, open_value = simple.service(), [], Envelope.open
    state = {"app:menu": {"tea": [1]}, "user:likes": ["tea"]}
    for name in ("s1", "s2", "s3"):
        await service.create_session(**USER, session_id=name, state=state)
    monkeypatch.setattr(Envelope, "open", lambda *given: opened.append(1) or open_value(*given))
    first, second, _ = (await service.list_sessions(**USER)).sessions
    assert len(opened) == 2
    for session in (first, await service.get_session(**SESSION)):
        session.state["app:menu"]["tea"].append(2)
        session.state["user:likes"].clear()
    assert second.state == (await service.get_session(**SESSION)).state == state
    assert len(opened) == 2
    await simple.service().update_state(**USER, delta={"user:likes": []})
    assert (await service.get_session(**SESSION)).state == state | {"user:likes": []}


async def test_the_collector_does_not_walk_the_cache(service):
    await conversation(service, "a", "b")
    await read(service)
    gc.collect()
    (run,) = service._cache._entries.values()
    assert [gc.is_tracked(item) for item in run.items] == [False, False]


async def test_threads_share_the_cache(extremes):
    service, rival = extremes.service(), extremes.service()
    session, lines = await conversation(service), [str(number) for number in range(150)]

    async def read_until_the_end():
        while len(found := await read(service)) < len(lines):
            assert found == lines[: len(found)]
        return found

    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(run_async, read_until_the_end) for _ in range(3)]
        for number, line in enumerate(lines):
            await (service if number % 3 else rival).append_event(session, event(line))
        assert await asyncio.gather(*map(asyncio.wrap_future, readers)) == [lines] * 3
