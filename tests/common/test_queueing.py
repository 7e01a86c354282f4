"""A call's wait behind others of its own process counts only while they stand still."""

import asyncio
import time

import pytest
from support.helpers import SESSION, USER, event, write

from redis_sessions import RedisSessionService, StoreUnavailableError


@pytest.mark.one_backend("partitioned")
@pytest.mark.parametrize("shares_session", [True, False])
async def test_a_write_gives_up_behind_one_that_overruns(wire, backend, shares_session):
    service = backend.service(call_timeout=0.5)
    first = await service.create_session(**SESSION)
    other = await service.create_session(**SESSION | {"session_id": "s2"})
    behind = first if shares_session else other
    is_ahead, may_go_on = asyncio.Event(), asyncio.Event()

    async def overrun():  # as a call does that gets another attempt after the process was paused
        is_ahead.set()
        await may_go_on.wait()

    wire.before("open_intent", overrun)
    ahead = asyncio.create_task(write(service, first, {"app:a": 1}))
    await is_ahead.wait()
    try:
        with pytest.raises(StoreUnavailableError, match=r"behind other calls.*Nothing was written"):
            await asyncio.wait_for(write(service, behind, {"app:b": 1}), 5)
    finally:
        may_go_on.set()
        await asyncio.gather(ahead, return_exceptions=True)
    await write(service, other, {"app:c": 1})
    assert "b" not in await service.get_app_state(app_name=SESSION["app_name"])


@pytest.mark.one_backend
@pytest.mark.parametrize("queue", ["the pool", "a Session"])
async def test_a_queue_that_moves_uses_up_no_call_timeout(wire, real, queue):
    service, count = real.service(call_timeout=0.6, max_connections=1), 40
    sessions = [await service.create_session(**USER) for _ in range(count)]
    for _ in range(count):
        wire.after("append", lambda: asyncio.sleep(0.04))  # a busy replica reads its replies late
    if queue == "a Session":
        sessions = sessions[:1] * count
    await asyncio.gather(*(service.append_event(s, event(str(n))) for n, s in enumerate(sessions)))
    stored = [await service.get_session(**USER, session_id=id) for id in {s.id for s in sessions}]
    assert sum(len(each.events) for each in stored) == count


async def test_a_slow_event_loop_does_not_make_connecting_time_out(server):
    async def keep_the_loop_busy():
        while True:
            time.sleep(0.1)
            await asyncio.sleep(0)

    async with RedisSessionService(server.url, call_timeout=0.6) as service:
        await service.create_session(**SESSION)
        await service.close()
        busy = asyncio.create_task(keep_the_loop_busy())
        try:
            assert (await service.get_session(**SESSION)).id == SESSION["session_id"]
        finally:
            busy.cancel()
