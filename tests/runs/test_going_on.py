"""Shapes of agent that must go on where they were. tests/crashes searches for more."""

import asyncio
import contextlib

import pytest
from google.adk.agents import BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event
from support.helpers import SESSION
from support.shopkeeper import ANSWER, finish, start, stop_at, story

any_app = pytest.mark.parametrize("resumable", [None, True], ids=["undeclared", "resumable"])


def steps(shop, **fields):
    return [shop.agent(f"{n}er", calls={n: {}}, **fields) for n in ("refund", "search")]


async def stop_and_finish(step, shop, service, root, tools="", **replica):
    run = await stop_at(step, shop, service, tools, {"root": root(), **replica})
    return await finish(run, shop, service, root=root(), **replica)


async def stop_behind(said, wire, shop, service, root, **replica):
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
        run = await start(runs)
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
