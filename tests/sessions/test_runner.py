"""Two service instances behind ADK's real Runner."""

import itertools

import pytest
from cafe.agent import root_agent
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.errors import StaleSessionError
from google.adk.runners import Runner
from google.adk.sessions import BufferedSessionService
from google.adk.tools import FunctionTool
from google.genai import types
from support.agents import Replies, call, say
from support.helpers import APP, SESSION, USER, event, in_processes, texts

from redis_sessions import RedisSessionService


@pytest.fixture(params=["copied", "shared"])
async def runners(request, backend):
    """Builds two runners, and in the end checks their caches against the store."""
    services = [backend.service(share_events=request.param == "shared") for _ in range(2)]
    await services[0].create_session(**SESSION)

    def build(agent=root_agent, **options):
        app = App(name="cafe", root_agent=agent, **options)
        return [Runner(app=app, session_service=service) for service in services]

    yield build
    stored = await backend.service().get_session(**SESSION)
    assert [await service.get_session(**SESSION) for service in services] == [stored, stored]


async def load(runner):
    return await runner.session_service.get_session(**SESSION)


async def test_replicas_take_turns_calling_tools(runners):
    a, b = runners()
    await say(a, "An oat latte, please")
    await say(b, "I am allergic to nuts")
    await say(a, "An almond croissant, please")
    await say(b, "An espresso, please")
    session = await load(a)
    assert len(session.events) == 16
    assert "Sorry, the almond croissant contains nuts." in texts(session.events)
    assert session.state == {
        "current_order": ["oat latte", "espresso"],
        "last_reply": "Coming up. Your order: oat latte, espresso.",
        "user:dietary_preferences": ["nuts"],
        "app:orders": 2,
    }
    await b.session_service.create_session(**USER, session_id="new")
    assert texts(await say(b, "Hello", "new")) == ["Welcome back! I remember: no nuts."]


async def test_streaming_stores_only_whole_events(runners):
    a, b = runners()
    streamed = await say(a, "Hello", run_config=RunConfig(streaming_mode=StreamingMode.SSE))
    assert sum(bool(each.partial) for each in streamed) > 3
    assert (await load(b)).events[1:] == streamed[-1:]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_parallel_branches(runners):
    branches = [LlmAgent(name=name, model=Replies(), output_key=f"user:{name}") for name in "xyz"]
    a, b = runners(ParallelAgent(name="all", sub_agents=branches))
    await say(a, "go")
    await say(b, "again")
    session = await load(a)
    assert len(session.events) == 8
    assert session.state == {"user:x": "done", "user:y": "done", "user:z": "done"}


async def test_compaction(runners):
    summarizer = LlmEventSummarizer(llm=Replies(replies=["one", "two"]))
    config = EventsCompactionConfig(compaction_interval=2, overlap_size=1, summarizer=summarizer)
    a, b = runners(events_compaction_config=config)
    for runner in (a, b, b, a):
        await say(runner, "An espresso, please")
    compactions = [e.actions.compaction for e in (await load(b)).events if e.actions.compaction]
    assert [each.compacted_content.parts[0].text for each in compactions] == ["one", "two"]


async def test_rewind(runners):
    a, b = runners()
    await say(a, "An oat latte, please")
    regretted = await say(a, "An espresso, please")
    await b.rewind_async(
        user_id="ada", session_id="s1", rewind_before_invocation_id=regretted[0].invocation_id
    )
    await say(a, "A flat white, please")
    assert (await load(b)).state["current_order"] == ["oat latte", "flat white"]


async def test_a_confirmation_is_resumed_on_the_other_replica(runners):
    def pay(amount: int, tool_context):
        tool_context.state["paid"] = amount
        return {"ok": True}

    agent = LlmAgent(
        name="till",
        model=Replies(replies=[call(pay, amount=4)]),
        tools=[FunctionTool(pay, require_confirmation=True)],
    )
    a, b = runners(agent, resumability_config=ResumabilityConfig(is_resumable=True))
    (asking,) = [each for each in await say(a, "pay") if each.long_running_tool_ids]
    assert "paid" not in (await load(b)).state
    request = asking.get_function_calls()[0]
    answer = types.FunctionResponse(id=request.id, name=request.name, response={"confirmed": True})
    await say(b, types.Part(function_response=answer), invocation_id=asking.invocation_id)
    assert (await load(a)).state["paid"] == 4


async def test_buffered_session_service(backend):
    await backend.service().create_session(**SESSION)
    for item in ("espresso", "oat latte", "flat white"):
        async with BufferedSessionService(backend.service()) as buffered:
            await say(
                Runner(**APP, agent=root_agent, session_service=buffered), f"A {item}, please"
            )
    session = await backend.service().get_session(**SESSION)
    assert len(session.events) == 12
    assert session.state["current_order"] == ["espresso", "oat latte", "flat white"]


async def append_reloading_when_stale(number, url):
    acknowledged = []
    async with RedisSessionService(url) as service:
        while len(acknowledged) < 100:
            session = await service.get_session(**SESSION)
            appended = event("hi", {"count": session.state["count"] + 1})
            try:
                acknowledged.append((await service.append_event(session, appended)).id)
            except StaleSessionError:
                continue
    return acknowledged


@pytest.mark.slow
@pytest.mark.one_backend
async def test_four_processes_append_to_one_session(extremes):
    await extremes.service().create_session(**SESSION, state={"count": 0})
    acknowledged = await in_processes(4, append_reloading_when_stale, extremes.url)
    session = await extremes.service().get_session(**SESSION)
    assert sorted(each.id for each in session.events) == sorted(itertools.chain(*acknowledged))
    assert session.state["count"] == 400
