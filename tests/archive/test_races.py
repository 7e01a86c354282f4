"""Nothing is lost when the archiver dies, or meets another writer, at any step."""

import asyncio
import time

import pytest
from support.archives import TABLE
from support.helpers import APP, SESSION, USER, event, texts

from redis_sessions import StoreUnavailableError
from redis_sessions._archive import copies
from redis_sessions._archive.table import ArchiveTable
from redis_sessions._store.executor import Executor

STEPS = [
    (moment, script)
    for script in ("begin_archiving", "read_entries", "commit_archiving")
    for moment in ("before", "after")
]
at_each_step = pytest.mark.parametrize(("moment", "script"), STEPS)


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.fixture
def replica(simple, sqlite, wire):
    return lambda: simple.service(archive=sqlite.url)


async def conversation(service, lines):
    session = await service.create_session(**SESSION)
    await service.append_events(session, [event(line, timestamp=1) for line in lines])
    return session


async def told(service):
    return texts((await service.get_session(**SESSION)).events)


@at_each_step
async def test_a_killed_archiver_loses_nothing_and_is_tidied_up_after(
    wire, replica, sqlite, moment, script
):
    await conversation(replica(), "ab")
    getattr(wire, moment)(script, kill)
    with pytest.raises(Killed):
        await replica().archive_idle(**APP, idle=0)
    assert await told(replica()) == ["a", "b"]
    assert await replica().archive_idle(**APP, idle=0, grace=0) == 1
    assert len(await sqlite.rows()) == 1
    assert await told(replica()) == ["a", "b"]


@at_each_step
@pytest.mark.parametrize("rival", ["append", "recreate", "archiver", "archive_and_read"])
async def test_a_rival_at_any_step_loses_nothing(wire, replica, sqlite, moment, script, rival):
    other = replica()
    session, expected = await conversation(other, "ab"), ["a", "b"]

    async def act():
        if rival == "append":
            await other.append_event(session, event("c", timestamp=2))
            expected.append("c")
        elif rival == "recreate":
            await other.delete_session(**SESSION)
            await conversation(other, "xy")
            expected[:] = "xy"
        else:
            await other.archive_idle(**APP, idle=0)
        if rival == "archive_and_read":
            await told(other)

    getattr(wire, moment)(script, act)
    await replica().archive_idle(**APP, idle=0, grace=0)
    assert len(await sqlite.rows()) <= 1
    assert await told(replica()) == expected
    await other.delete_user(**USER)
    assert await sqlite.rows() == []


async def test_a_turn_that_begins_meanwhile_keeps_its_session(wire, simple, replica):
    other = replica()
    await conversation(other, "ab")
    turn = other.turn(**SESSION)
    wire.before("commit_archiving", turn.__aenter__)
    assert await replica().archive_idle(**APP, idle=0) == 0
    await turn.__aexit__(None, None, None)
    assert simple.keys("*:events") and not simple.keys("*:archive:*")


async def test_rows_that_arrive_after_a_deletion_are_swept(wire, replica, sqlite):
    await conversation(replica(), "ab")
    wire.after("read_entries", lambda: replica().delete_user(**USER))
    wire.before("commit_archiving", kill)
    with pytest.raises(Killed):
        await replica().archive_idle(**APP, idle=0)
    assert len(await sqlite.rows()) == 1
    await replica().archive_idle(**APP, idle=0)
    assert await sqlite.rows() == []


async def test_events_stay_if_the_row_does_not_come_back(simple, replica, sqlite):
    await replica().archive_idle(**APP, idle=0)
    await sqlite.execute(
        f"CREATE TRIGGER rot AFTER INSERT ON {TABLE} BEGIN UPDATE {TABLE} SET data = x'00'; END"
    )
    await conversation(replica(), "ab")
    with pytest.raises(StoreUnavailableError, match="did not give back"):
        await replica().archive_idle(**APP, idle=0)
    assert await told(simple.service()) == ["a", "b"]


async def test_restorers_of_a_long_session_meet_or_die_and_it_is_whole(wire, extremes, sqlite):
    lines = list(map(str, range(1200)))
    replicas = [extremes.service(archive=sqlite.url) for _ in range(4)]
    await conversation(replicas[0], lines)
    await replicas[0].archive_idle(**APP, idle=0)
    assert len(await sqlite.rows()) == 3
    wire.after("restore_entries", kill)
    with pytest.raises(Killed):
        await told(replicas[0])
    await replicas[0].update_state(**SESSION, delta={"k": 1})
    assert await asyncio.gather(*map(told, replicas)) == [lines] * 4


async def test_a_restorer_whose_rows_are_swept_under_it_reads_on(replica, monkeypatch):
    other, read = replica(), ArchiveTable.read
    session = await conversation(other, "ab")
    await other.archive_idle(**APP, idle=0)

    async def overtaken(*arguments):
        monkeypatch.undo()
        await other.append_event(session, event("c", timestamp=2))
        await other.archive_idle(**APP, idle=0, grace=0)
        return await read(*arguments)

    monkeypatch.setattr(ArchiveTable, "read", overtaken)
    assert await told(replica()) == ["a", "b", "c"]


async def test_a_restore_that_is_overtaken_by_a_new_session_leaves_it_alone(wire, replica):
    other = replica()
    await conversation(other, "ab")
    await other.archive_idle(**APP, idle=0)

    async def recreate():
        await other.delete_session(**SESSION)
        await conversation(other, "xy")
        await other.archive_idle(**APP, idle=0)

    wire.before("restore_entries", recreate)
    assert await told(replica()) == ["x", "y"]


async def test_an_archiver_whose_rows_were_swept_drops_no_events(wire, replica, monkeypatch):
    other = replica()
    await conversation(other, "ab")
    monkeypatch.setattr(copies, "_OVERDUE_SECONDS", -60)
    wire.before(
        "commit_archiving", lambda: other.archive_idle(**APP, idle=time.time() - 0.5, grace=0)
    )
    assert await replica().archive_idle(**APP, idle=0) == 0
    assert await told(other) == ["a", "b"]


async def test_a_slow_restore_leaves_the_append_its_time(wire, replica, monkeypatch):
    service = replica()
    session = await conversation(service, "ab")
    await service.archive_idle(**APP, idle=0)
    deadlines, begin = [], Executor.begin_write

    def begin_write(executor):
        deadlines.append((write := begin(executor)).deadline)
        return write

    monkeypatch.setattr(Executor, "begin_write", begin_write)
    wire.after("restore_entries", lambda: setattr(deadlines[0], "at", time.monotonic()))
    wire.before("restore_entries", lambda: asyncio.sleep(0.3))
    await service.append_event(session, event("c", timestamp=2))
    assert await told(service) == ["a", "b", "c"]


async def test_an_append_that_lost_a_race_holds_up_no_writer_while_it_restores(
    wire, simple, sqlite
):
    service = simple.service(archive=sqlite.url, conflicts={"user:n": lambda *_: 2}, call_timeout=3)
    session = await conversation(service, "ab")
    await service.update_state(**USER, delta={"user:n": 1})

    async def rival():
        await service.modify_state(**USER, key="user:other", change=lambda _: 1)

    wire.after("append", lambda: service.archive_idle(**APP, idle=0))
    wire.before("restore_entries", rival)
    await service.append_event(session, event("c", {"user:n": 5}, timestamp=2))
    assert await service.get_user_state(**USER) == {"n": 2, "other": 1}
