"""What turns and calls cost the Redis server: the inputs of the sizing in docs/performance.md."""

import itertools
from collections.abc import Awaitable, Callable, Iterable

from google.adk.events import Event, EventActions
from peers import Peer
from support.servers import Cluster, Server, wait_until
from timing import Samples, interleave, timed
from workload import APP, timed_turn

from redis_sessions import RedisSessionService

Call = Callable[[], Awaitable[object]]

_CPU = ("used_cpu_user", "used_cpu_sys")


async def _mean_cost(server: Server, calls: Iterable[Call]) -> dict[str, float]:
    """CPU seconds and network bytes."""
    calls, before = list(calls), server.admin.info()
    for call in calls:
        await call()
    after = server.admin.info()

    def mean(*fields: str) -> float:
        return sum(after[field] - before[field] for field in fields) / len(calls)

    return {
        "cpu": mean(*_CPU),
        "network": mean("total_net_input_bytes", "total_net_output_bytes"),
    }


async def turn_cost(server: Server, peer: Peer, sessions: int) -> dict[str, float]:
    """The cost of a turn, and the bytes of memory of a session of 200 events."""
    server.admin.flushall()
    ids = [await peer.seed(160) for _ in range(sessions)]
    replicas = itertools.cycle(peer.replicas)
    for each, replica in itertools.product(ids, peer.replicas):
        await replica.get_session(**each)
    turns = (lambda each=each: timed_turn(next(replicas), each) for each in ids for _ in range(10))
    cost = await _mean_cost(server, turns)
    memory = sum(server.admin.memory_usage(key, samples=0) or 0 for key in server.admin.scan_iter())
    return cost | {"memory": memory / sessions}


async def partitioned_costs(server: Server, rounds: int) -> dict[str, tuple[float, Samples]]:
    """CPU seconds and times of what a partitioned, served app does beyond the plain turn."""
    service = RedisSessionService(server.url, prefix="partitioned", partitions=4)
    ids = {"app_name": APP, "user_id": "u", "session_id": "s"}
    session = await service.create_session(**ids, state={"app:orders": 0})

    async def hold_turn() -> None:
        async with service.turn(**ids):
            pass

    async def write_app_key() -> None:
        delta = {"app:orders": session.state["app:orders"] + 1}
        await service.append_event(
            session, Event(author="concierge", actions=EventActions(state_delta=delta))
        )

    calls: dict[str, Call] = {
        "Read app state of one key": lambda: service.get_app_state(app_name=APP),
        "Take and leave a turn": hold_turn,
        "Append with an app: key": write_app_key,
    }
    times = await interleave(
        {name: lambda call=call: timed(call()) for name, call in calls.items()}, rounds
    )
    return {
        name: ((await _mean_cost(server, [call] * rounds))["cpu"], times[name])
        for name, call in calls.items()
    }


async def broadcast_cost(rounds: int) -> tuple[int, float]:
    """A turn's messages, and the CPU seconds at both ends to pass them to one more cluster node.

    They are replayed in a pipeline, as a busy cluster also handles many for each wake-up.
    """
    with Cluster() as cluster:
        sender, *others = (node.admin for node in cluster.nodes)
        async with RedisSessionService(cluster.url) as service:
            ids = {"app_name": APP, "user_id": "u", "session_id": "s"}
            with sender.pubsub() as listener:

                def heard() -> list[dict[str, bytes]]:
                    return list(iter(lambda: listener.get_message(timeout=0.5), None))

                listener.psubscribe("*")
                await service.create_session(**ids)
                heard()  # what creating it published is no part of a turn
                await timed_turn(service, ids)
                messages = heard()

        def cpu() -> float:
            return sum(node.admin.info()[field] for node in cluster.nodes for field in _CPU)

        def received() -> int:
            counter = "cluster_stats_messages_publish_received"
            return sum(int(node.cluster("INFO").get(counter, 0)) for node in others)

        expected, before = received() + rounds * len(messages) * len(others), cpu()
        with sender.pipeline(transaction=False) as pipeline:
            for done in range(1, rounds + 1):
                for message in messages:
                    pipeline.publish(message["channel"], message["data"])
                if done % 25 == 0 or done == rounds:
                    pipeline.execute()
        wait_until(lambda: received() >= expected)
        return len(messages), (cpu() - before) / rounds / len(others)
