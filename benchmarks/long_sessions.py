"""Costs that could grow faster than the job: long histories, and much shared state."""

import asyncio
import bisect
import functools
import gc
import itertools
import time
from collections.abc import Awaitable

import compacted
from compacted import COLD, IN_MEMORY, LONG, SHORT, WARM
from support.servers import Server
from timing import Samples, interleave, milliseconds, print_table, target, timed
from workload import APP, history, words

from redis_sessions import RedisSessionService, SkipCompacted

LISTED = (10, 100, 1000)
APP_KEYS = 1000
READ_EVENTS = 10_000
READ_SIZES = (200, 1000, READ_EVENTS)


async def listing_times(url: str, rounds: int) -> dict[tuple[str, int], Samples]:
    async with RedisSessionService(url) as service:
        create = functools.partial(service.create_session, app_name="listed")
        # One value in ten is a list, of which each session needs a copy of its own.
        shared = {f"app:key{n}": words(3) if n % 10 else words(3).split() for n in range(APP_KEYS)}
        await create(user_id="first", state=shared)
        for count in LISTED:
            for _ in range(count):
                await create(user_id=f"has{count}", state={"topic": words(2)})

        def listing(user_id: str) -> Awaitable[float]:
            return timed(service.list_sessions(app_name="listed", user_id=user_id))

        await listing("first")
        samplers = {("redis-sessions", n): functools.partial(listing, f"has{n}") for n in LISTED}
        return await interleave(samplers, rounds)


async def longest_stretches(read: Awaitable[object]) -> tuple[float, float, float]:
    """How long the loop was held at most: without the garbage collector, by it, and in all."""
    ticks, collections = [time.perf_counter()], []

    def on_collection(*_: object) -> None:  # at its start and at its end, on any thread
        collections.append(time.perf_counter())

    reading = asyncio.ensure_future(read)
    gc.callbacks.append(on_collection)
    while not reading.done():
        await asyncio.sleep(0)
        ticks.append(time.perf_counter())
    gc.callbacks.remove(on_collection)
    assert reading.result()

    collecting = [0.0] * len(ticks)
    for start, end in zip(collections[::2], collections[1::2], strict=True):
        collecting[bisect.bisect(ticks, (start + end) / 2) - 1] += end - start
    stretches = [
        (end - start - collecting[index], collecting[index], end - start)
        for index, (start, end) in enumerate(itertools.pairwise(ticks))
    ]
    return tuple(map(max, zip(*stretches, strict=True)))


async def blocking_times(url: str, rounds: int) -> dict[str, list[Samples]]:
    writer = RedisSessionService(url)
    ids = await compacted.seed(writer, compacted.compacted_history(READ_EVENTS))
    await writer.close()
    found = {"Cold": [], "Warm": []}
    for _ in range(rounds):
        replica = await compacted.connected(url)
        for samples in found.values():
            samples.append(await longest_stretches(replica.get_session(app_name=APP, **ids)))
        await replica.close()
    replica = await compacted.connected(url)
    first = replica.get_session(app_name=APP, **ids, config=SkipCompacted())
    found["Cold, first with SkipCompacted (one read)"] = [await longest_stretches(first)]
    await replica.close()
    return {name: list(map(Samples, zip(*each, strict=True))) for name, each in found.items()}


async def read_costs(url: str, rounds: int) -> dict[tuple[str, int], float]:
    """A warm read's mean CPU time. A median would hide the full collections that it brings on."""
    costs = {}
    async with RedisSessionService(url, cache_bytes=2**30) as service:
        for size in READ_SIZES:
            ids = {"app_name": APP, "user_id": "collected", "session_id": str(size)}
            await service.append_events(await service.create_session(**ids), history(size))
            await service.get_session(**ids)
            reads = rounds * max(READ_SIZES) // size
            for name, prepare in (
                ("As Python starts", gc.unfreeze),
                ("After gc.freeze()", gc.freeze),
            ):
                gc.collect()
                prepare()
                started = time.process_time()
                for _ in range(reads):
                    await service.get_session(**ids)
                costs[name, size] = (time.process_time() - started) / reads
            gc.unfreeze()
    return costs


def print_medians(title: str, unit: str, times: dict[tuple[str, int], Samples]) -> None:
    names, sizes = (dict.fromkeys(each) for each in zip(*times, strict=True))
    print_table(
        [f"{title}, p50 in ms", *(f"{size:,} {unit}" for size in sizes)],
        ([name, *(milliseconds(times[name, size].p50) for size in sizes)] for name in names),
    )


async def measure(server: Server, rounds: int) -> None:
    listing = await listing_times(server.url, max(1, rounds // 25))
    print_medians(f"Listing with {APP_KEYS:,} app keys", "sessions", listing)
    blocking = await blocking_times(server.url, max(1, rounds // 15))
    print_table(
        [
            f"Longest hold on the loop in a read of {READ_EVENTS:,} events, p50 in ms",
            *("Our work", "Garbage collector", "Both"),
        ],
        ([name, *(milliseconds(each.p50) for each in row)] for name, row in blocking.items()),
    )
    costs = await read_costs(server.url, max(1, rounds // 5))
    print_table(
        ["A warm read, mean CPU in ms", *(f"{size:,} events" for size in READ_SIZES)],
        (
            [name, *(milliseconds(costs[name, size]) for size in READ_SIZES)]
            for name in dict.fromkeys(name for name, _ in costs)
        ),
    )
    turns = await compacted.turn_times(server.url, rounds)
    print_medians("Whole Runner turn with summaries", "events", turns)

    def growth(name: str) -> float:
        return turns[name, LONG].p50 / turns[name, SHORT].p50

    lead = turns[IN_MEMORY, LONG].p50 / turns[WARM, LONG].p50
    rows = [
        target(f"Turn at {LONG:,} events over {SHORT}, warm", growth(WARM), most=2),
        target("The same on a new replica, with a stored outline", growth(COLD), most=2),
        ("The same with no outline yet", "none", f"{growth(compacted.FIRST):.2f}", "paid once"),
        target(f"Times faster than in memory, {LONG:,} events", lead, least=20),
    ]
    for name in "Warm", "Cold":
        held = 1000 * blocking[name][0].p50
        rows.append(target(f"{name} read: ms that our work holds the loop", held, most=20))
    print_table(["Measure", "Target", "Measured", "Result"], rows)
