"""Artifacts and memory behind the server: `share_all`, the two URIs, and what `serve` says."""

import base64
import json

import pytest
from google.adk.cli import service_registry
from google.adk.memory import InMemoryMemoryService
from support.agents import run_request
from support.cli import cli, cli_error
from support.helpers import REPOSITORY, SESSION, eventually
from support.serving import AGENTS, served

import redis_sessions
from redis_sessions import (
    RedisMemoryService,
    RedisSessionsError,
    RedisSessionService,
)
from redis_sessions._adk_server import api_server_of, can_rewind
from redis_sessions._http import size_limits
from redis_sessions.server import create_app

ADA = {"app_name": "cafe", "user_id": "ada"}
USER = "/apps/cafe/users/ada"
S1 = f"{USER}/sessions/s1"
FILES = f"{S1}/artifacts"
KEY = base64.b64encode(b"k" * 32).decode()


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    """A new one, without the schemes that other tests have registered."""
    monkeypatch.setattr(service_registry, "_service_registry_instance", None)
    return service_registry.get_service_registry()


def cafe(service, **options):
    return served(service, agents_dir=REPOSITORY / "examples/cafe", **options)


def save(client, name="note", **part):
    body = json.dumps({"filename": name, "artifact": part or {"text": "hello"}})
    return client.post(FILES, content=body, headers={"Content-Type": "application/json"})


def remember(client, session_id="s1"):
    return client.patch(f"{USER}/memory", json={"sessionId": session_id})


async def say(client, *message):
    return (await client.post("/run", json=run_request(*message))).raise_for_status().json()


async def recalled(store, query, **options):
    async with RedisMemoryService(store, **options) as memory:
        found = await memory.search_memory(**ADA, query=query)
    return [each.content.parts[0].text for each in found.memories]


async def test_two_replicas_share_files_and_memories_until_the_user_is_erased(extremes):
    service = extremes.service()
    async with cafe(service) as a, cafe(extremes.service()) as b:
        said = {"id": "e", "author": "user", "content": {"parts": [{"text": "I have two puppies"}]}}
        await a.post(f"{USER}/sessions", json={"sessionId": "s1", "events": [said]})
        for client, text in (a, "one"), (b, "two"):
            (await save(client, "a/b.txt", text=text)).raise_for_status()
            (await remember(client)).raise_for_status()
        await save(a, "user:photo", inlineData={"data": "AAE=", "mimeType": "image/png"})

        assert (await b.get(FILES)).json() == ["a/b.txt", "user:photo"]
        assert (await a.get(f"{FILES}/a/b.txt")).json() == {"text": "two"}
        assert (await b.get(f"{FILES}/a/b.txt/versions")).json() == [0, 1]
        assert (await b.get(f"{FILES}/a/b.txt/versions/0")).json() == {"text": "one"}
        assert len((await b.get(f"{FILES}/a/b.txt/versions/metadata")).json()) == 2
        details = await b.get(f"{FILES}/user:photo/versions/latest/metadata")
        assert details.json()["mimeType"] == "image/png"
        await b.delete(f"{FILES}/a/b.txt")
        assert (await a.get(f"{FILES}/a/b.txt")).status_code == 404
        assert await recalled(service, "puppy") == ["I have two puppies"]

        await save(a)
        (await b.delete(USER)).raise_for_status()
        assert (await a.get(FILES)).json() == []
        assert await recalled(service, "puppy") == []


@pytest.mark.skipif(not can_rewind(), reason="this ADK has no rewind route")
async def test_a_rewind_on_another_replica_restores_a_file(simple):
    async with (
        cafe(simple.service()) as a,
        cafe(simple.service()) as b,
    ):
        await a.post(f"{USER}/sessions", json={"sessionId": "s1"})
        for text in ["An espresso, please", "The receipt, please"] * 2:
            events = await say(a, text)
        assert (await b.get(f"{FILES}/receipt.txt")).json() == {"text": "2 x espresso"}
        body = {"rewindBeforeInvocationId": events[0]["invocationId"]}
        (await b.post(f"{S1}/rewind", json=body)).raise_for_status()
        assert (await a.get(f"{FILES}/receipt.txt")).json() == {"text": "1 x espresso"}


@pytest.mark.parametrize("has_own_url", [False, True])
async def test_the_largest_artifact_fits_in_a_body(simple, monkeypatch, has_own_url):
    monkeypatch.setattr(size_limits, "_LEAST_BODY_LIMIT", 0)
    largest = 2**16
    if has_own_url:
        redis_sessions.register(max_artifact_bytes=largest)
        service, options = simple.service(max_event_bytes=999), {"artifact_service_uri": simple.url}
    else:
        service, options = simple.service(max_event_bytes=999, max_artifact_bytes=largest), {}
    async with served(service, **options) as client:
        legal, large = (base64.b64encode(bytes(n)).decode() for n in (largest, largest + 1))
        assert (await save(client, inlineData={"data": legal})).status_code == 200
        assert (await save(client, text="é" * (largest // 2))).status_code == 200
        refused = await save(client, inlineData={"data": large})
        assert refused.status_code == 413 and "max_artifact_bytes" in refused.text
        assert (await client.get(f"{FILES}/note/versions")).json() == [0, 1]


async def test_bad_input_is_refused(extremes, caplog):
    # ADK logs the name with the lone surrogate, which pytest-xdist could not pass on.
    caplog.set_level("CRITICAL", logger="google_adk")

    def reference(user):
        return {"fileUri": f"artifact://apps/cafe/users/{user}/sessions/s1/artifacts/o/versions/0"}

    async with served(extremes.service()) as client:
        await save(client)
        await save(client, "o", fileData=reference("ada"))
        for status, request in [
            (400, save(client, thought=True)),
            (400, save(client, "\ud800")),
            (413, save(client, "x" * 1025)),
            (400, save(client, fileData=reference("bob"))),
            (400, client.get(f"{FILES}/o")),  # it refers to itself
            (400, client.get(f"{USER}/sessions/%20/artifacts")),
            (413, client.delete(f"{FILES}/{'x' * 1025}")),
            (422, client.get(f"{FILES}/note/versions/first")),
            (404, client.get(f"{FILES}/note/versions/{10**400}")),
            (404, client.get(f"{FILES}/note/versions/{10**30}/metadata")),
            (404, client.get(f"{FILES}/note/versions/-9")),
            (404, remember(client, "missing")),
            (413, remember(client, "x" * 1025)),
        ]:
            response = await request
            assert response.status_code == status, (response.url, response.text)
        (await save(client, "odd", text="\ud800")).raise_for_status()
        (await client.get(f"{FILES}/odd")).raise_for_status()


async def test_redis_being_down_is_503(simple, server):
    service, url = simple.service(), f"{server.url}?call_timeout=0.05"
    await service.create_session(**SESSION)
    async with cafe(service) as client:
        await say(client, "Hello")
    assert (await service.get_session(**SESSION)).events  # or memory would not need Redis
    server.kill()
    async with served(service, artifact_service_uri=url, memory_service_uri=url) as client:
        for request in (
            save(client),
            client.get(FILES),
            client.get(f"{FILES}/note"),
            client.delete(f"{FILES}/note"),
            remember(client),
            client.delete(USER),
        ):
            response = await request
            answer = response.status_code, response.headers.get("retry-after")
            assert answer == (503, "2"), response.request


@pytest.mark.parametrize("is_registered", [False, True])
async def test_a_url_wins_and_is_encrypted_and_erased(simple, server, is_registered):
    if is_registered:
        redis_sessions.register()
    service = simple.service(encryption_keys=[KEY])
    uris = {"artifact_service_uri": server.url, "memory_service_uri": server.url}
    async with cafe(service, **uris) as client:
        await client.post(f"{USER}/sessions", json={"sessionId": "s1"})
        await say(client, "An espresso, please")
        await save(client)
        assert await recalled(service, "espresso") == []
        assert await recalled(server.url, "espresso", encryption_keys=[KEY])
        async with redis_sessions.RedisArtifactService(server.url) as keyless:
            with pytest.raises(RedisSessionsError, match="encrypted"):
                await keyless.load_artifact(**SESSION, filename="note")
        (await client.delete(USER)).raise_for_status()
        assert (await client.get(FILES)).json() == []
        assert await recalled(server.url, "espresso", encryption_keys=[KEY]) == []


async def test_shutdown_closes_the_connections_of_a_url(simple, server):
    app = create_app(agents_dir=AGENTS, service=simple.service(), artifact_service_uri=server.url)
    async with app.router.lifespan_context(app):
        await api_server_of(app).artifact_service.list_artifact_keys(**SESSION)
        assert len(server.admin.client_list()) > 1
    await eventually(lambda: len(server.admin.client_list()) == 1)


def test_another_service_on_one_of_our_schemes_is_kept(registry):
    theirs = InMemoryMemoryService()
    registry.register_memory_service("embedded", lambda uri, agents_dir: theirs)
    service = RedisSessionService("embedded://")
    app = create_app(agents_dir=AGENTS, service=service, memory_service_uri="embedded://")
    assert api_server_of(app).memory_service is theirs


@pytest.mark.parametrize(
    ("flags", "artifacts", "memory", "local"),
    [
        ("--no-share-all", "on disk", "in this process", "artifacts, memory"),
        ("", "in Redis at {at}", "in Redis at {at}", None),
        (
            "--memory-service-uri=memory://",
            "in Redis at {at}",
            "in this process",
            "memory",
        ),
        (
            "--artifact-service-uri={url}?db=2",
            "in Redis at {at} (database 2)",
            "in Redis at {at}",
            None,
        ),
    ],
)
async def test_serve_says_where_things_are(
    server, tmp_path, monkeypatch, flags, artifacts, memory, local
):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    at = f"127.0.0.1:{server.port}"
    url = f"redis://:hunter2@{at}"
    server.admin.config_set("requirepass", "hunter2")
    shown = await cli(url, "serve", tmp_path, *flags.format(url=url).split())
    line, *warnings = shown.stderr.splitlines()
    where = f"Keeping sessions in Redis at {at}, artifacts {artifacts}, memory {memory}."
    assert line.startswith(where.format(at=at) + " If Redis crashes")
    warned = [each.partition(".")[0] for each in warnings if "append-only" not in each]
    assert warned == ([f"Warning: Local to this replica: {local}"] if local else [])
    assert "hunter2" not in shown.output


async def test_serve_warns_of_the_embedded_store_and_refuses_a_bad_url(tmp_path, monkeypatch):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    shown = await cli("embedded://", "serve", tmp_path)
    assert "Local to this replica: sessions, artifacts, memory." in shown.stderr
    for url, cause in ("embedded://?tll=1", "'ttl'"), ("rediz://:hunter2@x", "Unsupported"):
        error = await cli_error("embedded://", "serve", tmp_path, f"--memory-service-uri={url}")
        assert cause in error and "hunter2" not in error
