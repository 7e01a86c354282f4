"""Starting, following, queueing and cancelling runs while their replicas live."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.agents import BaseAgent, RunConfig
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.runners import InMemoryRunner
from google.genai import types
from support.helpers import SESSION, USER, event, eventually, image
from support.shopkeeper import IDS, Shop, end_of, frames_of, start, story

from redis_sessions import (
    FramesGoneError,
    IdempotencyError,
    LimitExceededError,
    QueueFullError,
    RedisSessionService,
    RunNotFoundError,
    Runs,
    SessionBusyError,
    TurnTimeoutError,
)

REFUND = ["call refund", "result refund", "all ", "done", "all done", "end"]


async def two_replicas(backend, shop):
    await backend.service().create_session(**SESSION)
    async with shop.replica(backend.service()) as a, shop.replica(backend.service()) as b:
        yield a, b


@pytest.fixture
async def replicas(extremes, shop):
    async for pair in two_replicas(extremes, shop):
        yield pair


class Scripted(BaseAgent):
    script: object

    async def _run_async_impl(self, ctx):
        async for each in self.script(ctx):
            yield each.model_copy(update={"author": self.name, "invocation_id": ctx.invocation_id})


async def test_a_run_is_followed_cancelled_and_listed_from_another_replica(backend, shop):
    async for a, b in two_replicas(backend, shop):
        gate, run = shop.hold("refund"), await start(a, "refund")
        assert (run.status, run.attempt, run.started_at) == ("running", 1, run.created_at)
        following = asyncio.create_task(frames_of(b, run))
        await shop.reaching("refund")
        assert (await b.get(**IDS, run_id=run.id)).status == "running"
        dropped = await start(a, "search")
        assert (dropped.status, dropped.attempt, dropped.started_at) == ("queued", 1, None)
        assert (await b.cancel(**IDS, run_id=dropped.id)).status == "cancelled"
        gate.set()
        frames = await following
        assert story(frames) == REFUND
        ended, session = frames[-1].run, await backend.service().get_session(**SESSION)
        assert (ended.status, ended.error) == ("succeeded", None)
        assert ended.created_at <= ended.started_at <= ended.ended_at
        assert ended.invocation_id == session.events[0].invocation_id
        assert [f.event for f in frames if f.event and not f.event.partial] == session.events[1:]
        assert [each.id for each in (await b.page(**IDS)).items] == [dropped.id, run.id]
        assert story(await frames_of(b, dropped)) == ["end"]
        assert not backend.keys("*:turn:*")


async def test_a_cursor_resumes_behind_any_frame_and_serves_no_other_run(replicas):
    a, b = replicas
    run, other = await start(a, "refund"), await start(a)
    frames = await frames_of(a, run)
    for number, frame in enumerate(frames, 1):
        assert await frames_of(b, run, after=frame.cursor) == frames[number:]
    for cursor in (frames[0].cursor, "", "é", 7):
        with pytest.raises(ValueError, match="cursor is not valid"):
            await frames_of(b, other, after=cursor)


async def test_runs_go_one_at_a_time_in_order_and_share_the_turn(extremes, shop, replicas):
    service = extremes.service()
    async with service.turn(**SESSION):
        runs = [await start(replicas[n % 2], f"refund {'search' * (n % 2)}") for n in range(4)]
        assert (await replicas[0].get(**IDS, run_id=runs[0].id)).status == "queued"
        gate = shop.hold("refund")
    await shop.reaching("refund")
    with pytest.raises(TurnTimeoutError):
        async with service.turn(**SESSION, wait=0):
            pytest.fail("two holders")
    gate.set()
    ended = [await end_of(replicas[0], run) for run in runs]
    invocations = [each.invocation_id for each in (await service.get_session(**SESSION)).events]
    assert invocations == sorted(invocations, key=[run.invocation_id for run in ended].index)


async def test_one_key_is_one_run_on_any_replica(wire, replicas, shop):
    wire.lose_reply("accept_run")
    runs = await asyncio.gather(*(start(r, "refund", idempotency_key="k") for r in replicas * 3))
    assert len({run.id for run in runs}) == 1
    ended = await end_of(replicas[0], runs[0])
    assert await start(replicas[1], "refund", idempotency_key="k") == ended
    for other in ({"tools": "search"}, {"tools": "refund", "state_delta": {"k": 1}}):
        with pytest.raises(IdempotencyError):
            await start(replicas[1], **other, idempotency_key="k")
    assert shop.calls() == ["refund"]


async def test_lost_replies_repeat_no_frame(wire, replicas):
    for script in ("accept_run", "claim_run", "add_frames", "add_frames", "end_run"):
        wire.lose_reply(script)
    run = await start(replicas[0], "refund")
    assert story(await frames_of(replicas[1], run)) == REFUND
    await eventually(lambda: wire.all_fired)


async def test_followers_and_the_queue_go_on_without_pub_sub(wire, replicas, shop):
    wire.loses_message = lambda: True
    gate, first, second = (
        shop.hold("refund"),
        await start(replicas[0], "refund"),
        await start(replicas[1]),
    )
    await shop.reaching("refund")
    gate.set()
    assert [(await end_of(replicas[1], run)).status for run in (second, first)] == ["succeeded"] * 2


async def test_reject_and_a_full_queue_start_nothing(service, shop):
    async with shop.replica(service) as runs:
        async with service.turn(**SESSION):
            with pytest.raises(SessionBusyError):
                await start(runs, on_busy="reject")
        shop.hold("refund")
        await start(runs, "refund", on_busy="reject")
        with pytest.raises(SessionBusyError):
            await start(runs, on_busy="reject", idempotency_key="k")
        for _ in range(32):
            await start(runs)
        with pytest.raises(QueueFullError):
            await start(runs, idempotency_key="k")
        first = await runs.page(**IDS, limit=30)
        rest = await runs.page(**IDS, limit=30, cursor=first.next_cursor)
        assert len({run.id for run in first.items + rest.items}) == 33
        assert (len(rest.items), rest.next_cursor) == (3, None)


@pytest.mark.parametrize("root", ["agent", "pipeline"])
async def test_interrupt_cancels_what_runs_and_what_waits(extremes, shop, root):
    service = extremes.service()
    await service.create_session(**SESSION)
    async with (
        shop.replica(service, getattr(shop, root)()) as a,
        shop.replica(extremes.service(), getattr(shop, root)()) as b,
    ):
        shop.hold("refund")
        runs = [await start(a, "refund"), await start(a, "search")]
        await shop.reaching("refund")
        runs.append(await start(b, on_busy="interrupt"))
        ended = [await end_of(b, run) for run in runs]
        assert [run.status for run in ended] == ["cancelled", "cancelled", "succeeded"]
        assert await b.cancel(**IDS, run_id=runs[0].id) == ended[0]
        assert story(await frames_of(b, runs[0]))[-3:] == ["call refund", "closed refund", "end"]
    assert shop.calls() == ["refund"]
    assert story((await service.get_session(**SESSION)).events).count("closed refund") == 1


async def test_a_tool_that_ignores_being_cancelled_is_fenced_off(service, shop):
    may_go_on, outcome = asyncio.Event(), asyncio.Future()

    async def stubborn(ctx):
        yield event("began")
        while not may_go_on.is_set():
            try:
                await may_go_on.wait()
            except asyncio.CancelledError:
                continue
        appending = service.append_event(await service.get_session(**SESSION), event("late"))
        outcome.set_result(*await asyncio.gather(appending, return_exceptions=True))

    async with shop.replica(service, Scripted(name="a", script=stubborn)) as runs:
        run = await start(runs)
        await anext(runs.follow(**IDS, run_id=run.id))
        await runs.cancel(**IDS, run_id=run.id)
        assert (await end_of(runs, run)).status == "cancelled"
    may_go_on.set()
    assert "is lost" in str(await outcome)


async def test_a_failure_is_recorded_and_does_not_claim_that_nothing_was_written(service, shop):
    async def overtaken(ctx):
        yield event("began")
        await service.append_event(await service.get_session(**SESSION), event("between"))
        yield event("refused")

    async with shop.replica(service, Scripted(name="a", script=overtaken)) as runs:
        ended = await end_of(runs, await start(runs))
    assert ended.status == "failed" and ended.error.startswith("StaleSessionError")
    assert "Nothing" not in ended.error and "earlier events are stored" in ended.error


async def test_run_timeout_fails_a_run_and_closes_its_call(service, shop):
    shop.hold("refund")
    async with shop.replica(service, run_timeout=1) as runs:
        frames = await frames_of(runs, await start(runs, "refund"))
    assert story(frames) == ["call refund", "closed refund", "end"]
    assert frames[-1].run.status == "failed" and "run_timeout" in frames[-1].run.error
    assert "aborted" not in repr(await service.get_session(**SESSION))


async def test_a_tool_that_blocks_the_event_loop_loses_no_turn(extremes, shop):
    service, rival = extremes.service(), extremes.service()
    await service.create_session(**SESSION)

    async def try_to_take_over():
        async with Shop().replica(rival):
            with pytest.raises(TurnTimeoutError):
                async with rival.turn(**SESSION, wait=2):
                    pytest.fail("the lease ran out")

    async def blocking(ctx):
        yield event("began")
        with ThreadPoolExecutor() as threads:
            threads.submit(asyncio.run, try_to_take_over()).result()
        yield event("ended")

    async with shop.replica(service, Scripted(name="a", script=blocking), lease=1) as runs:
        run = await start(runs)
        ended = await end_of(runs, run)
    assert (ended.status, ended.attempt) == ("succeeded", 1)


async def test_frames_and_runs_are_forgotten_in_their_time(simple, service, shop):
    async with shop.replica(service, lease=1, stream_ttl=0.3, run_ttl=1.5) as runs:
        run = await start(runs, idempotency_key="k")
        frames = await frames_of(runs, run)
        await eventually(lambda: not simple.keys("*:frames"))
        for after in (None, frames[0].cursor):
            with pytest.raises(FramesGoneError):
                await frames_of(runs, run, after=after)
        assert await runs.get(**IDS, run_id=run.id) == frames[-1].run
        await eventually(lambda: not simple.keys("*:runs") and not simple.keys("*:attached"))
        assert await runs.get(**IDS, run_id=run.id) is None
        assert (await start(runs, idempotency_key="k")).id != run.id


async def test_a_replica_with_shorter_lifetimes_sweeps_nothing_early(service, shop):
    async with shop.replica(service) as runs:
        first = await end_of(runs, await start(runs))
        shop.hold("refund")
        second = await start(runs, "refund")
        async with shop.replica(service, run_ttl=0.001, stream_ttl=0.001) as hasty:
            await hasty.cancel(**IDS, run_id=second.id)
            assert await end_of(hasty, first) == first
        assert await end_of(runs, first) == first


async def test_a_busy_session_forgets_its_old_runs_too(simple, service, shop):
    async with shop.replica(service, stream_ttl=0.2, run_ttl=0.4) as runs:
        old = await start(runs, idempotency_key="k")

        async def is_forgotten_after_another_run():
            await end_of(runs, await start(runs))
            return not simple.mentions(old.id)

        await eventually(is_forgotten_after_another_run)
        key, admin = simple.key("*:s1:runs")
        assert not [field for field in admin.hkeys(key) if field.startswith((b"key:", b"1:"))]


async def test_frames_past_the_size_limit_are_gone_not_skipped(extremes, shop):
    async def pictures(ctx):
        for _ in range(24):
            yield image(2**20).model_copy(update={"partial": True})

    service = extremes.service()
    await service.create_session(**SESSION)
    async with shop.replica(service, Scripted(name="a", script=pictures)) as runs:
        run = await start(runs)

        async def has_ended():
            return (await runs.get(**IDS, run_id=run.id)).ended_at

        await eventually(has_ended)
        with pytest.raises(FramesGoneError):
            await frames_of(runs, run)
    key, admin = extremes.key("*:frames")
    assert admin.xlen(key) <= 17


@pytest.mark.parametrize("erase", ["delete_session", "delete_user", "expiry, then delete_user"])
async def test_deleting_reaches_runs_and_stops_them(extremes, shop, erase):
    service = extremes.service()
    await service.create_session(**SESSION)
    shop.hold("refund")
    async with shop.replica(service, lease=1) as runs:
        run, _ = await start(runs, "refund"), await start(runs, "search")
        await shop.reaching("refund")
        following = asyncio.create_task(frames_of(runs, run))
        if erase.startswith("expiry"):
            await service.set_ttl(**SESSION, ttl=0.01)
            await eventually(lambda: not extremes.keys("*:head"))
        await (
            service.delete_session(**SESSION) if "session" in erase else service.delete_user(**USER)
        )
        assert not extremes.mentions("ada:s1") and not extremes.mentions("please")
        with pytest.raises(RunNotFoundError):
            await following
        await eventually(lambda: not extremes.keys("*:turn:*"))
        await service.create_session(**SESSION)
        assert (await runs.page(**IDS)).items == []
    assert shop.calls() == ["refund"]


async def test_no_temp_key_reaches_redis_and_with_encryption_no_text_does(extremes, shop):
    seen = []

    async def script(ctx):
        seen.append((ctx.session.state["temp:token"], ctx.run_config.max_llm_calls))
        actions = EventActions(state_delta={"temp:partial": "hush"})
        yield Event(
            author="a", partial=True, actions=actions, content=types.ModelContent("private")
        )
        raise ValueError("private")

    for prefix, keys in ("hush", []), ("private", [base64.b64encode(bytes(32)).decode()]):
        service = extremes.service(encryption_keys=keys)
        await service.create_session(**SESSION)
        async with shop.replica(service, Scripted(name="a", script=script)) as runs:
            async with service.turn(**SESSION):
                run = await start(
                    runs,
                    "private",
                    idempotency_key=prefix,
                    state_delta={"temp:token": "hush"},
                    run_config=RunConfig(max_llm_calls=7),
                )
                assert not extremes.mentions(prefix)
            assert (await end_of(runs, run)).error == "ValueError: private"
        assert not extremes.mentions(prefix)
        await service.delete_user(**USER)
    assert seen == [("hush", 7)] * 2


async def test_bad_input_starts_nothing(simple, shop):
    service = simple.service(max_event_bytes=10_000)
    with pytest.raises(TypeError, match="RedisSessionService"):
        Runs(InMemoryRunner(shop.agent()))
    for options in ({"lease": 0}, {"run_timeout": "long"}, {"repeatable_tools": "search"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            Runs(shop.runner(service), **options)
    with pytest.raises(RuntimeError, match="async with"):
        await start(Runs(shop.runner(service)))
    async with shop.replica(service) as runs:
        with pytest.raises(SessionNotFoundError):
            await start(runs)
        await service.create_session(**SESSION)
        for error, options in [
            (ValueError, {"on_busy": "wait"}),
            (ValueError, {"idempotency_key": ""}),
            (LimitExceededError, {"idempotency_key": "k" * 2000}),
            (LimitExceededError, {"tools": "x" * 20_000}),
            (TypeError, {"new_message": "text"}),
            (TypeError, {"state_delta": [1]}),
        ]:
            with pytest.raises(error):
                await start(runs, **options)
        assert (await runs.page(**IDS)).items == []
        assert await runs.get(**IDS, run_id="1:record") is None
        with pytest.raises(RunNotFoundError):
            await runs.cancel(**IDS, run_id="unknown")


async def test_a_runner_that_creates_sessions_does_so_for_racing_runs(simple, shop):
    async with Runs(shop.runner(simple.service(), auto_create_session=True)) as runs:
        both = await asyncio.gather(start(runs), start(runs))
        assert [(await end_of(runs, run)).status for run in both] == ["succeeded"] * 2


async def test_an_event_loop_that_stays_blocked_past_run_timeout_loses_the_turn(server, shop):
    service, rival, taken = RedisSessionService(server.url), RedisSessionService(server.url), []
    await service.create_session(**SESSION)

    async def take_over():
        async with rival.turn(**SESSION, wait=20):
            taken.append(True)

    async def wedged(ctx):
        with ThreadPoolExecutor() as threads:
            threads.submit(asyncio.run, take_over()).result()
        yield event("late")

    async with shop.replica(service) as runs:  # a first run imports much of ADK, in its own time
        await end_of(runs, await start(runs))
    options = {"lease": 0.4, "run_timeout": 1.5}
    async with shop.replica(service, Scripted(name="a", script=wedged), **options) as runs:
        ended = await end_of(runs, await start(runs))
    assert taken and ended.status == "failed" and "run_timeout" in ended.error
    assert "late" not in story((await service.get_session(**SESSION)).events)
