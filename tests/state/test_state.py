import asyncio

import pytest
from google.adk.errors.session_not_found_error import SessionNotFoundError
from support.helpers import APP, SESSION, USER, event, in_processes

from redis_sessions import RedisSessionService


def increment(number):
    return (number or 0) + 1


async def test_update_sets_and_removes_in_every_scope_with_no_event(backend):
    service = backend.service(conflicts={"*": "reject"})
    in_flight = await service.create_session(**SESSION, state={"a": 1, "user:a": 1, "app:a": 1})
    delta = {"b": None, "user:b": [2], "app:b": 2, "temp:b": 2}
    await service.update_state(**SESSION, delta=delta, remove=["a", "user:a", "app:a", "never"])
    found = await service.get_session(**SESSION)
    assert (found.state, found.events) == ({"b": None, "user:b": [2], "app:b": 2}, [])
    assert found.last_update_time == in_flight.last_update_time
    await service.append_event(in_flight, event("not stale"))


async def test_a_session_whose_last_key_is_removed_is_whole(service):
    await service.create_session(**SESSION, state={"a": 1})
    await service.update_state(**SESSION, remove=["a"])
    assert (await service.get_session(**SESSION)).state == {}


async def test_shared_state_needs_no_session(service):
    assert await service.get_app_state(**APP) == {}
    await service.update_state(**APP, delta={"app:open": True})
    await service.update_state(**USER, delta={"user:plan": "pro"})
    assert await service.get_app_state(**APP) == {"open": True}
    assert await service.get_user_state(**USER) == {"plan": "pro"}


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({**APP, "delta": {"app:k": 1, "user:x": 1}}, ValueError, "'user:x'.*needs a user_id"),
        ({**USER, "remove": ["x"]}, ValueError, "'x'.*session_id"),
        ({**APP, "session_id": "s1", "delta": {"x": 1}}, ValueError, "needs its user_id"),
        (
            {**USER, "delta": {"user:x": 1}, "remove": ["user:x"]},
            ValueError,
            "both set and removed",
        ),
        ({**USER, "remove": "user:x"}, TypeError, "list of keys"),
        ({**SESSION, "delta": {"app:k": 1, "user:k": 1}}, SessionNotFoundError, "s1"),
    ],
)
async def test_a_bad_update_changes_nothing(service, backend, arguments, error, cause):
    await service.create_session(**USER)
    before = backend.data()
    with pytest.raises(error, match=cause):
        await service.update_state(**arguments)
    assert backend.data() == before


@pytest.mark.parametrize("key", ["k", "user:k", "app:k"])
async def test_modify_returns_each_value_once(service, key):
    in_flight = await service.create_session(**SESSION)
    calls = (service.modify_state(**SESSION, key=key, change=increment) for _ in range(20))
    assert sorted(await asyncio.gather(*calls)) == list(range(1, 21))
    await service.append_event(in_flight, event("not stale"))


async def test_a_bad_modify_changes_nothing(service, backend):
    async def later(value):
        return value

    for key, change, error in [
        ("user:k", lambda _: 1 / 0, ZeroDivisionError),
        ("user:k", later, TypeError),
        ("temp:k", increment, ValueError),
        ("k", increment, ValueError),
    ]:
        with pytest.raises(error):
            await service.modify_state(**USER, key=key, change=change)
    assert backend.data() == {}


async def modify_often(_, url):
    async with RedisSessionService(url) as service:
        for _ in range(250):
            await service.modify_state(**USER, key="app:n", change=increment)


@pytest.mark.slow
@pytest.mark.one_backend("partitioned")
async def test_modify_is_exact_across_four_processes(extremes):
    await in_processes(4, modify_often, extremes.url)
    assert await extremes.service().get_app_state(**APP) == {"n": 1000}


@pytest.mark.parametrize("key", ["user:n", "app:n"])
async def test_a_lost_reply_never_modifies_twice(real, wire, key):
    service, rival = real.service(), real.service()
    wire.lose_reply("update", lambda: rival.modify_state(**USER, key=key, change=increment))
    assert await service.modify_state(**USER, key=key, change=increment) == 1
    assert (await service.create_session(**USER)).state == {key: 2}
