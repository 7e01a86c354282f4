"""A2A, triggers and whatever else asks ADK's server for a runner take the session's turn."""

import asyncio

import pytest
from google.genai import types
from support.a2a_peer import CONTEXT, send, state_of
from support.helpers import eventually, texts
from support.serving import AGENTS, GATED, OPEN_GATE, began, served, transcript

from redis_sessions import RedisSessionService, TurnTimeoutError
from redis_sessions._adk_server import api_server_of
from redis_sessions.server import create_app

NEWER_EXECUTOR = {"A2A-Extensions": "https://google.github.io/adk-docs/a2a/a2a-extension/"}


@pytest.fixture
def service(server):
    return RedisSessionService(server.url)


async def has_a_waiter(server):
    await eventually(lambda: server.admin.keys("*:turn:*:queue"))


async def context_began(service):
    await eventually(lambda: service.get_session(**GATED | CONTEXT))
    await began(service, **CONTEXT)


@pytest.mark.parametrize("headers", [{}, NEWER_EXECUTOR], ids=["executor", "newer executor"])
async def test_two_first_a2a_messages_run_one_after_the_other(server, service, tmp_path, headers):
    both_looked, gate = asyncio.Barrier(2), tmp_path / "go"

    class Racing(RedisSessionService):
        async def create_session(self, **arguments):
            await both_looked.wait()
            return await super().create_session(**arguments)

    async with (
        served(Racing(server.url), a2a=True) as a,
        served(Racing(server.url), a2a=True) as b,
    ):
        a.headers = b.headers = headers
        sending = [asyncio.create_task(send(replica, gate)) for replica in (a, b)]
        await context_began(service)
        await eventually(
            lambda: server.admin.keys("*:turn:*:queue") or any(each.done() for each in sending)
        )
        gate.touch()
        assert [state_of(await each) for each in sending] == ["completed", "completed"]
    assert await transcript(service, **CONTEXT) == [str(gate), "began", "ended"] * 2


async def test_a_trigger_holds_the_turn(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with served(
        service, trigger_sources=["pubsub"], trigger_auth_verifier=lambda _: None
    ) as client:
        delivery = client.post("/apps/gated/trigger/pubsub", json={"message": {}})
        delivering = asyncio.create_task(delivery)

        async def sessions():
            return (await service.list_sessions(app_name="gated")).sessions

        await eventually(sessions)
        (session,) = await sessions()
        ids = {"user_id": session.user_id, "session_id": session.id}
        await began(service, **ids)
        with pytest.raises(TurnTimeoutError):
            async with service.turn(**GATED | ids, wait=0):
                pass
        (tmp_path / (await transcript(service, **ids))[0]).touch()
        assert (await delivering).status_code == 200


async def test_a_synchronous_run_waits_for_the_turn(server, service):
    """As the reasoning-engine route's `stream_query` runs it: on a loop in another thread."""
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False)
    runner = await api_server_of(app).get_runner_async("gated")
    await service.create_session(**GATED)
    events = runner.run(user_id="ada", session_id="s1", new_message=types.UserContent(OPEN_GATE))
    async with RedisSessionService(server.url).turn(**GATED):
        running = asyncio.create_task(asyncio.to_thread(list, events))
        await has_a_waiter(server)
        assert await transcript(service) == []
    assert texts(await running) == ["began", "ended"]


async def test_an_a2a_message_is_a_run_that_any_replica_can_stop(server, service, tmp_path):
    runs = "/apps/gated/users/{user_id}/sessions/{session_id}/runs".format(**CONTEXT)
    async with served(service, a2a=True) as a, served(RedisSessionService(server.url)) as b:
        sending = asyncio.create_task(send(a, tmp_path / "never"))
        await context_began(service)
        (run,) = (await b.get(runs)).json()
        assert (await b.post(f"{runs}/{run['id']}/cancel")).json()["status"] == "cancelled"
        assert state_of(await sending) == "canceled"
        assert state_of(await send(a, OPEN_GATE)) == "completed"


async def lent_runner(service, app_name, **options):
    """As the reasoning-engine routes get theirs."""
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False, **options)
    await service.create_session(**GATED | {"app_name": app_name})
    return await api_server_of(app).get_runner_async(app_name)


def turn_of(runner, text):
    return runner.run_async(
        user_id="ada", session_id="s1", new_message=types.UserContent(str(text))
    )


async def test_a_caller_that_leaves_while_its_run_is_accepted_frees_the_session(
    service, wire, tmp_path
):
    runner, is_sent = await lent_runner(service, "gated", turn_lease=600), asyncio.Event()
    wire.after("accept_run", lambda: is_sent.set() or asyncio.sleep(0.1))
    leaving = asyncio.create_task(anext(turn_of(runner, tmp_path / "never")))
    await is_sent.wait()
    leaving.cancel()
    async with asyncio.timeout(20):
        assert texts([each async for each in turn_of(runner, OPEN_GATE)]) == ["began", "ended"]


async def test_the_agent_waits_for_a_slow_caller_which_so_misses_nothing(server, service):
    events = turn_of(await lent_runner(service, "varied"), "chunks 700 1")
    await anext(events)
    (frames,) = server.admin.keys("*:frames")
    for _ in range(700):
        assert (await anext(events)).partial
        await service.ping()  # time for the agent to get ahead
        server.admin.xtrim(frames, 16, approximate=False)  # the fewest that are ever kept
    assert texts([each async for each in events]) == ["ended"]
