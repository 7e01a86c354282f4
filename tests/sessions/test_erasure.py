"""Work that began before an erasure writes nothing after it. Work that begins later does."""

import asyncio
import contextlib
import contextvars

import pytest
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.apps import App
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.genai import types
from support.agents import Replies, call, say
from support.helpers import APP, SESSION, USER, event, eventually
from support.shopkeeper import IDS, Shop, start

from redis_sessions import RedisArtifactService, RedisMemoryService, Runs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WORDS = types.Part(text="zanzibar")


def writes(service, context):
    memories = [MemoryEntry(content=types.UserContent(WORDS))]
    return [
        lambda: context.save_artifact("note.txt", WORDS),
        lambda: context.save_artifact("user:note.txt", WORDS),
        context.add_session_to_memory,
        lambda: context.add_events_to_memory(events=[event("zanzibar")]),
        lambda: context.add_memory(memories=memories),
        lambda: service.update_state(**USER, delta={"user:k": "zanzibar"}),
        lambda: service.modify_state(**USER, key="user:k", change=lambda _: "zanzibar"),
        lambda: service.create_session(**USER, state={"k": "zanzibar"}),
    ]


async def refusals_of(service, context):
    await service.get_session(**SESSION)  # which must not make it new work
    results = await asyncio.gather(*(w() for w in writes(service, context)), return_exceptions=True)
    return [type(each) for each in results]


def runner_for(agent, service, beside=None):
    beside = beside or service
    companions = {
        "artifact_service": RedisArtifactService(beside),
        "memory_service": RedisMemoryService(beside),
    }
    return Runner(**APP, agent=agent, session_service=service, **companions)


async def erase(service, how):
    await (service.delete_user(**USER) if how == "user" else service.delete_session(**SESSION))
    if how == "replaced":
        await service.create_session(**SESSION)


@pytest.mark.parametrize("companions", ["shared", "by URL", "elsewhere"])
@pytest.mark.parametrize("how", ["user", "session", "replaced"])
async def test_a_tool_that_outlives_an_erasure_stores_nothing(backend, how, companions):
    service, refusals = backend.service(), []
    options = {"prefix": f"{backend.prefix}:other"} if companions == "elsewhere" else {}

    async def tool(tool_context):
        await asyncio.create_task(erase(backend.service(), how), context=outside)
        refusals.extend(await refusals_of(service, tool_context))

    outside = contextvars.Context()
    agent = LlmAgent(name="a", model=Replies(replies=[call(tool)]), tools=[tool])
    runner = runner_for(agent, service, companions != "shared" and backend.service(**options))
    await service.create_session(**SESSION)
    with pytest.raises(Exception, match=r"not found|created again"):
        await say(runner, "zanzibar")
    assert refusals == [SessionNotFoundError] * 8
    assert backend.mentions("zanzibar") == []


@pytest.mark.parametrize("root", ["llm", "sequence", "custom"])
async def test_nor_does_what_follows_the_last_reply(simple, root):
    service, refusals = simple.service(), []

    async def after(callback_context):
        await asyncio.create_task(erase(simple.service(), "user"))
        refusals.extend(await refusals_of(service, callback_context))

    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(
                author="a", invocation_id=ctx.invocation_id, content=types.ModelContent("hi")
            )

    agent = LlmAgent(name="a", model=Replies())
    if root != "llm":
        agent = (
            Custom(name="a") if root == "custom" else SequentialAgent(name="s", sub_agents=[agent])
        )
    agent.after_agent_callback = after
    await service.create_session(**SESSION)
    await say(runner_for(agent, service), "zanzibar")
    assert refusals == [SessionNotFoundError] * 8
    assert simple.mentions("zanzibar") == []


@pytest.mark.parametrize("hook", ["on_user_message", "before_run", "on_event", "after_run"])
async def test_nor_does_a_plugin(simple, hook):
    service, refused = simple.service(), []
    artifacts = RedisArtifactService(service)

    async def callback(**_):
        await asyncio.create_task(erase(simple.service(), "user"), context=contextvars.Context())
        for write in [
            lambda: service.create_session(**USER, state={"user:k": "zanzibar"}),
            lambda: artifacts.save_artifact(**SESSION, filename="upload", artifact=WORDS),
        ]:
            with pytest.raises(SessionNotFoundError) as error:
                await write()
            refused.append(error)

    setattr(plugin := BasePlugin("late"), f"{hook}_callback", callback)
    app = App(name="cafe", root_agent=LlmAgent(name="a", model=Replies()), plugins=[plugin])
    await service.create_session(**SESSION)
    with contextlib.suppress(SessionNotFoundError):
        await say(Runner(app=app, session_service=service), "hi")
    assert len(refused) >= 2 and simple.mentions("zanzibar") == []


async def test_nor_does_a_plain_thread_that_has_the_tools_context(simple):
    service = simple.service()

    async def tool(tool_context):
        await asyncio.create_task(erase(simple.service(), "user"))
        saving = tool_context.save_artifact("note.txt", WORDS)
        await asyncio.get_running_loop().run_in_executor(None, asyncio.run, saving)

    agent = LlmAgent(name="a", model=Replies(replies=[call(tool)]), tools=[tool])
    await service.create_session(**SESSION)
    with pytest.raises(SessionNotFoundError):
        await say(runner_for(agent, service), "hi")
    assert simple.mentions("zanzibar") == []


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_worker_that_one_turn_started_serves_the_users_other_sessions(simple, elsewhere):
    service, jobs, workers = simple.service(), asyncio.Queue(), []
    beside = elsewhere and simple.service(prefix=f"{simple.prefix}:other")

    async def work():
        context = await jobs.get()
        await context.save_artifact("user:a", WORDS)
        ids = {**USER, "session_id": context.session.id}
        await runner.artifact_service.save_artifact(**ids, filename="b", artifact=WORDS)

    async def report(tool_context):
        if workers:
            jobs.put_nowait(tool_context)
            return await workers[0]
        workers.append(asyncio.create_task(work()))

    model = Replies(replies=[call(report), "started", call(report)])
    runner = runner_for(LlmAgent(name="a", model=model, tools=[report]), service, beside)
    for name in "s1", "s2":
        await service.create_session(**USER, session_id=name)
        await say(runner, "hi", name)
        await service.delete_session(**SESSION)
    names = await runner.artifact_service.list_artifact_keys(**USER, session_id="s2")
    assert sorted(names) == ["b", "user:a"]


async def test_a_caller_that_left_its_turn_early_is_free_to_write(simple):
    service = simple.service()
    runner = runner_for(LlmAgent(name="a", model=Replies()), service)
    await service.create_session(**SESSION)
    turn = runner.run_async(**IDS, new_message=types.UserContent("hi"))
    async with contextlib.aclosing(turn):
        await anext(turn)
        await asyncio.create_task(erase(simple.service(), "session"))
        await service.update_state(**USER, delta={"user:k": 1})
    assert await service.get_user_state(**USER) == {"k": 1}


async def test_nor_does_a_turn_whose_own_tool_erases_its_user(simple):
    service = simple.service()

    async def forget_me(tool_context):
        await service.delete_user(**USER)
        await tool_context.add_session_to_memory()

    agent = LlmAgent(name="a", model=Replies(replies=[call(forget_me)]), tools=[forget_me])
    await service.create_session(**SESSION)
    with pytest.raises(SessionNotFoundError):
        await say(runner_for(agent, service), "zanzibar")
    assert simple.mentions("zanzibar") == []


async def test_an_erasure_that_overtakes_a_write_on_its_way_still_holds(real, wire):
    service = real.service()

    async def tool(tool_context):
        wire.before("save_artifact", lambda: erase(real.service(), "user"))
        await tool_context.save_artifact("note.txt", WORDS)

    agent = LlmAgent(name="a", model=Replies(replies=[call(tool)]), tools=[tool])
    await service.create_session(**SESSION)
    with pytest.raises(SessionNotFoundError):
        await say(runner_for(agent, service, real.service()), "hi")
    assert real.mentions("zanzibar") == []


async def test_a_job_cannot_add_a_session_that_was_erased_since_it_read_it(service, backend):
    session = await service.create_session(**SESSION)
    await service.append_event(session, event("zanzibar"))
    await service.delete_user(**USER)
    for each in session, session.model_copy(deep=True):
        with pytest.raises(SessionNotFoundError, match="has been deleted"):
            await RedisMemoryService(service).add_session_to_memory(each)
    assert backend.mentions("zanzibar") == []


@pytest.mark.parametrize("how", ["user", "session"])
async def test_the_caller_of_an_earlier_turn_is_free_to_write_again(simple, how):
    service = simple.service()
    runner = runner_for(LlmAgent(name="a", model=Replies()), service)
    await service.create_session(**SESSION)
    await say(runner, "hi")
    await asyncio.create_task(erase(simple.service(), how))
    saving = runner.artifact_service.save_artifact(**SESSION, filename="a", artifact=WORDS)
    assert await asyncio.create_task(saving) == 0
    await service.update_state(**USER, delta={"user:k": 1})
    await service.create_session(**SESSION)
    await say(runner, "again")


async def test_a_tool_can_use_and_delete_a_session_of_its_own(simple):
    service = simple.service()

    async def delegate(tool_context):
        await service.create_session(**USER, session_id="scratch")
        await say(runner_for(LlmAgent(name="b", model=Replies()), service), "hi", "scratch")
        await service.delete_session(**USER, session_id="scratch")
        await tool_context.save_artifact("note.txt", WORDS)

    agent = LlmAgent(name="a", model=Replies(replies=[call(delegate)]), tools=[delegate])
    await service.create_session(**SESSION)
    await say(runner := runner_for(agent, service), "hi")
    assert await runner.artifact_service.list_artifact_keys(**SESSION) == ["note.txt"]


@pytest.mark.parametrize("how", ["user", "session"])
async def test_a_run_stops_without_waiting_for_its_next_renewal(backend, how):
    service, began, refusals = backend.service(), asyncio.Event(), []

    async def tool(tool_context):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            refusals.extend(await refusals_of(service, tool_context))

    agent = LlmAgent(name="a", model=Replies(replies=[call(tool)]), tools=[tool])
    await service.create_session(**SESSION)
    async with Runs(runner_for(agent, service), lease=3600) as runs:
        await runs.start(**IDS, new_message=types.UserContent("zanzibar"))
        await began.wait()
        await erase(backend.service(), how)
        await eventually(lambda: refusals)
    assert refusals == [SessionNotFoundError] * 8
    assert backend.mentions("zanzibar") == []


async def test_a_run_does_not_create_its_erased_session_again(simple, wire):
    service, shop = simple.service(), Shop()
    await service.create_session(**SESSION)
    wire.after("accept_run", lambda: erase(simple.service(), "user"))
    async with Runs(shop.runner(service, auto_create_session=True), lease=3600) as runs:
        await start(runs, "zanzibar")
        await eventually(lambda: wire.all_fired)
    assert await service.get_session(**SESSION) is None
