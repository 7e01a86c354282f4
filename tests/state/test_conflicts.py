import asyncio
import itertools

import pytest
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.errors import StaleSessionError
from google.adk.runners import Runner
from google.adk.sessions import BufferedSessionService, Session
from hypothesis import given
from hypothesis import strategies as st
from support.agents import Replies, call, say
from support.helpers import APP, NO_EVENTS, SESSION, USER, event, in_processes, take, write

from redis_sessions import RedisSessionService, StateConflictError
from redis_sessions._state.merge import MISSING, merge

SHARED_KEYS = pytest.mark.parametrize("key", ["user:k", "app:k"])


async def two_sessions(service, state=None):
    return await service.create_session(**SESSION, state=state), await service.create_session(
        **USER
    )


async def stored(service, key):
    return (await service.get_session(**SESSION)).state[key]


@pytest.mark.parametrize(
    ("base", "theirs", "ours", "merged", "overwrote"),
    [
        (["a"], ["a", "b"], ["a", "c"], ["a", "b", "c"], False),
        (["a"], ["a", "b"], ["a", "b"], ["a", "b"], False),
        (["a", "b"], ["b"], ["a", "b", "c"], ["b", "c"], False),
        (["a", "b"], ["a", "b", "c"], ["b"], ["b", "c"], False),
        (["a", "a"], ["a"], ["a"], ["a"], False),
        (["a"], ["a", "b"], ["a", "c", "a"], ["a", "b", "c", "a"], False),
        (MISSING, [1], [True, 1.0], [1, True, 1.0], False),
        ([], [{"x": 1, "y": 2}], [{"y": 2, "x": 1}], [{"x": 1, "y": 2}], False),
        (["a"], MISSING, ["a", "b"], ["b"], False),
        ({"x": 1, "y": 1}, {"x": 2, "y": 1}, {"x": 1, "z": 3}, {"x": 2, "z": 3}, False),
        ({"d": {"l": []}}, {"d": {"l": [1]}}, {"d": {"l": [2]}}, {"d": {"l": [1, 2]}}, False),
        ({"x": 1}, {"x": 2}, {"x": 3}, {"x": 3}, True),
        ({"x": 1}, {"x": 2}, {}, {}, True),
        ({"x": 1}, {}, {}, {}, False),
        ([], "text", [1], [1], True),
        ({"p": {"a": 1}}, {}, {"p": {"a": 1, "b": 2}}, {"p": {"a": 1, "b": 2}}, True),
        ({"p": {"a": 1}}, {"p": {"a": 1, "b": 2}}, {}, {}, True),
        ({"p": ["tea", 3]}, {}, {"p": ["tea", 3, "hot"]}, {"p": ["tea", 3, "hot"]}, True),
        ({"a": 1}, MISSING, {"a": 1, "b": 2}, {"a": 1, "b": 2}, True),
        (
            {"d": {"p": {"a": 1}}},
            {"d": {"q": 1}},
            {"d": {"p": {"a": 1, "b": 2}}},
            {"d": {"q": 1, "p": {"a": 1, "b": 2}}},
            True,
        ),
        ([{"a": 1}], [{"a": 2}], [{"a": 3}], [{"a": 2}, {"a": 3}], False),
        ([{"a": 1}], [], [{"a": 3}], [{"a": 3}], False),
    ],
)
def test_three_way_merge(base, theirs, ours, merged, overwrote):
    assert repr(merge(base, theirs, ours)) == repr((merged, overwrote))


@given(*[st.sets(st.integers(0, 8))] * 3)
def test_merged_lists_keep_what_either_side_added_or_removed(base, theirs, ours):
    merged, _ = merge(list(base), list(theirs), list(ours))
    assert sorted(merged) == sorted((theirs | ours) - (base - theirs) - (base - ours))


@SHARED_KEYS
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
async def test_only_the_store_gets_the_merged_value(backend, key, cache_bytes):
    service = backend.service(conflicts={"*:k": "merge"}, cache_bytes=cache_bytes)
    ours, theirs = await two_sessions(service, {key: ["a"]})
    await write(service, theirs, {key: ["a", "b"]})
    for item in "cd":
        ours.state[key].append(item)  # in place, as tools do
        appended = await write(service, ours, {key: ours.state[key]})
    assert ours.state[key] == appended.actions.state_delta[key] == ["a", "c", "d"]
    found = await service.get_session(**SESSION)
    assert found.state[key] == ["a", "b", "c", "d"]
    assert [e.actions.state_delta[key] for e in found.events] == [list("abc"), list("abcd")]
    await service.append_event(ours, appended)
    assert await service.get_session(**SESSION) == found


@SHARED_KEYS
async def test_add_in_a_batch_counts_every_step(backend, key):
    service = backend.service(conflicts={key: "add"})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {key: 10})
    await service.append_events(ours, [event(delta={key: 1}), event(), event(delta={key: 3})])
    await write(service, ours, {key: 3.5})
    found = await service.get_session(**SESSION)
    assert [e.actions.state_delta.get(key) for e in found.events] == [11, None, 13, 13.5]


async def test_add_refuses_what_is_not_a_number(backend):
    service = backend.service(conflicts={"user:k": "add"})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:k": "ten"})
    with pytest.raises(StateConflictError, match="needs numbers"):
        await write(service, ours, {"user:k": 1})


async def test_reject_names_the_keys_and_writes_nothing(backend):
    service = backend.service(conflicts={"free": "overwrite", "*": "reject"})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:k": "hush", "app:k": "hush"})
    before = backend.data()
    with pytest.raises(StaleSessionError, match="'app:k', 'user:k'") as caught:
        await write(service, ours, {"user:k": 2, "app:k": 2, "user:other": 2, "free": 2})
    assert caught.value.keys == ["app:k", "user:k"]
    assert "hush" not in str(caught.value)
    assert backend.data() == before
    await write(service, ours, {"user:other": 2, "app:other": 2})


@SHARED_KEYS
async def test_a_duplicate_outranks_a_conflict(backend, key):
    service = backend.service(conflicts={key: "reject"})
    ours, copy = await service.create_session(**SESSION), await service.get_session(**SESSION)
    await service.append_event(copy, await write(service, ours, {key: 1}))
    assert copy == ours


async def test_a_custom_function(backend):
    calls = []

    def highest(base, theirs, ours):
        calls.append((base, theirs, ours))
        return max(theirs, ours)

    service = backend.service(conflicts={"user:best": highest})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:best": 9})
    await write(service, ours, {"user:best": 4})
    assert (await stored(service, "user:best"), calls) == (9, [(None, 9, 4)])


async def test_a_function_that_gives_a_coroutine_writes_nothing(simple):
    service = simple.service(conflicts={"user:k": lambda *_: asyncio.sleep(0)})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:k": ["nuts"]})
    with pytest.raises(TypeError, match="not an async one"):
        await write(service, ours, {"user:k": ["soy"]})
    assert await stored(service, "user:k") == ["nuts"]


async def test_session_keys_have_versions_too(backend):
    service = backend.service(conflicts={"order": "merge"})
    session = await service.create_session(**SESSION, state={"order": ["tea"]})
    await service.update_state(**SESSION, delta={"order": ["tea", "cake"]})
    await write(service, session, {"order": ["tea", "soup"]})
    assert await stored(service, "order") == ["tea", "cake", "soup"]


async def test_a_key_that_was_removed_and_set_again_conflicts(backend):
    service = backend.service(conflicts={"user:k": "reject"})
    session = await service.create_session(**SESSION, state={"user:k": 1})
    await service.update_state(**USER, remove=["user:k"])
    await service.update_state(**USER, delta={"user:k": 1})
    with pytest.raises(StateConflictError):
        await write(service, session, {"user:k": 2})


@pytest.mark.parametrize("policy", ["overwrite", "merge", "add", "reject"])
async def test_own_writes_never_conflict_and_take_one_round_trip(backend, wire, caplog, policy):
    service = backend.service(conflicts={"*": policy})
    session = await service.create_session(**SESSION)
    wire.reset()
    for number in range(3):
        await write(service, session, {"k": number, "user:k": number})
    assert (wire.trips, caplog.text) == (["append"] * 3, "")


@SHARED_KEYS
async def test_an_overwrite_is_reported_only_if_it_was_concurrent(service, caplog, key):
    ours, theirs = await two_sessions(service)
    async with service.subscribe(**USER) as changes:
        await write(service, theirs, {key: "hush"})
        ours = await service.get_session(**SESSION)
        await write(service, ours, {key: "informed"})
        assert caplog.text == ""
        await write(service, theirs, {key: "blind", f"{key}2": 1})
        await write(service, theirs, {key: "own"})
        await write(service, ours, {key: "blind again"})
        assert [c.overwritten for c in await take(changes, 5)] == [[], [], [key], [], [key]]
    (warning,) = caplog.messages
    assert key in warning and "`conflicts`" in warning and "hush" not in warning
    assert await stored(service, key) == "blind again"


async def test_a_merge_that_has_to_overwrite_reports_it(backend):
    service = backend.service(conflicts={"user:k": "merge"})
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:k": {"seat": 1}})
    async with service.subscribe(**USER) as changes:
        await write(service, ours, {"user:k": {"seat": 2}})
        assert (await take(changes, 1))[0].overwritten == ["user:k"]


@SHARED_KEYS
async def test_create_sets_a_key_with_a_policy_only_if_absent(backend, key):
    service = backend.service(conflicts={key: "merge"})
    await service.create_session(**USER, state={key: ["nuts"], "user:plain": 1})
    session = await service.create_session(**SESSION, state={key: [], "user:plain": 2})
    assert session.state == {key: ["nuts"], "user:plain": 2}
    assert session == await service.get_session(**SESSION)


async def test_a_session_without_a_marker_has_no_base(backend):
    service = backend.service(conflicts={"user:*": "merge"})
    created = await service.create_session(**SESSION, state={"user:k": ["nuts"]})
    by_hand = Session(id="s1", **USER, last_update_time=created.last_update_time)
    for key in ("user:k", "user:absent"):
        with pytest.raises(StateConflictError, match="no base"):
            await write(service, by_hand, {key: ["soy"]})
    await write(service, by_hand, {"plain": 1})
    with pytest.raises(StateConflictError, match="no base"):
        await write(service, by_hand, {"user:k": ["soy"]})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
async def test_two_writes_around_a_rivals_through_the_runner(
    backend, parallel, buffered, cache_bytes
):
    options = {"conflicts": {"user:items": "merge", "app:n": "add"}, "cache_bytes": cache_bytes}
    service, rival = backend.service(**options), backend.service(**options)
    ours = BufferedSessionService(service) if buffered else service
    await service.create_session(**SESSION, state={"user:items": [], "app:n": 0})
    first_is_stored = asyncio.Event()

    def add(state, item):
        return {"user:items": [*state["user:items"], item], "app:n": state["app:n"] + 1}

    async def rival_adds(item):
        session = await rival.create_session(**USER)
        await write(rival, session, add(session.state, item))

    async def first(tool_context):
        await rival_adds("r1")
        tool_context.state.update(add(tool_context.state, "a"))

    async def signal():
        await ours.flush()
        first_is_stored.set()

    async def second(tool_context):
        await first_is_stored.wait()
        await rival_adds("r2")
        tool_context.state.update(add(tool_context.state, "b"))

    def agent(name, *tools):
        return LlmAgent(name=name, model=Replies(replies=[*map(call, tools)]), tools=list(tools))

    root = agent("both", first, signal, second)
    if parallel:
        root = ParallelAgent(
            name="both", sub_agents=[agent("x", first, signal), agent("y", second)]
        )
    await say(Runner(**APP, agent=root, session_service=ours), "go")
    await ours.close()
    state = (await rival.get_session(**SESSION)).state
    assert state == {"user:items": ["r1", "a", "r2", "b"], "app:n": 4}


async def read_modify_write(number, url, policy):
    successes = 0
    async with RedisSessionService(url, conflicts={"user:k": policy}) as service:
        ids = {**USER, "session_id": (await service.create_session(**USER)).id}
        for step in range(250):
            session = await service.get_session(**ids, config=NO_EVENTS)
            if policy == "merge":
                value = [*session.state.get("user:k", []), f"{number}-{step}"]
            else:
                value = session.state.get("user:k", 0) + 1
            try:
                await write(service, session, {"user:k": value})
                successes += 1
            except StateConflictError:
                assert policy == "reject"
    return successes


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["add", "merge", "reject"])
@pytest.mark.one_backend
async def test_four_processes_lose_no_update(extremes, policy):
    successes = sum(await in_processes(4, read_modify_write, extremes.url, policy))
    value = (await extremes.service().get_user_state(**USER))["k"]
    if policy == "merge":
        assert sorted(value) == sorted(
            f"{n}-{s}" for n, s in itertools.product(range(4), range(250))
        )
    elif policy == "add":
        assert value == 1000
    else:
        assert value == successes < 1000


async def test_a_hundred_tasks_on_one_counter_all_finish(real):
    replicas = [real.service(conflicts={"app:n": "add"}) for _ in range(2)]
    sessions = [await replicas[0].create_session(**APP, user_id=f"u{n}") for n in range(100)]
    await asyncio.gather(*(write(replicas[n % 2], sessions[n], {"app:n": 1}) for n in range(100)))
    assert await replicas[0].get_app_state(**APP) == {"n": 100}


@SHARED_KEYS
@pytest.mark.parametrize("contended", [False, True])
@pytest.mark.parametrize(
    ("policy", "values"), [("add", (1, 10, 2, 12)), ("merge", ([1], [9], [1, 2], [9, 1, 2]))]
)
async def test_a_lost_reply_never_applies_a_policy_twice(
    real, wire, key, contended, policy, values
):
    first, rivals, second, expected = values
    service = real.service(conflicts={key: policy})
    ours, theirs = await two_sessions(service)
    if contended:
        await write(service, theirs, {key: rivals})
        await write(service, ours, {key: type(first)()})  # from now on our writes merge
        wire.after("append", lambda: None)
    wire.lose_reply("append")
    await write(service, ours, {key: first})
    await write(service, ours, {key: second})
    assert await stored(service, key) == (expected if contended else second)
    assert len((await service.get_session(**SESSION)).events) == len(ours.events)
