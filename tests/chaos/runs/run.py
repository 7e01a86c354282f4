"""Starts a topology and the replicas, spreads the faults over the runs and gathers the evidence."""

import asyncio
import contextlib
import functools
import itertools
import random
import tempfile
from pathlib import Path

import httpx

from chaos.run import TOPOLOGIES
from chaos.runs.customers import APP, PATIENCE_SECONDS, PROTOCOLS, Customers, Order
from chaos.runs.evidence import Evidence, StoredSession
from chaos.runs.faults import LOSSY_ROUND, ROUND, Faults
from chaos.runs.fleet import LEASE, Fleet
from chaos.runs.protocols import A2aCustomers, AgUiCustomers
from redis_sessions import RedisSessionService
from redis_sessions._runs.store import RunStore

AT_ONCE = 12
# The entry of the ledger at which an order that stalls in each place is cancelled.
STALLS = {
    "answer": {"what": "stalled", "name": "answer"},
    "label": {"what": "returned", "name": "pack"},
}


def run(topology, runs, faults, seed, *, loses_writes=False):
    start, options = TOPOLOGIES[topology]
    chance, kinds = random.Random(seed), LOSSY_ROUND if loses_writes else ROUND
    numbers, rounds = itertools.count(len(PROTOCOLS)), []
    for index in range(faults):
        if index % len(kinds) == 0:
            rounds.append([])
            shuffled = chance.sample(kinds, len(kinds))
        size = runs * (index + 1) // faults - runs * index // faults
        rounds[-1].append(
            (shuffled.pop(), [Order(next(numbers), len(rounds)) for _ in range(size)])
        )
    options = "&".join(filter(None, [options, loses_writes and "wait_replicas=0"]))
    with start() as deployment, tempfile.TemporaryDirectory() as folder:
        url = f"{deployment.url}?{options}"
        with contextlib.closing(Fleet(url, Path(folder))) as fleet:
            fleet.fill()
            return asyncio.run(_run(url, fleet, Faults(deployment, fleet, chance), rounds, seed))


async def _run(url, fleet, faults, rounds, seed):
    """Each round has its own sessions, which are read before stream_ttl can pass."""
    calm = [Order(number, 0, place) for number, place in enumerate([*STALLS, None, None, None])]
    orders, sessions = [], {}
    async with (
        RedisSessionService(url, cache_bytes=0, call_timeout=60) as service,
        # A customer soon leaves a replica that has hung.
        httpx.AsyncClient(timeout=3 * LEASE, trust_env=False) as client,
    ):
        kinds = {"runs": Customers, "a2a": A2aCustomers, "ag-ui": AgUiCustomers}
        chance = random.Random(seed)
        customers = {name: kind(client, fleet.ports, chance) for name, kind in kinds.items()}

        async def play(some, placing):
            ids = {order.ids: order for order in some}
            for user, session in ids:
                await service.create_session(app_name=APP, user_id=user, session_id=session)
            await placing()
            orders.extend(some)
            sessions.update({key: await _read(service, customers["runs"], ids[key]) for key in ids})

        await play(calm, functools.partial(_place_calmly, customers, fleet.ledger, calm))
        for shares in rounds:
            placing = functools.partial(_place_under_faults, customers, faults, shares)
            await play([order for _, share in shares for order in share], placing)
    return Evidence(orders, fleet.ledger.entries(), sessions, faults.caused)


async def _place_calmly(customers, ledger, orders):
    """Before any fault, so that the shortest run has a stop in each place, and successes."""

    async def place(order):
        await (theirs := customers[order.protocol]).send(order)
        if fields := STALLS.get(order.stalls_in):
            await asyncio.to_thread(ledger.wait_for, 0, order=order.text, **fields)
            await theirs.cancel(order)
        await theirs.follow(order)

    async with asyncio.timeout(PATIENCE_SECONDS):
        await asyncio.gather(*map(place, orders))


async def _place_under_faults(customers, faults, shares):
    """Each fault strikes halfway through placing its share of the orders."""
    room = asyncio.Semaphore(AT_ONCE)

    async def place(some):
        for order in some:
            await room.acquire()
            tasks.create_task(customers[order.protocol].place(order)).add_done_callback(
                lambda _: room.release()
            )

    async with asyncio.TaskGroup() as tasks:
        for kind, share in shares:
            await place(share[: len(share) // 2])
            await asyncio.sleep(0.1)  # for the newest to be under way
            fault = asyncio.to_thread(faults.cause, kind)
            await asyncio.gather(fault, place(share[len(share) // 2 :]))


async def _read(service, customers, neighbour):
    """The session of that order, once it is quiet: it may have runs that nobody follows."""
    user, session_id = neighbour.ids
    store = RunStore(service._backend, service._backend.session(APP, user, session_id))
    frames = {}
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            runs = [run for _, run in reversed(await store.newest(100, None))]
            if all(run.id in frames for run in runs):
                break
            for run in runs:
                again = Order(neighbour.number, neighbour.round, accepted={run.id: None})
                await customers.follow(again, hops=False)
                frames[run.id] = again.frames
    session = await service.get_session(app_name=APP, user_id=user, session_id=session_id)
    stored = (await store.read_frames(None, 0, "")).frames
    marks = [(each.run_id, each.kind) for each in stored if each.kind in ("start", "end")]
    return StoredSession(session.events, runs, marks, frames)
