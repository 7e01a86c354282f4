"""The commands that look inside a store, and `rm`."""

import asyncio
import json
import signal
import subprocess

import pytest
from google.adk.auth import AuthCredential
from google.genai import types
from support import shop
from support.agents import BIN
from support.cli import cli, cli_error, cli_json
from support.helpers import APP, SESSION, USER, event, write
from support.servers import HOST, free_port

from redis_sessions._redis.acl import acl_rule

IDS = ("cafe", "ada", "s1")


async def test_ls_lists_apps_and_sessions(backend, service):
    assert "No apps" in (await cli(backend, "ls")).stderr
    await shop.fill(service)
    assert await cli_json(backend, "ls") == [
        {"app_name": "bakery", "sessions": 1},
        {"app_name": "cafe", "sessions": 2},
    ]
    assert [each["id"] for each in await cli_json(backend, "ls", "cafe")] == ["s:2", "s1"]
    assert [each["id"] for each in await cli_json(backend, "ls", "cafe", "ada")] == ["s1"]
    limited = await cli(backend, "ls", "cafe", "--limit", 1)
    assert "b:o b/é" in limited.stdout and "s1" not in limited.stdout
    assert "--limit" in limited.stderr


async def test_show_gives_the_transcript_and_state_by_scope(backend, service):
    await shop.fill(service)
    shown = await cli_json(backend, "show", *IDS)
    assert shown["state"] == {
        "session": {"none": None, "order": ["latte"], "table": 4},
        "user": {"user:avoid": ["nuts"], "user:name": "Ada"},
        "app": {"app:orders": 2},
    }
    assert len(shown["events"]) == 3
    text = (await cli(backend, "show", *IDS)).stdout
    for expected in (
        "Un café ☕",
        'calls order {"item": "latte"}',
        "image/png, 6 bytes",
        "table = 4",
    ):
        assert expected in text
    assert "café" not in (await cli(backend, "show", *IDS, "--last", 1)).stdout
    assert (await cli_json(backend, "show", "cafe", "gone:away"))["state"] == {
        "user": {"user:owes": 3},
        "app": {"app:orders": 2},
    }


async def test_why_names_what_last_set_a_key(backend, service):
    await shop.fill(service)
    await service.update_state(**USER, delta={"user:plan": "pro"})
    found = await cli_json(backend, "why", "user:avoid", "cafe", "ada")
    assert found.items() >= {"event_id": "e3", "author": "concierge", "session_id": "s1"}.items()
    assert "concierge in event e3" in (await cli(backend, "why", "order", *IDS)).stdout
    assert "create_session" in (await cli(backend, "why", "table", *IDS)).stdout
    assert "update_state" in (await cli(backend, "why", "user:plan", *IDS)).stdout
    assert (await cli_json(backend, "why", "app:orders", "cafe"))["value"] == 2
    assert "not set" in await cli_error(backend, "why", "nothing", *IDS)
    assert "needs a user_id" in await cli_error(backend, "why", "user:avoid", "cafe")


async def test_rm_asks_first(backend, service):
    await shop.fill(service)
    for answer in "n\n", "":
        await cli(backend, "rm", *IDS, input=answer, status=1)
    assert await service.get_session(**SESSION)
    await cli(backend, "rm", *IDS, input="y\n")
    assert await service.get_session(**SESSION) is None
    assert await service.get_user_state(**USER)
    assert "not found" in await cli_error(backend, "rm", *IDS, "--yes")

    removed = await cli(backend, "rm", "cafe", shop.ODD["user_id"], input="y\n")
    assert "sessions: 1, keys: 1" in removed.stderr
    assert "no sessions and no state" in (await cli(backend, "rm", "cafe", "typo", "-y")).stderr
    assert (await service.list_sessions(**APP)).sessions == []


async def test_secrets_are_masked_everywhere(simple):
    service = simple.service()
    credential = AuthCredential(auth_type="apiKey", api_key="hunter2")
    state = {"secret:a": "hunter2", "user:secret:b": ["hunter2"], "saved": credential}
    session = await service.create_session(**SESSION)
    await write(service, session, state | {"auth_type": "http", "plain": "visible"})
    reply = {"exchangedAuthCredential": {"oauth2": {"accessToken": "hunter2"}}}
    part = types.Part.from_function_response(name="adk_request_credential", response=reply)
    await service.append_event(session, event(content=types.Content(parts=[part])))

    for command in ("show", *IDS), *(("why", key, *IDS) for key in state):
        for flags in (), ("--json",):
            output = (await cli(simple, *command, *flags)).output
            assert "hunter2" not in output and "********" in output
    assert 'sets plain = "visible"' in (await cli(simple, "show", *IDS)).stdout


async def test_stored_text_stays_text(simple):
    nasty = "[bold]x[/bold] [/] :smile: \x1b[2J\x1b]0;t\x07\x9b1m\r\u202e"
    service = simple.service()
    session = await service.create_session(app_name=nasty, user_id=nasty, session_id=nasty + ".")
    await service.append_event(session, event(nasty, {nasty: nasty}, author=nasty, id=nasty))
    ids = nasty, nasty, session.id
    for command in ("ls",), ("ls", nasty), ("show", *ids), ("why", nasty, *ids):
        for flags in (), ("--json",):
            output = (await cli(simple, *command, *flags, color=True)).output
            assert "[bold]x[/bold] [/] :smile:" in output
            assert output.replace("\n", "").isprintable()
    assert (await cli(simple, "rm", *ids, "-y", color=True)).output.strip().isprintable()


@pytest.mark.parametrize(
    ("url", "args", "status", "cause"),
    [
        (None, ["ls"], 2, "REDIS_URL"),
        ("embedded://", ["show"], 2, "Missing argument"),
        ("embedded://", ["ls", "--limit=0"], 2, "--limit"),
        ("embedded://", ["show", "a", "b", "c"], 1, "not found"),
        ("embedded://", ["watch", "a", "--after=junk"], 1, "cursor"),
        ("http://:hunter2@host", ["ls"], 1, "must start with"),
        ("redis://:hunter2@{closed}", ["doctor"], 1, "cannot be reached"),
        (None, ["--url", "redis://:hunter2@host", "ls"], 2, "No such option"),
        ("embedded://", ["ls", "a", "b", "redis://:hunter2@host"], 2, "unexpected extra"),
    ],
)
async def test_an_error_is_one_line(url, args, status, cause):
    url = url and url.format(closed=f"{HOST}:{free_port()}")
    line = await cli_error(url, *args, status=status)
    assert cause in line and "hunter2" not in line


@pytest.fixture
def interruptible_children():
    """A shell's background job ignores SIGINT, and so would whatever it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.one_backend("partitioned")
@pytest.mark.slow
async def test_watch_prints_changes_until_interrupted(extremes, interruptible_children):
    service = extremes.service()
    watchers = [
        await asyncio.create_subprocess_exec(
            *(BIN / "redis-sessions", "watch", "cafe", "--url", extremes.url, *flags),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for flags in ([], ["--json"])
    ]
    try:
        async with asyncio.timeout(90):
            for each in watchers:
                assert b"Watching" in await each.stderr.readline()
            await service.update_state(**USER, delta={"user:a": "\x1b[2J", "user:secret:b": "x"})
            text, record = [await each.stdout.readline() for each in watchers]
            assert rb'cafe/ada user:a = "\u001b[2J", user:secret:b set (value withheld)' in text
            assert json.loads(record)["delta"] == {"user:a": "\x1b[2J"}
            for each in watchers:
                each.send_signal(signal.SIGINT)
                assert b"Traceback" not in (await each.communicate())[1]
    finally:
        for each in watchers:
            if each.returncode is None:
                each.kill()


async def statuses(url, status=0):
    findings = await cli_json(url, "doctor", status=status)
    assert all(bool(each["remedy"]) == (each["status"] != "ok") for each in findings)
    return {each["check"]: (each["status"], each["found"]) for each in findings}


@pytest.mark.every_backend
async def test_doctor_passes_a_sound_server_and_names_each_weakness(start_server):
    server = start_server("appendonly yes")
    sound = await statuses(server.url)
    assert sound.keys() >= {"version", "topology", "eviction", "persistence", "rights", "latency"}
    assert {status for check, (status, _) in sound.items() if check != "latency"} == {"ok"}

    server.admin.config_set("appendonly", "no")
    server.admin.config_set("maxmemory-policy", "volatile-lru")
    weak = await statuses(f"{server.url}?wait_replicas=1", status=1)
    assert [weak[each][0] for each in ("eviction", "persistence", "topology")] == [
        *("fail", "warn", "fail")
    ]
    assert "Remedy: Set maxmemory-policy" in (await cli(server.url, "doctor", status=1)).stdout


@pytest.mark.every_backend
async def test_doctor_finds_missing_rights(start_server):
    server = start_server()
    url = f"redis://app:pw@{HOST}:{server.port}"
    for change, status, found in [
        ("", 0, "every command"),
        ("-xadd -wait", 1, "denied: wait, xadd"),
        ("resetchannels", 1, "denied: publish, subscribe"),
        ("resetkeys", 1, "hset"),
        ("-evalsha", 1, "scripts are refused"),
        ("-info", 1, "denied: info"),
    ]:
        rule = f"reset on >pw {acl_rule('rs')} {change}"
        server.admin.execute_command("ACL", "SETUSER", "app", *rule.split())
        assert found in (await statuses(url, status))["rights"][1]


async def test_doctor_on_a_cluster(partitioned):
    await partitioned.service().create_session(**SESSION)
    assert (await statuses(partitioned.url))["topology"][1].startswith("cluster")
    assert "partitions=4" in (await statuses(f"{partitioned.url}&partitions=2", 1))["format"][1]
