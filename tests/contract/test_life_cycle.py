import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from cafe.agent import CONFLICTS, root_agent
from google.adk.runners import Runner
from google.genai import types
from support.helpers import APP, SESSION, USER, event, eventually

pytestmark = pytest.mark.every_backend


async def test_runner_run_from_many_threads_piles_up_no_connections(real):
    service = real.service(conflicts=CONFLICTS)
    runner = Runner(**APP, agent=root_agent, session_service=service, auto_create_session=True)
    before = real.connections()

    def order_five(guest):
        for _ in range(5):
            message = types.UserContent("An espresso, please")
            assert len(list(runner.run(user_id=guest, session_id="s", new_message=message))) == 3

    gc.disable()  # the connections must be closed, not collected
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(order_five, "abcd"))
        await eventually(lambda: real.connections() <= before)
    finally:
        gc.enable()
    assert await service.get_app_state(**APP) == {"orders": 20}


async def test_one_session_object_across_threads(service):
    session = await service.create_session(**SESSION)

    def append():
        asyncio.run(service.append_event(session, event("hi")))

    await asyncio.gather(*(asyncio.to_thread(append) for _ in range(12)))
    assert len(session.events) == 12
    assert session == await service.get_session(**SESSION)


@pytest.mark.filterwarnings("ignore")  # a loop closed by hand can only have its sockets collected
async def test_loops_closed_by_hand_pile_up_no_connections(real):
    service, before = real.service(), real.connections()

    def use_ten_loops():
        for _ in range(10):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(service.get_user_state(**USER))
            loop.close()

    await asyncio.to_thread(use_ten_loops)
    await service.get_user_state(**USER)
    await service.close()
    gc.collect()
    await eventually(lambda: real.connections() <= before)


async def test_a_thousand_simultaneous_calls_queue_for_connections(real):
    service, before = real.service(), real.connections()

    async def converse(number):
        session = await service.create_session(**APP, user_id=f"u{number}")
        await service.append_event(session, event("hi"))

    await asyncio.gather(*map(converse, range(1000)))
    assert real.connections() - before <= 50 * len(real.admins)
    assert len((await service.list_sessions(**APP)).sessions) == 1000


async def test_the_service_works_after_flush_and_close(service):
    await service.create_session(**SESSION)
    for end in (service.flush, service.close, service.close):
        await end()
        assert await service.get_session(**SESSION)
    assert await service.ping() is True


async def test_leaving_the_block_closes_the_connections(real):
    before = real.connections()
    async with real.service() as service:
        await service.ping()
        assert real.connections() > before
    await eventually(lambda: real.connections() <= before)
