"""Shapes of agent that must go on where they were. tests/crashes searches for more."""

import asyncio
import contextlib
from typing import Any

import pytest
from google.adk.agents import (
    BaseAgent,
    LlmAgent,
    LoopAgent,
    ParallelAgent,
    RunConfig,
    SequentialAgent,
)
from google.adk.agents.run_config import StreamingMode
from google.adk.code_executors import UnsafeLocalCodeExecutor
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types
from support.helpers import SESSION, event
from support.shopkeeper import ANSWER, finish, start, stop_at, story

any_app = pytest.mark.parametrize("resumable", [None, True], ids=["undeclared", "resumable"])


def steps(shop, **fields):
    return [shop.agent(f"{n}er", calls={n: {}}, **fields) for n in ("refund", "search")]


async def stop_and_finish(step, shop, service, root, tools="", **replica):
    run = await stop_at(step, shop, service, tools, {"root": root(), **replica})
    return await finish(run, shop, service, root=root(), **replica)


async def stop_behind(said, wire, shop, service, root, run_config=None, **replica):
    """The replica stops as soon as the session's story ends with `said`."""
    has_stopped = asyncio.Event()

    async def look():
        if story((await service.get_session(**SESSION)).events)[-len(said) :] != said:
            return wire.after("append", look)
        has_stopped.set()
        await asyncio.Future()

    await service.create_session(**SESSION)
    wire.after("append", look)
    async with shop.replica(service, root(), **replica) as runs, asyncio.timeout(20):
        run = await start(runs, run_config=run_config)
        await has_stopped.wait()
    return await finish(run, shop, service, root=root(), **replica)


@any_app
@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent])
async def test_every_step_behind_a_transfer_is_done(service, shop, kind, resumable):
    def root():
        return shop.front_desk(kind(name="checkout", sub_agents=steps(shop)))

    told, ended = await stop_and_finish("refund", shop, service, root, resumable=resumable)
    assert (ended.status, sorted(shop.calls())) == ("succeeded", ["refund", "search"])
    assert told.count("all done") == 2


@any_app
async def test_a_loop_makes_the_rounds_that_are_left(service, shop, resumable):
    def root():
        return shop.front_desk(LoopAgent(name="loop", max_iterations=3, sub_agents=steps(shop)))

    _, ended = await stop_and_finish("search", shop, service, root, resumable=resumable)
    assert (ended.status, shop.calls()) == ("succeeded", ["refund", "search"] * 3)


@any_app
@pytest.mark.one_backend
async def test_no_step_is_done_again_after_the_last_answer(wire, extremes, shop, resumable):
    def root():
        without_history = steps(shop, include_contents="none")
        return shop.front_desk(SequentialAgent(name="checkout", sub_agents=without_history))

    said, service = ["result search", "all done"], extremes.service()
    _, ended = await stop_behind(said, wire, shop, service, root, resumable=resumable)
    assert (ended.status, shop.calls()) == ("succeeded", ["refund", "search"])


@any_app
@pytest.mark.one_backend
async def test_a_transfer_that_was_only_called_is_made(wire, extremes, shop, resumable):
    said, service = ["call transfer_to_agent"], extremes.service()
    told, _ = await stop_behind(said, wire, shop, service, shop.front_desk, resumable=resumable)
    assert [each for each in told if each != "restart"] == [
        *("call transfer_to_agent", "result transfer_to_agent"),
        *ANSWER,
    ]


@any_app
@pytest.mark.one_backend
@pytest.mark.parametrize("mode", ["single_turn", "task"])
async def test_the_root_answers_after_its_sub_agent(wire, extremes, shop, mode, resumable):
    calls = {"single_turn": {"refund": {}}, "task": {"finish_task": {"result": "ok"}}}[mode]

    def root():
        helper = shop.agent("helper", mode=mode, calls=calls)
        return shop.agent(calls={"helper": {"request": "please"}}, sub_agents=[helper])

    said = {"single_turn": ["all done"], "task": ["result finish_task"]}[mode]
    told, ended = await stop_behind(said, wire, shop, extremes.service(), root, resumable=resumable)
    assert told[told.index("result helper") + 1 :] == ANSWER
    assert (ended.status, shop.calls()) == ("succeeded", ["refund"] * (mode == "single_turn"))


@any_app
@pytest.mark.one_backend
async def test_a_job_that_never_began_is_closed(wire, extremes, shop, resumable):
    def root():
        return shop.agent(calls={"ask_manager": {}})

    said, service = ["call ask_manager"], extremes.service()
    told, ended = await stop_behind(said, wire, shop, service, root, resumable=resumable)
    assert (ended.status, told[-5:]) == ("succeeded", ["closed ask_manager", *ANSWER])


@any_app
@pytest.mark.one_backend
async def test_the_callback_after_the_last_answer_runs_once(wire, extremes, shop, resumable):
    saved = []

    def root():
        return shop.agent(after_agent_callback=lambda callback_context: saved.append("memory"))

    service = extremes.service()
    told, ended = await stop_behind(["all done"], wire, shop, service, root, resumable=resumable)
    assert (ended.status, told.count("all done"), saved) == ("succeeded", 1, ["memory"])


@pytest.mark.parametrize(
    ("repeatable", "status", "entries"), [([], "interrupted", 1), (["own"], "succeeded", 2)]
)
async def test_a_custom_agent_runs_again_only_if_it_may(service, shop, repeatable, status, entries):
    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            await shop.step("own code")
            yield Event(author=self.name, invocation_id=ctx.invocation_id)

    def root():
        return SequentialAgent(name="root", sub_agents=[shop.agent(), Own(name="own")])

    options = {"repeatable_tools": repeatable}
    _, ended = await stop_and_finish("own code", shop, service, root, "refund", **options)
    assert (ended.status, shop.reached["own code"], shop.calls()) == (status, entries, ["refund"])


class Scripted(BaseLlm):
    """It gives each reply as a whole event."""

    model: str = "scripted"
    replies: Any

    async def generate_content_async(self, llm_request, stream=False):
        for reply in self.replies(llm_request.contents[-1].parts[-1]):
            yield LlmResponse(content=types.ModelContent(reply))


@pytest.mark.one_backend
@pytest.mark.parametrize("is_thought", [False, True], ids=["streamed", "thought"])
async def test_text_that_a_call_may_follow_is_not_taken_for_the_end(
    wire, extremes, shop, is_thought
):
    def root():
        call = types.Part.from_function_call(name="refund", args={})
        model = Scripted(replies=lambda _: [types.Part(text="Let me", thought=is_thought), call])
        return shop.agent().clone({"model": model})

    config = None if is_thought else RunConfig(streaming_mode=StreamingMode.SSE)
    _, ended = await stop_behind(["Let me"], wire, shop, extremes.service(), root, config)
    assert (ended.status, shop.calls()) == ("interrupted", [])


@pytest.mark.one_backend
async def test_code_that_was_about_to_run_is_closed(wire, extremes, shop):
    def replies(last):
        return ["it is unknown" if "outcome is unknown" in str(last) else "```python\n1 / 0\n```"]

    def root():
        executor = UnsafeLocalCodeExecutor()
        return LlmAgent(name="coder", model=Scripted(replies=replies), code_executor=executor)

    told, ended = await stop_behind(["please ", None], wire, shop, extremes.service(), root)
    assert (ended.status, told[-2:]) == ("succeeded", ["it is unknown", "end"])


async def test_a_window_of_recent_events_still_has_the_whole_turn(service, shop):
    config = RunConfig(get_session_config=GetSessionConfig(num_recent_events=1))
    await service.append_events(await service.get_session(**SESSION), [event("a"), event("b")])
    run = await stop_at("answer", shop, service, "refund", run_config=config)
    await finish(run, shop, service)
    first, again = ([each.parts for each in prompt] for prompt in shop.prompts[-2:])
    assert len(first) == 4 and again == first


class Credits(BasePlugin):
    """It lets each agent, and the run, begin once."""

    def __init__(self):
        super().__init__("credits")
        self.has_run, self.ended = False, []

    async def before_run_callback(self, *, invocation_context):
        had_run, self.has_run = self.has_run, True
        return types.ModelContent("refused") if had_run else None

    async def before_agent_callback(self, *, agent, callback_context):
        if agent.name in callback_context.state:
            return types.ModelContent("refused")
        callback_context.state[agent.name] = "paid"

    async def after_agent_callback(self, *, agent, callback_context):
        self.ended.append(agent.name)


@pytest.mark.parametrize("step", ["refund", "answer"])
async def test_a_plugin_decides_once_and_sees_each_end_once(service, shop, step):
    plugins = [Credits()]
    told, ended = await stop_and_finish(
        step, shop, service, shop.pipeline, "refund", plugins=plugins
    )
    assert (ended.status, told[-2:]) == ("succeeded", ["all done", "end"])
    assert plugins[0].ended == ["greeter", "clerk", "pipeline"]


def log_in(tool_context):
    tool_context.state["temp:token"] = "abc"
    return {}


def carelessly(state):
    with contextlib.suppress(Exception):
        return state["temp:token"]


@pytest.mark.parametrize(
    ("read", "status"),
    [
        (lambda state: state.get("temp:other"), "succeeded"),
        (lambda state: state.update({"temp:token": "new"}) or state.to_dict(), "succeeded"),
        (lambda state: state.get("temp:token"), "interrupted"),
        (lambda state: state.to_dict(), "interrupted"),
        (carelessly, "interrupted"),
    ],
    ids=["another", "set anew", "by name", "all", "carelessly"],
)
@pytest.mark.parametrize("is_parallel", [False, True], ids=["earlier", "beside"])
async def test_a_run_goes_on_until_it_needs_a_temp_key_that_is_gone(
    simple, service, shop, read, status, is_parallel
):
    def use(tool_context):
        return {"found": str(read(tool_context.state))}

    def root():
        calls = [["log_in", "refund"]] if is_parallel else [["log_in"], ["refund"]]
        agents = [
            shop.agent(f"a{n}", calls={name: {} for name in names}, tools=[log_in, use])
            for n, names in enumerate([*calls, ["use"], ["search"]])
        ]
        return SequentialAgent(name="root", sub_agents=agents)

    run = await stop_at("refund", shop, service, "", {"root": root()})
    assert not simple.mentions("temp:")
    _, ended = await finish(run, shop, service, root=root())
    assert (ended.status, "search" in shop.calls()) == (status, status == "succeeded")


async def test_a_run_does_not_go_on_in_a_tree_that_has_lost_its_agent(service, shop):
    run = await stop_at("refund", shop, service, "refund", {"root": shop.pipeline()})
    changed = SequentialAgent(name="pipeline", sub_agents=[shop.agent("cashier")])
    told, ended = await finish(run, shop, service, root=changed)
    assert (ended.status, told[-2:]) == ("interrupted", ["closed refund", "end"])
    assert shop.calls() == ["refund"]
