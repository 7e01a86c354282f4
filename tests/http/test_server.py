"""`create_app`: turns, refusals and the stream of changes."""

import asyncio
import inspect
import json
import re

import pytest
from support.helpers import eventually, take
from support.servers import HOST, free_port
from support.serving import (
    AGENTS,
    CHANGES,
    GATED,
    OPEN_GATE,
    SESSIONS,
    began,
    event_stream,
    gated_request,
    live,
    served,
    transcript,
)
from websockets.exceptions import ConnectionClosed

from redis_sessions import RedisSessionService, TurnTimeoutError
from redis_sessions._http import user_routes
from redis_sessions._http.session_routes import AppendingRoutes
from redis_sessions.server import create_app

ADA = {"app_name": "gated", "user_id": "ada"}
APPENDING_REQUESTS = [
    ("POST", "/run", gated_request()),
    ("POST", "/run_sse", gated_request()),
    ("POST", "/run", GATED | {"new_message": {"parts": [{"text": OPEN_GATE}]}}),
    ("POST", "/run", gated_request(sessionId=" s1 ")),
    ("POST", SESSIONS, {"sessionId": "new", "events": [{"author": "user"}]}),
    ("PATCH", f"{SESSIONS}/s1", {"stateDelta": {"k": 1}}),
    ("POST", f"{SESSIONS}/s1/rewind", {"rewindBeforeInvocationId": "i"}),
]


@pytest.fixture
async def service(extremes):
    service = extremes.service()
    await service.create_session(**GATED)
    return service


async def is_free(service):
    try:
        async with service.turn(**GATED, wait=0):
            return True
    except TurnTimeoutError:
        return False


async def test_a_wait_that_times_out_is_409_on_each_route_that_appends(service):
    new = GATED | {"session_id": "new"}
    async with (
        served(service, turn_wait=0.05) as client,
        service.turn(**GATED),
        service.turn(**new),
    ):
        for method, path, body in APPENDING_REQUESTS:
            response = await client.request(method, path, json=body)
            assert (response.status_code, response.headers["retry-after"]) == (409, "1"), path
        async with live(client) as socket:
            with pytest.raises(ConnectionClosed, match="1013"):
                await socket.recv()
        assert (await client.get(f"{SESSIONS}/s1")).json()["events"] == []
        assert await service.get_session(**new) is None
        assert (await client.post(SESSIONS, json={"sessionId": "s2"})).status_code == 200


def test_no_route_of_adks_appends_without_a_turn():
    app = create_app(
        agents_dir=AGENTS, service=RedisSessionService("embedded://"), use_local_storage=False
    )
    appends = re.compile(r"\.(append_event|run_async|run_live|rewind_async)\(")
    theirs = [route for route in app.routes if hasattr(route, "endpoint")]
    appending = {r.path for r in theirs if appends.search(inspect.getsource(r.endpoint))}
    assert appending == {path for _, path in AppendingRoutes(replica=None).wrappers} | {"/run_live"}


async def test_the_turn_lasts_to_the_end_of_a_streamed_reply(service, tmp_path):
    async with served(service) as client:
        async with client.stream("POST", "/run_sse", json=gated_request(tmp_path / "go")) as reply:
            lines = reply.aiter_lines()
            assert "began" in await anext(lines)
            assert not await is_free(service)
            (tmp_path / "go").touch()
            assert "ended" in "".join([line async for line in lines])
        await eventually(lambda: is_free(service), 5)


async def test_a_live_connection_holds_the_turn_until_it_closes(service):
    async with served(service) as client:
        async with live(client) as socket:
            assert "live" in await socket.recv()
            assert not await is_free(service)
        await eventually(lambda: is_free(service), 5)


@pytest.mark.parametrize("path", ["/run", "/run_sse"])
async def test_under_abort_a_client_that_leaves_frees_the_turn(service, tmp_path, path):
    async with served(service, on_disconnect="abort") as client:
        request = asyncio.create_task(client.post(path, json=gated_request(tmp_path / "never")))
        await began(service)
        request.cancel()
        assert (await client.post("/run", json=gated_request())).status_code == 200
    assert (await transcript(service))[-3:] == [OPEN_GATE, "began", "ended"]


async def test_bad_requests_are_refused_and_write_nothing(service):
    async with served(service) as client:
        for body in b"{", b"[1]", b'{"userId": 1}':
            json_type = {"content-type": "application/json"}
            assert (await client.post("/run", content=body, headers=json_type)).status_code == 422
        assert (await client.post("/run", json=gated_request(sessionId="no"))).status_code == 404
        surrogate = json.dumps(gated_request(userId="\ud800"))
        assert (await client.post("/run", content=surrogate, headers=json_type)).status_code == 400
        too_long = await client.post("/run", json=gated_request(userId="u" * 2000))
        assert too_long.status_code == 413 and "user_id" in too_long.json()["detail"]
    assert await transcript(service) == []


async def test_an_unreachable_store_is_503_and_hides_the_password():
    service = RedisSessionService(f"redis://:hunter2@{HOST}:{free_port()}", call_timeout=0.2)
    reads = [("GET", path, None) for path in ("/ready", CHANGES, SESSIONS, f"{SESSIONS}/s1")]
    async with served(service) as client:
        for method, path, body in [*APPENDING_REQUESTS, ("POST", SESSIONS, None), *reads]:
            response = await client.request(method, path, json=body)
            assert (response.status_code, response.headers["retry-after"]) == (503, "2"), path
            assert "hunter2" not in response.text
        assert (await client.get("/health")).status_code == 200


async def test_readiness_follows_redis(server):
    async with served(RedisSessionService(server.url)) as client:
        assert (await client.get("/ready")).status_code == 200
        server.kill()
        assert (await client.get("/ready")).status_code == 503
        server.start()
        assert (await client.get("/ready")).status_code == 200


async def test_changes_stream_and_resume_on_another_replica(extremes, service):
    async with served(service) as a, served(extremes.service()) as b:
        async with event_stream(a) as stream:
            assert (await anext(stream))["event"] == "ready"
            await service.update_state(**ADA | {"user_id": "bob"}, delta={"user:hidden": 1})
            await service.update_state(**ADA, delta={"user:k": "a\n\nid: b", "user:secret:k": 1})
            (first,) = await take(stream, 1)
        change = json.loads(first["data"])
        assert (change["userId"], change["delta"]) == ("ada", {"user:k": "a\n\nid: b"})
        assert change["withheld"] == ["user:secret:k"]

        await service.update_state(**GATED, delta={"missed": 1})
        async with event_stream(b, headers={"Last-Event-ID": first["id"]}) as stream:
            _, missed = await take(stream, 2)
        assert json.loads(missed["data"])["delta"] == {"missed": 1}

        def only_the_workers_alerts_are_subscribed():
            names = [name for admin in extremes.admins for name in admin.pubsub_channels()]
            return names and all(name.endswith(b":0}:runs@0") for name in names)

        await eventually(only_the_workers_alerts_are_subscribed)


async def test_a_gap_is_an_event_and_a_bad_cursor_is_400(extremes):
    service = extremes.service(feed_length=2)
    async with served(service) as client:
        async with event_stream(client) as stream:
            cursor = (await anext(stream))["id"]
        for number in range(5):
            await service.update_state(**ADA, delta={"user:n": number})
        async with event_stream(client, headers={"Last-Event-ID": cursor}) as stream:
            assert (await anext(stream))["event"] == "gap"
            await service.update_state(**ADA, delta={"user:n": "after"})
            assert "after" in (await take(stream, 1))[0]["data"]
        assert (await client.get(CHANGES, headers={"Last-Event-ID": "x"})).status_code == 400


async def test_a_quiet_stream_gets_heartbeats_and_loses_nothing_to_them(service, monkeypatch):
    monkeypatch.setattr(user_routes, "_CURSOR_SECONDS", 0.01)
    async with served(service) as client, event_stream(client) as stream:
        assert [set(block) for block in await take(stream, 3)][1:] == [{"id"}, {"id"}]
        await service.update_state(**GATED, delta={"k": 1})
        async for block in stream:
            if "data" in block:
                break
    assert json.loads(block["data"])["delta"] == {"k": 1}


def test_wrong_arguments_are_named():
    service = RedisSessionService("embedded://")
    with pytest.raises(TypeError, match="RedisSessionService"):
        create_app(agents_dir=AGENTS, service="embedded://")
    with pytest.raises(TypeError, match="session_service_uri"):
        create_app(agents_dir=AGENTS, service=service, session_service_uri="memory://")
    for name in [
        "turn_wait",
        "turn_lease",
        "shutdown_grace",
        "run_timeout",
        "on_busy",
        "on_disconnect",
    ]:
        with pytest.raises(ValueError, match=name):
            create_app(agents_dir=AGENTS, service=service, **{name: -1})
