"""Sentinel and cluster failovers, and slots that move."""

import asyncio
import contextlib
import itertools

import pytest
from google.adk.errors import StaleSessionError
from google.genai import types
from redis.crc import key_slot
from support.backend import Backend
from support.helpers import APP, SESSION, USER, event, eventually, take, texts
from support.servers import HOST, Cluster, Sentinels, free_port

from redis_sessions import (
    RedisArtifactService,
    RedisMemoryService,
    RedisSessionService,
    StoreUnavailableError,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("has_server")]


def cut_off_replicas(primary):
    primary.admin.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    primary.admin.client_kill_filter(_type="replica")


def slots_of_the_user_and_the_app(backend):
    return [key_slot(backend.key(f"*:{name}:state")[0].encode()) for name in ("user:ada", "app")]


async def wait_for_a_write(server):
    before = server.admin.info()["rdb_changes_since_last_save"]
    await eventually(lambda: server.admin.info()["rdb_changes_since_last_save"] > before + 5, 60)


@contextlib.asynccontextmanager
async def steady_writers(backend, users=("ada",), **options):
    """Appends until the block ends, then checks that exactly what was acknowledged is stored."""
    service = backend.service(call_timeout=60, conflicts={"app:n": "add"}, **options)
    sessions = [await service.create_session(**APP, user_id=user) for user in users]
    done = False

    async def keep_writing(session):
        for count in itertools.takewhile(lambda _: not done, itertools.count(1)):
            delta = {"n": count, "user:n": count, "app:n": session.state.get("app:n", 0) + 1}
            await service.append_event(session, event(str(count), delta))

    async def all_advance():
        wanted = [len(session.events) + 5 for session in sessions]
        for session, length in zip(sessions, wanted, strict=True):
            await eventually(lambda s=session, length=length: len(s.events) >= length, 60)

    async with asyncio.TaskGroup() as tasks:
        for session in sessions:
            tasks.create_task(keep_writing(session))
        await all_advance()
        yield service
        await all_advance()
        done = True

    total = sum(len(session.events) for session in sessions)
    for session in sessions:
        ids = {**APP, "user_id": session.user_id, "session_id": session.id}
        stored = await backend.service().get_session(**ids)
        assert texts(stored.events) == texts(session.events)
        assert stored.state == {
            "n": len(stored.events),
            "user:n": len(stored.events),
            "app:n": total,
        }


@contextlib.asynccontextmanager
async def steady_files_and_memories(service):
    """Saves and remembers until the block ends, then checks that each is stored once."""
    artifacts, memory = RedisArtifactService(service), RedisMemoryService(service)
    file, stored, done = {**SESSION, "filename": "tab"}, [], False

    async def keep_writing():
        while not done:
            word = f"w{len(stored)}"
            version = await artifacts.save_artifact(**file, artifact=types.Part(text=word))
            assert version == len(stored)
            await memory.add_events_to_memory(**USER, events=[event(word)])
            assert texts((await memory.search_memory(**USER, query=word)).memories) == [word]
            stored.append(word)

    async def advance():
        wanted = len(stored) + 3
        await eventually(lambda: len(stored) >= wanted, 60)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_writing())
        await advance()
        yield
        await advance()
        done = True

    for version, word in enumerate(stored):
        assert (await artifacts.load_artifact(**file, version=version)).text == word
        assert texts((await memory.search_memory(**USER, query=word)).memories) == [word]


@pytest.mark.parametrize("by_hand", [False, True], ids=["killed", "by hand"])
async def test_a_sentinel_failover_loses_nothing(by_hand):
    with Sentinels() as sentinels:
        async with (
            Backend.on(sentinels) as backend,
            steady_writers(backend) as service,
            steady_files_and_memories(service),
        ):
            if by_hand:
                await asyncio.to_thread(sentinels.fail_over_by_hand)
            else:
                cut_off_replicas(sentinels.primary())  # on loopback they would miss nothing
                await wait_for_a_write(sentinels.primary())
                await asyncio.to_thread(sentinels.kill_and_replace, sentinels.primary())


async def test_with_waiting_turned_off_a_replica_that_is_ahead_is_told(caplog):
    with Sentinels() as sentinels:
        async with Backend.on(sentinels) as backend:
            service, (primary, replica) = backend.service(wait_replicas=0), sentinels.nodes
            session = await backend.service(wait_replicas=1).create_session(**SESSION)
            await service.get_session(**SESSION)
            cut_off_replicas(primary)
            await service.append_event(session, event("lost", {"k": 1}))
            primary.kill()
            await eventually(replica.is_primary, 60)

            with pytest.raises(StaleSessionError, match="ahead of Redis"):
                await service.append_event(session, event("after"))
            rival = backend.service()
            await rival.append_event(await rival.get_session(**SESSION), event("other"))
            found = await service.get_session(**SESSION)
    assert (texts(found.events), found.state) == (["other"], {})
    assert "lost events that it had acknowledged" in caplog.text


async def test_a_write_that_no_replica_confirms_is_not_acknowledged(start_server):
    service = RedisSessionService(start_server().url, wait_replicas=1, call_timeout=2)
    with pytest.raises(StoreUnavailableError, match=r"fewer than 1 replicas.*may have landed"):
        await service.create_session(**SESSION)


async def test_a_turn_that_no_replica_confirms_is_given_back(start_server):
    url = start_server().url
    with pytest.raises(StoreUnavailableError, match="Nothing was written"):
        async with RedisSessionService(url, wait_replicas=1, call_timeout=2).turn(**SESSION):
            pytest.fail("the turn was taken")
    async with RedisSessionService(url).turn(**SESSION, wait=0):
        pass


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
async def test_a_new_process_does_not_trust_a_primary_that_its_replica_has_just_left(kind):
    """So it is for a primary that hung, and wakes after its replica was promoted."""
    with Sentinels() if kind == "sentinel" else Cluster(replicas=True) as group:
        async with RedisSessionService(group.url) as earlier:
            await earlier.create_session(**SESSION)
        primaries = group.primaries()
        if kind == "sentinel":
            group.nodes[1].admin.replicaof("NO", "ONE")
        else:  # a replica is listed once the others have heard that it has received something
            for each in primaries:
                each.admin.execute_command("FLUSHDB")
            await eventually(lambda: all(len(each) == 4 for each in slots_seen_by(group)))
        for each in primaries:
            cut_off_replicas(each)
        await eventually(
            lambda: not any(each.admin.info()["connected_slaves"] for each in primaries)
        )
        async with RedisSessionService(group.url, call_timeout=1) as service:
            with pytest.raises(StoreUnavailableError, match="fewer than 1 replicas"):
                await service.create_session(**USER)


def slots_seen_by(cluster):
    return (each for node in cluster.nodes for each in cluster.command(node, "SLOTS"))


async def test_a_demoted_primary_is_not_read():
    with Sentinels() as sentinels:
        async with Backend.on(sentinels) as backend:
            service, old = backend.service(call_timeout=2), sentinels.primary()
            await service.create_session(**SESSION)
            for sentinel in sentinels.sentinels:  # so that the service hears of no new primary
                sentinel.kill()
            old.admin.replicaof(HOST, free_port())
            old.admin.client_kill_filter(_type="normal", skipme=True)  # as Sentinel would
            with pytest.raises(StoreUnavailableError, match="has become a replica"):
                await service.get_session(**SESSION)


async def test_sentinels_that_are_down_or_know_no_such_primary():
    with Sentinels() as sentinels:
        with pytest.raises(StoreUnavailableError, match="no primary named 'tea'"):
            await RedisSessionService(sentinels.url.replace(sentinels.NAME, "tea")).ping()
        sentinels.sentinels[0].kill()
        async with Backend.on(sentinels) as backend, steady_writers(backend) as service:
            for sentinel in sentinels.sentinels:
                sentinel.kill()
            sentinels.nodes[0].admin.client_kill_filter(_type="normal", skipme=True)
            await service.ping()
            backend.url = backend.url.replace(sentinels.url, sentinels.nodes[0].url)


@pytest.mark.parametrize("partitions", [1, 3])
async def test_writes_and_a_subscriber_go_on_through_a_resharding(partitions):
    with Cluster() as cluster:
        async with (
            Backend.on(cluster, partitions) as backend,
            backend.service(feed_length=10**5).subscribe(**USER) as changes,
        ):
            async with steady_writers(backend, ("ada", "bob", "cy"), feed_length=10**5) as service:
                for slot in slots_of_the_user_and_the_app(backend):
                    await asyncio.to_thread(cluster.move_slot, slot)
            written, heard = (await service.get_user_state(**USER))["n"], []
            while len(heard) < written:
                heard += [c.delta["user:n"] for c in await take(changes, 1) if c.scope == "user"]
    assert heard == list(range(1, written + 1))


async def test_a_cluster_failover_loses_nothing():
    with Cluster(replicas=True) as cluster:
        async with (
            Backend.on(cluster, 3) as backend,
            steady_writers(backend, ("ada", "bob", "cy")),
        ):
            for slot in slots_of_the_user_and_the_app(backend):
                primary = cluster.owner(slot)
                await wait_for_a_write(primary)
                cut_off_replicas(primary)  # on loopback they would miss nothing
                await wait_for_a_write(primary)
                await asyncio.to_thread(cluster.kill_and_replace, primary)
