"""What a read with SkipCompacted gives and costs. Its effect on prompts has a file of its own."""

import copy

import pytest
from google.adk.agents import RunConfig
from google.adk.events import EventActions
from support.backend import Backend
from support.compacted import history, summary, turn
from support.dumps import KEY
from support.helpers import SESSION, USER, event, texts
from support.shopkeeper import Shop, end_of, start

from redis_sessions import RedisMemoryService, SkipCompacted


async def stored(service, events):
    session = await service.create_session(**SESSION)
    await service.append_events(session, events)
    return session


async def skipping(service, overlap=1):
    return await service.get_session(**SESSION, config=SkipCompacted(overlap=overlap))


def told(session):
    return " ".join(
        texts([each])[0] if each.content else each.invocation_id for each in session.events
    )


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "sealed"])
async def test_a_new_replica_fetches_only_what_it_gives(wire, backend, keys):
    writer = backend.service(encryption_keys=keys)
    await stored(writer, history(101))
    assert told(await skipping(writer)) == "q100 a100 summary100.5 q101 a101"
    wire.reset()
    replica = backend.service(encryption_keys=keys)
    for _ in range(2):
        assert told(await skipping(replica)) == "q100 a100 summary100.5 q101 a101"
    assert len(repr(wire.replies)) < 15_000 and "save_outline" not in wire.trips
    assert len((await replica.get_session(**SESSION)).events) == 212


async def test_it_follows_a_growing_session_and_keeps_summaries_that_accumulate(wire, service):
    session = await stored(service, history(20, rolls_up=False))
    assert told(await skipping(service)) == "summary10.5 q20 a20 summary20.5"
    await service.append_events(session, history(30, first=21, rolls_up=False))
    for _ in range(2):
        assert told(await skipping(service)) == "summary10.5 summary20.5 q30 a30 summary30.5"
    wire.reset()
    (await skipping(service)).events[0].invocation_id = "changed by the caller"
    assert wire.trips.count("read_events") == 0
    assert told(await skipping(service, 2)) == "summary10.5 summary20.5 q29 a29 q30 a30 summary30.5"


async def test_an_outline_is_not_applied_to_another_history(simple):
    service = simple.service()
    await stored(service, history(20))
    await skipping(service)
    key, admin = simple.key("*:head")
    outline = {field: value for field, value in admin.hgetall(key).items() if b"outline" in field}
    await service.delete_session(**SESSION)
    unsummarized = [each for number in range(1, 30) for each in turn(number)]
    await stored(service, unsummarized)
    admin.hset(key, mapping=outline)  # as an import over the session leaves it
    assert await skipping(service) == await service.get_session(**SESSION)
    assert (await skipping(service)).events == unsummarized


async def test_a_full_redis_still_gives_the_read(server):
    async with Backend.on(server) as backend:
        service = backend.service()
        await stored(service, history(10))
        server.admin.config_set("maxmemory", 1)
        assert told(await skipping(service)) == "q10 a10 summary10.5"


async def test_an_append_that_goes_on_with_an_old_invocation_fills_the_session(simple):
    service = simple.service()
    await stored(service, history(20))
    session = await skipping(service)
    await service.append_events(session, turn(21))
    assert len(session.events) == 5
    await service.append_event(session, event("late", invocation_id="turn3"))
    assert session.events == (await service.get_session(**SESSION)).events
    assert told(await skipping(service)).startswith("q2 a2 q3")


async def test_a_rewind_that_was_worked_out_from_part_of_the_history_is_refused(simple):
    service = simple.service()
    await stored(service, history(20))
    rewind = event(actions=EventActions(rewind_before_invocation_id="turn20"))
    with pytest.raises(ValueError, match="without SkipCompacted"):
        await service.append_event(await skipping(service), rewind)
    assert len((await service.get_session(**SESSION)).events) == 42


async def test_memory_gets_all_of_the_session_also_in_another_store(simple):
    service = simple.service()
    await stored(service, history(20))
    memory = RedisMemoryService(simple.service(prefix="elsewhere"))
    session = copy.deepcopy(await skipping(service))
    await memory.add_session_to_memory(session)
    assert texts((await memory.search_memory(**USER, query="q3")).memories) == ["q3", "a3", "a2"]
    assert len(session.events) == 3


async def test_a_run_that_skips_can_move_to_another_replica(wire, simple):
    service, shop = simple.service(), Shop()
    await stored(service, [*turn(1), *turn(2), summary(1, 2.5)])
    gate = shop.hold("refund")
    async with shop.replica(service) as runs:
        config = RunConfig(get_session_config=SkipCompacted(overlap=1))
        run = await start(runs, "refund", run_config=config)
        await shop.reaching("refund")
    gate.set()
    key, admin = simple.key("*:head")
    admin.hdel(key, "outline", "outline:last")
    async with shop.replica(simple.service()) as runs:
        assert (await end_of(runs, run)).status == "succeeded"
    assert admin.hexists(key, "outline")


@pytest.mark.parametrize("arguments", [{"overlap": -1}, {"overlap_size": 2}])
def test_a_wrong_argument_is_refused(arguments):
    with pytest.raises(ValueError, match="overlap"):
        SkipCompacted(**arguments)
