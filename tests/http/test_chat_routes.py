"""`/run` and `/run_sse`: as ADK's, but runs, and with no failure that looks like success."""

import asyncio
import contextlib
import inspect
import sys
import uuid

import httpx
import pytest
from fastapi.responses import PlainTextResponse
from fastapi.testclient import TestClient
from google.adk.cli.api_server import RunAgentRequest
from google.adk.cli.fast_api import get_fast_api_app
from support.agents import run_request
from support.helpers import eventually
from support.serving import (
    AGENTS,
    GATED,
    OPEN_GATE,
    SESSIONS,
    began,
    blocks_in,
    gated_request,
    reaches,
    served,
    statuses,
    transcript,
)

from redis_sessions import RedisSessionService, StoreUnavailableError
from redis_sessions._http import size_limits
from redis_sessions.server import create_app

pytestmark = pytest.mark.one_backend
both_routes = pytest.mark.parametrize("path", ["/run", "/run_sse"])

S1 = f"{SESSIONS}/s1"
VARIED = "/apps/varied/users/ada/sessions"


@pytest.fixture
async def service(extremes):
    service = extremes.service()
    await service.create_session(**GATED)
    return service


def in_process(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


def embedded_app(**options):
    service = RedisSessionService(f"embedded://{uuid.uuid4().hex}", **options)
    return create_app(agents_dir=AGENTS, service=service, use_local_storage=False)


def without_ids(value):
    if isinstance(value, dict):
        varying = {"id", "invocationId", "timestamp"}
        return {key: key in varying or without_ids(each) for key, each in value.items()}
    return [without_ids(each) for each in value] if isinstance(value, list) else value


def failure_in(response):
    if response.request.url.path == "/run":
        return response.json()["detail"]
    return blocks_in(response)[-1]["data"]["error"]


async def test_the_replies_are_those_of_adks_own_server():
    options = {"agents_dir": str(AGENTS), "use_local_storage": False, "web": False}
    if "max_llm_calls" in inspect.signature(get_fast_api_app).parameters:
        options["max_llm_calls"] = 7
    config = {"streaming": True, "customMetadata": {"a": 1}, "stateDelta": {"k": 1, "temp:t": 2}}
    if "service_tier" in RunAgentRequest.model_fields:
        config["serviceTier"] = "flex"
    cases = [
        *[(text, {}) for text in ("config", "fail", "artifact", "credential", "chunks 3 1")],
        ("config", config),
        ("artifact", {"functionCallEventId": "e1"}),
        *[("hello", {name: "no"}) for name in ("appName", "sessionId")],
        *[("hello", {name: None}) for name in ("appName", "userId")],
    ]

    async def replies(app):
        async with in_process(app) as client:
            await client.post(VARIED, json={"sessionId": "s1"})
            for text, fields in cases:
                for path in "/run", "/run_sse":
                    body = run_request(text, appName="varied") | fields
                    reply = await client.post(path, json=body)
                    kind = reply.headers["content-type"]
                    content = reply.json() if "json" in kind else blocks_in(reply) or reply.text
                    yield path, text, reply.status_code, kind, without_ids(content)

    service = RedisSessionService(f"embedded://{uuid.uuid4().hex}")
    ours = [each async for each in replies(create_app(service=service, **options))]
    theirs = [each async for each in replies(get_fast_api_app(**options))]
    for mine, stock in zip(ours, theirs, strict=True):
        assert mine == stock
    assert {each[2] for each in ours} == {200, 400, 404, 422, 500}


def test_it_works_under_a_test_client_that_runs_no_lifespan():
    client = TestClient(embedded_app(), base_url="http://localhost")
    client.post(SESSIONS, json={"sessionId": "s1"})
    for path in "/run", "/run_sse", "/run":
        assert "ended" in client.post(path, json=gated_request()).text
    assert [run["status"] for run in client.get(f"{S1}/runs").json()] == ["succeeded"] * 3


@both_routes
async def test_a_retry_joins_the_run_and_cannot_abort_it(service, tmp_path, path):
    request = {"json": gated_request(tmp_path / "go"), "headers": {"Idempotency-Key": "k"}}
    async with served(service, on_disconnect="abort") as client:
        first = asyncio.create_task(client.post(path, **request))
        await began(service)
        async with client.stream("POST", "/run_sse", **request) as retry:
            assert "began" in await anext(retry.aiter_lines())
        assert await statuses(client) == ["running"]
        (tmp_path / "go").touch()
        first, again = await first, await client.post(path, **request)
    assert first.text == again.text and first.headers["x-run-id"] == again.headers["x-run-id"]
    assert (await transcript(service))[1:] == ["began", "ended"]


@both_routes
async def test_a_cancelled_run_does_not_look_like_success(service, tmp_path, path):
    async with served(service) as client:
        request = asyncio.create_task(client.post(path, json=gated_request(tmp_path / "never")))
        await began(service)
        (run,) = (await client.get(f"{S1}/runs")).json()
        await client.post(f"{S1}/runs/{run['id']}/cancel")
        response = await request
    assert "cancelled" in failure_in(response) and response.headers["x-run-id"] == run["id"]
    assert response.status_code == (409 if path == "/run" else 200)


@both_routes
async def test_a_run_outlives_its_client(service, tmp_path, path):
    async with served(service) as client:
        request = asyncio.create_task(client.post(path, json=gated_request(tmp_path / "go")))
        await began(service)
        request.cancel()
        second = asyncio.create_task(client.post(path, json=gated_request()))
        await reaches(client, "running", "queued")
        (tmp_path / "go").touch()
        await second
        assert await statuses(client) == ["succeeded", "succeeded"]


async def test_under_abort_a_client_that_leaves_while_it_waits_stores_nothing(extremes, service):
    def waiters():
        return extremes.keys("*:turn:*:queue")

    async with served(service, on_disconnect="abort") as client:
        async with service.turn(**GATED):
            patch = asyncio.create_task(client.patch(S1, json={"stateDelta": {"k": 1}}))
            await eventually(waiters)
            patch.cancel()
            await eventually(lambda: not waiters(), 5)
            for number, path in enumerate(["/run", "/run_sse"]):
                request = asyncio.create_task(client.post(path, json=gated_request()))
                await reaches(client, *["cancelled"] * number, "queued")
                request.cancel()
                await reaches(client, *["cancelled"] * (number + 1))
        await client.post("/run", json=gated_request())
    assert len((await service.get_session(**GATED)).events) == 3


async def test_a_wait_that_timed_out_frees_its_key_and_no_wait_is_needed_when_free(service):
    request = {"json": gated_request(), "headers": {"Idempotency-Key": "k"}}
    async with served(service, turn_wait=0) as client:
        async with service.turn(**GATED):
            assert (await client.post("/run", **request)).status_code == 409
        assert (await client.post("/run", **request)).status_code == 200
    assert await transcript(service) == [OPEN_GATE, "began", "ended"]


async def test_the_turn_is_free_before_the_last_byte(service):
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False)
    checked = []

    async def checking(scope, receive, send):
        async def send_on(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                async with service.turn(**GATED, wait=0):
                    checked.append(scope["path"])
            await send(message)

        await app(scope, receive, send_on)

    async with in_process(checking) as client:
        await client.post("/run", json=gated_request())
        await client.post("/run_sse", json=gated_request())
        await client.patch(S1, json={"stateDelta": {"k": 1}})
    assert checked == ["/run", "/run_sse", S1]


@both_routes
async def test_an_outage_in_mid_turn_does_not_say_that_nothing_was_written(server, tmp_path, path):
    service = RedisSessionService(server.url, call_timeout=0.3)
    await service.create_session(**GATED)
    async with served(service, shutdown_grace=1) as client:
        async with asyncio.TaskGroup() as group:
            request = group.create_task(client.post(path, json=gated_request(tmp_path / "go")))
            await began(service)
            server.kill()
            (tmp_path / "go").touch()
        failure = failure_in(request.result())
        assert "Redis" in failure and "othing was written" not in failure

        ui = {"accept": "text/event-stream", "referer": f"{client.base_url}/dev-ui/?app=gated"}
        shown = await client.post("/run_sse", json=gated_request(), headers=ui)
        assert (shown.status_code, shown.headers["retry-after"]) == (503, "2")
        assert "Redis" in failure_in(shown)
        plain = await client.post("/run_sse", json=gated_request(), headers=ui | {"referer": ""})
        assert "Redis" in plain.json()["detail"]


async def test_an_event_past_its_limit_is_413_on_every_route():
    large = "x" * 1001
    event = {"author": "user", "content": {"parts": [{"text": large}]}}
    async with in_process(embedded_app(max_event_bytes=1000)) as client:
        await client.post(VARIED, json={"sessionId": "s1"})
        for method, path, body in [
            ("POST", "/run", run_request(large, appName="varied")),
            ("POST", "/run_sse", run_request(large, appName="varied")),
            ("POST", f"{VARIED}/s1/runs", {"newMessage": event["content"]}),
            ("PATCH", f"{VARIED}/s1", {"stateDelta": {"k": large}}),
            ("POST", VARIED, {"state": {"k": large}}),
            ("POST", VARIED, {"events": [{"author": "user"}, event]}),
        ]:
            assert (await client.request(method, path, json=body)).status_code == 413, path
        assert len((await client.get(VARIED)).json()) == 1
        assert await statuses(client, f"{VARIED}/s1") == []

        for size in range(1000, 0, -5):  # down to the largest message that is accepted
            reply = await client.post("/run_sse", json=run_request("x" * size, appName="varied"))
            if reply.status_code != 413:
                break
        assert "ended" in reply.text
        halfway = await client.post("/run", json=run_request("large 1001", appName="varied"))
        assert halfway.status_code == 413


async def test_a_body_past_the_limit_is_413_before_it_is_read_whole(monkeypatch):
    monkeypatch.setattr(size_limits, "_LEAST_BODY_LIMIT", 0)
    app, read = embedded_app(max_event_bytes=1000, max_artifact_bytes=1000), []

    @app.post("/own")
    async def own(body: dict):
        return len(body["text"])

    async def chunks():
        for number in range(100):
            read.append(number)
            yield b" " * 1000

    async with in_process(app) as client:
        for path in "/run", "/run_sse", SESSIONS, f"{S1}/runs":
            for headers, most in ({}, 5), ({"content-length": "100000"}, 0):
                read.clear()
                response = await client.post(path, content=chunks(), headers=headers)
                assert (response.status_code, len(read)) == (413, most), path
                assert "4000 bytes" in response.json()["detail"]
        assert (await client.post("/own", json={"text": "x" * 5000})).json() == 5000


async def test_a_session_made_halfway_does_not_say_that_nothing_was_written(server):
    service = RedisSessionService(server.url, call_timeout=0.3)
    create_session = service.create_session

    async def create_and_lose_redis(**arguments):
        session = await create_session(**arguments)
        server.kill()
        with pytest.raises(StoreUnavailableError):  # so the append finds no open connection
            await service.ping()
        return session

    service.create_session = create_and_lose_redis
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False)
    async with in_process(app) as client:
        response = await client.post(SESSIONS, json={"events": [{"author": "user"}]})
    assert response.status_code == 503 and "may have landed" in response.text


async def test_a_turn_outlasts_an_outage_between_two_of_its_writes(server, tmp_path):
    service = RedisSessionService(server.url, call_timeout=0.5)
    await service.create_session(**GATED)
    request = gated_request(tmp_path / "go")
    async with served(service) as client, client.stream("POST", "/run_sse", json=request) as reply:
        lines = reply.aiter_lines()
        assert "began" in await anext(lines)
        server.admin.client_pause(1500)
        await asyncio.to_thread(server.admin.dbsize)
        (tmp_path / "go").touch()
        (last,) = [line async for line in lines if line]
    assert "ended" in last


@both_routes
async def test_under_abort_a_disconnect_is_an_ordinary_cancel(service, path):
    request = {"json": gated_request(), "headers": {"Idempotency-Key": "k"}}
    async with served(service, on_disconnect="abort") as client:
        async with service.turn(**GATED):
            leaving = asyncio.create_task(client.post(path, **request))
            await reaches(client, "queued")
            leaving.cancel()
            await reaches(client, "cancelled")
        assert await transcript(service) == []
        assert "ended" in (await client.post(path, **request)).text  # as it had stored nothing


async def test_an_agents_error_is_reported_in_its_own_words():
    words = "Disk full, nothing was written to report.v2.csv"
    async with in_process(embedded_app()) as client:
        await client.post(VARIED, json={"sessionId": "s1"})
        reply = await client.post("/run_sse", json=run_request(f"fail {words}", appName="varied"))
        (run,) = (await client.get(f"{VARIED}/s1/runs")).json()
    assert failure_in(reply) == run["error"] == f"OSError: {words}"


async def test_an_agents_error_reaches_the_apps_own_handler():
    app = embedded_app()
    app.add_exception_handler(OSError, lambda _, error: PlainTextResponse(str(error), 507))
    async with in_process(app) as client:
        await client.post(VARIED, json={"sessionId": "s1"})
        reply = await client.post("/run", json=run_request("fail full", appName="varied"))
    assert (reply.status_code, reply.text) == (507, "full")


@both_routes
async def test_a_retry_on_another_replica_learns_of_the_same_failure(extremes, path):
    first, second = (extremes.service(max_event_bytes=1000) for _ in range(2))
    await first.create_session(**GATED | {"app_name": "varied"})
    body = run_request("large 1001", appName="varied")
    async with served(first) as a, served(second) as b:
        replies = [await r.post(path, json=body, headers={"Idempotency-Key": "k"}) for r in (a, b)]
    assert {each.status_code for each in replies} == {413 if path == "/run" else 200}
    assert failure_in(replies[0]) == failure_in(replies[1])
    assert "max_event_bytes" in failure_in(replies[1])


async def test_a_retry_of_a_failed_run_is_told_no_more_than_the_first_request():
    request = {"json": run_request("fail", appName="varied"), "headers": {"Idempotency-Key": "k"}}
    async with in_process(embedded_app()) as client:
        await client.post(VARIED, json={"sessionId": "s1"})
        replies = [await client.post("/run", **request) for _ in range(2)]
    assert [(each.status_code, each.text) for each in replies] == [
        (500, "Internal Server Error")
    ] * 2


async def test_a_long_error_is_streamed_whole():
    async with in_process(embedded_app()) as client:
        await client.post(VARIED, json={"sessionId": "s1"})
        body = run_request("fail " + "x" * 3000, appName="varied")
        assert failure_in(await client.post("/run_sse", json=body)) == "OSError: " + "x" * 3000


@pytest.mark.parametrize("stage", ["queued", "finished"])
async def test_a_request_does_not_wait_out_an_outage_unless_its_agent_is_at_work(
    server, wire, stage
):
    service = RedisSessionService(server.url, call_timeout=0.3)
    await service.create_session(**GATED)
    async with (
        served(service, turn_wait=600, shutdown_grace=0) as client,
        contextlib.AsyncExitStack() as holding,
    ):
        if stage == "finished":
            wire.before("end_run", server.kill)
        else:
            await holding.enter_async_context(service.turn(**GATED))
            wire.after("claim_run", server.kill)
        reply = await asyncio.wait_for(client.post("/run", json=gated_request()), 20)
    assert reply.status_code == 503 and "othing was written" not in reply.text


async def test_run_sse_marks_the_text_that_another_replica_streams_anew(service, tmp_path):
    (tmp_path / "held_clerk").mkdir()
    (tmp_path / "held_clerk/agent.py").write_text(
        "from support.shopkeeper import Shop\nshop = Shop()\n"
        "gate, root_agent = shop.hold('answer'), shop.agent()\n"
    )
    await service.create_session(**GATED | {"app_name": "held_clerk"})
    asked = {
        "json": run_request("please", appName="held_clerk", streaming=True),
        "headers": {"Idempotency-Key": "k"},
    }
    async with (
        served(service, True, agents_dir=tmp_path, shutdown_grace=0) as stopping,
        stopping.stream("POST", "/run_sse", **asked) as reply,
    ):
        await anext(reply.aiter_lines())
    sys.modules["held_clerk.agent"].gate.set()
    async with served(service, agents_dir=tmp_path) as client:
        events = [each["data"] for each in blocks_in(await client.post("/run_sse", **asked))]
    told = [e.get("interrupted") or e["content"]["parts"][0]["text"] for e in events]
    assert told == ["all ", True, "all ", "done", "all done"] and events[1]["partial"]
