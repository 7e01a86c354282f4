"""The longest script of each call on a large store. Redis serves no one else during a script."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from google.adk.memory.memory_entry import MemoryEntry
from google.genai import types
from long_sessions import longest_stretches
from support.servers import Server
from timing import Samples, milliseconds, print_table, target
from workload import APP, history, words

from redis_sessions import RedisArtifactService, RedisMemoryService, RedisSessionService

USER = {"app_name": APP, "user_id": "u"}
SESSION = {**USER, "session_id": "s"}
Call = tuple[str, Awaitable[object]]
Calls = Callable[[RedisSessionService], AsyncIterator[Call]]


async def _all(calls: Iterable[Awaitable[object]]) -> None:
    await asyncio.gather(*calls)


async def _feed(service: RedisSessionService) -> AsyncIterator[Call]:
    async def catch_up(cursor: str) -> None:
        async with service.subscribe(**USER, after=cursor) as changes:
            for _ in range(900):
                await anext(changes)

    await service.create_session(**SESSION)
    for number in range(1000):
        await service.update_state(**SESSION, delta={"scan": os.urandom(6000).hex()})
        if number == 99:
            async with service.subscribe(**USER) as changes:
                cursor = changes.cursor
    yield "Catch up on a full feed", catch_up(cursor)
    yield "Delete a session on a full feed", service.delete_session(**SESSION)


async def _sessions(service: RedisSessionService) -> AsyncIterator[Call]:
    session = await service.create_session(**SESSION)
    for _ in range(49):
        await service.append_events(session, history(200))
    yield "Append 200 events at once", service.append_events(session, history(200))
    state = {f"user:key{number}": words(3) for number in range(1000)}
    yield "Set 1,000 keys at once", service.update_state(**SESSION, delta=state)
    yield "Read 10,000 events and 1,000 keys", service.get_session(**SESSION)
    yield "Archive them", service.archive_idle(app_name=APP, idle=0)
    yield "Restore them", service.get_session(**SESSION)
    for _ in range(1000):
        await service.create_session(**USER, state={"topic": words(2)})
    yield "List 1,000 sessions", service.list_sessions(**USER)
    yield "Delete their user", service.delete_user(**USER)


async def _artifacts(service: RedisSessionService) -> AsyncIterator[Call]:
    files = RedisArtifactService(service)

    def save(name: str) -> Awaitable[int]:
        return files.save_artifact(**SESSION, filename=name, artifact=types.Part(text=words(5)))

    for first in range(0, 50_000, 100):
        await _all(save(f"{number}.txt") for number in range(first, first + 100))
    await _all(save("0.txt") for _ in range(1000))
    yield "List 50,000 artifacts", files.list_artifact_keys(**SESSION)
    yield "Delete one with 1,000 versions", files.delete_artifact(**SESSION, filename="0.txt")


def _notes(count: int) -> list[MemoryEntry]:
    return [MemoryEntry(id=str(n), content=types.UserContent(words(25))) for n in range(count)]


async def _memory(service: RedisSessionService) -> AsyncIterator[Call]:
    memory = RedisMemoryService(service)
    yield "Add 100,000 memories", memory.add_memory(**USER, memories=_notes(100_000))
    yield "Rewrite 10,000 of them", memory.add_memory(**USER, memories=_notes(10_000))
    yield "Index them", memory.search_memory(**USER, query=words(8))


async def _longest_scripts(server: Server, calls: Calls) -> dict[str, float]:
    server.admin.flushall()
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = f"sqlite:///{folder}/archive.db"
        async with RedisSessionService(server.url, archive=archive, cache_bytes=0) as service:
            async for name, call in calls(service):
                server.admin.slowlog_reset()
                await call
                entries = server.admin.slowlog_get(-1)
                found[name] = max((each["duration"] for each in entries), default=0) / 1e6
    return found


async def _ranking_hold(url: str) -> float:
    """Of the memories that `_memory` has left."""
    async with RedisMemoryService(url) as memory:
        await memory.search_memory(**USER, query=words(8))
        searches = (memory.search_memory(**USER, query=words(8)) for _ in range(9))
        return Samples([(await longest_stretches(each))[-1] for each in searches]).p50


async def measure(server: Server, rounds: int) -> None:
    server.admin.config_set("slowlog-log-slower-than", 1000)
    server.admin.config_set("slowlog-max-len", 2000)
    holds: dict[str, float] = {}
    for calls in _feed, _sessions, _artifacts, _memory:
        holds |= await _longest_scripts(server, calls)
    print_table(
        ["Call", "Its longest script, ms"], ((k, milliseconds(v)) for k, v in holds.items())
    )
    ranking = await _ranking_hold(server.url)
    print_table(
        ["Measure", "Target", "Measured", "Result"],
        [
            target("The longest script, ms", max(holds.values()) * 1000, most=25),
            target("Hold on the loop in a search of 100,000, ms", ranking * 1000, most=25),
        ],
    )
