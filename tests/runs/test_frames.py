"""Followers in a run's own process read from memory, and Redis gets partial frames in batches."""

import asyncio
import contextlib
import json

import pytest
from google.adk.agents import BaseAgent
from google.adk.events import Event, EventActions
from google.genai import types
from support import dumps
from support.helpers import SESSION, USER, eventually
from support.shopkeeper import ANSWER, IDS, end_of, frames_of, start, story

from redis_sessions import RedisSessionService, _adk_server
from redis_sessions._http.bodies import rendered
from redis_sessions._runs import frames, scanning
from redis_sessions._runs.store import RunStore, SealedFrame
from redis_sessions._runs.ticket import RunTicket

COUNTED = [*map(str, range(300)), "counted", "end"]


class Counter(BaseAgent):
    """Streams numbers without a pause, once the shop lets it."""

    shop: object

    async def _run_async_impl(self, ctx):
        await self.shop.step("count")
        for text in COUNTED[:-1]:
            content, is_partial = types.ModelContent(text), text != "counted"
            yield Event(
                author=self.name,
                invocation_id=ctx.invocation_id,
                content=content,
                partial=is_partial,
            )


@pytest.fixture
def gathers_for_ever(monkeypatch):
    monkeypatch.setattr(frames, "_GATHER_SECONDS", 3600)


async def test_a_local_follower_gets_chunks_that_redis_has_yet_to_get(
    gathers_for_ever, wire, service, shop
):
    gate = shop.hold("answer")
    async with shop.replica(service) as runs:
        following = runs.follow(**IDS, run_id=(run := await start(runs)).id)
        assert story([await anext(following)]) == ["all "]
        assert "add_frames" not in wire.trips
        wire.reset()
        gate.set()
        assert story([frame async for frame in following]) == ANSWER[1:]
        assert [trip for trip in wire.trips if trip.endswith("frames")] == ["add_frames"]
        assert story(await frames_of(runs, run)) == ANSWER


async def test_a_whole_event_is_among_the_frames_in_redis_before_anyone_sees_it(
    gathers_for_ever, wire, service, shop
):
    seen, seen_before = [], []

    async def give_the_follower_time():
        await eventually(lambda: len(seen) >= 2)
        await runs.get(**IDS, run_id=run.id)
        seen_before.extend(seen)

    gate = shop.hold("answer")
    wire.before("add_frames", give_the_follower_time)
    async with shop.replica(service) as runs:
        async for frame in runs.follow(**IDS, run_id=(run := await start(runs)).id):
            seen.append(frame)
            gate.set()
    assert (story(seen_before), story(seen)) == (ANSWER[:2], ANSWER)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_a_follower_that_falls_behind_misses_nothing(simple, service, shop, where):
    gate, root = shop.hold("count"), Counter(name="counter", shop=shop)
    async with shop.replica(service, root) as runs, shop.replica(simple.service(), root) as peer:
        run = await start(runs)
        following = (runs if where == "here" else peer).follow(**IDS, run_id=run.id)
        first = asyncio.ensure_future(anext(following))
        gate.set()
        await first
        await end_of(peer, run)
        seen = [first.result(), *[frame async for frame in following]]
        assert story(seen) == COUNTED
        assert story(await frames_of(peer, run, after=seen[149].cursor)) == COUNTED[150:]


async def test_a_follower_ahead_of_redis_is_told_to_restart_when_its_replica_dies(
    gathers_for_ever, monkeypatch, simple, service, shop
):
    gate = shop.hold("answer")
    with monkeypatch.context() as as_if_killed:
        as_if_killed.setattr(RunTicket, "hand_over", lambda _: asyncio.sleep(0))
        as_if_killed.setattr(frames.FrameWriter, "flush", lambda _: asyncio.sleep(0))
        async with shop.replica(service, lease=1) as runs:
            seen = await anext(runs.follow(**IDS, run_id=(run := await start(runs)).id))
    gate.set()
    async with shop.replica(simple.service(), lease=1) as peer:
        assert story(await frames_of(peer, run, after=seen.cursor)) == ["restart", *ANSWER]


async def start_many(runs, service, count, text):
    sessions = [await service.create_session(**USER) for _ in range(count)]
    places = [{**IDS, "session_id": each.id} for each in sessions]
    message = types.UserContent(text)
    return [{**ids, "run_id": (await runs.start(**ids, new_message=message)).id} for ids in places]


async def test_many_runs_send_their_chunks_in_one_call_and_one_that_is_gone_harms_none(
    gathers_for_ever, wire, simple, service, shop
):
    gate = shop.hold("answer")
    async with shop.replica(service) as runs, shop.replica(simple.service()) as peer:
        gone, *others = await start_many(runs, service, 10, "please")
        await eventually(lambda: len(runs._worker._partials._due) == 10)
        ids = {**USER, "session_id": gone["session_id"]}
        wire.before("add_frames", lambda: simple.service().delete_session(**ids))
        runs._worker._partials._send_all()
        await eventually(lambda: "add_frames" in wire.trips)
        statuses = [reply[0] for reply in wire.replies[wire.trips.index("add_frames")][1]]
        assert sorted(statuses) == [b"lost", *[b"ok"] * 9]
        gate.set()
        for run in others:
            assert story([frame async for frame in peer.follow(**run)]) == ANSWER


async def test_a_flush_that_overtakes_a_batch_repeats_no_frame(wire, simple, service, shop):
    gate = shop.hold("answer")

    async def let_the_run_finish_its_answer():
        gate.set()
        await eventually(lambda: len(story_so_far) == 3)

    async def say_goodbye(**_):
        await shop.step("after")
        return types.ModelContent("bye")

    story_so_far = []
    wire.after("add_frames", let_the_run_finish_its_answer)
    root, last_gate = shop.agent(after_agent_callback=say_goodbye), shop.hold("after")
    async with shop.replica(service, root) as runs, shop.replica(simple.service()) as peer:
        run = await start(runs)
        async with contextlib.aclosing(runs.follow(**IDS, run_id=run.id)) as following:
            async for frame in following:
                story_so_far += story([frame])
                if story_so_far == ANSWER[:3]:
                    await eventually(lambda: not runs._worker._partials._under_way)
                    last_gate.set()
        assert story_so_far == story(await frames_of(peer, run)) == [*ANSWER[:3], "bye", "end"]
        assert (await peer.get(**IDS, run_id=run.id)).attempt == 1


async def test_a_replicas_leases_are_renewed_together(wire, service, shop):
    shop.hold("refund")
    async with shop.replica(service, lease=1) as runs:
        await start_many(runs, service, 20, "please refund")
        wire.reset()
        await eventually(lambda: wire.trips.count("renew_runs") >= 2)
        renewals = [r for t, r in zip(wire.trips, wire.replies, strict=True) if t == "renew_runs"]
    assert [status for status, *_ in renewals[1][1]] == [b"ok"] * 20


async def test_an_idle_replica_looks_at_few_partitions_at_a_time(wire, simple, shop, monkeypatch):
    rounds, scan = [], scanning.Scanner._scan

    async def note_round(scanner, app):
        wire.reset()
        await scan(scanner, app)
        rounds.append(wire.trips.count("find_orphans"))

    monkeypatch.setattr(scanning.Scanner, "_scan", note_round)
    monkeypatch.setattr(scanning, "CHECK_SECONDS", 0.01)
    simple.url = simple.url.replace("partitions=1", "partitions=64")
    async with shop.replica(simple.service()):
        await eventually(lambda: len(rounds) >= 40)
    assert rounds[-16:] == [4] * 16


USAGE = types.GenerateContentResponseUsageMetadata(total_token_count=3)
SIGNED = types.Part(text="tea", thought_signature=b"\xff")


@pytest.mark.parametrize(
    ("fields", "is_json"),
    [
        ({}, True),
        ({"content": types.ModelContent([types.Part(text='é\n"\u2028', thought=True)])}, True),
        ({"usage_metadata": USAGE, "branch": "a.b", "finish_reason": "STOP"}, True),
        ({"content": types.ModelContent([SIGNED])}, False),
        ({"content": types.ModelContent([types.Part(function_call={"name": "pay"})])}, False),
        ({"content": None}, False),
        ({"custom_metadata": {"__adk_internal_note": 1}}, False),
        ({"actions": EventActions(state_delta={"k": 1})}, False),
    ],
)
def test_a_chunk_comes_back_equal_and_is_sent_as_adk_would(service, fields, is_json):
    chunk = Event(**{"author": "a", "partial": True, "content": types.ModelContent("tea")} | fields)
    store = RunStore(service._backend, service._backend.session(*SESSION.values()))
    frame = SealedFrame(store, 1, "1", "event", "run", store.frame_of(chunk).body)
    assert frame.event().model_dump() == chunk.model_dump()
    assert [*map(json.loads, rendered(frame))] == [_adk_server.for_client(chunk)]
    assert isinstance(frame.chunk_or_event(), str) == is_json


@pytest.mark.parametrize("store", dumps.STORES)
async def test_the_dump_of_a_run_with_chunks_in_json_opens(server, shop, store):
    url, keys = dumps.load(server, "dumps/chunks.jsonl", store)
    async with (
        RedisSessionService(url, encryption_keys=keys) as service,
        shop.replica(service) as runs,
    ):
        (run,) = (await runs.page(**IDS)).items
        assert story(await frames_of(runs, run)) == ANSWER
