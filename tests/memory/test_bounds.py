"""What a long query, a large memory and endless rewriting may cost."""

import random
import threading
import tracemalloc

import pytest
from google.adk.memory.memory_entry import MemoryEntry
from google.genai import types
from support import dumps
from support.helpers import USER, event, texts

from redis_sessions import RedisMemoryService
from redis_sessions._memory import search
from redis_sessions._memory.index import Index

EXPANDS = "\N{ARABIC LIGATURE SALLALLAHOU ALAYHE WASALLAM}"


def note(id, text):
    return MemoryEntry(id=id, content=types.UserContent(text))


async def found(memory, query):
    return texts((await memory.search_memory(**USER, query=query)).memories)


async def peak_bytes(call):
    tracemalloc.start()
    try:
        return await call, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["words", "ligatures"])
async def test_a_long_message_is_searched_by_its_ends(simple, kind):
    memory = RedisMemoryService(simple.service())
    await memory.add_memory(**USER, memories=[note(w, w) for w in ("tea", "scones", "jam")])
    half = EXPANDS * 10**6 if kind == "ligatures" else " ".join(map(hex, range(200_000)))
    answer, peak = await peak_bytes(found(memory, f"tea {half} scones {half} jam"))
    assert sorted(answer) == ["jam", "tea"] and peak < 20 * 2**20


@pytest.mark.parametrize("kind", [pytest.param("numbers", marks=pytest.mark.slow), "ligatures"])
async def test_a_long_entry_leaves_its_users_index_in_the_cache(wire, simple, kind):
    memory = RedisMemoryService(simple.service())
    rest = EXPANDS * 2 * 10**6 if kind == "ligatures" else " ".join(map(str, range(700_000)))
    await memory.add_events_to_memory(**USER, events=[event(f"{'tea ' * 50_000} scones {rest}")])
    answer, peak = await peak_bytes(found(memory, "scone"))
    assert len(answer) == 1 and peak < 64 * 2**20
    wire.reset()
    assert await found(memory, "jam") == [] and wire.replies[0][3] == []


async def test_an_entry_that_is_rewritten_between_any_two_reads_is_found(wire, simple):
    memory, writer = (RedisMemoryService(simple.service()) for _ in range(2))

    async def rewrite():
        await writer.add_memory(**USER, memories=[note("drink", "tea")])
        wire.after("read_memory_log", rewrite)

    await writer.add_memory(**USER, memories=[note("other", "tea and jam")])
    await rewrite()
    assert await found(memory, "tea") == ["tea", "tea and jam"]
    wire.forget_plans()


async def test_much_ranking_is_done_off_the_event_loop(monkeypatch, simple):
    threads, best = [], Index.best
    monkeypatch.setattr(search, "_MANY_POSTINGS", 5)
    monkeypatch.setattr(Index, "best", lambda *a: threads.append(threading.get_ident()) or best(*a))
    memory = RedisMemoryService(simple.service())
    await memory.add_memory(**USER, memories=[note(str(n), f"tea {n}") for n in range(6)])
    assert (len(await found(memory, "tea")), await found(memory, "3")) == (6, ["tea 3"])
    assert [each == threading.get_ident() for each in threads] == [False, True]


@pytest.mark.one_backend
@pytest.mark.parametrize("deletes", [False, True], ids=["rewritten", "deleted and added"])
async def test_a_memory_that_is_rewritten_for_ever_takes_no_more_room(wire, real, deletes):
    memory, reader = RedisMemoryService(real.service()), RedisMemoryService(real.service())
    await memory.add_memory(**USER, memories=[note("other", "likes jam")])
    assert await found(reader, "likes") == ["likes jam"]
    for number in range(600):
        if deletes:
            await memory.delete_memory(**USER, memory_id="drink")
        await memory.add_memory(**USER, memories=[note("drink", f"likes tea {number}")])
        wire.reset()
        assert await found(memory, "tea") == [f"likes tea {number}"]
        assert wire.replies[0][2] > 1 or not number, "a reader that keeps up starts anew"
    key, admin = real.key("*:memory")
    assert admin.hlen(key) < 50
    assert await found(reader, "likes") == ["likes jam", "likes tea 599"]
    await memory.delete_memory(**USER, memory_id="drink")
    assert await found(RedisMemoryService(real.service()), "likes") == ["likes jam"]


async def test_a_reader_that_missed_swept_erasures_is_not_crowded_out_by_them(simple):
    writer, reader = (RedisMemoryService(simple.service()) for _ in range(2))
    teas = [note(str(number), "tea") for number in range(12)]
    await writer.add_memory(**USER, memories=[*teas, note("last", "tea and much else")])
    assert await found(reader, "tea") == ["tea"] * 10
    await writer.add_memory(**USER, memories=[note(each.id, "coffee") for each in teas] * 4)
    assert await found(reader, "tea") == ["tea and much else"]


@pytest.mark.one_backend
async def test_readers_that_lag_by_any_amount_find_what_is_there(real):
    chance, stored = random.Random(1), {}
    writer, *readers = (RedisMemoryService(real.service()) for _ in range(5))
    for step in range(1500):
        if chance.random() < 0.3:
            await writer.delete_memory(**USER, memory_id=(id := f"n{chance.randrange(9)}"))
            stored.pop(id, None)
        else:
            stored[id := f"n{chance.randrange(9)}"] = f"tea {step}"
            await writer.add_memory(**USER, memories=[note(id, stored[id])])
        for reader, share in zip(readers, (0.3, 0.06, 0.03, 0.01), strict=True):
            if chance.random() < share:
                assert sorted(await found(reader, "tea")) == sorted(stored.values())


@pytest.mark.parametrize("store", dumps.STORES)
async def test_the_dump_of_a_swept_memory_opens_and_takes_writes(server, store):
    url, keys = dumps.load(server, "dumps/swept.jsonl", store)
    async with RedisMemoryService(url, encryption_keys=keys) as memory:
        assert await found(memory, "likes") == ["likes jam", "likes tea 39"]
        await memory.add_events_to_memory(**USER, events=[event("likes kale", id="deleted")])
        for number in range(40, 80):
            await memory.add_memory(**USER, memories=[note("drink", f"likes tea {number}")])
        assert await found(memory, "likes") == ["likes jam", "likes tea 79"]
