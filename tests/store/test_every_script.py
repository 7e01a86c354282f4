"""Most tests run on only some of the servers, so this one runs every script on each of them."""

import tempfile

import pytest
from a2a.types import CancelTaskRequest, ListTasksRequest
from google.adk.sessions.base_session_service import GetSessionConfig
from support import a2a_peer, dumps
from support.cli import cli
from support.compacted import history
from support.helpers import APP, REPOSITORY, SESSION, USER, event, eventually, take, texts, write
from support.matrix import SINGLE_SERVERS
from support.serving import served
from support.shopkeeper import IDS, Shop, end_of, start

from redis_sessions import (
    RedisArtifactService,
    RedisMemoryService,
    SkipCompacted,
    StoreUnavailableError,
)
from redis_sessions._redis.client import Client

# The script in redis/ is the doctor's, whose tests run on every server.
SCRIPTS = {
    path.stem
    for path in REPOSITORY.glob("lua/*/*.lua")
    if path.parent.name not in ("lib", "preamble", "redis")
}


async def sessions(store, wire):
    service, lines = store.service(), [str(number) for number in range(3)]
    session = await service.create_session(**SESSION, state={"k": 0, "user:k": 0, "app:k": 0})
    await service.append_events(session, [event(line) for line in lines])
    await service.update_state(**SESSION, delta={"k": 1})
    await service.set_ttl(**SESSION, ttl=100)
    stored = await store.service().get_session(**SESSION)
    assert (texts(stored.events), stored.state) == (lines, {"k": 1, "user:k": 0, "app:k": 0})
    newest = await service.page_events(**SESSION, limit=2)
    oldest = await service.page_events(**SESSION, cursor=newest.next_cursor)
    assert texts(newest.items + oldest.items) == lines[::-1]
    assert [each.id for each in (await service.list_sessions(**APP)).sessions] == ["s1"]
    assert [each.id for each in (await service.page_sessions(**APP)).items] == ["s1"]


async def compacted_history(store, wire):
    service, ids = store.service(), {**USER, "session_id": "long"}
    await service.append_events(await service.create_session(**ids), history(turns=30))
    first, second = [await store.service().get_session(**ids, config=SkipCompacted()) for _ in "12"]
    assert first.events == second.events and len(first.events) < 10
    tail_first = store.service()
    await tail_first.get_session(**ids, config=GetSessionConfig(num_recent_events=2))
    assert len((await tail_first.get_session(**ids)).events) == 63


async def changes(store, wire):
    service = store.service()
    async with service.subscribe(**APP) as subscription:
        cursor = subscription.cursor
    await service.update_state(**USER, delta={"user:k": 1})
    async with service.subscribe(**APP, after=cursor) as subscription:
        assert (await take(subscription, 1))[0].delta == {"user:k": 1}


async def turns(store, wire):
    async with store.service().turn(**SESSION, lease=1):
        await eventually(lambda: "renew_turns" in wire.trips)
    assert not store.keys("*:turn:*")


async def runs(store, wire):
    shop = Shop()
    gate = shop.hold("refund")
    async with shop.replica(store.service(), lease=1) as stopping:
        run, queued = await start(stopping, "refund"), await start(stopping)
        await stopping.cancel(**IDS, run_id=queued.id)
        await shop.reaching("refund")
    gate.set()
    async with shop.replica(store.service()) as successor:
        await shop.reaching("answer")
        assert (await end_of(successor, run)).status == "succeeded"
        assert [each.id for each in (await successor.page(**IDS)).items] == [queued.id, run.id]
        assert (await successor.page_all()).items == (await successor.page(**IDS)).items
    assert "No unfinished runs" in (await cli(store, "runs", "cafe")).stderr


async def tasks(store, wire):
    async with served(store.service(), is_stopped_in_full=True, a2a=True) as client:
        task = await a2a_peer.send(client, "export all", "desk")
        peer = await a2a_peer.connect(client, "desk")
        await peer.cancel_task(CancelTaskRequest(id=task.id))
        assert [*map(a2a_peer.state_of, (await peer.list_tasks(ListTasksRequest())).tasks)] == [
            "canceled"
        ]


async def artifacts(store, wire):
    service, file = RedisArtifactService(store.service()), {**SESSION, "filename": "a.txt"}
    assert await service.save_artifact(**file, artifact={"text": "a"}) == 0
    assert (await service.load_artifact(**file)).text == "a"
    assert await service.list_versions(**file) == [0]
    await service.delete_artifact(**file)
    assert await service.list_artifact_keys(**SESSION) == []


async def another_store(store, wire):
    session = await store.service().get_session(**SESSION)
    await RedisMemoryService(store.service(prefix="other")).add_session_to_memory(session)


async def memory(store, wire):
    service = RedisMemoryService(store.service())
    await service.add_events_to_memory(**USER, events=[event("tea", id="a"), event("tea", id="b")])
    await service.delete_memory(**USER, memory_id="a")
    assert [each.id for each in (await service.search_memory(**USER, query="tea")).memories] == [
        "b"
    ]


async def an_abandoned_intent(store, wire):
    def give_up():
        raise StoreUnavailableError("the writer gave up")

    service = store.service()
    await write(service, await service.get_session(**SESSION), {"k": 2})  # it finds the lifetime
    wire.before("finish_intent", give_up)
    await write(service, await service.get_session(**SESSION), {"app:k": 1})
    assert store.keys("*:intent")
    assert (await service.get_session(**SESSION)).state["app:k"] == 1
    await service.update_state(**APP, delta={"app:next": 1})
    assert not store.keys("*:intent")


async def transfer(store, wire):
    copy = store.service(prefix="copy")
    await cli(f"{store.url}&prefix=copy", "migrate", "--from", store.url)
    found, original = [await each.get_session(**SESSION) for each in (copy, store.service())]
    assert (found.events, found.state) == (original.events, original.state)


async def archive(store, wire):
    with tempfile.TemporaryDirectory() as folder:
        service = store.service(archive=f"sqlite:///{folder}/archive.db")
        before = await service.get_session(**SESSION)
        assert await service.archive_idle(**APP, idle=0) == 2
        assert await service.get_session(**SESSION) == before
        await service.delete_user(**USER)
        await service.create_session(**SESSION, state={"user:k": 1})


async def rekey(store, wire):
    plain = store.service(prefix="rekeyed")
    await plain.append_event(await plain.create_session(**SESSION, state={"k": 1}), event("hi"))
    keys = {"REDIS_SESSIONS_ENCRYPTION_KEYS": dumps.KEY}
    await cli(f"{store.url}&prefix=rekeyed", "rekey", env=keys)
    found = await store.service(prefix="rekeyed", encryption_keys=[dumps.KEY]).get_session(
        **SESSION
    )
    assert (texts(found.events), found.state) == (["hi"], {"k": 1})


async def deletion(store, wire):
    service = store.service()
    await service.delete_session(**SESSION)
    assert await service.get_session(**SESSION) is None
    await service.delete_user(**USER)
    assert await service.get_user_state(**USER) == {}


STEPS = [sessions, changes, turns, an_abandoned_intent, transfer, runs, compacted_history]
STEPS += [tasks, artifacts, another_store, memory, archive, rekey, deletion]


@pytest.mark.parametrize("name", ["embedded", *SINGLE_SERVERS])
async def test_every_script_runs(open_backend, wire, name):
    async with open_backend(name) as store:
        store.url += "&partitions=2"
        for step in STEPS:
            await step(store, wire)
    assert SCRIPTS - set(wire.trips) == set(), "add a step that runs these"


async def test_a_dump_holds_every_kind_of_key_that_a_script_declares(simple, wire, monkeypatch):
    declared, run = set(), Client.run

    def noting_keys(client, script, slot, keys, *args, **options):
        declared.update(dumps.kind_of(key.decode()) for key in keys)
        return run(client, script, slot, keys, *args, **options)

    monkeypatch.setattr(Client, "run", noting_keys)
    simple.url += "&partitions=2"
    for step in STEPS:
        await step(simple, wire)
    assert {"session:MEMBER:head", "staging:ID:events"} <= declared
    assert declared - dumps.kinds_held() == set(), "add a dump with these, and a test that opens it"
