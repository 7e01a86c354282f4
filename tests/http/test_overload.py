"""A replica that is full, blocked or sent too much refuses or says so, and loses nothing."""

import asyncio
import json
import resource
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agents import http_server, run_request
from support.helpers import eventually
from support.servers import HOST
from support.serving import (
    AGENTS,
    GATED,
    SESSIONS,
    began,
    gated_request,
    live,
    message,
    reaches,
    served,
    statuses,
)
from websockets.exceptions import ConnectionClosed

from redis_sessions import LimitExceededError, _adk
from redis_sessions._common import limits
from redis_sessions._http import item_count
from redis_sessions._runs import scanning, watchdog
from redis_sessions.server import create_app

SLEEPER = {**GATED, "app_name": "sleeper"}


@pytest.fixture
async def service(simple):
    service = simple.service()
    for name in "s1", "s2", "s3":
        await service.create_session(**GATED | {"session_id": name})
    await service.create_session(**SLEEPER)
    return service


async def test_a_full_replica_refuses_new_runs_and_answers_a_retry(service, tmp_path):
    gate, key = tmp_path / "gate", {"Idempotency-Key": "k"}
    async with served(service, max_runs=2) as client:
        first = await client.post(f"{SESSIONS}/s1/runs", json=message(gate), headers=key)
        await client.post(f"{SESSIONS}/s1/runs", json=message())
        refused = [
            await client.post(f"{SESSIONS}/s2/runs", json=message()),
            await client.post(f"{SESSIONS}/s2/runs", json=message(), headers=key),
            await client.post("/run", json=gated_request(sessionId="s2")),
            await client.post("/run_sse", json=gated_request(sessionId="s2")),
        ]
        assert {(r.status_code, r.headers["Retry-After"]) for r in refused} == {(429, "1")}
        assert await statuses(client, f"{SESSIONS}/s2") == []
        retry = await client.post(f"{SESSIONS}/s1/runs", json=message(gate), headers=key)
        assert retry.json()["id"] == first.json()["id"]
        gate.touch()
        await reaches(client, "succeeded", "succeeded")
        assert (await client.post("/run", json=gated_request(sessionId="s2"))).status_code == 200


async def test_a_burst_gets_no_more_runs_than_the_limit(service, tmp_path):
    async with served(service, max_runs=3, shutdown_grace=0) as client:
        body = message(tmp_path / "gate")
        burst = (client.post(f"{SESSIONS}/s1/runs", json=body) for _ in range(20))
        found = sorted(reply.status_code for reply in await asyncio.gather(*burst))
    assert found == [202] * 3 + [429] * 17


async def test_a_full_replica_adopts_no_orphan(monkeypatch, wire, simple, service, tmp_path):
    monkeypatch.setattr(scanning, "CHECK_SECONDS", 0.01)
    gate, orphan = tmp_path / "gate", f"{SESSIONS}/s2"
    async with served(simple.service(), max_runs=1) as full:
        await full.post(f"{SESSIONS}/s1/runs", json=message(gate))
        async with served(service, is_stopped_in_full=True, shutdown_grace=0) as stopping:
            await stopping.post(f"{orphan}/runs", json=message(gate))
            await began(service, session_id="s2")
        wire.reset()
        for _ in range(10):  # a replica with room would adopt it on each of these
            assert await statuses(full, orphan) == ["running"]
        assert "adopt_run" not in wire.trips
        gate.touch()
        await reaches(full, "interrupted", session=orphan)


@pytest.mark.parametrize("option", ["max_runs", "tool_threads"])
@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_count_must_be_a_whole_number(simple, option, count):
    with pytest.raises(ValueError, match=option):
        create_app(agents_dir=AGENTS, service=simple.service(), **{option: count})


def sleeping_until(gate):
    return run_request(str(gate), appName="sleeper")


@pytest.mark.skipif(not _adk.has_tool_threads(), reason="this ADK has no thread pool for tools")
async def test_with_tool_threads_a_blocking_tool_stops_nothing_else(service, tmp_path):
    gate = tmp_path / "gate"
    async with served(service, tool_threads=2) as client:
        running = asyncio.create_task(client.post("/run", json=sleeping_until(gate)))
        await eventually(gate.with_suffix(".began").exists)
        assert (await client.get("/health")).status_code == 200
        gate.touch()
        assert '"is_on_main_thread":false' in (await running).text


async def test_a_blocked_loop_is_logged_with_its_run(monkeypatch, caplog, service, tmp_path):
    gate = tmp_path / "gate"

    def open_the_gate(record):
        if "wait_for" in record.getMessage():
            gate.touch()
        return True

    monkeypatch.setattr(watchdog, "_LOOK_SECONDS", 0.02)
    monkeypatch.setattr(watchdog.logger, "filters", [open_the_gate])
    async with served(service) as client:
        reply = await client.post("/run", json=sleeping_until(gate))
    (logged,) = [text for text in caplog.messages if "wait_for" in text]
    assert f"The run {reply.headers['X-Run-Id']} on session 's1'" in logged
    assert "--tool-threads" in logged


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the memory of a process from /proc")
async def test_millions_of_items_are_refused_within_little_memory(server):
    address = "--host", HOST, "--port", "{port}"
    async with http_server(
        "redis-sessions", "serve", AGENTS, "--url", server.url, *address
    ) as client:
        await client.post(f"{SESSIONS}/s1")
        assert (await client.post("/run", json=gated_request())).status_code == 200
        pages = int(Path(f"/proc/{client.process.pid}/statm").read_text().split()[0])
        cap = pages * resource.getpagesize() + 200 * 2**20
        resource.prlimit(client.process.pid, resource.RLIMIT_AS, (cap, cap))
        as_json = {"content-type": "application/json"}
        for item, cause in (b"[],", "lists and dicts"), (b"1,", "items"):
            many = b"[" + item * (40 * 2**20 // len(item)) + b"0]"
            for method, path, body in (
                ("POST", "/run", gated_request(stateDelta={"k": "MANY"})),
                ("POST", f"{SESSIONS}/s1/runs", message(stateDelta={"k": "MANY"})),
                ("PATCH", f"{SESSIONS}/s1", {"stateDelta": {"k": "MANY"}}),
                ("POST", SESSIONS, {"state": {"k": "MANY"}}),
            ):
                content = json.dumps(body).encode().replace(b'"MANY"', many)
                reply = await client.request(method, path, content=content, headers=as_json)
                assert (reply.status_code, cause in reply.text) == (413, True), (path, reply.text)
        async with live(client) as socket:
            await socket.send('{"content": [' + "[]," * 4_000_000 + "0]}")
            with pytest.raises(ConnectionClosed, match="1009"):
                while True:
                    await socket.recv()
        text_is_no_items = gated_request(stateDelta={"k": '[],"\\' * 1_100_000})
        assert (await client.post("/run", json=text_is_no_items)).status_code == 200


TEXT = st.text('[]{},"\\ aé', max_size=8)
VALUES = st.recursive(TEXT | st.none(), lambda each: st.lists(each) | st.dictionaries(TEXT, each))


def containers_in(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(containers_in, items)) if isinstance(value, dict | list) else 0


@given(VALUES, st.integers(1, 7))
def test_lists_and_dicts_are_counted_however_the_body_is_cut(value, step):
    def feed(most):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "_BYTES_PER_CONTAINER", limits._LEAST_ROOM // most)
            count, body = item_count.ItemCount(1), json.dumps([[value]]).encode()
            for start in range(0, len(body), step):
                count.add(body[start : start + step])

    feed(containers_in(value) + 2)
    with pytest.raises(LimitExceededError):
        feed(containers_in(value) + 1)
