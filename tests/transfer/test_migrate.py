"""`migrate`, on what the real services wrote."""

import json
import math
import sqlite3

import pytest
from google.adk.integrations.redis import RedisSessionService as AdkRedisService
from google.adk.integrations.redis import RedisSessionServiceConfig
from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from support import postgres, shop
from support.cli import cli, cli_error, cli_json, tally
from support.helpers import APP, SESSION, USER, event, write
from support.needs import need
from support.servers import HOST, free_port

from redis_sessions import RedisSessionService
from redis_sessions._transfer import staging


async def migrate(store, source, *flags, **options):
    return await cli_json(store, "migrate", "--from", source, *flags, **options)


@pytest.fixture(scope="module")
def postgres_url():
    need(postgres.binaries_folder(), postgres.INSTALL_HINT)
    with postgres.postgres() as url:
        yield url


def adk_redis(server, **config):
    return AdkRedisService(RedisSessionServiceConfig(uri=server.url, **config))


@pytest.fixture
async def old(tmp_path):
    """ADK's SQLite service, filled; `.path` is its file."""
    service = SqliteSessionService(str(tmp_path / "session.db"))
    service.path = tmp_path / "session.db"
    await shop.fill(service)
    return service


async def check_migration(backend, source, url, dump):
    before = dump()
    assert (await migrate(backend, url, "--dry-run"))["sessions"] == tally(copied=3)
    assert backend.keys() == {}
    assert (await migrate(backend, url, "--app", "bakery"))["sessions"] == tally(copied=1)
    assert await cli_json(backend, "ls") == [{"app_name": "bakery", "sessions": 1}]
    assert (await migrate(backend, url))["sessions"] == tally(copied=2, unchanged=1)
    assert dump() == before

    ours = backend.service()
    await shop.assert_same(ours, source)
    assert await ours.get_user_state(**shop.LEFT) == {"owes": 3}
    again = await migrate(backend, url)
    assert again["sessions"] == tally(unchanged=3)
    assert again["shared_keys"] == tally(unchanged=again["shared_keys"]["unchanged"])


def dump_of(server):
    return lambda: {key: server.admin.dump(key) for key in server.admin.scan_iter()}


async def test_from_sqlite(backend, old):
    await check_migration(backend, old, f"sqlite:///{old.path}", old.path.read_bytes)


async def test_from_sqlite_through_sqlalchemy(simple, tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/adk.db"
    async with DatabaseSessionService(url) as source:
        await shop.fill(source)
        await check_migration(simple, source, url, (tmp_path / "adk.db").read_bytes)


async def test_from_postgresql(simple, postgres_url):
    async with DatabaseSessionService(postgres_url) as source:
        await shop.fill(source)
        url = postgres_url.replace("+asyncpg", "") + "?sslmode=disable"
        await check_migration(simple, source, url, lambda: postgres.dump(url))


@pytest.mark.parametrize("prefix", [None, "mine:"])
async def test_from_adks_redis_service(simple, server, prefix):
    source = adk_redis(server, **{"key_prefix": prefix} if prefix else {})
    await shop.fill(source)
    url = f"{server.url}?prefix={prefix}" if prefix else server.url
    await check_migration(simple, source, url, dump_of(server))


async def test_from_the_community_service(simple, server):
    reason = "google-adk-community needs redis-py 5, so .ci/run tests it apart"
    community = pytest.importorskip("google.adk_community.sessions", reason=reason)
    source = community.RedisSessionService(uri=server.url)
    await shop.fill(source)
    server.admin.hset("user:1000", "name", "another program's")
    await check_migration(simple, source, server.url, dump_of(server))
    assert "user:1000" in (await cli(simple, "migrate", "--from", server.url)).stderr


async def test_from_our_own_store_to_other_partitions_and_a_key(partitioned, server):
    async with RedisSessionService(server.url) as source:
        await shop.fill(source)
        await check_migration(partitioned, source, server.url, dump_of(server))
        key, sealed = "A" * 43 + "=", f"{server.url}?prefix=sealed"
        await migrate(sealed, partitioned.url, env={"REDIS_SESSIONS_ENCRYPTION_KEYS": key})
        await shop.assert_same(RedisSessionService(sealed, encryption_keys=[key]), source)
    assert not any(b"latte" in server.admin.dump(key) for key in server.admin.keys("sealed:*"))


async def test_within_one_redis_with_repeated_events_and_nan(server):
    source = adk_redis(server)
    session, twice = await source.create_session(**SESSION), event("again")
    for each in twice, twice, event("other", id=twice.id):
        await source.append_event(session, each)
    server.admin.set("adk:session:app_state:no_sessions", json.dumps({"k": math.nan}))
    for expected in tally(copied=1), tally(unchanged=1):
        assert (await migrate(server.url, server.url))["sessions"] == expected
    async with RedisSessionService(server.url) as ours:
        assert (await ours.get_session(**SESSION)).events == session.events
        assert math.isnan((await ours.get_app_state(app_name="no_sessions"))["k"])
    assert "--kind" in await cli_error("embedded://other", "migrate", "--from", server.url)


SERVICES_YAML = "services: [{scheme: mine, type: session, class: test_migrate.Registered}]"


class Registered:
    filled = None

    def __new__(cls, **_):
        return cls.filled


async def test_from_any_service_in_adks_registry(simple, tmp_path):
    Registered.filled = InMemorySessionService()
    await shop.fill(Registered.filled)
    (tmp_path / "services.yaml").write_text(SERVICES_YAML)
    flags = ("migrate", "--from=mine://", "--agents-dir", tmp_path)
    assert "--app" in await cli_error(simple, *flags)
    for app in "cafe", "bakery":
        await cli(simple, *flags, "--app", app)
    await shop.assert_same(simple.service(), Registered.filled)


async def test_a_rerun_brings_what_is_new_and_keeps_what_was_written_here(backend, service, old):
    await migrate(backend, old.path)
    in_flight = await backend.service().get_session(**SESSION)
    await write(service, await service.get_session(**shop.ODD), {"app:orders": 50})
    for ids in SESSION, shop.ODD:
        await write(old, await old.get_session(**ids), {"user:late": 1, "app:orders": 3})

    result = await cli(backend, "migrate", "--from", old.path, "--json")
    assert json.loads(result.stdout)["sessions"] == tally(copied=1, unchanged=1, kept=1)
    assert "'s:2'" in result.stderr and "'app:orders'" in result.stderr
    assert await service.get_app_state(**APP) == {"orders": 50}
    assert (await service.get_user_state(**USER))["late"] == 1
    assert len((await service.get_session(**SESSION)).events) == len(in_flight.events) + 1
    kept = await service.get_session(**shop.ODD)
    assert kept.events[-1].actions.state_delta == {"app:orders": 50}


async def test_a_rerun_brings_an_event_with_an_earlier_time(simple, old):
    await migrate(simple, old.path)
    await old.append_event(await old.get_session(**SESSION), event("slow branch", timestamp=1.0))
    assert (await migrate(simple, old.path))["sessions"] == tally(copied=1, unchanged=2)
    await shop.assert_same(simple.service(), old)


async def test_a_rerun_disturbs_no_turn_in_flight(backend, old):
    service = backend.service(conflicts={"*": "reject"})
    await migrate(backend, old.path)
    session = await service.get_session(**SESSION)
    await migrate(backend, old.path)
    await write(service, session, {"user:avoid": [], "app:orders": 9})
    assert await service.get_app_state(**APP) == {"orders": 9}


async def test_a_write_during_the_copy_is_not_overwritten(backend, service, old, wire):
    await migrate(backend, old.path)
    await write(old, await old.get_session(**SESSION), {"k": "old", "app:new": "old"})
    session = await service.get_session(**SESSION)
    wire.before("update", lambda: service.update_state(**APP, delta={"app:new": "live"}))
    wire.before("import_session", lambda: write(service, session, {"k": "live"}))
    assert (await migrate(backend, old.path, "--app=cafe"))["sessions"]["kept"] == 1
    state = (await service.get_session(**SESSION)).state
    assert (state["k"], state["app:new"]) == ("live", "live")


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.mark.parametrize("step", ["update", "stage_events", "import_session"])
async def test_it_can_be_rerun_after_a_kill_at_any_step(backend, service, old, wire, step):
    wire.after(step, kill)
    with pytest.raises(Killed):
        await migrate(backend, old.path)
    for ids in shop.SESSIONS:
        if found := await service.get_session(**ids):
            assert found.events == (await old.get_session(**ids)).events
    assert all(admin.ttl(key) > 0 for key, admin in backend.keys("*:staging:*").items())
    await migrate(backend, old.path)
    await shop.assert_same(service, old)


async def test_lost_replies_double_nothing(backend, service, old, wire):
    for script in "update", "stage_events", "import_session":
        wire.lose_reply(script)
    assert (await migrate(backend, old.path))["sessions"] == tally(copied=3)
    await shop.assert_same(service, old)


async def test_reading_back_catches_a_faulty_copy(simple, old, monkeypatch):
    real = staging.import_session

    def drop_an_event(runner, place, session, **options):
        return real(runner, place, session._replace(events=session.events[:-1]), **options)

    monkeypatch.setattr(staging, "import_session", drop_an_event)
    assert (await migrate(simple, old.path, status=1))["sessions"] == tally(copied=1, failed=2)


async def test_an_unreadable_session_is_named_and_the_rest_are_copied(simple, old):
    with sqlite3.connect(old.path) as database:
        database.execute("UPDATE events SET event_data = '{hunter2' WHERE id = 'e1'")
    result = await cli(simple, "migrate", "--from", old.path, status=1)
    assert "2 copied, 0 unchanged, 0 kept, 1 failed" in result.stdout
    assert "'s1'" in result.stderr and "hunter2" not in result.stderr


async def test_unreadable_shared_state_is_named_and_the_rest_is_copied(simple, old):
    with sqlite3.connect(old.path) as database:
        database.execute("UPDATE user_states SET state = '{' WHERE user_id = 'gone:away'")
    result = await cli(simple, "migrate", "--from", old.path, status=1)
    assert "the state of user 'gone:away'" in result.stderr
    await shop.assert_same(simple.service(), old)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{folder}/absent.db", "no SQLite file"),
        ("sqlite+aiosqlite:///{folder}/absent.db", "no SQLite file"),
        ("postgresql:/me:hunter2@{closed}/db", "no SQLite file"),
        (__file__, "not a session database"),
        ("gopher://x", "knows no session service"),
        ("embedded://nothing", "No sessions were found"),
        ("postgresql://me:hunter2@{closed}/db", "The source"),
    ],
    ids=[
        "absent",
        "absent with a driver",
        "mistyped",
        "not sqlite",
        "scheme",
        "empty",
        "unreachable",
    ],
)
async def test_a_wrong_source_is_one_clear_line(simple, tmp_path, source, cause):
    source = source.format(folder=tmp_path, closed=f"{HOST}:{free_port()}")
    line = await cli_error(simple, "migrate", "--from", source)
    assert cause in line and "hunter2" not in line
    assert list(tmp_path.iterdir()) == []
