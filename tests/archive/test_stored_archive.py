"""Archived sessions and outlines must open in every later release. Never regenerate the dump."""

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
