import math

import pytest
from google.adk.sessions.base_session_service import GetSessionConfig
from support.helpers import APP, SESSION, USER, event, texts

pytestmark = pytest.mark.every_backend

TIMES = {"a": 10.0, "b": 40.0, "c": 20.0, "d": 50.0, "e": 5.0}


@pytest.mark.parametrize(
    ("recent", "after", "expected"),
    [
        (None, None, "abcde"),
        (0, None, ""),
        (2, None, "de"),
        (10**30, None, "abcde"),
        (None, 20.0, "bcd"),
        (None, 0.0, "abcde"),
        (None, 51.0, ""),
        (2, 20.0, "cd"),
        (0, 20.0, ""),
        (None, -math.inf, "abcde"),
        (None, math.inf, ""),
    ],
)
async def test_filters(backend, recent, after, expected):
    writer = backend.service()
    session = await writer.create_session(**SESSION)
    await writer.append_events(session, [event(t, {t: 1}, timestamp=at) for t, at in TIMES.items()])
    config = GetSessionConfig(num_recent_events=recent, after_timestamp=after)
    for reader in (writer, backend.service()):
        found = await reader.get_session(**SESSION, config=config)
        assert "".join(texts(found.events)) == expected
        assert found.state == session.state
        assert await reader.get_session(**SESSION) == session


async def test_listing_is_ordered_and_has_merged_state_and_no_events(service):
    for user, name, time in [
        ("bob", "b", 2),
        ("ada", "z", 2),
        ("ada", "é", 2),
        ("ada", "a", 3),
        ("zed", "c", 1),
    ]:
        session = await service.create_session(**APP, user_id=user, session_id=name)
        delta = {"own": name, "user:own": user, "app:k": 1}
        await service.append_event(session, event("hi", delta, timestamp=time))

    listed = (await service.list_sessions(**APP)).sessions
    assert [each.id for each in listed] == ["c", "z", "é", "b", "a"]
    for each in listed:
        assert (each.state, each.events) == (
            {"own": each.id, "user:own": each.user_id, "app:k": 1},
            [],
        )
    assert [each.id for each in (await service.list_sessions(**USER)).sessions] == ["z", "é", "a"]
    assert (await service.list_sessions(app_name="none")).sessions == []
