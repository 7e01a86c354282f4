"""Past a stated limit a call is refused before anything is sent. Below it, things work."""

import functools
import tracemalloc

import pytest
from google.adk.memory.memory_entry import MemoryEntry
from google.genai import types
from support.helpers import SESSION, USER, event, image, texts, write

from redis_sessions import LimitExceededError, RedisArtifactService, RedisMemoryService


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


async def test_what_is_past_a_limit_is_refused_without_traffic(backend, wire):
    service = backend.service(max_event_bytes=100_000)
    session = await service.create_session(**SESSION)
    circular = {}
    circular["self"] = circular
    wire.reset()
    refused = [
        ("max_event_bytes", service.append_event(session, image(100_001))),
        ("max_event_bytes", service.update_state(**USER, delta={"user:k": "x" * 100_001})),
        ("max_event_bytes", service.create_session(**USER, state={"k": "x" * 100_001})),
        ("nested", write(service, session, {"k": nested(101)})),
        ("circular", write(service, session, {"k": circular})),
        ("20000", write(service, session, dict.fromkeys(map(str, range(20_001))))),
        ("state key", write(service, session, {"k" * 1025: 1})),
        ("session_id", service.create_session(**USER, session_id="é" * 513)),
        ("user_id", service.list_sessions(app_name="cafe", user_id="u" * 10**7)),
    ]
    for cause, call in refused:
        with pytest.raises(LimitExceededError, match=cause):
            await call
    assert (wire.trips, session.events) == ([], [])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [[]] * 13_000_000, "items"),
        (lambda: functools.reduce(lambda inner, _: [inner] * 200, range(20), 0), "items"),
        (lambda: ["x" * 2**20] * 10_000, "max_event_bytes"),
    ],
)
async def test_what_is_too_large_to_convert_is_refused_within_little_memory(simple, make, cause):
    service, state = simple.service(), {"k": make()}
    session, files = await service.create_session(**SESSION), RedisArtifactService(service)
    result = types.UserContent(types.Part.from_function_response(name="tool", response=state))
    note = MemoryEntry(content=types.UserContent("tea"), custom_metadata=state)
    tracemalloc.start()
    try:
        for call in (
            lambda: write(service, session, state),
            lambda: service.append_event(session, event(content=result)),
            lambda: service.create_session(**USER, state=state),
            lambda: service.update_state(**SESSION, delta=state),
            lambda: RedisMemoryService(service).add_memory(**USER, memories=[note]),
            lambda: files.save_artifact(
                **SESSION, filename="a", artifact={"text": "a"}, custom_metadata=state
            ),
        ):
            with pytest.raises(LimitExceededError, match=cause):
                await call()
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    await write(service, session, {"temp:k": state})


async def test_a_million_lists_are_the_most(simple):
    with pytest.raises(LimitExceededError, match="1048576 lists and dicts"):
        await simple.service().create_session(**SESSION, state={"k": [[]] * 2**20})


async def test_the_longest_ids_and_the_deepest_value(backend):
    ids = dict.fromkeys(SESSION, "é" * 512)
    session = await backend.service().create_session(**ids)
    await write(backend.service(), session, {"k" * 1024: nested(100)})
    assert await backend.service().get_session(**ids) == session


async def test_a_twenty_megabyte_image(extremes):
    session = await extremes.service().create_session(**SESSION)
    await extremes.service().append_event(session, image(20 * 2**20))
    assert await extremes.service().get_session(**SESSION) == session


@pytest.mark.parametrize("prefix", ["", "app:"])
async def test_a_delta_of_ten_thousand_keys(extremes, prefix):
    service, delta = extremes.service(), {f"{prefix}k{n}": n for n in range(10_000)}
    await write(service, await service.create_session(**SESSION), delta)
    assert (await extremes.service().get_session(**SESSION)).state == delta
    await service.update_state(**SESSION, remove=delta)
    assert (await service.get_session(**SESSION)).state == {}


@pytest.mark.slow
@pytest.mark.one_backend
async def test_a_session_of_fifty_thousand_events(extremes):
    service, lines = extremes.service(cache_bytes=0), list(map(str, range(50_000)))
    session = await service.create_session(**SESSION)
    for first in range(0, len(lines), 5000):
        await service.append_events(session, [event(line) for line in lines[first : first + 5000]])
        session.events.clear()
    assert texts((await service.get_session(**SESSION)).events) == lines


async def test_large_values_are_compressed_only_where_it_pays(backend):
    service = backend.service()
    session = await service.create_session(**SESSION)
    await service.append_events(session, [event("tea " * 20), event("tea " * 5000), image(50_000)])
    key, admin = backend.key("*:events")
    stored = [fields[b"event"] for _, fields in admin.xrange(key)]
    assert [each[0] for each in stored] == [0, 1, 0]
    assert len(stored[1]) < 1000
    assert await backend.service().get_session(**SESSION) == session


async def test_what_is_assigned_past_validation_stays_readable_and_within_the_limits(simple):
    service, odd, deep = simple.service(), event(), event()
    session = await service.create_session(**SESSION)
    odd.error_code = {1: 2}
    await service.append_event(session, odd)
    assert len((await simple.service().get_session(**SESSION)).events) == 1
    for _ in range(300):
        deep.error_code = [deep.error_code]
    with pytest.raises(LimitExceededError, match="nested"):
        await service.append_event(session, deep)
