"""Redis goes back to an earlier moment, or is cloned. The rows that it then needs are there."""

import time
from datetime import timedelta

import pytest
from support.archives import TABLE
from support.cli import cli, cli_error
from support.helpers import APP, SESSION, USER, event, texts

from redis_sessions import RedisSessionService, StoreUnavailableError

DAY = 86_400


@pytest.fixture
async def service(server, database):
    async with RedisSessionService(server.url, archive=database.url, cache_bytes=0) as service:
        yield service


async def talk(service, *lines, **ids):
    session = await service.get_session(**SESSION | ids) or await service.create_session(
        **SESSION | ids
    )
    await service.append_events(session, [event(line) for line in lines])


async def told(service):
    return texts((await service.get_session(**SESSION)).events)


async def age_marks(database, days):
    await database.execute(f"UPDATE {TABLE} SET unneeded_since = unneeded_since - {days * DAY}")


async def archived_twice_since_a_snapshot(server, service):
    await talk(service, "a", "b")
    await service.archive_idle(**APP, idle=0)
    server.admin.save()
    await talk(service, "c")
    assert await service.archive_idle(**APP, idle=0) == 1


async def test_a_snapshot_from_before_a_sweep_has_its_history(server, service, database):
    await archived_twice_since_a_snapshot(server, service)
    await age_marks(database, 29)
    await service.archive_idle(**APP, idle=0)
    server.restart()
    await age_marks(database, 2)
    await service.archive_idle(**APP, idle=DAY)
    needed, unneeded = sorted(await database.rows(), key=lambda row: len(row.data))
    assert needed.unneeded_since is None and unneeded.unneeded_since > time.time() - 60
    assert await told(service) == ["a", "b"]


async def test_unneeded_rows_go_after_thirty_days_or_the_given_grace(server, service, database):
    await archived_twice_since_a_snapshot(server, service)
    await age_marks(database, 31)
    await service.archive_idle(**APP, idle=0, grace=timedelta(days=32))
    assert len(await database.rows()) == 2
    await service.archive_idle(**APP, idle=0)
    assert len(await database.rows()) == len(server.admin.keys("*:archive:*")) == 1
    assert server.admin.zcard("rs:{rs:cafe:0}:archive:committed") == 1
    assert await told(service) == ["a", "b", "c"]


async def test_a_clones_sweep_takes_nothing_from_the_original(server, service, database):
    await talk(service, "a", "b")
    await service.archive_idle(**APP, idle=0)
    for key in server.admin.scan_iter():
        server.admin.copy(key, key, destination_db=1)
    async with RedisSessionService(server.url[:-1] + "1", archive=database.url) as clone:
        await talk(clone, "in the clone")
        assert await clone.archive_idle(**APP, idle=0) == 1
    assert await told(service) == ["a", "b"]


@pytest.mark.parametrize("whose", ["user", "session"])
@pytest.mark.parametrize("snapshot_knows_the_archive", [True, False])
async def test_erasure_reaches_rows_that_redis_has_forgotten(
    server, service, database, whose, snapshot_knows_the_archive
):
    others = [{"user_id": name} for name in ("Ada", "ad", "ada2", "ada:s1", "ad_", "ada;")]
    others += [{"session_id": name} for name in ("S1", "s", "s10", "s1:") if whose == "session"]
    await talk(service, "a")
    if snapshot_knows_the_archive:
        await service.archive_idle(**APP, idle=0)
    server.admin.save()
    for ids in {}, *others:
        await talk(service, "b", **ids)
    await service.archive_idle(**APP, idle=0)
    server.restart()
    await (service.delete_user(**USER) if whose == "user" else service.delete_session(**SESSION))
    left = [row.session for row in await database.rows()]
    assert "ada:s1" not in left and len(left) == len(others)


async def test_an_erasure_that_could_not_reach_its_rows_gets_no_grace(server, service, database):
    await archived_twice_since_a_snapshot(server, service)
    async with RedisSessionService(server.url) as without_archive:
        with pytest.raises(StoreUnavailableError, match="not erased yet"):
            await without_archive.delete_user(**USER)
    await service.archive_idle(**APP, idle=0)
    assert (await database.rows(), server.admin.keys("*:archive:*")) == ([], [])


async def archived_since_a_snapshot_of_another_user(server, service):
    await talk(service, "a", user_id="bob")
    await service.archive_idle(**APP, idle=0)
    server.admin.save()
    await talk(service, "b")
    await service.archive_idle(**APP, idle=0)
    server.restart()


async def test_rm_erases_a_session_that_only_the_archive_knows(server, service, database):
    await archived_since_a_snapshot_of_another_user(server, service)
    flags = "--yes", "--archive", database.url
    assert "not found" in await cli_error(server.url, "rm", "cafe", "ada", "typo", *flags)
    await cli(server.url, "rm", "cafe", "ada", "s1", *flags)
    assert [row.session for row in await database.rows()] == ["bob:s1"]


async def test_a_user_is_not_called_erased_without_the_archive_that_the_app_uses(
    server, service, database, caplog
):
    await archived_since_a_snapshot_of_another_user(server, service)
    async with RedisSessionService(server.url) as without_archive:
        await without_archive.delete_session(**SESSION)
        assert "the archive could not confirm" in caplog.text
        with pytest.raises(StoreUnavailableError, match=r"not erased yet.*has no archive"):
            await without_archive.delete_user(**USER)
        await service.delete_user(**USER)
        assert [row.session for row in await database.rows()] == ["bob:s1"]
        await cli(server.url, "archive", "--restore", "--grace=0s", "--archive", database.url)
        await without_archive.delete_user(**USER)


async def test_a_table_of_format_1_is_read_and_erased_as_it_is_and_upgraded_by_a_pass(
    service, database
):
    for name in "s1", "s2":
        await talk(service, "a", session_id=name)
    await service.archive_idle(**APP, idle=0)
    await database.execute(f"DROP INDEX {TABLE}_by_owner")
    await database.execute(f"ALTER TABLE {TABLE} DROP COLUMN unneeded_since")
    assert await told(service) == ["a"]
    await service.delete_session(**USER, session_id="s2")
    await service.archive_idle(**APP, idle=DAY)
    (row,) = await database.rows()
    assert row.unneeded_since
    await database.execute(f"DROP INDEX {TABLE}_by_owner")  # which fails unless it is back
