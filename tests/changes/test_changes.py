"""What subscribers are told."""

import asyncio
import dataclasses
import hashlib
import json
import secrets

import msgpack
import pytest
from google.adk.auth import AuthCredential, AuthCredentialTypes, OAuth2Auth
from google.adk.errors import StaleSessionError
from support.helpers import APP, SESSION, USER, event, eventually, take, write

from redis_sessions import RedisSessionService, StateChange

BOB = {**APP, "user_id": "bob"}


def in_scope_order(changes):
    """Order holds for each user and for the app, not between them."""
    return sorted(changes, key=lambda change: change.scope == "app")


async def test_every_kind_of_write_notifies(backend):
    writer = backend.service()
    async with backend.service().subscribe(**APP) as changes:
        session = await writer.create_session(**SESSION, state={"k": 0})
        await writer.append_event(session, event("no state changes"))
        appended = await write(writer, session, {"k": 1, "user:k": 2, "app:k": 3, "temp:k": 4})
        await writer.update_state(**USER, delta={"user:j": None}, remove=["user:k"])
        await writer.modify_state(**SESSION, key="k", change=lambda k: k + 1)
        await writer.delete_session(**SESSION)
        await writer.delete_session(**SESSION)
        got = await take(changes, 7)
        await writer.delete_user(**USER)
        got += await take(changes, 1)

    def change(kind, scope, ids, **fields):
        return StateChange(kind=kind, scope=scope, cursor="", **ids, **fields)

    cause = {"event_id": appended.id, "author": "user"}
    assert [dataclasses.replace(each, cursor="") for each in in_scope_order(got)] == [
        change("session_created", "session", SESSION, delta={"k": 0}),
        change("updated", "session", SESSION, delta={"k": 1}, **cause),
        change("updated", "user", SESSION, delta={"user:k": 2}, **cause),
        change("updated", "user", USER, delta={"user:j": None}, removed=["user:k"]),
        change("updated", "session", SESSION, delta={"k": 2}),
        change("session_deleted", "session", SESSION),
        change("user_deleted", "user", USER),
        change("updated", "app", APP, delta={"app:k": 3}, **cause),
    ]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (APP, {"s1", "user:s1", "app:s1", "s2", "user:s2", "app:s2", "b", "user:b", "app:b"}),
        (USER, {"s1", "user:s1", "app:s1", "s2", "user:s2", "app:s2", "app:b"}),
        (SESSION, {"s1", "user:s1", "app:s1", "user:s2", "app:s2", "app:b"}),
    ],
)
async def test_filters(service, ids, expected, resumed):
    async with service.subscribe(**ids) as live:
        start = live.cursor
        await service.create_session(app_name="bar", user_id="ada", state={"user:x": 1, "app:x": 1})
        for user, name in (BOB, "b"), (USER, "s2"), (USER, "s1"):
            state = dict.fromkeys([name, f"user:{name}", f"app:{name}"])
            await service.create_session(**user, session_id=name, state=state)
        async with service.subscribe(**ids, after=start) as again:
            got = await take(again if resumed else live, len(expected))
    assert {key for change in got for key in change.delta} == expected
    shown = [dataclasses.replace(change, cursor="") for change in got]  # base64 can spell anything
    assert ("bob" in repr(shown)) == (ids is APP)


async def test_a_notified_change_is_readable_and_a_refused_write_notifies_no_one(service):
    stale = await service.create_session(**SESSION)
    async with service.subscribe(**USER) as changes:
        session = await service.get_session(**SESSION)
        writing = asyncio.create_task(write(service, session, {"app:k": "first"}))
        await take(changes, 1)
        assert await service.get_app_state(**APP) == {"k": "first"}
        await writing
        with pytest.raises(StaleSessionError):
            await write(service, stale, {"user:k": "refused", "app:k": "refused"})
        await write(service, session, {"user:k": "last", "app:k": "last"})
        got = in_scope_order(await take(changes, 2))
    assert [change.delta for change in got] == [{"user:k": "last"}, {"app:k": "last"}]


async def test_a_cursor_resumes_anywhere_even_within_one_write(backend):
    service = backend.service()
    session = await service.create_session(**SESSION)
    async with service.subscribe(**USER) as changes:
        for number in range(2):
            await write(service, session, {"k": number, "user:k": number, "app:k": number})
        cursor, got = changes.cursor, []
    while len(got) < 6:
        async with backend.service().subscribe(**USER, after=cursor) as changes:
            got += await take(changes, 1)
            cursor = got[-1].cursor if len(got) % 2 else changes.cursor
    deltas = [change.delta for change in in_scope_order(got)]
    assert deltas == [{"k": 0}, {"user:k": 0}, {"k": 1}, {"user:k": 1}, {"app:k": 0}, {"app:k": 1}]


async def test_a_bad_cursor_is_a_clear_error(service):
    async with service.subscribe(**BOB) as changes:
        bobs = changes.cursor
    for ids, cursor in [(USER, bobs), (APP, bobs), *((BOB, c) for c in ("", "é", 7, bobs[:-3]))]:
        with pytest.raises(ValueError, match="cursor is not valid"):
            async with service.subscribe(**ids, after=cursor):
                pytest.fail("entered")


async def test_secrets_credentials_and_large_values_are_withheld(service, backend):
    credential = AuthCredential(
        auth_type=AuthCredentialTypes.OAUTH2, oauth2=OAuth2Auth(access_token="hush")
    )
    withheld = {
        "secret:a": "hush",
        "any key": credential,
        "nested": {"logins": [credential.model_dump(mode="json")]},
        "bigquery_token_cache": '{"token": "hush"}',
        "by name": {"auth_type": "API_KEY", "api_key": "hush"},
        "answer": {"name": "adk_request_credential", "response": {"token": "hush"}},
        "large": "hush" * 4097,
        "user:secret:a": "hush",
        "app:secret:a": "hush",
    }
    session = await service.create_session(**SESSION)
    async with service.subscribe(**USER) as changes:
        await write(service, session, withheld | {"small": "x" * 16000})
        got = in_scope_order(await take(changes, 3))
    assert [key for change in got for key in change.withheld] == list(withheld)
    assert [key for change in got for key in change.delta] == ["small"]
    assert not [key for key in backend.mentions("hush") if "feed" in key or "pointers" in key]
    assert (await service.get_session(**SESSION)).state["secret:a"] == "hush"


async def test_feeds_are_bounded_in_length_and_age(backend):
    service = backend.service(feed_length=2, feed_ttl=100)
    for number in range(205):
        await service.update_state(**USER, delta={"user:n": number})
    for pattern, length in ("*:feed:*", 2), ("*:pointers", 200):
        key, admin = backend.key(pattern)
        assert admin.xlen(key) == length
        assert 0 < admin.ttl(key) <= 100


@pytest.mark.one_backend
async def test_feeds_are_bounded_in_bytes(extremes):
    service = extremes.service()
    for _ in range(14):
        await service.update_state(
            **USER, delta={f"user:{n}": secrets.token_urlsafe(11_000) for n in range(80)}
        )
    key, admin = extremes.key("*:feed:*")
    sizes = [len(fields[b"change"]) for _, fields in admin.xrange(key)]
    assert max(sizes) < 1.1 * 2**20
    assert 7 * 2**20 < sum(sizes) <= 8 * 2**20


async def test_a_replica_gets_only_its_users_traffic_in_the_documented_format(real):
    service = real.service()
    async with service.subscribe(**USER):
        names = [name for admin in real.admins for name in admin.pubsub_channels(f"{real.prefix}*")]
    assert len(names) == 2
    with real.admins[0].pubsub(ignore_subscribe_messages=False) as raw:
        raw.subscribe(*names)
        assert [raw.get_message(timeout=10)["type"] for _ in names] == ["subscribe"] * 2
        await service.create_session(**BOB, state={"user:k": 1})
        await service.update_state(**USER, delta={"user:k": 2})
        message = raw.get_message(timeout=10)
    source = hashlib.sha256(b"ada").hexdigest()[:32]
    assert message["channel"].decode().endswith(f"}}:feed:{source}@0")
    header, notice = message["data"].split(b"\n", 1)
    _mark, previous, named, overwritten = header.decode().split(" ", 3)
    assert (previous, named, json.loads(overwritten), notice[0]) == ("-", source, [], 0)
    assert msgpack.unpackb(notice[1:])["delta"] == {"user:k": 2}


async def test_another_database_is_not_overheard(start_server):
    url = start_server().url
    async with (
        RedisSessionService(url) as ours,
        RedisSessionService(url[:-1] + "1") as theirs,
        ours.subscribe(**USER) as changes,
    ):
        await theirs.update_state(**USER, delta={"user:k": "theirs"})
        await ours.update_state(**USER, delta={"user:k": "ours"})
        assert (await take(changes, 1))[0].delta == {"user:k": "ours"}


async def test_a_thousand_subscribers_share_a_connection_and_release_it(extremes):
    service, tasks_before = extremes.service(), asyncio.all_tasks()
    entered = asyncio.Barrier(1001)

    async def follow(number):
        async with service.subscribe(**APP, user_id=f"u{number}") as changes:
            await entered.wait()
            return (await take(changes, 1, 60))[0].delta

    followers = asyncio.gather(*map(follow, range(1000)))
    await entered.wait()
    assert extremes.connections("pubsub") == 1
    await service.update_state(**APP, delta={"app:k": 1})
    assert await followers == [{"app:k": 1}] * 1000
    assert asyncio.all_tasks() == tasks_before
    await eventually(lambda: extremes.connections("pubsub") == 0)


@pytest.mark.one_backend
async def test_a_slow_subscriber_is_bounded_delays_no_one_and_misses_nothing(extremes):
    service = extremes.service()
    async with service.subscribe(**USER) as slow, service.subscribe(**USER) as quick:
        for number in range(900):
            await service.update_state(**USER, delta={"user:n": number})
            assert (await take(quick, 1))[0].delta == {"user:n": number}
        assert len(slow._buffer) <= 256
        assert [change.delta["user:n"] for change in await take(slow, 900)] == list(range(900))
    assert [change async for change in slow] == []


async def test_a_sessions_cursor_serves_no_other_query(simple):
    service = simple.service()
    async with service.subscribe(**SESSION) as changes:
        cursor = changes.cursor
    for ids in (USER, USER | {"session_id": "other"}):
        with pytest.raises(ValueError, match="cursor is not valid"):
            async with service.subscribe(**ids, after=cursor):
                pytest.fail("entered")
