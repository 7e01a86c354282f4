"""Live calls, with ADK's own flow on a stand-in connection."""

import asyncio
import json

import pytest
from support.desk import mortal
from support.helpers import eventually
from support.serving import reaches, served
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from redis_sessions import RedisSessionService

OPTIONS = {}
IDS = {"app_name": "desk", "user_id": "ada", "session_id": "s1"}
SESSION = "/apps/desk/users/ada/sessions/s1"


@pytest.fixture(autouse=True)
async def session(service):
    await service.create_session(**IDS, state={"page": "home"})


def call(client, **options):
    url = client.base_url.copy_with(scheme="ws", path="/run_live", params=IDS)
    return connect(str(url), proxy=None, max_size=None, close_timeout=0.1, **options)


async def say(socket, text):
    await socket.send(json.dumps({"content": {"role": "user", "parts": [{"text": text}]}}))
    while True:
        parts = json.loads(await socket.recv()).get("content", {}).get("parts", [{}])
        if parts[0].get("text"):
            return parts[0]["text"]


async def closing_of(talk):
    with pytest.raises(ConnectionClosed) as closed:
        await talk
    return closed.value.rcvd.code, closed.value.rcvd.reason


@pytest.mark.parametrize("where", [0, 1], ids=["same replica", "another"])
async def test_a_new_connection_replaces_the_old_one_ahead_of_the_queue(server, service, where):
    options = {"turn_lease": 600, "turn_wait": 600}  # so it is neither of these that lets it in
    async with (
        served(service, **options) as a,
        served(RedisSessionService(server.url), **options) as b,
    ):
        async with call(a) as old:
            await say(old, "one")
            old.transport.pause_reading()
            await b.post(f"{SESSION}/runs", json={"newMessage": {"parts": [{"text": "queued"}]}})
            async with call((a, b)[where]) as new:
                assert await say(new, "two") == "you said two"
                old.transport.resume_reading()
                assert (await closing_of(old.recv()))[0] == 4409
                assert await say(new, "three") == "you said three"
                await reaches(b, "queued", session=SESSION)
        await reaches(b, "succeeded", session=SESSION)


async def test_a_tool_that_a_replacement_cuts_off_is_closed_for_the_model(replicas, service, gate):
    async with call(replicas[0]) as old:
        ordering = asyncio.create_task(closing_of(say(old, f"order {gate}")))
        await gate.reached()
        async with call(replicas[1]) as new:
            await say(new, "hello")
        assert (await ordering)[0] == 4409
    events = (await service.get_session(**IDS)).events
    (result,) = [each for event in events for each in event.get_function_responses()]
    assert "outcome is unknown" in result.response["error"]


async def test_a_call_whose_session_is_deleted_is_told_so(replicas, service):
    async with call(replicas[0]) as socket:
        await say(socket, "one")
        await service.delete_session(**IDS)
        code, reason = await closing_of(say(socket, "two"))
    assert code == 1002 and "not found" in reason


async def test_a_call_on_a_dead_replica_is_replaced_too(server, service):
    async with mortal(server, "--turn-lease", 600) as doomed:
        old = await call(doomed)
        await say(old, "one")
    async with served(service, turn_wait=0) as client, call(client) as new:
        assert await say(new, "two") == "you said two"


async def test_of_connections_that_wait_the_newest_gets_the_call(replicas, server, service):
    async with service.turn(**IDS):
        old = asyncio.ensure_future(call(replicas[0]))
        await eventually(lambda: server.admin.keys("*:turn:*:queue"))
        new = asyncio.ensure_future(call(replicas[1]))
        assert (await closing_of((await old).recv()))[0] == 4409
    async with await new as socket:
        assert await say(socket, "one") == "you said one"


async def test_a_connection_that_is_refused_replaces_nothing(replicas):
    async with call(replicas[0]) as socket:
        with pytest.raises(InvalidStatus):
            await call(replicas[1], origin="http://elsewhere.example")
        assert await say(socket, "one") == "you said one"


@pytest.mark.parametrize("key", ["page", "user:n", "app:n"])
async def test_the_next_tool_sees_a_patch_even_of_a_key_that_was_read(server, service, key):
    other = RedisSessionService(server.url)
    async with served(service) as a, served(other, turn_wait=0) as b, call(a) as socket:
        await say(socket, f"peek {key}")
        for value in 10, 20:
            reply = await b.patch(SESSION, json={"stateDelta": {key: value}})
            assert reply.json()["state"][key] == value
            assert await say(socket, f"peek {key}") == f"got [{{'found': {value}}}]"
            assert await say(socket, f"count {key}") == f"got [{{'found': {value + 1}}}]"
    assert (await service.get_session(**IDS)).state[key] == 21


@pytest.mark.parametrize("text", ["é" * 20_000, "bloat 20000"], ids=["message", "result"])
async def test_an_oversize_event_closes_the_socket_with_a_reason(server, text):
    async with served(RedisSessionService(server.url, max_event_bytes=10_000)) as client:
        async with call(client) as socket:
            code, reason = await closing_of(say(socket, text))
        assert code == 1009 and "max_event_bytes (10000)" in reason
        async with call(client) as socket:
            assert await say(socket, "one") == "you said one"
