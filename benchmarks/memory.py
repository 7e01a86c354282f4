"""Memory search for one user, beside ADK's in-memory and SQLite services."""

import functools
import gc
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from google.adk.events import Event
from google.adk.memory import BaseMemoryService, InMemoryMemoryService, SqliteMemoryService
from google.adk.sessions import Session
from google.genai import types
from support.servers import Server
from timing import Samples, interleave, milliseconds, print_table, target, timed
from workload import APP, words

from redis_sessions import RedisMemoryService, RedisSessionService
from redis_sessions._memory import terms
from redis_sessions._memory.index import Index

USER = {"app_name": APP, "user_id": "u"}
SIZES, ENTRIES_PER_SESSION, WORDS_PER_ENTRY, WORDS_PER_QUERY = (1_000, 10_000), 50, 25, 8
WARM, COLD, IN_MEMORY, SQLITE = (
    "redis-sessions, warm",
    "redis-sessions, cold",
    "ADK in memory",
    "ADK SQLite",
)


def _visit() -> Session:
    events = [
        Event(
            invocation_id=f"e-{n // 2}",
            author="user",
            content=types.UserContent(words(WORDS_PER_ENTRY)),
        )
        for n in range(ENTRIES_PER_SESSION)
    ]
    return Session(**USER, id=Event.new_id(), events=events)


async def _search_time(memory: BaseMemoryService, queries: Iterator[str]) -> float:
    return await timed(memory.search_memory(**USER, query=next(queries)))


async def _search_times(
    store: RedisSessionService, services: dict[str, BaseMemoryService], rounds: int
) -> dict[str, Samples]:
    def cold() -> BaseMemoryService:
        """Connected, in a process that has neither this user's index nor any stem."""
        terms._stem.cache_clear()
        return RedisMemoryService(store)

    queries = [words(WORDS_PER_QUERY) for _ in range(max(3, rounds // 7))]
    # Apart from the others, as it would leave the warm service without its stems.
    cold_times = Samples([await _search_time(cold(), iter(queries)) for _ in range(3)])
    await _search_time(services[WARM], iter(queries))
    samplers = {
        name: functools.partial(_search_time, each, iter(queries))
        for name, each in services.items()
    }
    return await interleave(samplers, len(queries)) | {COLD: cold_times}


def _index_bytes(visits: list[Session]) -> tuple[int, int]:
    """As tracemalloc finds it, and as the index counts itself against cache_bytes."""
    entries = [
        (visit.id, " ".join(terms.terms_of_entry(event.content.parts[0].text).elements()))
        for visit in visits
        for event in visit.events
    ]
    tracemalloc.start()
    index = Index()
    for session, stems in entries:
        index.add(stems.split(), session[:20])  # new strings, so that those it keeps are counted
    gc.collect()
    real, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return real, index.size


async def measure(server: Server, rounds: int) -> None:
    times, sizes, visits = {}, [], []
    with tempfile.TemporaryDirectory() as folder:
        async with RedisSessionService(server.url) as store:
            sqlite = SqliteMemoryService(Path(folder) / "memory.db")
            services = {
                WARM: RedisMemoryService(store),
                IN_MEMORY: InMemoryMemoryService(),
                SQLITE: sqlite,
            }
            for size in SIZES:
                while len(visits) * ENTRIES_PER_SESSION < size:
                    visits.append(_visit())
                    for each in services.values():
                        await each.add_session_to_memory(visits[-1])
                times[size] = await _search_times(store, services, rounds)
                (key,) = server.admin.keys("*:memory")
                in_redis = server.admin.memory_usage(key, samples=0)
                sizes.append(
                    [f"{size:,}", *(round(n / size) for n in (in_redis, *_index_bytes(visits)))]
                )
            await sqlite.close()

    print(f"Search for {WORDS_PER_QUERY} words in entries of {WORDS_PER_ENTRY}, p50 in ms\n")
    print_table(
        ["Service", *(f"{size:,} entries" for size in SIZES)],
        (
            [name, *(_beside_warm(times[size], name) for size in SIZES)]
            for name in (WARM, COLD, IN_MEMORY, SQLITE)
        ),
    )
    text = [len(event.content.parts[0].text) for visit in visits for event in visit.events]
    print(f"Bytes for each entry, whose text has {sum(text) / len(text):.0f}\n")
    print_table(["Entries", "In Redis", "In the index", "The index's own estimate"], sizes)
    ratio = times[SIZES[-1]][IN_MEMORY].p50 / times[SIZES[-1]][WARM].p50
    print_table(
        ["Measure", "Target", "Result", ""],
        [target(f"{IN_MEMORY} / warm search, {SIZES[-1]:,} entries", ratio, least=10)],
    )


def _beside_warm(times: dict[str, Samples], name: str) -> str:
    return f"{milliseconds(times[name].p50)} ({times[name].p50 / times[WARM].p50:.1f}x)"
