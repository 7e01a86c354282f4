"""Runs, rewinds and every other turn of a session wait in one queue, and keep one kind of lease."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import a2a_peer
from support.helpers import eventually, texts
from support.serving import (
    GATED,
    OPEN_GATE,
    SESSIONS,
    began,
    gated_request,
    live,
    message,
    reaches,
    served,
    statuses,
)

from redis_sessions import RedisSessionService, TurnTimeoutError
from redis_sessions._adk_server import can_rewind

S1 = f"{SESSIONS}/s1"
needs_rewind = pytest.mark.skipif(not can_rewind(), reason="this ADK has no rewind route")


@pytest.fixture
async def service(server):
    service = RedisSessionService(server.url)
    await service.create_session(**GATED)
    return service


async def are_waiting(server, count):
    await eventually(lambda: sum(map(server.admin.zcard, server.admin.keys("*:queue"))) == count)


async def history(service):
    events = (await service.get_session(**GATED)).events
    return [texts([each])[0] if each.content else "no message" for each in events]


async def send_rewind(client, service):
    first = (await service.get_session(**GATED)).events[0].invocation_id
    return await client.post(f"{S1}/rewind", json={"rewindBeforeInvocationId": first})


async def send_patch(client, service):
    return await client.patch(S1, json={"stateDelta": {"k": 1}})


@pytest.mark.parametrize("send", [pytest.param(send_rewind, marks=needs_rewind), send_patch])
async def test_turns_are_stored_in_the_order_that_they_were_sent(server, service, tmp_path, send):
    gate, last = tmp_path / "go", str(tmp_path)
    async with served(service) as a, served(RedisSessionService(server.url)) as b:
        await a.post(f"{S1}/runs", json=message(gate))
        await began(service)
        await a.post(f"{S1}/runs", json=message())
        sending = asyncio.create_task(send(b, service))
        await are_waiting(server, 2)
        await a.post(f"{S1}/runs", json=message(last))
        gate.touch()
        assert (await sending).status_code == 200
        await reaches(a, *["succeeded"] * 3)
    said = [each for each in await history(service) if each not in ("began", "ended")]
    assert said == [str(gate), OPEN_GATE, "no message", last]


@needs_rewind
async def test_a_rewind_does_not_pass_a_run_that_has_still_to_be_adopted(server, service):
    async with served(service, is_stopped_in_full=True) as client:
        await client.post("/run", json=gated_request())
    async with service.turn(**GATED), served(service, is_stopped_in_full=True) as stopping:
        await stopping.post(f"{S1}/runs", json=message())
    async with served(service) as client:
        assert (await send_rewind(client, service)).status_code == 200
        assert await statuses(client) == ["succeeded"] * 2
    assert (await history(service))[-2:] == ["ended", "no message"]


class Blocking(RedisSessionService):
    """Blocks the event loop in mid-turn, for as long as a rival on another thread wants it."""

    def __init__(self, url):
        super().__init__(url)
        self._url, self.rivals_waited = url, []

    async def append_event(self, session, event):
        stored = await super().append_event(session, event)
        if event.author == "gated" and not self.rivals_waited:
            with ThreadPoolExecutor() as threads:
                self.rivals_waited.append(
                    threads.submit(asyncio.run, self._rival(session)).result()
                )
        return stored

    async def _rival(self, session):
        ids = GATED | {"user_id": session.user_id, "session_id": session.id}
        try:
            async with RedisSessionService(self._url) as rival, rival.turn(**ids, wait=2.5):
                return "in time"
        except TurnTimeoutError:
            return "in vain"


async def by_a2a(client):
    await a2a_peer.send(client, OPEN_GATE)


async def by_trigger(client):
    await client.post("/apps/gated/trigger/pubsub", json={"message": {}})


async def by_live_call(client):
    async with live(client) as socket:
        assert "live" in await socket.recv()


@pytest.mark.parametrize("talk", [by_a2a, by_trigger, by_live_call])
async def test_a_blocked_event_loop_loses_no_routes_turn(server, service, talk):
    blocking = Blocking(server.url)
    routes = {"a2a": True, "trigger_sources": ["pubsub"], "trigger_auth_verifier": lambda _: None}
    async with served(blocking, turn_lease=1, **routes) as client:
        talking = asyncio.create_task(talk(client))
        assert await eventually(lambda: blocking.rivals_waited) == ["in vain"]
        talking.cancel()


async def test_creating_a_session_that_exists_does_not_wait_for_its_turn(service):
    async with served(service, turn_wait=600) as client, service.turn(**GATED):
        reply = await client.post(SESSIONS, json={"sessionId": "s1"}, timeout=10)
    assert (reply.status_code, reply.json()) == (409, {"detail": "Session already exists: s1"})
