"""`redis-sessions runs`."""

import asyncio
import json
import re
import subprocess

import pytest
from google.adk.agents import BaseAgent
from google.adk.events import Event, EventActions
from google.genai import types
from support import dumps
from support.agents import BIN
from support.cli import cli, cli_error, cli_json
from support.helpers import SESSION
from support.shopkeeper import IDS, Shop, end_of, start

from redis_sessions import RedisSessionService

S1 = ("runs", "cafe", "ada", "s1")


@pytest.fixture
def shop():
    return Shop()


async def test_it_lists_and_cancels(extremes, shop):
    service, message = extremes.service(), types.UserContent("please refund")
    for user, session in ("ada", "s1"), ("ada", "idle"), *((f"u{n}", "s1") for n in range(6)):
        await service.create_session(app_name="cafe", user_id=user, session_id=session)
    async with shop.replica(service) as runs:
        await end_of(runs, done := await start(runs))
        shop.hold("refund")
        running = await start(runs, "refund")
        await shop.reaching("refund")
        dropped = []
        for _ in range(35):  # more than a page of ended runs, after the one under way
            dropped.append(await runs.cancel(**IDS, run_id=(await start(runs)).id))
        queued = await start(runs)
        others = [
            await runs.start(user_id=f"u{n}", session_id="s1", new_message=message)
            for n in range(6)
        ]

        async def listed(*words):
            return [row["id"] for row in await cli_json(extremes, *words)]

        assert await listed(*S1) == [run.id for run in (queued, *dropped[::-1], running, done)]
        assert await listed("runs", "cafe", "ada") == [queued.id, running.id]
        unfinished = {run.id for run in (running, queued, *others)}
        assert set(await listed("runs", "cafe")) == unfinished
        assert await listed("runs", "cafe", "ada", "idle") == await listed("runs", "other") == []
        few = await cli(extremes, *S1, "--limit", 1)
        assert few.stdout.splitlines()[1].split()[:5] == ["ada", "s1", queued.id, "queued", "1"]
        assert len(few.stdout.splitlines()) == 2 and "raise --limit" in few.stderr

        assert (await cli_json(extremes, *S1, running.id))["status"] == "running"
        assert (await cli_json(extremes, *S1, running.id, "--cancel"))["status"] == "cancelled"
        assert (await end_of(runs, queued)).status == "succeeded"
        assert "already ended" in (await cli(extremes, *S1, done.id, "--cancel")).stderr
        assert await listed("runs", "cafe", "ada") == []


async def test_it_lists_failures_and_the_inbox_across_users(extremes, shop):
    service = extremes.service()
    async with shop.replica(service) as runs:
        for user, tools in ("ada", "spill"), ("bob", "write_off"), ("bob", "spill"), ("c", ""):
            ids = {"user_id": user, "session_id": tools or "s1"}
            await service.create_session(app_name="cafe", **ids)
            run = await runs.start(**ids, new_message=types.UserContent(f"please {tools}"))
            assert [frame async for frame in runs.follow(**ids, run_id=run.id)]

    async def users(*words):
        return [row["user_id"] for row in await cli_json(extremes, "runs", "cafe", *words)]

    assert await users("--status", "failed", "--since", "1h") == ["bob", "ada"]
    assert await users("--since", "2020-01-01") == ["c", "bob", "bob", "ada"]
    assert await users("bob", "--status", "failed,succeeded") == ["bob", "bob"]
    assert await users("--waiting") == await users("bob", "write_off", "--waiting") == ["bob"]
    assert await users("ada", "--waiting") == await users("--since", "0s") == []
    inbox = (await cli(extremes, "runs", "cafe", "--waiting")).stdout
    assert re.search(r"adk_request_confirmation adk-\S+ write_off\({}\)", inbox)
    assert "no app 'caffe'" in (await cli(extremes, "runs", "caffe", "--waiting")).stderr
    assert "2 failed and 0 were interrupted" in (await cli(extremes, "runs", "cafe")).stderr
    assert "no time" in await cli_error(extremes, "runs", "cafe", "--since", "1", status=2)
    assert "must be one of" in await cli_error(extremes, "runs", "cafe", "--status", "x", status=2)


async def test_it_counts_failures_without_the_encryption_key(extremes, shop):
    service = extremes.service(encryption_keys=[dumps.KEY])
    await service.create_session(**SESSION)
    async with shop.replica(service) as runs:
        await end_of(runs, await start(runs, "spill"))
        shop.hold("refund")
        running = await start(runs, "refund")
        await shop.reaching("refund")
        for owner in ["cafe"], ["cafe", "ada"]:
            result = await cli(extremes, "runs", *owner)
            assert running.id in result.stdout
            assert "1 failed and 0 were interrupted" in result.stderr
        assert "failed" not in (await cli(extremes, "runs", "cafe", "bob")).stderr


@pytest.mark.parametrize("store", dumps.STORES)
async def test_it_lists_the_unfinished_runs_of_format_1_before_any_is_adopted(server, store):
    url, keys = dumps.load(server, "format1/store.jsonl", store)

    async def listed(*words):
        rows = await cli_json(url, "runs", "cafe", *words)
        assert rows == sorted(rows, key=lambda row: row["created_at"], reverse=True)
        return sorted((row["session_id"], row["status"]) for row in rows)

    left = [("answer", "running"), ("tool", "queued"), ("tool", "running")]
    assert await listed() == await listed("runner") == await listed("--since", "2020-01-01") == left
    assert await listed("--status", "queued") == [("tool", "queued")]
    assert await listed("runner", "tool", "--status", "running") == [("tool", "running")]
    assert await listed("run") == await listed("--waiting") == await listed("--since", "0s") == []

    # This gives one of the two sessions its entries in the index.
    (queued,) = await cli_json(url, "runs", "cafe", "--status", "queued")
    environment = {"REDIS_SESSIONS_ENCRYPTION_KEYS": ",".join(keys)}
    await cli(url, "runs", "cafe", "runner", "tool", queued["id"], "--cancel", env=environment)
    assert await listed() == [("answer", "running"), ("tool", "running")]
    assert await listed("--since", "2020-01-01") == sorted([*await listed(), ("tool", "cancelled")])


async def test_it_scans_no_keyspace_and_adopts_no_orphan(server, shop):
    service = RedisSessionService(server.url)
    await service.create_session(**SESSION)
    shop.hold("refund")
    async with shop.replica(service) as runs:
        run = await start(runs, "refund")
        await shop.reaching("refund")
    server.admin.config_resetstat()
    for words in ("runs", "cafe"), S1:
        (row,) = await cli_json(server, *words)
        assert (row["id"], row["status"], row["attempt"]) == (run.id, "running", 1)
    sent = {name.removeprefix("cmdstat_") for name in server.admin.info("commandstats")}
    assert "zrange" in sent and not sent & {"scan", "keys", "hset"}


@pytest.mark.slow
async def test_it_follows_a_session_from_another_process(server, shop):
    service = RedisSessionService(server.url)
    await service.create_session(**SESSION)
    command = (BIN / "redis-sessions", *S1, "--follow", "--url", server.url)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, **pipes)
    try:
        async with asyncio.timeout(60), shop.replica(service) as runs:
            assert b"Following" in await process.stderr.readline()
            gate = shop.hold("refund")
            first = await start(runs, "refund")
            assert first.id in (await process.stdout.readuntil(b"calls refund")).decode()
            gate.set()
            second = await start(runs)
            rest = await process.stdout.readuntil(f"{second.id} succeeded".encode())
            said = [line.strip() for line in rest.decode().splitlines() if "all" in line]
            assert said == ["all done", "all done"]
    finally:
        process.kill()
        await process.wait()


class Unruly(BaseAgent):
    async def _run_async_impl(self, ctx):
        yield Event(
            author=self.name,
            invocation_id=ctx.invocation_id,
            content=types.ModelContent("\x1b[2J[red]hi"),
            actions=EventActions(state_delta={"secret:pin": "hunter2"}),
        )
        raise ValueError("\x1b[31mbroken")


async def test_secrets_are_masked_and_text_stays_text(simple, shop):
    service = simple.service()
    await service.create_session(**SESSION)
    async with shop.replica(service, Unruly(name="unruly")) as runs:
        await end_of(runs, run := await start(runs))
    text = (await cli(simple, *S1, run.id, "-f", color=True)).stdout
    assert r"\x1b[2J[red]hi" in text and 'secret:pin = "********"' in text
    assert "failed" in text and r"\x1b[31mbroken" in text
    table = (await cli(simple, *S1, color=True)).stdout
    assert r"\x1b[31mbroken" in table
    lines = (await cli(simple, *S1, run.id, "-f", "--json")).stdout
    assert [bad for bad in ("hunter2", "\x1b") if bad in text + table + lines] == []

    first, *rest = map(json.loads, lines.splitlines())
    assert first["event"]["content"]["parts"] == [{"text": "\x1b[2J[red]hi"}]
    assert (rest[-1]["kind"], rest[-1]["run"]["status"]) == ("end", "failed")
    resumed = await cli(simple, *S1, run.id, "-f", "--json", "--after", first["cursor"])
    assert list(map(json.loads, resumed.stdout.splitlines())) == rest


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("ada s1 --cancel", 2, "needs APP USER SESSION RUN"),
        ("ada s1 r --cancel --follow", 2, "no --follow"),
        ("ada --follow", 2, "needs APP USER SESSION"),
        ("ada s1 --after x", 2, "needs --follow"),
        ("ada s1 --follow --after x", 1, "cursor is not valid"),
        ("ada s1 r", 1, "no run 'r'"),
        ("ada s1 r --follow", 1, "no run 'r'"),
        ("ada s1 r --cancel", 1, "no run 'r'"),
        ("ada gone", 1, "not found"),
    ],
)
async def test_a_mistake_is_one_line(simple, words, status, cause):
    await simple.service().create_session(**SESSION)
    assert cause in await cli_error(simple, "runs", "cafe", *words.split(), status=status)
