import pytest
from google.adk.errors import StaleSessionError
from support.helpers import APP, SESSION, USER, event, write

pytestmark = pytest.mark.every_backend


async def test_each_prefix_reaches_its_scope(service):
    early = await service.create_session(**USER, session_id="early")
    state = {"k": 1, "other:k": 2, "user:k": 3, "app:k": 4}
    await write(service, await service.create_session(**SESSION), state)

    assert (await service.get_session(**SESSION)).state == state
    assert early.state == {}
    assert (await service.get_session(**USER, session_id="early")).state == {
        "user:k": 3,
        "app:k": 4,
    }
    assert (await service.create_session(**APP, user_id="bob")).state == {"app:k": 4}
    assert (await service.create_session(app_name="bar", user_id="ada")).state == {}


async def test_scopes_are_separate_hashes_and_events_a_stream(service, backend):
    await write(service, await service.create_session(**SESSION), {"k": 1, "user:k": 2, "app:k": 3})
    for pattern, field in ("*s1:state", b"k"), ("*ada:state", b"user:k"), ("*app:state", b"app:k"):
        key, admin = backend.key(pattern)
        assert sorted(admin.hkeys(key)) == [field, b"\xffversion"]
    key, admin = backend.key("*s1:events")
    assert admin.xlen(key) == 1


async def test_a_delta_replaces_whole_values_and_none_is_stored(service):
    session = await service.create_session(**SESSION, state={"a": {"x": 1}, "user:b": 1})
    await write(service, session, {"a": {"y": 2}, "user:b": None})
    found = await service.get_session(**SESSION)
    assert found.state == found.events[0].actions.state_delta == {"a": {"y": 2}, "user:b": None}


async def test_temp_keys_stay_with_the_caller(service, backend):
    session = await service.create_session(**SESSION, state={"temp:early": "fleeting"})
    assert session.state == {}
    appended = await write(service, session, {"temp:late": "fleeting", "k": 1})
    assert session.state == {"temp:late": "fleeting", "k": 1}
    assert appended.actions.state_delta == {"k": 1}
    assert not backend.mentions("fleeting") and not backend.mentions("temp:")


async def test_a_refused_append_leaves_everything_as_it_was(service, backend):
    stale = await service.create_session(**SESSION)
    await service.append_event(await service.get_session(**SESSION), event("first"))
    refused = event("second", {"temp:k": 1, "k": 1, "user:k": 1, "app:k": 1})
    before = stale.model_copy(deep=True), refused.model_copy(deep=True), backend.data()
    with pytest.raises(StaleSessionError, match="modified in storage"):
        await service.append_event(stale, refused)
    assert (stale, refused, backend.data()) == before


async def test_user_state_needs_no_session(service):
    assert await service.get_user_state(**USER) == {}
    await service.create_session(**SESSION, state={"user:a": 1, "user:user:b": 2, "app:c": 3})
    await service.delete_session(**SESSION)
    assert await service.get_user_state(**USER) == {"a": 1, "user:b": 2}


@pytest.mark.parametrize("state", [{1: 2}, ["k"]])
async def test_state_of_the_wrong_type_is_refused(service, state):
    with pytest.raises(TypeError, match="must be a"):
        await service.create_session(**SESSION, state=state)
    assert await service.get_session(**SESSION) is None
