"""A database user who may not do everything gets as far as its rights allow."""

import re

import pytest
from support.archives import TABLE, archive_sessions, read_back
from support.cli import cli, cli_error
from support.helpers import APP, REPOSITORY, SESSION, USER

from redis_sessions import StoreUnavailableError

ALL = "archive", "--idle=0s"
ROW_RIGHTS = "SELECT, INSERT, UPDATE, DELETE"


async def url_of_user(database, rights=None):
    """It may create no table."""
    await database.execute(f"CREATE USER {database.name}")
    await database.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    if rights:
        await database.execute(f"GRANT {rights} ON {TABLE} TO {database.name}")
    return database.url.replace("adk@", f"{database.name}@")


async def test_with_no_table_and_no_right_to_make_it_only_archiving_fails(real, postgresql):
    url = await url_of_user(postgresql)
    service = real.service(archive=url)
    await service.create_session(**SESSION)
    await cli(real, "doctor", "--archive", url)
    await cli(real, *ALL, "--dry-run", "--archive", url)
    assert "permission denied" in await cli_error(real, *ALL, "--archive", url)
    await service.delete_user(**USER)


async def test_a_reader_reads_and_loses_nothing_by_trying_more(real, postgresql):
    await archive_sessions(real.service(archive=postgresql.url), ["s1", "s2"])
    url = await url_of_user(postgresql, "SELECT")
    for command in ("doctor",), ("export",), (*ALL, "--dry-run"):
        await cli(real, *command, "--archive", url)
    service = real.service(archive=url)
    await read_back(service, "s1")
    with pytest.raises(StoreUnavailableError, match="permission denied"):
        await service.archive_idle(**APP, idle=0)
    await read_back(real.service(), "s1")
    with pytest.raises(StoreUnavailableError, match=r"not erased yet.*permission denied"):
        await service.delete_session(**USER, session_id="s2")


@pytest.mark.parametrize("has_index", [True, False])
async def test_the_table_in_the_manual_serves_a_user_who_does_not_own_it(
    simple, postgresql, caplog, has_index
):
    (script,) = re.findall(
        r"```sql\n(.*?);\n```", (REPOSITORY / "docs/long-sessions.md").read_text(), re.S
    )
    for statement in script.split(";"):
        await postgresql.execute(statement)
    if not has_index:
        await postgresql.execute(f"DROP INDEX {TABLE}_by_owner")
    service = simple.service(archive=await url_of_user(postgresql, ROW_RIGHTS))
    await archive_sessions(service, ["s1"])
    await read_back(service, "s1")
    await service.archive_idle(**APP, idle=0, grace=0)
    assert len(await postgresql.rows()) == 1
    await service.delete_user(**USER)
    assert await postgresql.rows() == []
    assert ("lacks an index" in caplog.text) is not has_index


async def test_erasures_are_finished_in_an_old_table_that_the_user_may_not_alter(
    simple, postgresql
):
    await archive_sessions(simple.service(archive=postgresql.url), ["s1"])
    await postgresql.execute(f"ALTER TABLE {TABLE} DROP COLUMN unneeded_since")
    with pytest.raises(StoreUnavailableError, match="not erased yet"):
        await simple.service().delete_user(**USER)
    service = simple.service(archive=await url_of_user(postgresql, ROW_RIGHTS))
    with pytest.raises(StoreUnavailableError, match="must be owner"):
        await service.archive_idle(**APP, idle=0)
    assert await postgresql.rows() == []
