"""Runs that were stored must go on in every later release. Never regenerate the dump."""

from datetime import timedelta

import pytest
from support import dumps
from support.helpers import SESSION
from support.shopkeeper import IDS, Shop, end_of, frames_of, start, story

from redis_sessions import RedisSessionService

ANSWER = ["all ", "done", "all done", "end"]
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
