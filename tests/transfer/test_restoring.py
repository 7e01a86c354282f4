"""Whatever append accepts can be exported and imported, migrated, and printed."""

import asyncio
import decimal
import json
import math
import sys
import uuid

import pytest
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support.cli import cli, cli_error, cli_json, tally
from support.helpers import SESSION, USER, event, image, take, write

from redis_sessions import RedisSessionService
from redis_sessions._backend import Backend
from redis_sessions._cli import watching
from redis_sessions._codec.values import pack
from redis_sessions._common.limits import MAX_NESTING
from redis_sessions._http import sse
from redis_sessions._http.bodies import in_camel_case
from redis_sessions._store import scan
from redis_sessions._transfer.from_store import OwnStore


class Long(int):
    """Hypothesis prints its examples, and Python refuses to print these in decimal."""

    def __repr__(self):
        return hex(self)


LONG = Long(math.factorial(2000))


class Novelty(BaseModel):
    value: object = None
    payload: bytes = b"\xff\x00"


class NewerPart(types.Part):
    novelty: object = None


class NewerEvent(Event):
    novelty: object = None


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def assigned(model, fields):
    """Pydantic checks none of these."""
    for name, value in fields.items():
        setattr(model, name, value)
    return model


def in_parts(*parts):
    return assigned(event(), {"content": assigned(types.Content(), {"parts": [*parts]})})


names = st.text(max_size=3) | st.sampled_from(["$int", "$bytes", "$$", "*", "{a}:%", "a\0\n b"])
scalars = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=4) | names,
    st.sampled_from([LONG, Long(-LONG), Long(10**4300), 10**4300 - 1, -math.nan, "\ud800", "AP8="]),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
keys = st.tuples(st.sampled_from(["", "user:", "app:", "user:temp:", "secret:"]), names).map(
    "".join
)


def some_of(*fields):
    return st.dictionaries(st.sampled_from(fields), values, max_size=2)


parts = st.one_of(
    st.builds(types.Part.from_bytes, data=st.binary(max_size=4), mime_type=names),
    st.builds(
        lambda fields: assigned(NewerPart(), fields),
        some_of("text", "thought_signature", "inline_data", "function_call", "novelty"),
    ),
    values,
)
events = st.builds(
    lambda parts, delta, time, fields: assigned(
        NewerEvent(author="user", timestamp=time, content=None, actions=event(delta=delta).actions),
        {"content": in_parts(*parts).content} | fields,
    ),
    st.lists(parts, max_size=2),
    st.dictionaries(keys, values, max_size=2),
    st.floats(allow_nan=False, allow_infinity=False),
    some_of("id", "author", "error_code", "output", "content", "novelty"),
)
AWKWARD = {
    "a long integer": [event(delta={"n": LONG, "user:n": [Long(-LONG)], "app:n": {"$int": LONG}})],
    "a number for text": [assigned(event(delta={"k": 1}), {"error_code": 429, "author": LONG})],
    "bytes for text": [assigned(event(delta={"k": 1}), {"id": [b"\xff"], "author": b"\xff"})],
    "text for bytes": [in_parts(assigned(types.Part(), {"thought_signature": "AP8="}))],
    "a number for content": [
        assigned(event(delta={"k": 1}, invocation_id="i"), {"author": "a", "content": 1.0})
    ],
    "a new field": [NewerEvent(author="user", novelty="text")],
    "a new nested field": [in_parts(NewerPart(text="hi", novelty="text"))],
    "new bytes": [assigned(NewerEvent(author="user"), {"content": Novelty()})],
    "a negative NaN": [event(delta={"k": -math.nan, "user:k": math.nan})],
    "deep values": [event(delta={"k": nested(MAX_NESTING)}, output=nested(MAX_NESTING))],
    "time going back to 0": [event(timestamp=5.0), event(timestamp=-0.0)],
    "a decimal time": [assigned(event(delta={"k": 1}), {"timestamp": decimal.Decimal("1.5")})],
}


def with_awkward_examples(test):
    for each in AWKWARD.values():
        test = example(("cafe", "ada", "s1"), each)(test)
    return test


async def stored(url):
    """All that a store holds, packed, so that types, key order and a NaN's bits count."""
    backend = Backend(url)
    try:
        source = OwnStore(backend, await scan.apps(backend.client, backend.keys))
        copies = [each._replace(copied_at=0) async for each in source.entities()]
    finally:
        await backend.client.close()
    return sorted(pack([*each._replace(state=sorted(each.state.items()))]) for each in copies)


async def assert_restores(url):
    """Returns the export."""
    original, text = await stored(url), (await cli(url, "export", "--secrets")).stdout
    await cli(f"{url}&prefix=imported", "import", "-", input=text)
    assert await stored(f"{url}&prefix=imported") == original
    await cli(f"{url}&prefix=migrated", "migrate", "--from", url, "--kind", "redis-sessions")
    assert await stored(f"{url}&prefix=migrated") == original
    return text


@settings(max_examples=20)
@given(st.tuples(names, names, names), st.lists(events, min_size=1, max_size=4))
@with_awkward_examples
def test_whatever_append_accepts_is_restored_and_printed(ids, events):
    async def check():
        url = f"embedded://{uuid.uuid4().hex}?prefix=origin"
        app, user, session_id = ids
        async with RedisSessionService(url) as service:
            session = await service.create_session(
                app_name=app, user_id=user, session_id=session_id
            )
            async with service.subscribe(app_name=app, user_id=user) as changes:
                await service.append_events(session, events)
                heard = await take(changes, any(each.actions.state_delta for each in events))
        await assert_restores(url)

        for change in heard:
            watching._print(change)
            assert json.loads(sse.block(in_camel_case(change)).split(b"data: ")[1], parse_int=len)
        place = "--", app, user, session.id
        assert "Session state" in (await cli(url, "show", *place)).stdout
        assert json.loads((await cli(url, "show", "--json", *place)).stdout)["id"] == session.id
        for key in [*session.state][:1]:
            why = await cli(f"{url}&prefix=imported", "why", "--", key, *place[1:])
            assert "Set by" in why.stdout

    asyncio.run(check())
    assert sys.get_int_max_str_digits() == sys.int_info.default_max_str_digits


async def test_awkward_values_on_real_servers(extremes):
    service = extremes.service()
    session = await service.create_session(**SESSION)
    for each in AWKWARD.values():
        await service.append_events(session, each)
    text = await assert_restores(extremes.url)
    again = await cli_json(extremes, "import", "-", input=text)
    assert (again["sessions"], again["shared_keys"]) == (tally(unchanged=1), tally(unchanged=3))

    await write(service, session, {"later": 1})
    later = await cli_json(f"{extremes.url}&prefix=migrated", "migrate", "--from", extremes.url)
    assert later["sessions"] == tally(copied=1)
    assert (await cli_json(extremes, "why", "n", *SESSION.values()))["value"] == hex(LONG)
    assert f'n = "{LONG:#x}"' in (await cli(extremes, "show", *SESSION.values())).stdout


async def test_what_grew_past_one_writes_limit_is_restored(simple):
    url = f"{simple.url}&max_event_bytes=1000"
    async with RedisSessionService(url, conflicts={"user:list": "merge"}) as service:
        session = await service.create_session(**SESSION, state={"user:list": []})
        for number in range(3):
            for scope in "", "user:", "app:":
                await write(service, session, {f"{scope}k{number}": "x" * 800})
        await service.update_state(**USER, delta={"user:list": ["y" * 900]})
        await service.append_event(session, event("z" * 800, {"user:list": ["mine"]}))
        assert len((await service.get_session(**SESSION)).events[-1].model_dump_json()) > 1700
    text = await assert_restores(url)
    refusal = await cli_error(f"{url}&prefix=small&max_event_bytes=500", "import", "-", input=text)
    assert "past max_event_bytes (500)" in refusal


async def test_an_ordinary_export_has_no_tags_and_loads_in_adk(simple):
    service = simple.service()
    session = await service.create_session(**SESSION, state={"$ref": 10**4300 - 1, "x": math.inf})
    await service.append_events(
        session, [image(9), in_parts(types.Part(thought_signature=b"\xff"))]
    )
    record = json.loads((await cli(simple, "export")).stdout.splitlines()[1])
    assert record.keys() == {"type", "session", "copied_at"}
    loaded = Session.model_validate(record["session"])
    assert (loaded.state, loaded.events) == (session.state, session.events)


def session_line(event, **more):
    ids = {"id": "s1", "app_name": "cafe", "user_id": "ada"}
    session = ids | {"last_update_time": 1, "state": {}, "events": [event]}
    return json.dumps({"type": "session", "session": session, "copied_at": 1} | more)


async def test_a_value_that_adk_cannot_load_is_kept_with_a_warning(simple):
    result = await cli(simple, "import", "-", input=session_line({"timestamp": 1, "branch": 7}))
    assert "'branch'" in result.stderr
    assert (await cli_json(simple, "show", *SESSION.values()))["events"][0]["branch"] == 7


async def test_a_record_from_another_program_is_read_through_adk(simple):
    await cli(simple, "import", "-", input=session_line({"invocationId": "i"}))
    (shown,) = (await cli_json(simple, "show", *SESSION.values()))["events"]
    assert shown["invocation_id"] == "i" and shown["id"] and shown["timestamp"]


@pytest.mark.parametrize(
    ("fields", "has_tags", "complaint"),
    [
        ({"output": {"$int": "9" * 5000}}, True, "must be a valid"),
        ({"output": {"$bytes": "hunter2!"}}, True, "must be a valid"),
        ({"output": {"$float": "00"}}, True, "must be a valid"),
        ({"output": {"$int": "0x1", "more": 1}}, True, "must be a valid"),
        ({"timestamp": {"$int": hex(LONG)}}, True, "A timestamp"),
        ({"timestamp": None}, False, "A timestamp"),
        ({"content": {"parts": [{"thought_signature": "hunter2!"}]}}, False, "base64"),
        ({"output": nested(400)}, True, "nested past"),
        ({"output": nested(400)}, False, "nested past"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_damaged_record_is_refused(simple, fields, has_tags, complaint):
    line = session_line({"timestamp": 1} | fields, **{"tagged": True} if has_tags else {})
    error = await cli_error(simple, "import", "-", input=line)
    assert "line 1" in error and complaint in error and "hunter2" not in error
    assert simple.keys() == {}
