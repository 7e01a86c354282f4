import asyncio
import json
import math
import subprocess
import tracemalloc

import pytest
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from support import shop
from support.agents import BIN
from support.cli import cli, cli_error, cli_json, tally
from support.helpers import APP, REPOSITORY, SESSION, USER, event, image, take, texts, write

from redis_sessions import RedisSessionService


async def export(store, *flags):
    return (await cli(store, "export", *flags)).stdout


async def load(store, text, *flags, **options):
    return await cli_json(store, "import", "-", *flags, input=text, **options)


@pytest.fixture
async def saved():
    """A session of ADK's own, from its in-memory service."""
    service = InMemorySessionService()
    await shop.fill(service)
    return await service.get_session(**SESSION)


async def test_an_export_restores_everything(backend, service, simple):
    origin = simple.service()
    await shop.fill(origin)
    odd = {"nan": math.nan, "inf": -math.inf, "big": 2**80, "nul": "\0", "secret:k": "v"}
    await write(origin, await origin.get_session(**SESSION), odd)
    await origin.set_ttl(**shop.ODD, ttl=None)
    await origin.set_ttl(**shop.EMPTY, ttl=500)
    text = await export(simple, "--secrets")

    assert (await load(backend, text, "--dry-run"))["sessions"] == tally(copied=3)
    assert backend.keys() == {}
    done = await load(f"{backend.url}&ttl=100", text)
    assert (done["sessions"], done["shared_keys"]) == (tally(copied=3), tally(copied=5))
    for ids in shop.SESSIONS:
        ours, theirs = [shop.fields(await each.get_session(**ids)) for each in (service, origin)]
        assert ours[:3] == theirs[:3]
        assert [e.model_dump_json() for e in ours[3]] == [e.model_dump_json() for e in theirs[3]]
    assert await service.get_user_state(**shop.LEFT) == {"owes": 3}
    lifetimes = sorted(admin.ttl(key) for key, admin in backend.keys("*:head").items())
    assert lifetimes == [-1, pytest.approx(100, abs=30), pytest.approx(500, abs=30)]
    assert backend.keys("*:staging:*") == {}

    again = await load(backend, text)
    assert (again["sessions"], again["shared_keys"]) == (tally(unchanged=3), tally(unchanged=5))


async def test_an_imported_session_is_like_any_other(backend, service, simple):
    origin = simple.service()
    session = await origin.create_session(**SESSION, state={f"k{n}": n for n in range(1200)})
    events = [event(str(n), timestamp=float(n % 700)) for n in range(1200)]
    await origin.append_events(session, [*events, image(2**21)])

    async with service.subscribe(**USER) as changes:
        await load(backend, await export(simple))
        assert (await take(changes, 1))[0].kind == "session_created"
    imported = await service.get_session(**SESSION)
    assert shop.fields(imported) == shop.fields(session)
    late = await service.get_session(**SESSION, config=GetSessionConfig(after_timestamp=699))
    assert texts(late.events) == ["699", None]
    await service.append_event(imported, events[5])
    await service.append_event(imported, event("next"))
    assert (await service.page_events(**SESSION, limit=3)).items == imported.events[:-4:-1]
    assert len((await backend.service().get_session(**SESSION)).events) == 1202


async def test_secrets_are_exported_only_on_request(simple):
    origin, target = simple.service(), f"{simple.url}&prefix=target"
    session = await origin.create_session(**SESSION)
    await write(origin, session, {"secret:a": "hunter2", "user:secret:b": "hunter2", "c": 1})
    result = await cli(simple, "export")
    assert "hunter2" not in result.stdout and "--secrets" in result.stderr
    whole = await cli(simple, "export", "--secrets")
    assert whole.stderr == ""

    await load(target, whole.stdout)
    assert (await load(target, await export(simple)))["sessions"] == tally(kept=1)
    await write(origin, session, {"c": 2})
    assert (await load(target, await export(simple)))["sessions"] == tally(copied=1)
    assert (await RedisSessionService(target).get_session(**SESSION)).state == session.state


@pytest.mark.parametrize("whole_first", [True, False])
async def test_an_export_without_secrets_costs_no_nested_credential(simple, whole_first):
    origin, target = simple.service(), f"{simple.url}&prefix=target"
    profile = {"name": "Ada", "login": {"auth_type": "apiKey", "api_key": "hunter2"}}
    await origin.update_state(**USER, delta={"user:profile": profile})
    exports = [await export(simple, "--secrets"), await export(simple)]
    for text in exports if whole_first else reversed(exports):
        await load(target, text)
    assert await RedisSessionService(target).get_user_state(**USER) == {"profile": profile}

    session = await origin.create_session(**SESSION, state={"profile": profile})
    await load(target, await export(simple, "--secrets"))
    await write(origin, session, {"later": 1})
    await load(target, await export(simple))
    assert (await RedisSessionService(target).get_session(**SESSION)).state == session.state


async def test_the_newest_copy_wins_in_any_order(backend, service, simple):
    origin, exports = simple.service(), []
    session = await origin.create_session(**SESSION)
    for value in "aba":
        await write(origin, session, {"k": value, "user:k": value})
        exports.append(await export(simple))
    await load(backend, exports[0])
    await load(backend, exports[2])
    late = await load(backend, exports[1])
    assert (late["sessions"], late["shared_keys"]) == (tally(kept=1), tally(kept=1))
    assert shop.fields(await service.get_session(**SESSION)) == shop.fields(session)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("form", ["camel", "snake", "one line", "export"])
async def test_files_as_people_save_them(simple, saved, tmp_path, form, encoding):
    text = saved.model_dump_json(
        indent=None if form == "one line" else 2, by_alias=form == "camel", exclude_none=True
    )
    if form == "export":
        await load(f"{simple.url}&prefix=origin", text)
        text = await export(f"{simple.url}&prefix=origin")
    path = tmp_path / "my session.json"
    path.write_bytes(f"\n{text}\n".replace("\n", "\r\n \r\n").encode(encoding))
    await cli(simple, "import", path)
    assert shop.fields(await simple.service().get_session(**SESSION)) == shop.fields(saved)


@pytest.mark.slow
async def test_what_adk_run_saves(simple, tmp_path):
    folder = tmp_path / "cafe"
    await asyncio.to_thread(subprocess.run, ["cp", "-r", REPOSITORY / "examples/cafe", folder])
    command = [BIN / "adk", "run", "--save_session", "--session_id=kept", folder]
    chat = b"I am allergic to nuts\nexit\n"
    subprocess.run(command, input=chat, check=True, capture_output=True, timeout=120)

    await cli(simple, "import", folder / "kept.session.json")
    migrated = f"{simple.url}&prefix=migrated"
    await cli(migrated, "migrate", "--from", folder / ".adk/session.db")
    for store in simple, migrated:
        (listed,) = await cli_json(store, "ls", "cafe")
        found = await cli_json(store, "why", "user:dietary_preferences", "cafe", listed["user_id"])
        assert (found["value"], found["author"]) == (["nuts"], "concierge")
        assert found["session_id"] == listed["id"]


GOOD = json.dumps({"id": "good", "appName": "cafe", "userId": "ada", "state": {"user:k": 1}})
START = '{"type": "export", "format": 1}'


def with_fields(**fields):
    return json.dumps(json.loads(GOOD) | fields)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "line 1: The file is empty"),
        (f"{GOOD}\n\n{GOOD[:-9]}", "line 3: Not valid JSON"),
        (f"{GOOD[:-14]}\n{GOOD}", "line 1: Not valid JSON"),
        ('\n{\n "id": "x",\n oops\n}', "line 4: Not valid JSON"),
        ('{"id": "x",\n "appName": "cafe"}', "line 1: Not valid JSON (Expecting property name"),
        ('{\n "type": "end"\n}\n{\n oops\n}', "line 5: Not valid JSON"),
        ('{\n "type": "end"\n}\n\n{\n}', "line 5: id: Field required"),
        (f"{GOOD}\n[1]", "line 2: A JSON object is expected"),
        (f"{GOOD}\n{{}}", "line 2: id: Field required"),
        (with_fields(events=[{"author": ["hunter2"]}]), "line 1: events.0.author"),
        (with_fields(events=[{"author": "a", "timestamp": math.nan}]), "line 1: A timestamp"),
        (with_fields(id=" "), "line 1: A session id must not be blank"),
        (with_fields(userId="u" * 2000), "line 1: user_id is longer"),
        (with_fields(state={"k": "x" * 2000}), "line 1: A state value of"),
        (f"{START}\n{GOOD}\n", "line 2: The export is cut short"),
        (START.replace("1", "3"), "line 1: This release reads exports of format 1 or 2"),
        (f"{GOOD}\n{'9' * 5000}", "line 2: Exceeds the limit"),
        ("[" * 100_000, "line 1: The JSON is nested too deeply"),
        (f'{GOOD}\n{{"id": "café"}}'.encode("cp1252"), "line 2: The text is not valid UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
async def test_a_bad_file_is_named_and_nothing_is_imported(simple, tmp_path, content, complaint):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    good.write_text(GOOD)
    bad.write_bytes(content if isinstance(content, bytes) else content.encode())
    line = await cli_error(f"{simple.url}&max_event_bytes=1000", "import", good, bad)
    assert f"bad.json, {complaint}" in line and "hunter2" not in line
    assert simple.keys() == {}


async def test_an_unknown_event_field_gets_a_warning(simple):
    text = with_fields(events=[{"author": "user", "invocationId": "i", "contnet": {}}] * 2)
    (warning,) = (await cli(simple, "import", "-", input=text)).stderr.splitlines()
    assert "'contnet'" in warning


async def test_export_names_a_damaged_session_and_goes_on(simple):
    await shop.fill(simple.service())
    key, admin = simple.key("*:ada:s1:events")
    admin.delete(key)
    result = await cli(simple, "export", "--app", "cafe", status=1)
    assert "'s1'" in result.stderr and '"s:2"' in result.stdout and "bakery" not in result.stdout
    assert "No app 'typo'" in await cli_error(simple, "export", "--app", "typo")


@pytest.mark.one_backend
async def test_memory_stays_flat_as_the_store_grows(extremes, tmp_path, monkeypatch):
    service, path, peaks = extremes.service(cache_bytes=0), tmp_path / "export.jsonl", []
    for count in 10, 50:
        for _ in range(count):
            session = await service.create_session(**APP, user_id="ada")
            await service.append_event(session, image(200_000))
        tracemalloc.start()
        with path.open("w") as file, monkeypatch.context() as patch:
            patch.setattr("click.echo", lambda line, file=file: print(line, file=file))
            await cli(extremes, "export")
        await cli(f"{extremes.url}&prefix=copy{count}", "import", path)
        await cli(f"{extremes.url}&prefix=moved{count}", "migrate", "--from", extremes.url)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert path.stat().st_size > 15_000_000
    assert peaks[1] < peaks[0] + 2_000_000
