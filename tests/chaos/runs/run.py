"""Starts a topology and the replicas, spreads the faults over the runs and gathers the evidence."""

import asyncio
import contextlib
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import httpx

from chaos.run import TOPOLOGIES
from chaos.runs.checker import Evidence, StoredSession
from chaos.runs.customers import APP, Customers, Order
from chaos.runs.fleet import LEASE, ROUND, Fleet
from redis_sessions import RedisSessionService
from redis_sessions._runs.store import RunStore

AT_ONCE = 12


def run(topology, runs, faults, seed):
    start, options = TOPOLOGIES[topology]
    chance = random.Random(seed)
    rounds = (chance.sample(ROUND, len(ROUND)) for _ in range(faults))
    kinds = [kind for each in rounds for kind in each][:faults]
    with start() as deployment, tempfile.TemporaryDirectory() as folder:
        url = f"{deployment.url}?{options}"
        with contextlib.closing(Fleet(deployment, url, Path(folder), chance)) as fleet:
            fleet.open()
            return asyncio.run(_run(url, fleet, [*map(Order, range(runs))], kinds, seed))


async def _run(url, fleet, orders, kinds, seed):
    sessions, frames, marks = defaultdict(list), {}, {}
    for order in orders:
        sessions[order.ids].append(order)
    unfinished = Counter(order.ids for order in orders)

    async def place(order):
        await customers.place(order)
        unfinished[order.ids] -= 1
        # Frames are read back once their session is done, as a slow run can outlast stream_ttl.
        if not unfinished[order.ids]:
            marks[order.ids] = await _read_marks(_run_store(service, *order.ids))
            for each in (each for each in sessions[order.ids] if not each.trouble):
                await customers.follow(again := Order(each.number, each.run_ids), hops=False)
                frames[each.run_ids[0]] = again.frames

    async with (
        RedisSessionService(url, cache_bytes=0, call_timeout=60) as service,
        # A customer soon leaves a replica that has hung.
        httpx.AsyncClient(timeout=3 * LEASE, trust_env=False) as client,
    ):
        for user, session in sessions:
            await service.create_session(app_name=APP, user_id=user, session_id=session)
        customers = Customers(client, fleet.ports, random.Random(seed))
        await _place_under_faults(place, orders, [getattr(fleet, kind) for kind in kinds])
        stored = {ids: StoredSession(*await _read(service, *ids), marks[ids]) for ids in sessions}
    return Evidence(orders, fleet.ledger.read_text().split(), stored, frames, Counter(kinds))


async def _place_under_faults(place_one, orders, faults):
    """Each fault has an equal share of the orders, and strikes halfway through placing them."""
    room = asyncio.Semaphore(AT_ONCE)

    async def place(some):
        for order in some:
            await room.acquire()
            tasks.create_task(place_one(order)).add_done_callback(lambda _: room.release())

    async with asyncio.TaskGroup() as tasks:
        for number, fault in enumerate(faults):
            first, end = (len(orders) * each // len(faults) for each in (number, number + 1))
            share = orders[first:end]
            await place(share[: len(share) // 2])
            await asyncio.sleep(0.1)  # for the newest to be under way
            await asyncio.gather(asyncio.to_thread(fault), place(share[len(share) // 2 :]))


async def _read(service, user, session_id):
    session = await service.get_session(app_name=APP, user_id=user, session_id=session_id)
    newest = await _run_store(service, user, session_id).newest(100, None)
    return session.events, [run for _, run in reversed(newest)]


async def _read_marks(store):
    frames = (await store.read_frames(None, 0, "")).frames
    return [(each.run_id, each.kind) for each in frames if each.kind in ("start", "end")]


def _run_store(service, user, session_id):
    backend = service._backend
    return RunStore(backend, backend.session(APP, user, session_id))
