"""Archived sessions and outlines must open in every later release. Never regenerate the dump."""

from datetime import timedelta

import pytest
from support import dumps
from support.helpers import APP, SESSION, USER, event, texts

from redis_sessions import RedisSessionService, SkipCompacted

SAID = [f"{who}{number}" for number in range(1, 11) for who in "qa"]


@pytest.mark.parametrize("store", dumps.STORES)
async def test_an_archived_session_and_an_outline_open_whole(server, sqlite, store):
    url, keys = dumps.load(server, "dumps/archive.jsonl", store)
    dumps.load_archive(sqlite, "dumps/archive.sql")
    async with RedisSessionService(url, encryption_keys=keys, archive=sqlite.url) as service:
        session = await service.get_session(**SESSION)
        assert (texts(session.events), session.state) == (SAID, {"table": 4})
        await service.append_events(session, [session.events[0], event("more")])
        assert texts((await service.get_session(**SESSION)).events) == [*SAID, "more"]
        outlined = await service.get_session(**USER, session_id="outlined", config=SkipCompacted())
        assert texts(outlined.events) == SAID[-2:]
        assert await service.archive_idle(**APP, idle=0) == 2


@pytest.mark.parametrize("store", dumps.STORES)
async def test_marked_and_erased_copies_and_versioned_state_open_whole(server, sqlite, store):
    url, keys = dumps.load(server, "dumps/grace.jsonl", store)
    dumps.load_archive(sqlite, "dumps/grace.sql")

    async def marks():
        rows = [row for row in await sqlite.rows() if row.prefix == store]
        return sorted((row.session, bool(row.unneeded_since)) for row in rows)

    async with RedisSessionService(url, encryption_keys=keys, archive=sqlite.url) as service:
        assert await marks() == [("ada:erased", False), ("ada:s1", False), ("ada:s1", True)]
        await service.archive_idle(**APP, idle=0, grace=timedelta(days=36500))
        assert await marks() == [("ada:s1", False), ("ada:s1", True)]
        session = await service.get_session(**SESSION)
        assert texts(session.events) == ["first", "second"]
        assert session.state == {"table": 4, "user:avoids": ["nuts"], "app:orders": 1}
