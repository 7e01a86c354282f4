"""With no option set: a server that may evict is refused, and writes wait for the replicas."""

import asyncio
import logging
import signal

import pytest
from google.genai import types
from support.cli import cli, cli_error, cli_json
from support.helpers import APP, SESSION, USER, event, eventually, texts, write
from support.proxy import REPLIES, Proxy
from support.servers import HOST, wait_until
from support.serving import served
from support.shopkeeper import IDS, Shop, frames_of, start, story

from redis_sessions import (
    RedisArtifactService,
    RedisMemoryService,
    RedisSessionService,
    StoreUnavailableError,
)
from redis_sessions._redis import primary as primary_module
from redis_sessions.server import create_app

REMEDY = "Set maxmemory-policy to noeviction.*allow_eviction=true.*Nothing was written"


def calls_of(server, command):
    return server.admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lfu"])
async def test_a_server_that_may_evict_takes_only_reads_and_deletes(server, policy, partitions):
    url = f"{server.url}?partitions={partitions}"
    async with RedisSessionService(url) as service:
        session = await service.create_session(**SESSION, state={"user:k": 1})
    server.admin.config_set("maxmemory-policy", policy)
    before = {key: server.admin.dump(key) for key in server.admin.scan_iter()}

    async def take_turn():
        async with service.turn(**SESSION):
            pytest.fail("the turn was taken")

    async with RedisSessionService(url) as service, Shop().replica(service) as runs:
        for call in [
            service.create_session(app_name="new", user_id="ada"),
            write(service, session, {"app:k": 1}),
            service.update_state(**USER, delta={"user:k": 2}),
            service.set_ttl(**SESSION, ttl=60),
            RedisArtifactService(service).save_artifact(
                **SESSION, filename="a", artifact=types.Part(text="a")
            ),
            RedisMemoryService(service).add_events_to_memory(**USER, events=[event("tea")]),
            take_turn(),
            start(runs),
        ]:
            with pytest.raises(StoreUnavailableError, match=f"{policy}.*{REMEDY}"):
                await call
        assert {key: server.admin.dump(key) for key in server.admin.scan_iter()} == before
        assert await service.get_session(**SESSION) == session
        assert '"s1"' in (await cli(url, "export")).stdout
        await service.delete_user(**USER)
        assert await service.get_session(**SESSION) is None


async def test_a_change_of_policy_is_noticed_in_both_directions(server):
    async def is_refused():
        try:
            await service.update_state(**APP, delta={"app:k": 1})
        except StoreUnavailableError:
            return True

    async with RedisSessionService(server.url) as service, served(service) as client:
        assert not await is_refused()
        server.admin.config_set("maxmemory-policy", "volatile-lru")
        await eventually(is_refused)
        not_ready = await client.get("/ready")
        assert not_ready.status_code == 503 and "noeviction" in not_ready.text
        server.admin.config_set("maxmemory-policy", "noeviction")
        assert not await is_refused()
        assert (await client.get("/ready")).status_code == 200


async def test_every_primary_of_a_cluster_is_looked_at(partitioned):
    service, evicting = partitioned.service(), partitioned.admins[-1]
    evicting.config_set("maxmemory-policy", "volatile-lru")
    try:
        creating = (service.create_session(**APP, user_id=f"u{n}") for n in range(20))
        results = await asyncio.gather(*creating, return_exceptions=True)
    finally:
        evicting.config_set("maxmemory-policy", "noeviction")
    assert any(isinstance(each, StoreUnavailableError) for each in results)
    assert evicting.keys(f"{partitioned.prefix}:*:head") == []


async def test_a_lossy_cache_must_be_asked_for_and_cannot_have_an_archive(start_server, sqlite):
    url = start_server("maxmemory-policy volatile-lru").url
    lossy = f"{url}?allow_eviction=true"
    async with RedisSessionService(lossy) as service:
        await service.create_session(**SESSION)
        with pytest.raises(ValueError, match="cannot be combined with an archive"):
            create_app(agents_dir=".", service=service, archive=sqlite.url)
    with pytest.raises(ValueError, match="cannot be combined with an archive"):
        RedisSessionService(lossy, archive=sqlite.url)
    assert "noeviction" in await cli_error(url, "archive", "--idle=0s", "--archive", sqlite.url)
    found = {each["check"]: each["status"] for each in await cli_json(lossy, "doctor")}
    assert found["eviction"] == "warn"


@pytest.fixture
def pair(start_server):
    primary = start_server()
    replica = start_server(f"replicaof {HOST} {primary.port}")
    wait_until(lambda: primary.admin.info("replication").get("slave0", {}).get("state") == "online")
    return primary, replica


async def test_a_server_with_no_replica_is_sent_no_wait(server):
    async with RedisSessionService(server.url) as service:
        await write(service, await service.create_session(**SESSION), {"k": 1})
    assert calls_of(server, "wait") == 0


async def test_the_very_first_write_waits_for_the_replica(pair):
    primary, replica = pair
    replica.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailableError, match="fewer than 1 replicas"):
        await RedisSessionService(primary.url, call_timeout=1).create_session(**SESSION)
    await RedisSessionService(primary.url, wait_replicas=0).create_session(**USER)


async def test_a_replica_that_joins_later_is_waited_for(start_server):
    primary = start_server()
    async with RedisSessionService(primary.url) as service:
        session = await service.create_session(**SESSION)
        start_server(f"replicaof {HOST} {primary.port}")

        async def waits():
            await service.append_event(session, event("a"))
            return calls_of(primary, "wait")

        await eventually(waits)


async def test_after_a_failover_the_first_write_that_a_new_replica_could_take_waits(
    pair, monkeypatch
):
    monkeypatch.setattr(primary_module, "_FRESH_SECONDS", 3600)
    old, promoted = pair
    wait_until(promoted.is_in_sync)
    promoted.admin.replicaof("NO", "ONE")
    async with RedisSessionService(promoted.url) as service:
        session = await service.create_session(**SESSION)
        assert calls_of(promoted, "wait") == 0
        old.admin.replicaof(HOST, promoted.port)
        wait_until(lambda: promoted.admin.info().get("slave0", {}).get("state") == "online")
        await service.append_event(session, event("a"))
    assert calls_of(promoted, "wait") > 0


@pytest.mark.one_backend
@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.slow
async def test_a_replica_that_stays_away_is_left_out_until_it_is_back(pair, caplog, how):
    primary, replica = pair
    async with RedisSessionService(primary.url) as service:
        session = await service.create_session(**SESSION)
        replica.kill() if how == "killed" else replica.process.send_signal(signal.SIGSTOP)
        await service.append_event(session, event("held up"))
        (error,) = [each for each in caplog.records if each.levelno == logging.ERROR]
        assert f"away for {primary_module.AWAY_SECONDS} s" in error.getMessage()
        waited = calls_of(primary, "wait")
        await service.append_event(session, event("alone"))
        assert calls_of(primary, "wait") == waited > 5

        replica.start() if how == "killed" else replica.process.send_signal(signal.SIGCONT)

        async def is_back():
            await service.update_state(**APP, delta={"app:k": 1})
            return "is back, and writes wait" in caplog.text

        await eventually(is_back)
        assert calls_of(primary, "wait") > waited
        assert texts((await service.get_session(**SESSION)).events) == ["held up", "alone"]


@pytest.mark.slow
async def test_so_is_one_that_reports_but_receives_nothing(start_server, caplog):
    primary = start_server()
    with Proxy(primary.port) as link:
        start_server(f"replicaof {HOST} {link.port}")
        wait_until(lambda: primary.admin.info().get("slave0", {}).get("state") == "online")
        async with RedisSessionService(primary.url) as service:
            session = await service.create_session(**SESSION)
            link.stall(REPLIES)
            await service.append_event(session, event("held up"))
    assert "has been away" in caplog.text


async def test_replicas_without_wait_cost_a_warning_and_no_write(pair, caplog):
    primary, _ = pair
    primary.admin.execute_command("ACL", "SETUSER", "default", "-wait")
    async with RedisSessionService(primary.url) as service:
        await write(service, await service.create_session(**SESSION), {"k": 1})
    assert ["refuses WAIT" in each for each in caplog.messages] == [True]


async def test_renewals_and_partial_frames_do_not_wait_and_a_failover_loses_no_frame(pair, wire):
    (primary, replica), shop = pair, Shop()
    gate, seen = shop.hold("answer"), []

    async def follow(runs, run):
        async for frame in runs.follow(**IDS, run_id=run.id):
            seen.append(frame)

    async def cut_off_the_replica():
        primary.admin.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
        primary.admin.client_kill_filter(_type="replica")

    service = RedisSessionService(primary.url)
    await service.create_session(**SESSION)
    async with (
        service,
        shop.replica(service, resumable=False, lease=2) as runs,
        shop.replica(service, resumable=False, lease=2) as peer,
    ):
        wire.before("add_frames", cut_off_the_replica)
        following = asyncio.create_task(follow(peer, run := await start(runs)))
        await eventually(lambda: story(seen) == ["all "])
        waited = calls_of(primary, "wait")
        wire.reset()
        await eventually(lambda: "renew_runs" in wire.trips)
        assert calls_of(primary, "wait") == waited

        # The replica, which lacks that frame, takes the primary's place.
        primary.kill()
        replica.admin.replicaof("NO", "ONE")
        replica.admin.config_set("port", primary.port)
        wire.reset()
        await eventually(lambda: "read_frames" in wire.trips)
        gate.set()
        await following
        assert story(seen) == story(await frames_of(runs, run))
    assert story(seen) == ["all ", "done", "all done", "end"]
    assert (seen[-1].run.status, seen[-1].run.attempt) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("config", "survives", "warns"),
    [
        ("appendonly no", "nothing survives but its last snapshot", "no append-only file and no"),
        ("appendonly yes", "its append-only file survives", None),
        ("maxmemory-policy volatile-lru", "nothing survives", "writes are refused"),
        ("user default on nopass ~* &* +@all -info", "does not say", None),
    ],
)
async def test_serve_says_what_would_survive_a_crash(
    start_server, tmp_path, monkeypatch, config, survives, warns
):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    line, *warnings = (await cli(start_server(config).url, "serve", tmp_path)).stderr.splitlines()
    assert survives in line
    assert [warns in each for each in warnings] == [True] * bool(warns)


async def test_serve_counts_a_replica_and_starts_without_redis(
    pair, start_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)

    async def said(query=""):
        return (await cli(pair[0].url + query, "serve", tmp_path)).stderr

    assert "all acknowledged writes survive on its replica" in await said()
    assert "all but the last writes" in await said("?wait_replicas=0")
    assert "Point the URL at the primary" in (await cli(pair[1].url, "serve", tmp_path)).stderr
    bare = start_server()
    shown = await cli(pair[0].url, "serve", tmp_path, "--artifact-service-uri", bare.url)
    assert f"Warning: At {HOST}:{bare.port}: Redis has no append-only file" in shown.stderr
    pair[0].kill()
    assert "What would survive a crash is unknown" in await said()
