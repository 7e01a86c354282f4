import asyncio
import contextvars
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.errors import StaleSessionError
from support.helpers import (
    SESSION,
    USER,
    event,
    eventually,
    in_processes,
    processes,
    run_async,
    texts,
)

from redis_sessions import RedisSessionService, TurnLostError, TurnTimeoutError


def waiters(backend):
    return sum(admin.zcard(key) for key, admin in backend.keys("*:queue").items())


def server_time(backend):
    seconds, microseconds = backend.admins[0].time()
    return seconds + microseconds / 1e6


def end_lease(backend):
    """As if the holder had been frozen for the length of its lease."""
    key, admin = backend.key("*:turn:" + "?" * 32)
    admin.hset(key, "until", 0)


async def test_waiters_go_in_arrival_order(backend):
    order = []

    async def wait_then_note(number):
        async with backend.service().turn(**SESSION):
            order.append(number)

    async with asyncio.TaskGroup() as tasks, backend.service().turn(**SESSION):
        for number in range(6):
            tasks.create_task(wait_then_note(number))
            await eventually(lambda number=number: waiters(backend) == number + 1)
        assert order == []
    assert order == list(range(6))
    assert not backend.keys("*:turn:*")


async def test_waiting_too_long_gives_up_its_place(service, backend):
    async with service.turn(**SESSION), service.turn(**USER, session_id="other", wait=0):
        for wait in (0, 0.05):
            with pytest.raises(TurnTimeoutError, match="s1"):
                async with service.turn(**SESSION, wait=wait):
                    pytest.fail("two holders")
        assert waiters(backend) == 0


async def test_a_turn_is_released_on_error_and_on_cancellation(service, backend):
    with pytest.raises(ZeroDivisionError):
        async with service.turn(**SESSION):
            _ = 1 / 0
    holding = asyncio.Event()

    async def hold():
        async with service.turn(**SESSION):
            holding.set()
            await asyncio.Future()

    holder = asyncio.create_task(hold())
    await asyncio.wait_for(holding.wait(), 5)
    waiter = asyncio.create_task(hold())
    await eventually(lambda: waiters(backend))
    for task in (waiter, holder):
        task.cancel()
        await asyncio.wait([task])
    assert not backend.keys("*:turn:*")


async def test_a_turn_is_renewed_while_held(extremes):
    async with extremes.service().turn(**SESSION, lease=1):
        with pytest.raises(TurnTimeoutError):
            async with extremes.service().turn(**SESSION, wait=2.5):
                pytest.fail("two holders")


async def test_a_lease_that_ran_out_unopposed_is_still_good(service, backend):
    async with service.turn(**SESSION, lease=600):
        session = await service.create_session(**SESSION)
        end_lease(backend)
        await service.append_event(session, event("slow"))
    assert texts((await service.get_session(**SESSION)).events) == ["slow"]


async def test_a_holder_that_lost_its_lease_cannot_disturb_the_next_turn(backend):
    zombie, successor = backend.service(), backend.service()
    with pytest.raises(TurnLostError, match="lease ran out"):
        async with zombie.turn(**SESSION, lease=600):
            old = await zombie.create_session(**SESSION)
            end_lease(backend)
            async with successor.turn(**SESSION, wait=0):
                current = await successor.get_session(**SESSION)
                for session in (old, await zombie.get_session(**SESSION)):
                    with pytest.raises(TurnLostError):
                        await zombie.append_event(session, event("late"))
                with pytest.raises(TurnLostError):
                    await zombie.delete_session(**SESSION)
                # Runner.run's thread knows nothing of the turn; the new revision stops it.
                unaware = zombie.append_event(old, event("late"))
                with pytest.raises(StaleSessionError, match="took over"):
                    await asyncio.create_task(unaware, context=contextvars.Context())
                await successor.append_event(current, event("next"))
    assert texts((await zombie.get_session(**SESSION)).events) == ["next"]


async def test_an_orderly_handover_makes_no_session_stale(service):
    async with service.turn(**SESSION):
        session = await service.create_session(**SESSION)
    async with service.turn(**SESSION):
        await service.append_event(session, event("hi"))
    assert session == await service.get_session(**SESSION)


async def test_lost_replies_neither_block_nor_lose_a_turn(real, wire):
    wire.lose_reply("take_turn")
    wire.lose_reply("leave_turn")
    async with real.service().turn(**SESSION, wait=0):
        assert real.keys("*:turn:*")
    assert not real.keys("*:turn:*")


@pytest.mark.parametrize("arguments", [{"wait": -1}, {"lease": 0}, {"lease": "long"}])
def test_bad_durations(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        RedisSessionService("embedded://").turn(**SESSION, **arguments)


async def hold_for_ever(url):
    async with RedisSessionService(url).turn(**SESSION, lease=1, wait=60):
        await asyncio.Future()


async def test_a_killed_holder_and_a_killed_waiter_free_the_turn(extremes):
    holder, waiter = (
        processes.Process(target=run_async, args=(hold_for_ever, extremes.url), daemon=True)
        for _ in range(2)
    )
    holder.start()
    await eventually(lambda: extremes.keys("*:turn:*"), 60)
    waiter.start()
    await eventually(lambda: waiters(extremes), 60)
    for process in (waiter, holder):
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    key, admin = extremes.key("*:turn:" + "?" * 32)
    assert int(admin.hget(key, "until")) / 1000 <= server_time(extremes) + 1
    async with extremes.service().turn(**SESSION):
        assert waiters(extremes) == 0


async def five_overlapping_turns(number, url):
    async def turn(name):
        async with service.turn(**SESSION, wait=60):
            session = await service.get_session(**SESSION) or await service.create_session(
                **SESSION
            )
            for _ in range(4):
                await service.append_event(session, event(name))

    async with RedisSessionService(url) as service:
        await asyncio.gather(*(turn(f"{number}-{n}") for n in range(5)))


async def test_twenty_overlapping_turns_never_interleave(extremes):
    await in_processes(4, five_overlapping_turns, extremes.url)
    said = texts((await extremes.service().get_session(**SESSION)).events)
    assert len(set(said)) == 20
    assert said == [name for name in dict.fromkeys(said) for _ in range(4)]


@pytest.mark.parametrize("same_replica", [False, True])
async def test_a_task_that_outlives_its_turn_writes_only_while_no_one_holds_it(
    backend, same_replica
):
    service = backend.service()
    successor = service if same_replica else backend.service()
    orders, results = asyncio.Queue(), asyncio.Queue()

    async def straggle():
        while text := await orders.get():
            session = await service.get_session(**SESSION)
            appending = service.append_event(session, event(text))
            results.put_nowait(*await asyncio.gather(appending, return_exceptions=True))

    async with service.turn(**SESSION):
        await service.create_session(**SESSION)
        straggler = asyncio.create_task(straggle())
    async with successor.turn(**SESSION):
        session = await successor.get_session(**SESSION)
        orders.put_nowait("intrudes")
        assert isinstance(await results.get(), TurnLostError)
        await successor.append_event(session, event("rightful"))
    for text in ("harmless", None):
        orders.put_nowait(text)
    await straggler
    assert texts((await service.get_session(**SESSION)).events) == ["rightful", "harmless"]


async def stream_a_turn(service, text):
    async with service.turn(**SESSION, lease=600):
        yield
        await service.append_event(await service.get_session(**SESSION), event(text))
        yield


async def step(generator):
    """In a task of its own, as under wait_for on Python 3.11."""

    async def advance():
        await anext(generator, None)

    await asyncio.create_task(advance())


@pytest.mark.parametrize("same_replica", [False, True])
async def test_a_generator_that_lost_its_turn_is_fenced_in_every_task(backend, same_replica):
    service = backend.service()
    successor = service if same_replica else backend.service()
    await service.create_session(**SESSION)
    await step(zombie := stream_a_turn(service, "late"))
    end_lease(backend)
    async with successor.turn(**SESSION, wait=0):
        session = await successor.get_session(**SESSION)
        with pytest.raises(TurnLostError):
            await asyncio.create_task(step(zombie), context=contextvars.Context())
        await successor.append_event(session, event("rightful"))
    assert texts((await service.get_session(**SESSION)).events) == ["rightful"]


async def test_a_generators_turn_leaves_nothing_behind_in_the_task_that_began_it(service):
    await service.create_session(**SESSION)
    await anext(first := stream_a_turn(service, "first"))
    second = stream_a_turn(service, "second")
    for generator in (first, first, second, second, second):
        await step(generator)
    assert texts((await service.get_session(**SESSION)).events) == ["first", "second"]


async def test_a_write_without_a_turn_is_not_refused_because_one_ends_beside_it(real, wire):
    service = real.service()
    session = await service.create_session(**SESSION)
    await step(turn := stream_a_turn(service, "unused"))
    wire.before("append", turn.aclose)
    await service.append_event(session, event("stored"))
    assert texts((await service.get_session(**SESSION)).events) == ["stored"]


async def test_a_task_started_at_the_very_end_of_a_turn_still_writes(real):
    service = real.service()
    session = await service.create_session(**SESSION)
    async with service.turn(**SESSION):
        appending = asyncio.create_task(service.append_event(session, event("last")))
    await appending
    assert texts((await service.get_session(**SESSION)).events) == ["last"]


async def test_a_straggler_is_still_fenced_after_a_turn_of_its_own(simple):
    service, may_go_on = simple.service(), asyncio.Barrier(2)

    async def straggle():
        async with service.turn(**SESSION):
            session = await service.create_session(**SESSION)
        for _ in range(2):
            await may_go_on.wait()
        await service.append_event(session, event("intrudes"))

    async with service.turn(**SESSION):
        straggler = asyncio.create_task(straggle())
    await may_go_on.wait()
    async with simple.service().turn(**SESSION):
        await may_go_on.wait()
        with pytest.raises(TurnLostError):
            await straggler


async def test_a_lost_turn_does_not_stop_delete_user_halfway(backend):
    service, successor = backend.service(), backend.service()
    await service.create_session(**USER, session_id="older", state={"user:plan": "pro"})
    await service.create_session(**SESSION)
    erased = False
    with pytest.raises(TurnLostError):
        async with service.turn(**SESSION):
            end_lease(backend)
            async with successor.turn(**SESSION):
                await service.delete_user(**USER)
                erased = True
    assert erased
    assert (await service.list_sessions(**USER)).sessions == []
    assert await service.get_user_state(**USER) == {}


def in_another_thread(coroutine):
    """The event loop is blocked until it has ended."""
    with ThreadPoolExecutor() as threads:
        return threads.submit(asyncio.run, coroutine).result()


async def test_a_blocked_event_loop_loses_neither_the_turn_nor_its_place(server):
    service, rival, order = RedisSessionService(server.url), RedisSessionService(server.url), []

    async def wait_then_note(name, lease):
        async with service.turn(**SESSION, lease=lease):
            order.append(name)

    async def try_to_take_over():
        with pytest.raises(TurnTimeoutError):
            async with rival.turn(**SESSION, wait=2.5):
                pytest.fail("the lease ran out")
        (key,) = server.admin.keys("*:turn:" + "?" * 32)
        ends = [int(end) for name, end in server.admin.hgetall(key).items() if name != b"holder"]
        assert len(ends) == 3 and min(ends) > 1000 * server.admin.time()[0]

    async with asyncio.TaskGroup() as tasks, service.turn(**SESSION, lease=1):
        for count, waiter in enumerate([("brief", 1), ("patient", 600)], 1):
            tasks.create_task(wait_then_note(*waiter))
            await eventually(
                lambda n=count: sum(map(server.admin.zcard, server.admin.keys("*:queue"))) == n
            )
        in_another_thread(try_to_take_over())
    assert order == ["brief", "patient"]


async def test_a_turn_whose_event_loop_was_closed_under_it_lapses(server):
    service, loop = RedisSessionService(server.url), asyncio.new_event_loop()
    abandoned = service.turn(**SESSION, lease=0.4)
    await asyncio.to_thread(loop.run_until_complete, abandoned.__aenter__())
    loop.close()
    async with service.turn(**SESSION, wait=10):
        assert await service.create_session(**USER, session_id="other")
