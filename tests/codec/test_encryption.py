import base64

import pytest
from support.helpers import APP, SESSION, USER, event, take

from redis_sessions import RedisSessionsError, RedisSessionService

OLD, NEW = (base64.b64encode(bytes([fill]) * 32).decode() for fill in (1, 2))
HIDDEN = {"k": "hidden", "user:k": "hidden", "app:k": "hidden"}


async def test_no_value_is_readable_in_redis_and_all_are_to_a_replica_with_the_key(
    backend, monkeypatch
):
    writer = backend.service(encryption_keys=[OLD])
    monkeypatch.setenv("REDIS_SESSIONS_ENCRYPTION_KEYS", f"{NEW},{OLD}")
    reader = backend.service()
    session = await writer.create_session(**SESSION, state=HIDDEN)
    async with reader.subscribe(**APP) as changes:
        await writer.append_events(session, [event("hidden", HIDDEN), event("hidden " * 1000)])
        heard = await take(changes, 3)
    assert {key: value for change in heard for key, value in change.delta.items()} == HIDDEN
    assert await reader.get_session(**SESSION) == session
    assert backend.mentions("hidden") == []
    assert backend.mentions("user:k")


async def test_rotation_starts_from_plain_data_and_the_first_key_writes(backend):
    session = await backend.service().create_session(**SESSION, state={"plain": 1})
    await backend.service(encryption_keys=[OLD]).append_event(session, event("a", {"old": 1}))
    rotated = backend.service(encryption_keys=[NEW, OLD])
    await rotated.append_event(session, event("b", {"user:new": 1}))
    assert await rotated.get_session(**SESSION) == session
    assert await backend.service(encryption_keys=[NEW]).get_user_state(**USER) == {"new": 1}


@pytest.mark.parametrize(("keys", "cause"), [([], "has no key"), ([NEW], "has another key")])
async def test_a_missing_or_wrong_key_is_a_clear_error(backend, keys, cause):
    await backend.service(encryption_keys=[OLD]).create_session(**SESSION, state=HIDDEN)
    with pytest.raises(RedisSessionsError, match=f"{cause}.*encryption_keys"):
        await backend.service(encryption_keys=keys).get_session(**SESSION)


@pytest.mark.parametrize("keys", [[], [NEW]])
@pytest.mark.parametrize("key", ["user:k", "app:k"])
async def test_a_replica_with_the_wrong_key_writes_nothing_beside_what_it_cannot_read(
    backend, keys, key
):
    right, wrong = backend.service(encryption_keys=[OLD]), backend.service(encryption_keys=keys)
    session = await right.create_session(**SESSION, state={key: 1, "k": 1})
    await right.append_event(session, event("first"))
    before = backend.data()
    for call in (
        wrong.create_session(**USER),
        wrong.create_session(**USER, state={"user:new": 1}),
        wrong.create_session(**USER, state={"app:new": 1}),
        wrong.update_state(**USER, delta={f"{key}2": 1}),
        wrong.update_state(**SESSION, delta={"new": 1}),
        wrong.modify_state(**USER, key=f"{key}2", change=lambda _: 1),
        wrong.append_event(session, event("second")),
    ):
        with pytest.raises(RedisSessionsError, match=r"encrypted with key .* encryption_keys"):
            await call
    assert backend.data() == before
    assert await right.get_session(**SESSION) == session
    await wrong.update_state(**USER, remove=[key])  # the way out, once a key is lost


@pytest.mark.parametrize("keys", [[], [NEW]])
async def test_nor_where_there_is_no_state_yet_until_the_last_session_is_gone(backend, keys):
    right, wrong = backend.service(encryption_keys=[OLD]), backend.service(encryption_keys=keys)
    session = await right.create_session(**SESSION)
    for call in (
        *(wrong.create_session(**USER, state={key: 1}) for key in HIDDEN),
        *(wrong.update_state(**SESSION, delta={key: 1}) for key in HIDDEN),
        wrong.append_event(session, event(delta={"user:k": 1})),
    ):
        with pytest.raises(RedisSessionsError, match="encrypted with key"):
            await call
    assert (await right.list_sessions(**APP)).sessions == [session]
    await wrong.delete_user(**USER)
    await wrong.create_session(**SESSION, state=HIDDEN)
    await wrong.create_session(**USER)


async def test_encrypted_state_is_protected_even_if_the_layout_names_no_key(simple):
    right, wrong = simple.service(encryption_keys=[OLD]), simple.service(encryption_keys=[NEW])
    session = await right.create_session(**SESSION, state={"user:k": 1})
    layout, admin = simple.key("*:layout")
    admin.hdel(layout, "key")
    for call in (wrong.create_session(**USER), wrong.append_event(session, event("a"))):
        with pytest.raises(RedisSessionsError, match="encrypted with key"):
            await call


@pytest.mark.parametrize("unset", [None, ""])
async def test_keys_that_are_not_given_do_not_override_the_environment(simple, monkeypatch, unset):
    monkeypatch.setenv("REDIS_SESSIONS_ENCRYPTION_KEYS", OLD)
    await simple.service(encryption_keys=unset).create_session(**SESSION, state=HIDDEN)
    assert simple.mentions("hidden") == []


async def test_a_value_opens_only_where_it_was_written(backend):
    service = backend.service(encryption_keys=[OLD], cache_bytes=0)
    for user in ("ada", "eve"):
        session = await service.create_session(**APP, user_id=user, session_id="s1")
        await service.append_event(session, event(user, {"user:k": user}))
    (adas, ada_admin), (eves, admin) = (backend.key(f"*}}:user:{u}:state") for u in ("ada", "eve"))
    own_record = admin.hget(eves, "user:k")
    for field, record in ("user:k", ada_admin.hget(adas, "user:k")), ("user:other", own_record):
        admin.delete(eves)
        admin.hset(eves, field, record)
        with pytest.raises(RedisSessionsError, match="altered, or moved"):
            await service.get_user_state(**APP, user_id="eve")

    admin.delete(eves)
    ((entry_id, _),) = admin.xrange(eves := backend.key("*:eve:s1:events")[0])
    ((_, fields),) = ada_admin.xrange(backend.key("*:ada:s1:events")[0])
    admin.delete(eves)
    admin.xadd(eves, fields, id=entry_id)
    with pytest.raises(RedisSessionsError, match="altered, or moved"):
        await service.get_session(**APP, user_id="eve", session_id="s1")


@pytest.mark.parametrize("key", ["swordfish", OLD[:-8], "é" * 44])
def test_a_malformed_key_is_refused_and_not_shown(key):
    with pytest.raises(ValueError, match="32 bytes in base64") as refusal:
        RedisSessionService("embedded://", encryption_keys=[key])
    assert key not in str(refusal.value)
