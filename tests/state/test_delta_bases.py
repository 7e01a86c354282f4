"""A delta is judged against the state that it was computed from, or its write is reported."""

import asyncio

import pytest
from google.adk.agents import LlmAgent
from google.adk.errors import StaleSessionError
from google.adk.runners import Runner
from support.agents import Replies, say
from support.helpers import APP, SESSION, USER, event, take, write
from support.serving import SESSIONS, gated_request, served

from redis_sessions import StateConflictError, StoreUnavailableError


async def refuse_as_stale(service, *events):
    outdated = await service.create_session(**SESSION)
    await service.append_event(await service.get_session(**SESSION), event("overtakes"))
    with pytest.raises(StaleSessionError):
        await service.append_events(outdated, list(events))


async def rival_sets(service, value, key="user:k"):
    await write(service, await service.create_session(**USER), {key: value})


async def append_after_reloading(service, *events):
    await service.append_events(await service.get_session(**SESSION), list(events))
    return (await service.get_user_state(**USER))["k"]


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("policy", "ours", "theirs", "both"),
    [("merge", ["soy"], ["nuts"], ["nuts", "soy"]), ("add", 1, 10, 11)],
)
async def test_a_refused_event_keeps_its_base(backend, policy, ours, theirs, both, copied):
    service, other = (backend.service(conflicts={"user:k": policy}) for _ in range(2))
    offered = event(delta={"user:k": ours})
    await refuse_as_stale(service, offered)
    await rival_sets(service, theirs)
    again = offered.model_copy(deep=True) if copied else offered
    assert await append_after_reloading(other, again) == both


@pytest.mark.parametrize("failure", [asyncio.CancelledError, StoreUnavailableError])
async def test_so_does_one_that_was_cancelled_or_timed_out(extremes, wire, failure):
    service = extremes.service(conflicts={"user:k": "merge"}, call_timeout=1)
    session, offered = await service.create_session(**SESSION), event(delta={"user:k": ["soy"]})
    appending = asyncio.create_task(service.append_event(session, offered))
    if failure is asyncio.CancelledError:
        wire.hold_up("append", lambda: appending.cancel() and asyncio.Event().wait())
    else:
        wire.hold_up("append", lambda: asyncio.sleep(1))  # the whole of call_timeout
    with pytest.raises(failure):
        await appending
    await rival_sets(service, ["nuts"])
    assert await append_after_reloading(service, offered) == ["nuts", "soy"]


@pytest.mark.parametrize("together", [False, True])
async def test_each_event_of_a_refused_batch_keeps_its_base(simple, together):
    service = simple.service(conflicts={"user:k": "add"})
    batch = [event(delta={"user:k": 1}), event(delta={"user:k": 3})]
    await refuse_as_stale(service, *batch)
    await rival_sets(service, 10)
    for events in [batch] if together else [[each] for each in batch]:
        total = await append_after_reloading(service, *events)
    assert total == 13


async def test_a_refused_event_keeps_its_base_behind_a_new_one(simple):
    service = simple.service(conflicts={"user:k": "add"})
    await refuse_as_stale(service, old := event(delta={"user:k": 1}))
    await rival_sets(service, 10)
    assert await append_after_reloading(service, event(delta={"user:k": 15}), old) == 16


async def test_an_undisturbed_batch_can_be_appended_again_one_by_one(simple):
    service = simple.service(conflicts={"user:k": "reject"})
    batch = [event(delta={"user:k": 1}), event(delta={"user:k": 2})]
    await refuse_as_stale(service, *batch)
    assert [await append_after_reloading(service, each) for each in batch] == [1, 2]


async def test_reject_refuses_the_same_decision_again_and_takes_a_new_one(simple):
    service = simple.service(conflicts={"user:k": "reject"})
    await refuse_as_stale(service, offered := event(delta={"user:k": "ours"}))
    await rival_sets(service, "theirs")
    with pytest.raises(StateConflictError, match="new Event"):
        await append_after_reloading(service, offered)
    offered.actions.state_delta["user:k"] = "theirs and ours"
    assert await append_after_reloading(service, offered) == "theirs and ours"


async def test_what_a_refused_event_overwrites_later_is_reported(simple):
    service = simple.service()
    await refuse_as_stale(service, offered := event(delta={"user:k": "ours"}))
    await rival_sets(service, "theirs")
    async with service.subscribe(**USER) as changes:
        await append_after_reloading(service, offered)
        assert (await take(changes, 1))[0].overwritten == ["user:k"]


@pytest.mark.parametrize("policy", ["merge", "add", "reject", max])
async def test_a_runners_state_delta_reports_each_different_value_it_replaces(
    simple, caplog, policy
):
    service = simple.service(conflicts={"user:*": policy})
    await service.create_session(**SESSION, state={"user:changed": 2, "user:same": 1, "plain": 1})
    runner = Runner(**APP, agent=LlmAgent(name="a", model=Replies()), session_service=service)
    old_copy = {"user:changed": 1, "user:same": 1, "user:new": 1, "plain": 0}
    async with service.subscribe(**USER) as changes:
        await say(runner, "hi", state_delta=old_copy)
        assert [each.overwritten for each in await take(changes, 2)] == [["user:changed"], []]
    assert "'user:changed'" in caplog.text and "stateDelta" in caplog.text


@pytest.mark.parametrize("route", ["run", "patch"])
async def test_a_delta_that_came_over_http_reports_what_it_replaces(simple, route):
    service, ada = simple.service(conflicts={"user:k": "merge"}), USER | {"app_name": "gated"}
    await service.create_session(**ada, session_id="s1", state={"user:k": ["soy", "nuts"]})
    old_copy = {"stateDelta": {"user:k": ["soy"]}}
    async with served(service) as client, service.subscribe(**ada) as changes:
        if route == "run":
            reply = await client.post("/run", json=gated_request(**old_copy))
        else:
            reply = await client.patch(f"{SESSIONS}/s1", json=old_copy)
        reply.raise_for_status()
        async with asyncio.timeout(20):
            change = await anext(each async for each in changes if each.scope == "user")
    assert change.overwritten == ["user:k"]
