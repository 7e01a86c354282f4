import asyncio
import math

import pytest
from google.adk.errors import StaleSessionError
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from support.helpers import SESSION, USER, event, texts, write

from redis_sessions import LimitExceededError

pytestmark = pytest.mark.every_backend


async def stored_texts(service):
    return texts((await service.get_session(**SESSION)).events)


async def test_a_partial_event_causes_no_traffic(service, wire):
    session = await service.create_session(**SESSION)
    partial = event("he", {"temp:k": 1, "k": 1}, partial=True)
    wire.reset()
    assert await service.append_event(session, partial) is partial
    assert await service.append_events(session, [partial]) == [partial]
    assert (wire.trips, session.events, session.state) == ([], [], {})
    assert partial.actions.state_delta == {"temp:k": 1, "k": 1}


async def test_order_is_append_order_whatever_the_timestamps(service):
    session = await service.create_session(**SESSION)
    for text, timestamp in ("a", 30.0), ("b", 10.0), ("c", -5.0):
        await service.append_event(session, event(text, timestamp=timestamp))
        assert session.last_update_time == timestamp
    found = await service.get_session(**SESSION)
    assert (texts(found.events), found.last_update_time) == (["a", "b", "c"], -5.0)


@pytest.mark.parametrize("timestamp", [math.nan, math.inf])
async def test_a_timestamp_must_be_finite(service, timestamp):
    with pytest.raises(ValueError, match="timestamp"):
        await service.append_event(
            await service.create_session(**SESSION), event(timestamp=timestamp)
        )


async def test_an_equal_event_is_stored_once(service):
    session = await service.create_session(**SESSION)
    first = await service.append_event(session, event("a", {"n": 1, "app:n": 1}))
    await service.append_event(session, event("b", {"n": 2, "app:n": 2}))
    again = first.model_copy(deep=True)
    again.actions.state_delta = {"app:n": 1, "n": 1}
    await service.append_event(session, again)
    assert (texts(session.events), session.state) == (["a", "b"], {"n": 2, "app:n": 2})
    assert session == await service.get_session(**SESSION)


async def test_a_duplicate_does_not_make_a_stale_session_current(service):
    session = await service.create_session(**SESSION)
    copy = await service.get_session(**SESSION)
    first = await service.append_event(session, event("a"))
    await service.append_event(session, event("b"))
    await service.append_event(copy, first)
    assert texts(copy.events) == ["a"]
    with pytest.raises(StaleSessionError):
        await service.append_event(copy, event("c"))


async def test_different_events_that_share_an_id_are_both_kept(service):
    session = await service.create_session(**SESSION)
    for text in "ab":
        await service.append_event(session, event(text, id="same", timestamp=1.0))
    assert await stored_texts(service) == ["a", "b"]


async def test_of_copies_appending_at_once_exactly_one_wins(backend):
    await backend.service().create_session(**SESSION)
    replicas = [backend.service() for _ in range(6)]
    copies = [await replica.get_session(**SESSION) for replica in replicas]
    results = await asyncio.gather(
        *(write(replicas[n], copies[n], {"app:winner": n}) for n in range(6)),
        return_exceptions=True,
    )
    (winner,) = [n for n in range(6) if not isinstance(results[n], StaleSessionError)]
    assert await replicas[0].get_session(**SESSION) == copies[winner]


async def test_simultaneous_appends_through_one_session_all_succeed(service):
    session = await service.create_session(**SESSION)
    await asyncio.gather(
        *(service.append_event(session, event(str(n), {"n": n})) for n in range(30))
    )
    assert len(session.events) == 30
    assert session == await service.get_session(**SESSION)


async def test_a_filtered_or_listed_session_can_append(service):
    await service.append_events(await service.create_session(**SESSION), [event("a"), event("b")])
    filtered = await service.get_session(**SESSION, config=GetSessionConfig(num_recent_events=1))
    await service.append_event(filtered, event("c"))
    (listed,) = (await service.list_sessions(**USER)).sessions
    await service.append_event(listed, event("d"))
    assert await stored_texts(service) == ["a", "b", "c", "d"]


async def test_a_session_without_a_marker(service):
    def through_json():
        return Session.model_validate_json(session.model_dump_json())

    session = await service.create_session(**SESSION, state={"user:k": 1})
    first = await service.append_event(session, event("a", timestamp=100.0))
    behind, session = through_json(), through_json()
    await service.append_event(session, event("b", {"k": 1}, timestamp=200.0))
    assert session == await service.get_session(**SESSION)

    with pytest.raises(StaleSessionError):
        await service.append_event(behind, event("x"))
    await service.append_event(behind, first)

    by_last_event = through_json()
    by_last_event.last_update_time = 0
    await service.append_event(by_last_event, event("c", timestamp=300.0))
    await service.append_event(Session(id="s1", **USER, last_update_time=300), event("d"))
    assert await stored_texts(service) == ["a", "b", "c", "d"]


async def test_a_batch_has_the_effect_of_single_appends(service):
    session = await service.create_session(**SESSION)
    a = await service.append_event(session, event("a", {"n": 1}))
    b = event("b", {"n": 2, "temp:t": 1, "user:n": 2})
    batch = [a, b, event("p", partial=True), b, event("c", {"n": 3, "app:n": 3})]
    assert await service.append_events(session, batch) == batch
    assert session.state.pop("temp:t") == 1
    assert (texts(session.events), session.state) == (
        list("abc"),
        {"n": 3, "user:n": 2, "app:n": 3},
    )
    assert session == await service.get_session(**SESSION)


async def test_a_batch_is_all_or_nothing(backend):
    service = backend.service(max_event_bytes=1000)
    session = await service.create_session(**SESSION)
    before = backend.data()
    with pytest.raises(LimitExceededError):
        await service.append_events(session, [event("a", {"user:k": 1}), event("b" * 1000)])
    assert (backend.data(), session.events) == (before, [])
