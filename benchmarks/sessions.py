"""The session service beside its peers."""

import calls
import turns
from costs import broadcast_cost, partitioned_costs, turn_cost
from peers import ADK_REDIS, EXTRA, IN_MEMORY, OURS, PERSISTENT_PEERS, SHARED, all_peers
from support.servers import Server
from timing import Samples, milliseconds, print_table, target

SIZES = (20, 200, 1000)
# Quick rounds are repeated more, so that one burst of noise cannot decide their median.
REPEATS = {20: 8, 200: 3, 1000: 1}
BySize = dict[int, dict[str, Samples]]


def print_by_size(title: str, results: BySize) -> None:
    names = [name for name in next(iter(results.values())) if name != "bare"]
    header = [f"{title}, p50 / p99 in ms", *(f"{size:,} events" for size in results)]
    print_table(header, ([name, *(each[name] for each in results.values())] for name in names))


def over(samples: dict[str, Samples], *names: str, base: str = OURS) -> float:
    """The best median among `names`, as a multiple of `base`'s."""
    return min(samples[name].p50 for name in names) / samples[base].p50


def turn_targets(store: BySize, cold: BySize) -> list[tuple[str, ...]]:
    rows = [
        target(
            f"Times faster than ADK Redis, {size:,} events",
            over(store[size], ADK_REDIS),
            least=least,
        )
        for size, least in zip(SIZES, (5, 15, 25), strict=True)
    ]
    rows.append(
        target("Times faster than in memory, 1,000 events", over(store[1000], IN_MEMORY), least=1)
    )
    for label, results, least in ("Times faster", store, 2), ("Cold: times faster", cold, 1):
        for size, samples in results.items():
            measure = f"{label} than the best persistent peer, {size:,} events"
            rows.append(target(measure, over(samples, *PERSISTENT_PEERS), least=least))
    shared = over(store[1000], SHARED, base="bare")
    return [*rows, target("Turn with share_events in round trips, 1,000 events", shared, most=25)]


async def measure(server: Server, postgres_url: str, rounds: int) -> None:
    url = server.url
    pauses = await calls.collector_pause(url, 20_000)
    peers, bare = all_peers(url, postgres_url), await calls.bare_round_trip(url)

    store = {
        size: await turns.store_time(peers, size, REPEATS[size] * rounds, bare) for size in SIZES
    }
    print_by_size("Store time a turn", store)
    cold = {size: await turns.cold_time(peers, size, rounds // 2) for size in SIZES}
    print_by_size("Turn on a cold replica", cold)
    whole = {size: await turns.runner_time(peers, size, rounds // 2) for size in SIZES[:2]}
    print_by_size("Whole Runner turn", whole)

    on_redis = [peer for peer in peers if peer.name in (OURS, ADK_REDIS, EXTRA)]
    costs = {peer.name: await turn_cost(server, peer, rounds // 5) for peer in on_redis}
    print_table(
        ["Cost to Redis", "CPU a turn, ms", "Turns/s a core", "Network a turn, kB", "Memory, kB"],
        (
            [
                name,
                milliseconds(c["cpu"]),
                f"{1 / c['cpu']:,.0f}",
                f"{c['network'] / 1e3:,.1f}",
                f"{c['memory'] / 1e3:,.0f}",
            ]
            for name, c in costs.items()
        ),
    )

    partitioned = await partitioned_costs(server, 20 * rounds)
    print_table(
        ["With partitions", "Redis CPU, ms", "p50 / p99 in ms"],
        ([name, milliseconds(cpu), times] for name, (cpu, times) in partitioned.items()),
    )

    messages, cpu = await broadcast_cost(200 * rounds)
    print(f"A turn's {messages} messages to one more cluster node: {cpu * 1e6:.0f} µs of CPU\n")

    appends = await calls.append_time(url, bare, 200 * rounds)
    delivery = await calls.delivery_time(url, 20 * rounds)
    listing = await calls.listing_time(url, 5 * rounds, (1000, 100_000))
    print_table(
        ["Call", "p50 / p99 in ms"],
        [
            ["Bare EVALSHA", appends["bare"]],
            *([f"Append at {size} events", appends[size]] for size in ("20", "10,000")),
            ["Bare PUBLISH to SUBSCRIBE", delivery["bare"]],
            ["An append to its subscriber", delivery["ours"]],
            *([f"List 10 sessions among {total}", each] for total, each in listing.items()),
        ],
    )
    print_table(
        ["20,000 events cached", "Full collection, ms"],
        ((k, milliseconds(v)) for k, v in pauses.items()),
    )
    print_table(["Value", "Bytes", "Stored", "Write / read in µs"], calls.compression())

    memory = costs[OURS]["memory"] / costs[ADK_REDIS]["memory"]
    print_table(
        ["Measure", "Target", "Measured", "Result"],
        [
            *turn_targets(store, cold),
            *(
                target(
                    f"Append in round trips, {size} events",
                    over(appends, size, base="bare"),
                    most=3.5,
                )
                for size in ("20", "10,000")
            ),
            target(
                "Listing among 100,000 over among 1,000",
                over(listing, "100,000", base="1,000"),
                most=1.5,
            ),
            target("Redis memory over ADK Redis's, 200 events", memory, most=0.4),
            target("Delivery over a bare PUBLISH", over(delivery, "ours", base="bare"), most=3),
        ],
    )
