"""Single calls of ours, against their bare equivalents."""

import asyncio
import functools
import gc
import os
import time
from collections.abc import AsyncIterator
from unittest import mock

import redis.asyncio
from redis.asyncio.connection import AbstractConnection
from timing import Sampler, Samples, interleave, timed
from workload import APP, history, turn_events, words

from redis_sessions import RedisSessionService
from redis_sessions._codec.envelope import Envelope
from redis_sessions._redis.connection import RedisConnection


async def bare_round_trip(url: str) -> Sampler:
    """An EVALSHA of `return 1` through redis-py: the last of five, so that it runs warm."""
    client = redis.asyncio.Redis.from_url(url)
    sha = await client.script_load("return 1")

    async def sample() -> float:
        return [await timed(client.evalsha(sha, 0)) for _ in range(5)][-1]

    return sample


async def append_time(url: str, bare: Sampler, rounds: int) -> dict[str, Samples]:
    service = RedisSessionService(url)

    async def appends(size: int) -> AsyncIterator[float]:
        while True:
            session = await service.create_session(app_name=APP, user_id=words(2))
            await service.append_events(session, history(size))
            for event in history(max(4, size // 5)):
                yield await timed(service.append_event(session, event))

    samplers = {f"{size:,}": appends(size).__anext__ for size in (20, 10_000)}
    return await interleave({**samplers, "bare": bare}, rounds)


async def listing_time(url: str, rounds: int, totals: tuple[int, int]) -> dict[str, Samples]:
    service, samplers = RedisSessionService(url), {}
    for total in totals:
        app = f"list{total}"
        for first in range(0, total, 500):
            users = (f"u{number // 10}" for number in range(first, first + 500))
            await asyncio.gather(
                *(service.create_session(app_name=app, user_id=u, state={"k": 1}) for u in users)
            )
        samplers[f"{total:,}"] = lambda app=app: timed(
            service.list_sessions(app_name=app, user_id="u7")
        )
    return await interleave(samplers, rounds)


async def delivery_time(url: str, rounds: int) -> dict[str, Samples]:
    """From the sending of the command, which is just before its commit, to the subscriber."""
    writer, reader = RedisSessionService(url), RedisSessionService(url)
    session = await writer.create_session(app_name=APP, user_id="heard")
    client = redis.asyncio.Redis.from_url(url)

    async def until(arrival, sending, sender: type, method: str) -> float:
        send, sent = getattr(sender, method), []

        def note_and_send(*args, **options):
            sent.append(time.perf_counter())
            return send(*args, **options)

        async def arrive() -> float:
            await arrival
            return time.perf_counter()

        arriving = asyncio.create_task(arrive())
        await asyncio.sleep(0)
        with mock.patch.object(sender, method, note_and_send):
            await sending
            return await arriving - sent[0]

    async with client.pubsub() as bare, reader.subscribe(app_name=APP, user_id="heard") as changes:
        await bare.subscribe("bare")
        await bare.get_message(timeout=None)

        async def ours() -> float:
            event = turn_events()[2]
            del event.actions.state_delta["current_order"]
            sending = writer.append_event(session, event)
            return await until(anext(changes), sending, RedisConnection, "exchange")

        async def publish() -> float:
            arrival, sending = bare.get_message(timeout=None), client.publish("bare", words(30))
            return await until(arrival, sending, AbstractConnection, "send_packed_command")

        return await interleave({"ours": ours, "bare": publish}, rounds)


async def collector_pause(url: str, events: int) -> dict[str, float]:
    """Seconds for a full collection, with no cache and with `events` cached."""

    def pause() -> float:
        gc.collect()
        return min(_duration(gc.collect) for _ in range(5))

    writer = RedisSessionService(url, cache_bytes=0)
    ids = {"app_name": APP, "user_id": "collected", "session_id": "s"}
    await writer.append_events(await writer.create_session(**ids), history(events))
    pauses = {"No cache": pause()}
    for name, share in ("Default", False), ("share_events", True):
        reader = RedisSessionService(url, share_events=share, cache_bytes=2**30)
        await reader.get_session(**ids)
        pauses[name] = pause()
    return pauses


def compression() -> list[tuple[str, str, str, str]]:
    envelope, rows = Envelope([]), []
    values = {f"{count:,} words": words(count).encode() for count in (80, 500, 20_000)}
    for name, value in (values | {"Random, like an image": os.urandom(2**20)}).items():
        sealed = envelope.seal(value, ())
        seal, unseal = (
            functools.partial(envelope.seal, value, ()),
            functools.partial(envelope.open, sealed, ()),
        )
        times = " / ".join(
            f"{min(_duration(c) for _ in range(20)) * 1e6:,.0f}" for c in (seal, unseal)
        )
        rows.append((name, f"{len(value):,}", f"{len(sealed):,}", times))
    return rows


def _duration(call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
