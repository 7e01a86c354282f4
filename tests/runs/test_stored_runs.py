"""Runs that were stored must go on in every later release. Never regenerate the dump."""

import json
from datetime import timedelta

import pytest
from google.adk.agents import SequentialAgent
from support import dumps
from support.helpers import SESSION
from support.shopkeeper import ANSWER, IDS, Shop, end_of, frames_of, start, story

from redis_sessions import RedisSessionService

CENTURY = timedelta(days=36500)  # the dump's own run_ttl and stream_ttl


@pytest.mark.parametrize("store", dumps.STORES)
async def test_a_finished_an_interrupted_and_a_queued_run_open_and_go_on(server, store):
    url, keys = dumps.load(server, "dumps/runs.jsonl", store)
    shop = Shop()
    async with (
        RedisSessionService(url, encryption_keys=keys) as service,
        shop.replica(service, run_timeout=CENTURY) as runs,
    ):
        newest_first = (await runs.page(**IDS)).items
        queued, interrupted, finished = [story(await frames_of(runs, r)) for r in newest_first]
        assert finished == queued == ["call search", "result search", *ANSWER]
        assert interrupted == ["call refund", "restart", "closed refund", *ANSWER]
        assert await start(runs, "search", idempotency_key="first") == newest_first[-1]
        assert shop.calls() == ["search"]
        assert (await service.get_session(**SESSION)).state == {"table": 4}


@pytest.mark.parametrize("store", dumps.STORES)
async def test_runs_with_tickets_open_and_go_on_in_their_order(server, store):
    """As a killed replica left them: one failed, one in its tool and two in the queue."""
    url, keys = dumps.load(server, "dumps/tickets.jsonl", store)
    shop = Shop()
    async with (
        RedisSessionService(url, encryption_keys=keys) as service,
        shop.replica(service, run_timeout=CENTURY) as runs,
    ):
        failed, *rest = [await end_of(runs, r) for r in reversed((await runs.page(**IDS)).items)]
        assert (failed.status, failed.error) == ("failed", "OSError: out of milk")
        assert [(run.status, run.attempt) for run in rest] == [("succeeded", n) for n in (2, 1, 1)]
        assert shop.calls() == ["search", "refund"]


@pytest.mark.parametrize("store", dumps.STORES)
@pytest.mark.parametrize("is_same_primary", [True, False], ids=["same primary", "restored"])
async def test_a_run_with_a_checkpoint_opens(server, store, is_same_primary):
    """As a hand-over left it: behind a transfer, in the tool of the second step of three."""
    url, keys = dumps.load(server, "dumps/checkpoints.jsonl", store)
    if is_same_primary:
        (key,) = server.admin.keys(f"{store}:*:s1:runs")
        record = json.loads(server.admin.hget(key, "1:record"))
        record["replication_id"] = str(server.admin.info("replication")["master_replid"])
        server.admin.hset(key, "1:record", json.dumps(record))
    shop, tools = Shop(), {"first": "search", "second": "refund", "third": "search"}
    steps = [shop.agent(name, calls={tool: {}}) for name, tool in tools.items()]
    root = shop.front_desk(SequentialAgent(name="checkout", sub_agents=steps))
    async with (
        RedisSessionService(url, encryption_keys=keys) as service,
        shop.replica(service, root, run_timeout=CENTURY, lease=1) as runs,
    ):
        ended = await end_of(runs, *(await runs.page(**IDS)).items)
        said = story((await service.get_session(**SESSION)).events)
    rest = ["all done", "call search", "result search", "all done"] * is_same_primary
    assert said[said.index("call refund") + 1 :] == ["closed refund", *rest]
    assert ended.status == ("succeeded" if is_same_primary else "interrupted")
