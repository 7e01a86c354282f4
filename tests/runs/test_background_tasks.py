"""A background task that meets an unexpected error says so, and goes on."""

import asyncio

from support.helpers import SESSION, eventually
from support.shopkeeper import IDS, Shop, end_of, start

from redis_sessions import RedisSessionService, TurnTimeoutError


def fail():
    raise KeyError("unexpected")


async def test_the_scan_for_orphans_outlives_an_error(server, wire, caplog):
    service, shop = RedisSessionService(server.url), Shop()
    await service.create_session(**SESSION)
    async with service.turn(**SESSION), shop.replica(service) as runs:
        await start(runs, "refund")
    wire.before("find_orphans", fail)
    async with shop.replica(service):  # nobody asks for the run
        await shop.reaching("answer")
    assert "'scan for orphans' failed" in caplog.text and "unexpected" in caplog.text


async def test_the_renewal_of_a_lease_outlives_an_error(server, wire, caplog):
    service = RedisSessionService(server.url)
    wire.before("renew_turns", fail)
    async with service.turn(**SESSION, lease=1):
        (outcome,) = await asyncio.gather(
            service.turn(**SESSION, wait=1.5).__aenter__(), return_exceptions=True
        )
    assert isinstance(outcome, TurnTimeoutError)
    assert "'renew leases' failed" in caplog.text


async def test_every_task_of_ours_has_a_name(server):
    service, shop = RedisSessionService(server.url), Shop()
    await service.create_session(**SESSION)
    gate = shop.hold("refund")
    async with shop.replica(service) as runs, service.subscribe(**SESSION):
        run, queued = await start(runs, "refund"), await start(runs)
        await shop.reaching("refund")
        await eventually(lambda: server.admin.pubsub_channels("*:turn:*:runs@*"))
        ours = [
            task.get_name()
            for task in asyncio.all_tasks()
            if "/redis_sessions/" in task.get_coro().cr_code.co_filename
        ]
        await runs.cancel(**IDS, run_id=queued.id)
        gate.set()
        await end_of(runs, run)
    assert f"redis-sessions: run {run.id}" in ours
    assert [name for name in ours if not name.startswith("redis-sessions: ")] == []
