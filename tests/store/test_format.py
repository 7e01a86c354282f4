"""What format 1 stored must open in every later release. Never regenerate tests/format1/."""

import pytest
from google.genai import types
from support import dumps
from support.cli import cli, cli_json
from support.helpers import APP, SESSION, USER, event, write

from redis_sessions import RedisSessionService

ODD = {**APP, "user_id": "b:o b/é", "session_id": "{s:2}"}
GONE = {**APP, "user_id": "gone"}
STATE = {
    "table": 4,
    "none": None,
    "big": 2**80,
    "user:avoid": ["nuts", {"since": 1.5}],
    "user:secret:card": "4242",
    "app:orders": 1,
}


def stored_events():
    call = types.FunctionCall(id="c1", name="order", args={"item": "latte"})
    part = types.Part(function_call=call, thought_signature=bytes(range(0, 256, 8)))
    return [
        event("Un café ☕", id="e1", timestamp=1.25),
        event(content=types.Content(role="model", parts=[part]), id="e2", timestamp=2.5),
        event("compressed " * 300, STATE, id="e3", timestamp=3.75, author="concierge"),
    ]


async def assert_whole(service):
    session = await service.get_session(**SESSION)
    assert (session.events, session.state) == (stored_events(), STATE)
    assert session.last_update_time == 3.75
    assert (await service.get_session(**ODD)).state == {"k": "v", "app:orders": 1}
    assert await service.get_user_state(**GONE) == {"owes": 3}
    assert len((await service.list_sessions(**APP)).sessions) == 2
    assert [each.id for each in (await service.page_sessions(**USER)).items] == ["s1"]

    await service.append_event(session, stored_events()[0])  # known by its digest, so not doubled
    await write(service, session, {"app:orders": 2})
    assert len((await service.get_session(**SESSION)).events) == 4


@pytest.mark.parametrize("store", dumps.STORES)
@pytest.mark.every_backend
async def test_a_dump_opens_whole_and_takes_writes(start_server, store):
    url, keys = dumps.load(start_server(), "format1/dump.jsonl", store)
    async with RedisSessionService(url, encryption_keys=keys) as service:
        await assert_whole(service)
    environment = {"REDIS_SESSIONS_ENCRYPTION_KEYS": ",".join(keys)}
    why = await cli_json(url, "why", "user:avoid", "cafe", "ada", env=environment)
    assert (why["event_id"], why["session_id"]) == ("e3", "s1")


async def test_an_export_imports_whole(backend):
    await cli(backend, "import", dumps.TESTS / "format1/export.jsonl")
    await assert_whole(backend.service())


@pytest.mark.parametrize("dump", ["format1/dump.jsonl", "format1/store.jsonl"])
async def test_the_first_write_records_format_2_and_a_read_does_not(server, dump):
    url, _ = dumps.load(server, dump, "plain")
    app = "bakery" if "store" in dump else "cafe"

    def recorded():
        return server.admin.hget(f"plain:{{plain:{app}:0}}:layout", "format")

    async with RedisSessionService(url) as service:
        await service.list_sessions(app_name=app)
        assert recorded() in (b"1", b"1+archive")
        await service.update_state(app_name=app, delta={"app:k": 1})
    assert recorded() == b"2"


async def test_deleting_a_session_erases_changes_that_do_not_name_it(server):
    url, _ = dumps.load(server, "format1/dump.jsonl", "plain")

    def feeds():
        return repr([server.admin.xrange(key) for key in server.admin.keys("plain:*:feed:*")])

    assert "table" in feeds()
    async with RedisSessionService(url, feed_ttl=10**9) as service:
        await service.delete_session(**SESSION)
    assert "table" not in feeds()
