"""Two sessions change one key, and nobody has chosen a policy."""

import asyncio
import copy
import json
import pickle
import re

import pytest
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.adk.tools import AgentTool
from google.genai import types
from pydantic import BaseModel
from support.agents import Replies, call, say
from support.helpers import APP, SESSION, USER, event, take, write

from redis_sessions import RedisSessionService, StateConflictError

SHARED_KEYS = pytest.mark.parametrize("key", ["user:k", "app:k"])


async def two_sessions(service, state=None):
    ours = await service.create_session(**SESSION, state=state)
    return ours, await service.create_session(**USER, session_id="s2")


async def stored(service, key):
    return (await service.get_session(**SESSION)).state[key]


async def both_talk(backend, agent, state=None):
    """Two conversations at once, on two replicas. Gives what each raised, if anything."""
    await two_sessions(backend.service(), state)
    turns = (
        say(Runner(**APP, agent=agent(name), session_service=backend.service()), "go", name)
        for name in ("s1", "s2")
    )
    results = await asyncio.gather(*turns, return_exceptions=True)
    return [each for each in results if isinstance(each, Exception)]


def calling(tool, **fields):
    def agent(name):
        model = Replies(replies=[call(tool, name=name)])
        return LlmAgent(name="a", model=model, tools=[tool], **fields)

    return agent


@pytest.mark.parametrize("state", [None, {"user:avoids": ["dairy"]}])
@pytest.mark.parametrize("style", ["copy", "in place", "set"])
async def test_two_conversations_each_add_an_allergy(backend, caplog, style, state):
    both_have_read = asyncio.Barrier(2)

    async def avoid(name: str, tool_context):
        avoids = tool_context.state.get("user:avoids", [])
        await both_have_read.wait()
        if style == "in place":
            avoids.append(name)
        else:
            avoids = [*avoids, name] if style == "copy" else {*avoids, name}
        tool_context.state["user:avoids"] = avoids

    assert await both_talk(backend, calling(avoid, instruction="{user:avoids?}"), state) == []
    expected = ["dairy"] * bool(state) + ["s1", "s2"]
    assert sorted(await stored(backend.service(), "user:avoids")) == expected
    assert "overwritten" not in caplog.text


async def test_the_second_of_two_increments_is_refused_and_its_policy_can_be_pasted(backend):
    both_have_read = asyncio.Barrier(2)

    async def count(name: str, tool_context):
        before = tool_context.state.get("app:n", 0)
        await both_have_read.wait()
        tool_context.state["app:n"] = before + 1

    (error,) = await both_talk(backend, calling(count))
    assert (type(error), error.keys) == (StateConflictError, ["app:n"])
    assert 'add=app:n in the URL, or conflicts={"app:n": "add"}' in str(error)
    assert await stored(backend.service(), "app:n") == 1


@pytest.mark.parametrize("key", ["app:a&b=c #[1]*", "user:é\n\"'"])
@pytest.mark.parametrize(
    ("base", "theirs", "ours", "result"),
    [(0, 1, 1, 2), ("", "hush", "quiet", "quiet"), (["hush"], [], [], [])],
)
async def test_what_the_error_advises_works_as_it_stands(simple, key, base, theirs, ours, result):
    async def race(service):
        await service.delete_user(**USER)
        first, second = await two_sessions(service, {key: base})
        assert first.state[key] == base
        await write(service, second, {key: theirs})
        await write(service, first, {key: ours})
        return await stored(service, key)

    with pytest.raises(StateConflictError) as caught:
        await race(simple.service())
    advice = re.search(r"set (\S+) in the URL, or conflicts=(\{.*\})", str(caught.value))
    assert "hush" not in str(caught.value)
    assert await race(simple.service(conflicts=json.loads(advice[2]), prefix="k")) == result
    async with RedisSessionService(f"{simple.url}&{advice[1]}", prefix="u") as service:
        assert await race(service) == result


@pytest.mark.parametrize("beside_an_agent_tool", [False, True])
async def test_two_assignments_both_go_through(backend, caplog, beside_an_agent_tool):
    both_are_here = asyncio.Barrier(2)

    async def see(name: str, tool_context):
        await both_are_here.wait()
        tool_context.state["app:last_seen"] = name
        return tool_context.state["app:last_seen"]

    def agent(name):
        helper = AgentTool(LlmAgent(name="helper", model=Replies()))
        asking = [types.Part.from_function_call(name="helper", args={"request": "hi"})]
        replies = [*asking * beside_an_agent_tool, *[call(see, name=name)] * 2]
        return LlmAgent(name="a", model=Replies(replies=replies), tools=[see, helper])

    assert await both_talk(backend, agent, {"app:last_seen": "nobody"}) == []
    assert await stored(backend.service(), "app:last_seen") in ("s1", "s2")
    assert "'app:last_seen' was overwritten" in caplog.text


class Profile(BaseModel):
    name: str
    visits: int = 1


@pytest.mark.parametrize("schema", [None, Profile])
async def test_an_output_key_is_assigned_even_if_the_instruction_shows_it(simple, schema):
    both_have_read = asyncio.Barrier(2)

    async def wait(callback_context, llm_request):
        await both_have_read.wait()

    def agent(name):
        return LlmAgent(
            name="a",
            model=Replies(replies=[json.dumps({"name": name})]),
            instruction="So far: {user:profile?}",
            output_key="user:profile",
            output_schema=schema,
            before_model_callback=wait,
        )

    assert await both_talk(simple, agent) == []
    outputs = [{"name": name} for name in ("s1", "s2")]
    outputs = [each | {"visits": 1} if schema else json.dumps(each) for each in outputs]
    assert await stored(simple.service(), "user:profile") in outputs


async def test_a_custom_agents_reply_does_not_make_its_count_an_assignment(simple):
    both_have_read = asyncio.Barrier(2)

    class Counter(BaseAgent):
        async def _run_async_impl(self, ctx):
            actions = EventActions(state_delta={"app:n": ctx.session.state.get("app:n", 0) + 1})
            await both_have_read.wait()
            yield Event(author=self.name, content=types.ModelContent("counted"), actions=actions)

    (error,) = await both_talk(simple, lambda name: Counter(name="counter"))
    assert error.keys == ["app:n"]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("user:bigquery_token_cache", ["old", "a", "b"]),
        ("user:k", [{"auth_type": "apiKey", "api_key": name} for name in ("old", "a", "b")]),
    ],
)
async def test_a_credential_is_never_refused_or_mixed(simple, key, values):
    service = simple.service()
    ours, theirs = await two_sessions(service, {key: values[0]})
    assert ours.state[key] == values[0]
    await write(service, theirs, {key: values[1]})
    await write(service, ours, {key: values[2]})
    assert await stored(service, key) == values[2]


@pytest.mark.parametrize(
    "holding",
    [
        lambda *names: [{"name": name, "auth_type": "oauth2"} for name in names],
        lambda *names: {name: {"auth_type": "apiKey", "api_key": name} for name in names},
        lambda *names: {"auth_type": "oauth2", "services": [*names]},
    ],
)
async def test_a_value_that_only_holds_or_resembles_a_credential_keeps_both_changes(
    simple, holding
):
    service = simple.service()
    ours, theirs = await two_sessions(service, {"user:apis": holding("old")})
    assert ours.state["user:apis"] == holding("old")
    await write(service, theirs, {"user:apis": holding("old", "a")})
    await write(service, ours, {"user:apis": holding("old", "b")})
    assert await stored(service, "user:apis") == holding("old", "a", "b")


def through_json(session):
    return Session.model_validate_json(session.model_dump_json())


@SHARED_KEYS
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, through_json, lambda each: pickle.loads(pickle.dumps(each))]
)
async def test_a_copy_of_a_session_counts_as_having_read_it(simple, key, copied, state):
    service, items = simple.service(), f"{key}s"
    ours, theirs = await two_sessions(service, {key: 0, items: []} if state else None)
    ours = copied(ours)
    await write(service, theirs, {key: 1, items: ["nuts"]})
    with pytest.raises(StateConflictError):
        await write(service, ours, {key: 1})
    await write(service, ours, {items: ["soy"]})
    assert await stored(service, items) == ["nuts", "soy"]


@pytest.mark.parametrize(
    "read",
    [
        lambda state: state["app:n"],
        lambda state: state.get("app:n"),
        lambda state: state.setdefault("app:n", 0),
        lambda state: "app:n" in state,
        lambda state: {**state},
        lambda state: state | {},
        lambda state: list(state.values()),
        *(dict, json.dumps, copy.copy, copy.deepcopy, lambda state: state.copy()),
    ],
)
async def test_every_way_to_read_a_dict_counts(simple, read):
    service = simple.service()
    ours, theirs = await two_sessions(service, {"app:n": 0})
    read(ours.state)
    await write(service, theirs, {"app:n": 1})
    await service.append_event(ours, event("this refreshes nothing that was read"))
    with pytest.raises(StateConflictError):
        await write(service, ours, {"app:n": 1})


async def test_a_read_after_ones_own_write_is_no_read_until_that_is_stored(simple):
    service = simple.service()
    ours, theirs = await two_sessions(service)
    ours.state["app:n"] = 7
    await write(service, theirs, {"app:n": 1})
    await write(service, ours, {"app:n": ours.state["app:n"]})
    count = ours.state["app:n"]
    await write(service, theirs, {"app:n": 8})
    with pytest.raises(StateConflictError):
        await write(service, ours, {"app:n": count + 1})


async def test_a_refused_count_stays_refused_on_a_reloaded_session(simple):
    service = simple.service()
    ours, theirs = await two_sessions(service, {"app:n": 0})
    counted = event(delta={"app:n": ours.state["app:n"] + 1})
    await write(service, theirs, {"app:n": 1})
    for session in ours, await service.get_session(**SESSION):
        with pytest.raises(StateConflictError):
            await service.append_event(session, counted)


async def test_an_append_refreshes_the_unread_keys_in_its_own_round_trip(backend, wire):
    service = backend.service()
    ours, _ = await two_sessions(service, {"user:read": 0, "user:gone": 0, "own": 0})
    assert ours.state["user:read"] == 0
    changes = {"user:read": 1, "user:new": 1, "own": 1, "app:k": 1}
    await service.update_state(**SESSION, delta=changes, remove=["user:gone"])
    wire.reset()
    await service.append_event(ours, event("hi"))
    in_reach = {"app:k": 1} if backend.partitions == 1 else {}
    assert ours.state == {"user:read": 0, "user:new": 1, "own": 1} | in_reach
    await write(service, ours, {"user:new": ours.state["user:new"] + 1})
    assert wire.trips == ["append", "append"]


async def test_an_append_brings_no_state_that_only_it_has_changed(backend, wire):
    service = backend.service()
    session = await service.create_session(**SESSION, state={"k": 0, "user:k": 0})
    wire.reset()
    for delta in {"k": 1, "user:k": 1}, None, {"user:other": 1}, None:
        await write(service, session, delta)
    assert [reply[2] for reply in wire.replies] == [[]] * 4


async def test_a_tool_counts_from_the_value_of_its_own_moment(simple):
    service = simple.service()
    await service.create_session(**SESSION, state={"app:n": 0})

    async def think(callback_context, llm_request):
        await service.modify_state(**APP, key="app:n", change=lambda n: n + 10)

    def count(tool_context):
        tool_context.state["app:n"] += 1

    model = Replies(replies=[call(count), call(count)])
    agent = LlmAgent(name="a", model=model, tools=[count], before_model_callback=think)
    await say(Runner(**APP, agent=agent, session_service=service), "go")
    assert await service.get_app_state(**APP) == {"n": 32}


@pytest.mark.parametrize(
    ("policy", "theirs", "ours", "result"),
    [("merge", ["nuts"], ["soy"], ["nuts", "soy"]), ("add", 10, 1, 11), ("reject", 1, 2, None)],
)
async def test_a_refresh_moves_no_base_until_the_key_is_read(simple, policy, theirs, ours, result):
    service = simple.service(conflicts={"user:k": policy})
    session, other = await two_sessions(service)
    await write(service, other, {"user:k": theirs})
    await service.append_event(session, event("hi"))
    if result is None:
        with pytest.raises(StateConflictError):
            await write(service, session, {"user:k": ours})
    else:
        await write(service, session, {"user:k": ours})
        assert await stored(service, "user:k") == result


async def test_an_assignment_over_a_refreshed_value_is_reported(simple):
    service = simple.service()
    ours, theirs = await two_sessions(service)
    await write(service, theirs, {"user:k": 1})
    await service.append_event(ours, event("hi"))
    async with service.subscribe(**USER) as changes:
        await write(service, ours, {"user:k": 2})
        assert (await take(changes, 1))[0].overwritten == ["user:k"]
