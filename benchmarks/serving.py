"""What a served turn costs beside one of ADK's own server, which keeps nothing; and overload."""

import asyncio
import functools
import json
import statistics
import time
from collections import Counter

import psutil
from replicas import Conversation, Replica, TokenFor, lines_of, ours, stock
from streams import open_streams
from support.servers import Server
from timing import Samples, interleave, milliseconds, print_table, target

CONVERSATIONS, TURNS, QUICK_TURNS = 20, 5, 10
STREAMED = {"chunks": 50, "gap": 0.02}
SHAPES = {
    "50 chunks": STREAMED,
    "No chunks": {"chunks": 0},
    "A tool call and 50 chunks": STREAMED | {"tool": True},
}
IN_A_CROWD = {"chunks": 30, "gap": 0.1}


def _used(server: Server, replica: Replica) -> Counter[str]:
    info = server.admin.info("all")
    return Counter(
        server=sum(psutil.Process(replica.process.pid).cpu_times()[:2]),
        redis=info["used_cpu_user"] + info["used_cpu_sys"],
        scripts=info.get("cmdstat_evalsha", {}).get("calls", 0),
        network=info["total_net_input_bytes"] + info["total_net_output_bytes"],
        messages=info.get("cmdstat_publish", {}).get("calls", 0),
        memory=info["used_memory_dataset"],
    )


async def turn_cost(
    server: Server, replica: Replica, reply: dict[str, float], token_for: TokenFor = None
) -> dict[str, float]:
    """CPU seconds, calls and bytes."""
    streams = await open_streams(replica, CONVERSATIONS, token_for)
    turns = TURNS if reply["chunks"] else QUICK_TURNS
    before = _used(server, replica)

    async def converse(number: int) -> None:
        if reply["chunks"]:  # people do not speak in step
            await asyncio.sleep(number / CONVERSATIONS)
        for _ in range(turns):
            assert (await streams[number].turn(**reply)).is_whole
        streams[number].close()

    await asyncio.gather(*map(converse, range(CONVERSATIONS)))
    used = _used(server, replica)
    return {name: (used[name] - before[name]) / CONVERSATIONS / turns for name in used}


async def first_frame(replica: Replica, count: int) -> float:
    """The median."""
    streams = await open_streams(replica, count)
    replies = await asyncio.gather(*(each.turn(**IN_A_CROWD) for each in streams))
    assert all(each.is_whole for each in replies)
    for each in streams:
        each.close()
    return statistics.median(each.first_frame for each in replies)


async def overload(url: str, count: int, *flags: object) -> Counter[str]:
    """What became of the runs, beside an idle replica that would take any over."""
    async with ours(url, *flags) as replica, ours(url) as other:
        streams, outcomes = await open_streams(replica, count), Counter[str]()
        replies = await asyncio.gather(*(each.turn(**IN_A_CROWD) for each in streams))
        for stream, reply in zip(streams, replies, strict=True):
            stream.close()
            runs = (await other.get(f"{stream.path}/runs")).json()
            outcomes["refused"] += reply.status == 429 and not runs
            outcomes["whole"] += reply.is_whole and runs[0]["status"] == "succeeded"
            outcomes["moved"] += any(run["attempt"] > 1 for run in runs)
    outcomes["failed"] = count - outcomes["refused"] - outcomes["whole"]
    return outcomes


async def chunk_delays(keeper: Replica, other: Replica) -> list[float]:
    """From the model to a follower on another replica."""
    talk = await Conversation().create(keeper)
    run, delays = await talk.start(keeper, **STREAMED), []
    async for line in lines_of(other, run):
        if '"partial":true' in line:
            text = json.loads(line.removeprefix("data:"))["content"]["parts"][0]["text"]
            delays.append(time.time() - float(text))
    return delays


async def idle_scripts(server: Server, seconds: float) -> float:
    """A second, for a replica that has had a conversation."""
    async with ours(f"{server.url}?prefix=idle&partitions=64") as replica:
        await (await Conversation().create(replica)).run_sse(replica, 1)
        await asyncio.sleep(2)  # a new replica first looks at every partition once
        before = _used(server, replica)
        await asyncio.sleep(seconds)
        return (_used(server, replica)["scripts"] - before["scripts"]) / seconds


async def measure(server: Server, rounds: int) -> None:
    url, repeats, partial = server.url, max(1, rounds // 16), functools.partial
    async with ours(url) as one, stock("memory://") as adk:
        replicas = {"ours": one, "stock": adk}
        samplers = {
            (shape, name): partial(turn_cost, server, replica, reply)
            for shape, reply in SHAPES.items()
            for name, replica in replicas.items()
        }
        for replica in replicas.values():  # each process loads the agent
            await turn_cost(server, replica, {"chunks": 0, "tool": True})
        costs = {
            key: {name: statistics.median(each[name] for each in found) for name in found[0]}
            for key, found in (await interleave(samplers, repeats)).items()
        }
        crowds = {name: partial(first_frame, replica, 500) for name, replica in replicas.items()}
        first = await interleave(crowds, repeats)
        async with ours(url) as other:
            await chunk_delays(one, other)
            delays = Samples(
                [d for _ in range(3 * repeats) for d in await chunk_delays(one, other)]
            )
    overloads = {
        "By default": await overload(url, 1200),
        "With --max-runs 1200": await overload(url, 1200, "--max-runs", 1200),
    }
    idle = await idle_scripts(server, max(2, rounds / 2))

    def over_stock(shape: str) -> float:
        return costs[shape, "ours"]["server"] / costs[shape, "stock"]["server"]

    def on_server(shape: str) -> list[str]:
        times = (milliseconds(costs[shape, name]["server"]) for name in replicas)
        return [shape, *times, f"{over_stock(shape):.2f}"]

    def on_redis(shape: str) -> list[str]:
        cost = costs[shape, "ours"]
        figures = cost["scripts"], cost["network"] / 1e3, cost["messages"], cost["memory"] / 1e3
        return [shape, milliseconds(cost["redis"]), *(f"{each:.1f}" for each in figures)]

    print_table(
        ["A served turn", "Server CPU, ms", "ADK's server", "Ratio"], map(on_server, SHAPES)
    )
    print_table(
        ["Its cost to Redis", "CPU, ms", "Scripts", "Network, kB", "Messages", "Memory, kB"],
        map(on_redis, SHAPES),
    )
    print_table(
        ["Delay", "ms"],
        [
            ["First frame at 500 streams at once, p50", milliseconds(first["ours"].p50)],
            ["The same on ADK's server", milliseconds(first["stock"].p50)],
            ["A chunk to a follower on another replica, p50 / p99", delays],
        ],
    )
    columns = "whole", "refused", "failed", "moved"
    print_table(
        ["1,200 streams at once", *map(str.capitalize, columns)],
        ([name, *(found[each] for each in columns)] for name, found in overloads.items()),
    )
    streamed = costs["50 chunks", "ours"]
    harmed = sum(found["failed"] + found["moved"] for found in overloads.values())
    print_table(
        ["Measure", "Target", "Measured", "Result"],
        [
            target("Server CPU over ADK's", over_stock("50 chunks"), most=1.15),
            target("The same with no chunks", over_stock("No chunks"), most=1.25),
            target("Scripts a turn", streamed["scripts"], most=25),
            target("Redis CPU a turn, ms", streamed["redis"] * 1000, most=3.9),
            target("First frame over ADK's", first["ours"].p50 / first["stock"].p50, most=1.5),
            target("Accepted runs that failed or moved", harmed, most=0),
            target("A chunk to another replica, p99 in ms", delays.p99 * 1000, most=150),
            target("Scripts a second when idle, 64 partitions", idle, most=10),
        ],
    )
