import json
import tracemalloc

import pytest
from google.adk.memory.memory_entry import MemoryEntry
from google.genai import types
from support import belongings, dumps
from support.belongings import ITEMS, PHOTO, TALKER, VERSIONS, VISIT, content
from support.cli import cli, cli_error, cli_json, tally
from support.helpers import SESSION, USER, event, write

from redis_sessions import RedisArtifactService, RedisMemoryService, RedisSessionService
from redis_sessions._artifacts.store import ArtifactStore

EXPORT = dumps.TESTS / "dumps/export2.jsonl"
KEYS = "REDIS_SESSIONS_ENCRYPTION_KEYS"
OTHER_KEY = "B" * 42 + "A="
NOTE = {**SESSION, "filename": "note"}


def results(report):
    return report["artifact_versions"], report["memory_items"]


async def save(service, *texts, ids=NOTE, **more):
    for text in texts:
        part = types.Part(text=text)
        await RedisArtifactService(service).save_artifact(**ids, artifact=part, **more)


async def notes(service):
    artifacts = RedisArtifactService(service)
    versions = await artifacts.list_versions(**NOTE)
    return [(await artifacts.load_artifact(**NOTE, version=each)).text for each in versions]


async def remember(service, **texts):
    entries = [MemoryEntry(id=id, content=content(text)) for id, text in texts.items()]
    await RedisMemoryService(service).add_memory(**USER, memories=entries)


async def recalled(service, query):
    found = await RedisMemoryService(service).search_memory(**USER, query=query)
    return [each.content.parts[0].text for each in found.memories]


async def test_an_export_restores_them_under_another_key(backend, simple):
    origin = f"{simple.url}&prefix=origin"
    await belongings.fill(RedisSessionService(origin, encryption_keys=[dumps.KEY]))
    text = (await cli(origin, "export", env={KEYS: dumps.KEY})).stdout

    async def load(*flags):
        options = {"input": text, "env": {KEYS: OTHER_KEY}}
        return results(await cli_json(backend, "import", "-", *flags, **options))

    assert await load("--dry-run") == (tally(copied=VERSIONS), tally(copied=ITEMS))
    assert backend.keys("rs:*") == {}
    assert await load() == (tally(copied=VERSIONS), tally(copied=ITEMS))
    assert await load() == (tally(unchanged=VERSIONS), tally(unchanged=ITEMS))
    await belongings.check(backend.service(encryption_keys=[OTHER_KEY]))


async def test_migrate_changes_the_key_and_the_partitions(partitioned, server):
    await belongings.fill(partitioned.service(encryption_keys=[dumps.KEY]))
    env = {KEYS: f"{OTHER_KEY},{dumps.KEY}"}
    done = await cli_json(server.url, "migrate", "--from", partitioned.url, env=env)
    assert results(done) == (tally(copied=VERSIONS), tally(copied=ITEMS))
    async with RedisSessionService(server.url, encryption_keys=[OTHER_KEY]) as service:
        await belongings.check(service)


@pytest.mark.parametrize("done", [2, 5, 8])
async def test_a_rerun_completes_what_a_killed_run_left(simple, done):
    start, *records, end = map(json.loads, EXPORT.read_text().splitlines())
    first = [
        each | {"items": each["items"][:done]} if "items" in each else each for each in records
    ]
    first = [each for n, each in enumerate(first) if n < done - 1 or "items" in each]
    await cli(simple, "import", "-", input="\n".join(map(json.dumps, [start, *first, end])))
    assert results(await cli_json(simple, "import", EXPORT)) == (
        tally(unchanged=done - 1, copied=VERSIONS - done + 1),
        tally(unchanged=done, copied=ITEMS - done),
    )
    await belongings.check(simple.service())


async def test_a_file_that_differs_is_named_and_gets_no_later_version(backend, service, simple):
    source = f"{simple.url}&prefix=origin"
    origin = RedisSessionService(source)
    await save(origin, "shared")
    await cli(backend, "migrate", "--from", source)
    await save(origin, "theirs", "theirs too")
    await save(service, "ours")
    result = await cli(backend, "migrate", "--from", source, "--json")
    assert json.loads(result.stdout)["artifact_versions"] == tally(unchanged=1, kept=2)
    (warning,) = result.stderr.splitlines()
    assert "version 1 of artifact 'note' of session 's1'" in warning
    assert await notes(service) == ["shared", "ours"]


async def test_a_save_that_races_with_the_import_is_kept(simple, monkeypatch):
    source, service, real = f"{simple.url}&prefix=origin", simple.service(), ArtifactStore.save
    await save(RedisSessionService(source), "theirs", "theirs too")

    async def save_second(*args, **options):
        monkeypatch.undo()
        await save(service, "ours")
        return await real(*args, **options)

    monkeypatch.setattr(ArtifactStore, "save", save_second)
    assert (await cli_json(simple, "migrate", "--from", source))["artifact_versions"] == tally(
        kept=2
    )
    assert await notes(service) == ["ours"]


async def test_an_export_does_not_mix_two_lives_of_a_file(simple, monkeypatch):
    service, real = simple.service(), ArtifactStore.load
    await save(service, "old 0", "old 1")

    async def load_replaced(store, file, version):
        if version == 1:
            await store.delete(file)
            await save(service, "new 0", "new 1")
        return await real(store, file, version)

    monkeypatch.setattr(ArtifactStore, "load", load_replaced)
    result = await cli(simple, "export", status=1)
    assert "new 1" not in result.stdout and "deleted while it was read" in result.stderr


async def test_what_is_past_a_limit_fails_and_the_rest_is_copied(simple):
    source = f"{simple.url}&prefix=origin"
    await save(RedisSessionService(source), "a", "b" * 5000, "c")
    await remember(RedisSessionService(source), long="tea " * 2000, short="tea")
    small = f"{simple.url}&max_artifact_bytes=4096&max_event_bytes=4096"
    text = (await cli(source, "export")).stdout
    assert "line 3: The artifact 'note'" in await cli_error(small, "import", "-", input=text)
    assert simple.keys("rs:*") == {}
    done = await cli_json(small, "migrate", "--from", source, status=1)
    assert results(done) == (tally(copied=1, failed=2), tally(copied=1, failed=1))
    await cli(simple, "migrate", "--from", source)
    assert await notes(simple.service()) == ["a", "b" * 5000, "c"]


async def test_the_stores_own_memory_stays(backend, service, simple):
    source = f"{simple.url}&prefix=origin"
    origin = RedisSessionService(source)
    await remember(origin, a="tea theirs", b="tea erased here", c="tea erased there")
    await RedisMemoryService(origin).delete_memory(**USER, memory_id="c")
    memory = RedisMemoryService(service)
    await remember(service, a="tea ours", b="tea")
    await memory.delete_memory(**USER, memory_id="b")
    await memory.add_events_to_memory(**SESSION, events=[event("tea from an event", id="c")])

    result = await cli(backend, "migrate", "--from", source)
    assert "Memory items: 0 copied, 0 unchanged, 3 kept" in result.stdout
    assert "entry 'a' in the memory of user 'ada'" in result.stderr
    assert await recalled(service, "tea") == ["tea ours", "tea from an event"]
    await memory.delete_memory(**USER, memory_id="c")
    assert await recalled(service, "tea") == ["tea ours"]


async def test_a_long_memory_keeps_its_order(simple):
    source = f"{simple.url}&prefix=origin"
    await remember(RedisSessionService(source), **{f"m{n}": "tea" for n in range(450)})
    assert (await cli_json(simple, "migrate", "--from", source))["memory_items"] == tally(
        copied=450
    )
    shown = await cli_json(simple, "show", "cafe", "ada", "--last", 450)
    assert [each["id"] for each in shown["memory"]["entries"]] == [f"m{n}" for n in range(450)]


@pytest.mark.one_backend
async def test_artifacts_share_the_lifetime_of_their_imported_session(real, simple):
    origin, target = simple.service(), f"{real.url}&ttl=100"
    session = await origin.create_session(**SESSION)
    await origin.set_ttl(**SESSION, ttl=None)
    await save(origin, "pinned")
    await save(origin, "loose", ids={**VISIT, "filename": "note"})
    for _ in "first", "replacing the session":
        await write(origin, session, {"k": 1})
        assert (await cli_json(target, "migrate", "--from", simple.url))["sessions"]["copied"] == 1
        lifetimes = sorted(admin.ttl(key) for key, admin in real.keys("*:artifacts").items())
        assert lifetimes == [-1, pytest.approx(100, abs=30)]


async def test_secrets_in_metadata_are_exported_only_on_request(simple):
    service, secret = simple.service(), {"secret:k": "hunter2", "plain": 1}
    await save(service, "a", custom_metadata=secret)
    entry = MemoryEntry(content=content("tea"), custom_metadata=secret)
    await RedisMemoryService(service).add_memory(**USER, memories=[entry])
    stripped = await cli(simple, "export")
    assert "hunter2" not in stripped.stdout and "(records: 2)" in stripped.stderr
    assert "hunter2" not in (await cli(simple, "show", "cafe", "ada", "--json")).stdout
    assert "hunter2" not in (await cli(simple, "show", "cafe", "ada", "s1", "--json")).stdout
    assert (await cli(simple, "export", "--secrets")).stdout.count("hunter2") == 2
    again = await cli_json(simple, "import", "-", input=stripped.stdout)
    assert results(again) == (tally(unchanged=1), tally(unchanged=1))


async def test_an_export_has_them_unless_asked_for_sessions_only(simple):
    async def kinds(*flags):
        lines = map(json.loads, (await cli(simple, "export", *flags)).stdout.splitlines())
        return [each.get("format", each["type"]) for each in lines]

    await simple.service().create_session(**SESSION)
    assert await kinds() == [2, "session", "end"]
    await remember(simple.service(), a="tea")
    assert await kinds() == [2, "session", "memory", "end"]
    assert await kinds("--sessions-only") == [2, "session", "end"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"filename": "user:me"', '"filename": "me"', "starts with user:"),
        ('"filename": "link"', '"filename": "user:link"', "starts with user:"),
        ('"version": 1', '"version": -1', "version"),
        ('{"text": "latte"}', "{}", "needs inline_data"),
        ('"kind": "anchor"', '"kind": "entry"', "has an entry if"),
        ('"session": "-', '"session": "', "items"),
        ('"text": "drinks juice"', '"text": null', "needs content"),
        ('"id": "puppies"', '"id": "kittens"', "the id of its item"),
        (', "tagged": true', "", "tagged"),
    ],
)
async def test_a_bad_record_stops_the_import_before_any_write(simple, old, new, cause):
    assert cause in await cli_error(
        simple, "import", "-", input=EXPORT.read_text().replace(old, new)
    )
    assert simple.keys() == {}


async def test_one_version_is_held_at_a_time(server):
    source, size, count = f"{server.url}?prefix=origin", 2**19, 40
    async with RedisArtifactService(source) as artifacts:
        for _ in range(count):
            await artifacts.save_artifact(**NOTE, artifact=types.Part(text="x" * size))
    tracemalloc.start()
    try:
        done = await cli_json(server.url, "migrate", "--from", source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert done["artifact_versions"] == tally(copied=count)
    assert peak < count * size / 2


async def test_show_lists_them(backend, service):
    await belongings.fill(service)
    await save(service, "x", ids={**VISIT, "filename": "\x1b[2J"})
    result = await cli(backend, "show", *VISIT.values())
    assert "Only this session's artifacts" in result.stderr
    assert "  bills/1.txt version 1, image/png, 2027-01-15 08:00:00Z\n" in result.stdout
    assert "\\x1b[2J" in result.stdout
    shown = await cli_json(backend, "show", *USER.values())
    assert [each["filename"] for each in shown["artifacts"]] == ["user:menu"]
    text = (await cli(backend, "show", *TALKER.values(), "--last", 1)).stdout
    assert text.endswith("Memory (the last 1 of 7)\n  loose user\n    我对花生过敏\n")


async def test_rm_counts_and_removes_them_without_the_keys(backend):
    service = backend.service(encryption_keys=[dumps.KEY])
    await belongings.fill(service)
    await save(service, "a")
    for ids, counts in [
        (SESSION, "(artifacts: 1)"),
        (USER, "(sessions: 0, keys: 0, artifacts: 4)"),
        (belongings.HOARDER, "(sessions: 0, keys: 0, artifacts: 1)"),
        (TALKER, "(sessions: 0, keys: 0, memories: 7)"),
    ]:
        result = await cli(backend, "rm", *ids.values(), "--yes")
        assert counts in result.stdout and result.stderr == ""
    assert backend.keys("*artifacts") == backend.keys("*:memory") == {}


async def test_doctor_counts_them_and_wants_room_for_the_largest_save(server):
    async def findings():
        found = await cli_json(server.url, "doctor")
        return {each["check"]: (each["status"], each["found"]) for each in found}

    async with RedisSessionService(server.url) as service:
        await belongings.fill(service)
        await RedisArtifactService(service).save_artifact(**NOTE, artifact=PHOTO)
    healthy = await findings()
    assert healthy["artifacts"] == ("ok", "sessions with files: 2, users: 2")
    assert healthy["memories"] == ("ok", "users with memories: 1")
    server.admin.config_set("maxmemory", "30mb")
    assert (await findings())["artifacts"][0] == "warn"
