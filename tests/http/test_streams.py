"""What every stream of Server-Sent Events has in common."""

import asyncio
import json

import pytest
from playwright.async_api import expect
from support.agents import run_request
from support.browser import browser_page
from support.helpers import eventually
from support.proxy import Proxy
from support.serving import (
    AGENTS,
    CHANGES,
    GATED,
    SESSIONS,
    gated_request,
    message,
    reaches,
    served,
)

from redis_sessions import RedisSessionService
from redis_sessions._http import sse
from redis_sessions.server import create_app

S1 = f"{SESSIONS}/s1"


@pytest.fixture
async def service(server):
    service = RedisSessionService(server.url)
    for app in "gated", "varied":
        await service.create_session(**GATED | {"app_name": app})
    return service


async def test_a_stream_that_counts_as_open_has_sent_its_headers():
    """A shutdown or a disconnect can end a reply at any moment, also while its headers are sent."""
    sent = []

    async def send(message):
        await asyncio.sleep(0)  # as ADK's middleware does
        sent.append(message["type"])

    stream = sse.Stream(send)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await stream.open()
    assert (stream.is_open, sent) == (True, ["http.response.start"])


async def test_no_keep_alive_overtakes_the_headers(monkeypatch):
    monkeypatch.setattr(sse, "_KEEP_ALIVE_SECONDS", 0)
    sent = []

    async def send(message):
        for _ in range(10 * ("status" in message)):
            await asyncio.sleep(0)
        sent.append(message["type"])

    await sse.EventStream(lambda stream: stream.open())({"type": "http", "headers": []}, None, send)
    assert sent[0] == "http.response.start"


async def test_every_quiet_stream_is_kept_alive(service, tmp_path, monkeypatch):
    monkeypatch.setattr(sse, "_KEEP_ALIVE_SECONDS", 0.01)

    async def keeps_alive(reply):
        async with asyncio.timeout(10):
            return await anext(line async for line in reply.aiter_lines() if line.startswith(":"))

    request = gated_request(tmp_path / "never")
    async with served(service) as client, client.stream("POST", "/run_sse", json=request) as own:
        assert await keeps_alive(own) == ": keep-alive"
        for path in f"{S1}/runs/{own.headers['x-run-id']}/events", f"{S1}/live", CHANGES:
            async with client.stream("GET", path) as reply:
                assert await keeps_alive(reply) == ": keep-alive", path


async def test_a_reader_that_stalls_past_the_kept_frames_cancels_nothing(server, service, tmp_path):
    app = create_app(
        agents_dir=AGENTS, service=service, use_local_storage=False, on_disconnect="abort"
    )
    gate, may_read, sent = tmp_path / "go", asyncio.Event(), []
    body = run_request(f"chunks 600 1 {gate}", appName="varied")
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message.get("body", b""))
        await may_read.wait()

    async def is_at_gate():
        session = await service.get_session(**GATED | {"app_name": "varied"})
        return len(session.events) == 3

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/run_sse", "query_string": b""}
    reading = asyncio.create_task(app(scope | {"headers": headers}, messages.get, send))
    await eventually(is_at_gate)
    server.admin.xtrim(*server.admin.keys("*:frames"), 16, approximate=False)
    may_read.set()
    await asyncio.wait_for(reading, 20)
    assert b"no longer kept" in sent[-2]

    gate.touch()
    async with served(service) as client:
        await reaches(client, "succeeded", session="/apps/varied/users/ada/sessions/s1")


LISTEN = """path => {
    const source = new EventSource(path);
    for (const kind of ["error", "message", "change", "ready"]) {
        source.addEventListener(kind, event => document.body.append(` ${kind}:${event.data}`));
    }
}"""


@pytest.mark.slow
async def test_an_event_source_reconnects_by_itself_after_an_outage(server, service, tmp_path):
    with Proxy(server.port) as proxy:
        behind_proxy = RedisSessionService(proxy.url, call_timeout=0.5)
        async with served(behind_proxy) as client, browser_page(400, 400) as first:
            run = (await client.post(f"{S1}/runs", json=message(tmp_path / "never"))).json()
            pages = [first, await first.context.new_page(), await first.context.new_page()]
            proxy.stall()
            paths = f"{S1}/live", f"{S1}/runs/{run['id']}/events", CHANGES
            for page, path in zip(pages, paths, strict=True):
                await page.goto(f"{client.base_url}/health")
                await page.evaluate(LISTEN, path)
            for page in pages:
                await expect(page.locator("body")).to_contain_text("error:")
            proxy.resume()
            live, events, changes = (page.locator("body") for page in pages)
            await expect(live).to_contain_text("began")
            await expect(events).to_contain_text("began")
            await expect(changes).to_contain_text("ready:")
            await service.update_state(**GATED, delta={"back": 1})
            await expect(changes).to_contain_text('"back":1')


async def test_a_refused_event_source_keeps_its_place():
    unreachable = RedisSessionService(f"unix://{AGENTS}/no-such-socket", call_timeout=0.2)
    headers = {"Accept": "text/event-stream", "Last-Event-ID": "abc"}
    async with served(unreachable) as client:
        reply = await client.get(f"{S1}/runs/r1/events", headers=headers)
    fields = dict(line.split(": ", 1) for line in reply.text.strip().splitlines())
    assert (reply.status_code, fields["event"], fields["id"]) == (200, "error", "abc")
    assert json.loads(fields["data"])["status"] == 503
