"""A run goes on when its replica stops, and never repeats a tool unasked."""

import asyncio
import os
import signal

import pytest
from google.adk.agents import RunConfig
from google.adk.agents.run_config import StreamingMode
from google.genai import types
from support.helpers import SESSION, event, eventually, processes, run_async
from support.shopkeeper import ANSWER, IDS, Shop, end_of, finish, frames_of, start, stop_at, story

from redis_sessions import RedisSessionService


async def test_every_store_hands_a_run_over(backend, shop):
    await backend.service().create_session(**SESSION)
    run = await stop_at("refund", shop, backend.service(), "refund")
    async with shop.replica(backend.service()):  # nobody asks for the run
        await shop.reaching("answer")
    assert shop.calls() == ["refund"]
    assert (await finish(run, shop, backend.service()))[1].status == "succeeded"


@pytest.mark.parametrize("root", ["agent", "pipeline", "front_desk"])
@pytest.mark.parametrize("tools", ["refund", "search refund"])
async def test_an_interrupted_call_is_closed_and_the_model_told(service, shop, root, tools):
    build = getattr(shop, root)
    run = await stop_at("refund", shop, service, tools, {"root": build()})
    told, ended = await finish(run, shop, service, root=build())
    kept = ["result search"] * ("search" in tools)
    assert told[told.index("restart") + 1 :] == [*kept, "closed refund", *ANSWER]
    assert (ended.status, ended.attempt, shop.calls()) == ("succeeded", 2, tools.split())
    ((*finished, closed),) = shop.results_seen
    assert finished == [{"done": "search"}] * len(kept)
    assert "interrupted" in closed["error"] and "unknown" in closed["error"]
    assert shop.reached["welcome"] == (root == "pipeline")


async def test_a_repeatable_tool_runs_again_under_the_same_call_id(service, shop):
    run = await stop_at("search", shop, service, "search")
    told, _ = await finish(run, shop, service, repeatable_tools=["sea*"])
    assert told == ["call search", "restart", "result search", *ANSWER]
    assert shop.ledger == [shop.ledger[0]] * 2


async def test_of_parallel_calls_only_the_repeatable_one_runs_again(service, shop):
    gate = shop.hold("search")
    run = await stop_at("refund", shop, service, "search refund")
    gate.set()
    told, ended = await finish(run, shop, service, repeatable_tools=["search"])
    assert (ended.status, shop.calls()) == ("succeeded", ["search", "refund", "search"])
    assert told[2:] == ["restart", "closed refund", "result search", *ANSWER]
    assert [len(results) for results in shop.results_seen] == [2]


async def test_an_interrupted_answer_restarts_and_repeats_no_tool(service, shop):
    config = RunConfig(streaming_mode=StreamingMode.SSE)
    gate = shop.hold("answer")
    async with shop.replica(service) as runs:
        run = await start(runs, "refund", run_config=config)
        await anext(f async for f in runs.follow(**IDS, run_id=run.id) if f.event.partial)
    gate.set()
    told, _ = await finish(run, shop, service)
    assert told == ["call refund", "result refund", "all ", "restart", *ANSWER]
    assert shop.calls() == ["refund"]


@pytest.mark.parametrize(
    ("resumable", "options", "cause"),
    [
        (False, {}, "not resumable"),
        (None, {"state_delta": {"temp:token": 1}}, "temp:"),
        (None, {"run_config": RunConfig(custom_metadata={"lock": object()})}, "run_config"),
    ],
)
async def test_a_run_that_cannot_go_on_is_interrupted(service, shop, resumable, options, cause):
    run = await stop_at("search", shop, service, "search", {"resumable": resumable}, **options)
    async with shop.replica(service, resumable=resumable, repeatable_tools=["*"]) as runs:
        frames = await frames_of(runs, run)
    assert story(frames) == ["call search", "closed search", "end"]
    ended = frames[-1].run
    assert (ended.status, ended.attempt, shop.calls()) == ("interrupted", 2, ["search"])
    assert cause in ended.error


async def test_a_new_run_does_not_overtake_one_that_waits_to_be_adopted(service, shop):
    async with service.turn(**SESSION), shop.replica(service) as runs:
        await start(runs, "refund")
    async with shop.replica(service) as runs:
        await end_of(runs, await start(runs, "search"))
    assert shop.calls() == ["refund", "search"]


async def test_three_attempts_are_the_most(service, shop):
    run = await stop_at("search", shop, service, "search")
    shop.hold("search")
    for attempt in (2, 3):
        async with shop.replica(service, repeatable_tools=["search"]):
            await shop.reaching("search", attempt)
    told, ended = await finish(run, shop, service, repeatable_tools=["search"])
    assert told == ["call search", "restart", "restart", "closed search", "end"]
    assert (ended.status, ended.attempt) == ("interrupted", 3)


async def test_a_run_that_had_not_begun_starts_elsewhere_unless_it_cannot_move(service, shop):
    async with service.turn(**SESSION), shop.replica(service, resumable=False) as runs:
        stays = await start(runs, "search", state_delta={"temp:token": 1})
        moves = await start(runs, "refund", state_delta={"k": 1})
    told, ended = await finish(moves, shop, service, resumable=False)
    assert (told, ended.attempt) == (["call refund", "result refund", *ANSWER], 1)
    assert (await service.get_session(**SESSION)).state == {"k": 1}
    assert (await finish(stays, shop, service))[1].status == "interrupted"


@pytest.mark.parametrize("root", ["agent", "pipeline", "front_desk"])
async def test_a_stop_after_any_write_gives_one_whole_turn(extremes, wire, root):
    """The replica stops with the write stored and its reply unread."""
    service, stored = extremes.service(), 0
    while True:
        shop, stopped = Shop(), asyncio.Event()
        await service.delete_session(**SESSION)
        await service.create_session(**SESSION)
        for _ in range(stored):
            wire.after("append", lambda: None)
        wire.after("append", lambda stopped=stopped: stopped.set() or asyncio.Future())
        async with shop.replica(service, getattr(shop, root)()) as runs:
            run = await start(runs, "refund")
            ending = asyncio.create_task(end_of(runs, run))
            await eventually(lambda a=stopped, b=ending: a.is_set() or b.done())
            ending.cancel()
        if not stopped.is_set():
            break
        told, ended = await finish(run, shop, service, root=getattr(shop, root)())
        said = story((await service.get_session(**SESSION)).events)
        assert (ended.status, len(shop.ledger) <= 1) == ("succeeded", True), said
        for once in ("please refund", "all done"):
            assert said.count(once) == 1, said
        assert said.count("welcome") == (root == "pipeline"), said
        assert [each for each in told if each not in ("restart", "all ", "done", "end")] == said[1:]
        stored += 1
    wire.forget_plans()
    assert stored >= 4


async def test_an_approved_tool_is_not_run_twice(service, shop):
    async with shop.replica(service) as runs:
        frames = await frames_of(runs, await start(runs, "write_off"))
    assert (frames[-1].run.status, shop.calls()) == ("succeeded", [])
    calls = [call for f in frames if f.event for call in f.event.get_function_calls()]
    answer = types.FunctionResponse(
        id=calls[-1].id, name=calls[-1].name, response={"confirmed": True}
    )
    approval = types.UserContent([types.Part(function_response=answer)])
    run = await stop_at("write_off", shop, service, new_message=approval)
    told, ended = await finish(run, shop, service)
    assert told == ["restart", "closed write_off", *ANSWER]
    assert (ended.status, shop.calls()) == ("succeeded", ["write_off"])


async def test_a_long_running_call_that_was_cut_off_is_closed(service, shop):
    run = await stop_at("ask_manager", shop, service, "ask_manager")
    told, ended = await finish(run, shop, service)
    assert told == ["call ask_manager", "restart", "closed ask_manager", *ANSWER]
    assert (ended.status, shop.calls()) == ("succeeded", ["ask_manager"])


async def test_a_long_running_call_beside_another_gets_a_response_too(service, shop):
    run = await stop_at("refund", shop, service, "ask_manager refund")
    _, ended = await finish(run, shop, service)
    assert (ended.status, shop.calls()) == ("succeeded", ["ask_manager", "refund"])
    assert [len(results) for results in shop.results_seen] == [2]


async def test_a_run_does_not_go_on_behind_another_turn(service, shop):
    run = await stop_at("refund", shop, service, "refund")
    async with service.turn(**SESSION, wait=1):  # no replica comes to adopt the run
        session = await service.get_session(**SESSION)
        await service.append_event(session, event("another matter", invocation_id="other"))
    told, ended = await finish(run, shop, service)
    assert (told, ended.status) == (["call refund", "closed refund", "end"], "interrupted")


async def test_cancelling_a_run_whose_replica_is_gone_closes_its_calls(service, shop):
    run = await stop_at("search", shop, service, "search")
    async with shop.replica(service, repeatable_tools=["search"]) as runs:
        assert (await runs.cancel(**IDS, run_id=run.id)).status == "cancelled"
        assert story(await frames_of(runs, run)) == ["call search", "closed search", "end"]


async def test_a_shutdown_waits_for_the_run_under_way_and_hands_over_the_queue(service, shop):
    gate, other = shop.hold("refund"), Shop()
    async with other.replica(service) as successor:
        async with shop.replica(service, shutdown_grace=60) as runs:
            both = [await start(runs, "refund"), await start(runs, "search")]
            await shop.reaching("refund")
            asyncio.get_running_loop().call_later(0.2, gate.set)
        ended = [await end_of(successor, run) for run in both]
    assert [(run.status, run.attempt) for run in ended] == [("succeeded", 1)] * 2
    assert (shop.calls(), other.calls()) == (["refund"], ["search"])


async def refund_and_signal_self(url, number):
    shop = Shop()
    shop.hold("refund")
    async with shop.replica(RedisSessionService(url), lease=1, shutdown_grace=60) as runs:
        await start(runs, "refund")
        await shop.reaching("refund")
        os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_dead_or_frozen_process_loses_its_run(extremes, shop, number):
    service = extremes.service()
    await service.create_session(**SESSION)
    process = processes.Process(
        target=run_async, args=(refund_and_signal_self, extremes.url, number), daemon=True
    )
    process.start()
    try:
        async with shop.replica(service) as runs:
            await eventually(lambda: shop.reached["answer"], 60)
            (run,) = (await runs.page(**IDS)).items
            told = story(await frames_of(runs, run))
        assert (told, shop.calls()) == (["call refund", "restart", "closed refund", *ANSWER], [])
        before = await service.get_session(**SESSION)
        if number == signal.SIGSTOP:
            os.kill(process.pid, signal.SIGCONT)
            await eventually(lambda: process.exitcode == 0)  # so its tool was cancelled
        assert await service.get_session(**SESSION) == before
    finally:
        process.kill()


async def test_a_turn_gives_an_earlier_orphan_time_to_be_adopted(service, shop):
    async with service.turn(**SESSION), shop.replica(service) as runs:
        await start(runs, "refund")
    async with shop.replica(service), service.turn(**SESSION):
        assert shop.calls() == ["refund"]


async def test_a_run_that_was_rewound_does_not_go_on(service, shop):
    run = await stop_at("refund", shop, service, "refund")
    async with service.turn(**SESSION, wait=0):
        target = (await service.get_session(**SESSION)).events[0].invocation_id
        await shop.runner(service).rewind_async(**IDS, rewind_before_invocation_id=target)
    told, ended = await finish(run, shop, service)
    assert (told, ended.status) == (["call refund", "closed refund", "end"], "interrupted")
    assert shop.reached["answer"] == 0
