import asyncio
import itertools

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.platform import time as platform_time
from google.adk.platform import uuid as platform_uuid
from google.adk.sessions import BaseSessionService, Session
from support.helpers import APP, SESSION, USER, event, write

pytestmark = pytest.mark.every_backend

AWKWARD = ["a", "a:b", "a%3Ab", "*", "{x}", "}", "\0", "猫"]


def test_it_is_an_adk_session_service(service):
    assert isinstance(service, BaseSessionService)


async def test_no_two_triples_collide(service):
    triples = [*itertools.product(AWKWARD[:5], AWKWARD, ["b", "b:c"])]
    triples += [("a", "b", each) for each in AWKWARD] + [("a:b", "c", "d"), ("a", "b:c", "d")]
    for app, user, name in triples:
        state = {"own": [app, user, name], "user:own": [app, user], "app:own": app}
        await service.create_session(app_name=app, user_id=user, session_id=name, state=state)
    for app, user, name in triples:
        found = await service.get_session(app_name=app, user_id=user, session_id=name)
        assert found.state == {"own": [app, user, name], "user:own": [app, user], "app:own": app}
    listed = (await service.list_sessions(app_name="a")).sessions
    assert {(s.app_name, s.user_id, s.id) for s in listed} == {t for t in triples if t[0] == "a"}


async def test_session_ids_are_stripped_and_other_names_are_not(service):
    assert (await service.create_session(**USER, session_id=" s1\n")).id == "s1"
    assert await service.get_session(**USER, session_id="\ts1 ")
    assert not await service.get_session(**APP, user_id="ada ", session_id="s1")
    await service.delete_session(**USER, session_id=" s1 ")
    assert await service.get_session(**SESSION) is None


async def test_the_empty_user_is_a_user(service):
    await service.create_session(**APP, user_id="", state={"user:k": 1})
    await service.create_session(**USER)
    assert len((await service.list_sessions(**APP, user_id="")).sessions) == 1
    assert await service.get_user_state(**APP, user_id="") == {"k": 1}


@pytest.mark.parametrize("blank", [None, "", "  "])
async def test_generated_ids_and_times_come_from_the_platform(service, blank):
    platform_uuid.set_id_provider(lambda: "given")
    platform_time.set_time_provider(lambda: 12.5)
    try:
        session = await service.create_session(**USER, session_id=blank)
    finally:
        platform_uuid.reset_id_provider()
        platform_time.reset_time_provider()
    assert (session.id, session.last_update_time) == ("given", 12.5)


async def test_creating_an_existing_id_changes_nothing(service, backend):
    await service.create_session(**SESSION, state={"k": 1})
    before = backend.data()
    with pytest.raises(AlreadyExistsError, match="s1"):
        await service.create_session(**SESSION, state={"k": 2, "user:k": 2, "app:k": 2})
    assert backend.data() == before


async def test_of_racing_creates_exactly_one_wins(backend):
    creates = [backend.service().create_session(**SESSION, state={"app:n": n}) for n in range(8)]
    results = await asyncio.gather(*creates, return_exceptions=True)
    (winner,) = [result for result in results if not isinstance(result, AlreadyExistsError)]
    assert await backend.service().get_session(**SESSION) == winner


async def test_an_unknown_session(service, backend):
    user = USER | {"user_id": "stranger"}  # "ada" can turn up by chance in a hexadecimal id
    assert await service.get_session(**user, session_id="s1") is None
    await service.delete_session(**user, session_id="s1")
    with pytest.raises(SessionNotFoundError):
        await write(service, Session(id="s1", **user), {"user:k": 1})
    assert not backend.mentions("stranger")


async def test_appending_to_a_deleted_session_creates_nothing(service, backend):
    session = await service.create_session(**SESSION)
    await service.delete_session(**SESSION)
    before = backend.data()
    with pytest.raises(SessionNotFoundError):
        await write(service, session, {"k": 1, "user:k": 1, "app:k": 1})
    assert backend.data() == before


async def test_shared_state_outlives_a_session(service):
    old = await service.create_session(**SESSION, state={"k": 1, "user:k": 2, "app:k": 3})
    await service.delete_session(**SESSION)
    new = await service.create_session(**SESSION)
    assert new.state == {"user:k": 2, "app:k": 3}
    with pytest.raises(StaleSessionError, match="deleted and created again"):
        await service.append_event(old, event("late"))


@pytest.mark.parametrize("field", ["app_name", "user_id", "session_id"])
@pytest.mark.parametrize("wrong", [7, b"x"])
async def test_an_id_of_the_wrong_type_is_named(service, field, wrong):
    for method in (service.create_session, service.get_session, service.delete_session):
        with pytest.raises(TypeError, match=f"{field} must be a str"):
            await method(**SESSION | {field: wrong})
