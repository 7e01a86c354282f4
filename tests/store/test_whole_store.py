"""A store as format 1 left it in mid-work must open, and go on. Never regenerate the dump."""

from datetime import timedelta

import pytest
from google.adk.agents import BaseAgent, SequentialAgent
from support import belongings, dumps
from support.helpers import texts, write
from support.shopkeeper import Shop, story

from redis_sessions import RedisSessionService

BO = {"app_name": "bakery", "user_id": "bo"}
ANSWER = ["all ", "done", "all done", "end"]
CENTURY = timedelta(days=36500)  # the dump's own run_ttl and stream_ttl


@pytest.fixture(params=dumps.STORES)
async def opened(request, server, sqlite):
    url, keys = dumps.load(server, "format1/store.jsonl", request.param)
    dumps.load_archive(sqlite, "format1/store.sql")
    async with RedisSessionService(url, encryption_keys=keys, archive=sqlite.url) as service:
        yield service


async def test_its_unfinished_runs_go_on(opened):
    shop = Shop()

    async def stories(runs, session_id):
        ids = {"user_id": "runner", "session_id": session_id}
        oldest_first = (await runs.page(**ids)).items[::-1]
        return [
            story([frame async for frame in runs.follow(**ids, run_id=run.id)])
            for run in oldest_first
        ]

    async with shop.replica(opened, run_timeout=CENTURY) as runs:
        finished, in_a_tool, queued = await stories(runs, "tool")
        assert finished == queued == ["call search", "result search", *ANSWER]
        assert in_a_tool == ["call refund", "restart", "closed refund", *ANSWER]
        assert await stories(runs, "answer") == [["all ", "restart", *ANSWER]]
        (waiting,) = await stories(runs, "waiting")
        assert "call adk_request_confirmation" in waiting
    assert shop.calls() == ["search"]


class Custom(BaseAgent):
    async def _run_async_impl(self, ctx):
        for agent in self.sub_agents:
            async for event in agent.run_async(ctx):
                yield event


@pytest.mark.parametrize(
    ("kind", "before_any_event"), [(SequentialAgent, "succeeded"), (Custom, "interrupted")]
)
async def test_a_run_in_the_first_of_two_steps_does_not_succeed_without_the_second(
    opened, kind, before_any_event
):
    """Format 1 has no checkpoints, and its events do not show which agents were under way."""
    shop = Shop()
    root = kind(name="steps", sub_agents=[shop.agent(), shop.agent("second")])

    async def end_of(runs, session_id, number):
        ids = {"user_id": "runner", "session_id": session_id}
        run = (await runs.page(**ids)).items[-number]
        return [frame async for frame in runs.follow(**ids, run_id=run.id)][-1].run

    async with shop.replica(opened, root, run_timeout=CENTURY) as runs:
        in_a_tool = await end_of(runs, "tool", 2)
        assert in_a_tool.status == "interrupted" and "no record of how far" in in_a_tool.error
        assert (await end_of(runs, "answer", 1)).status == before_any_event


async def test_its_archived_sessions_files_and_memory_are_whole(opened):
    await belongings.check(opened)
    for _ in range(2):
        for name in "archived", "restored":
            session = await opened.get_session(**BO, session_id=name)
            assert texts(session.events) == [f"{name} {number}" for number in range(3)]
            assert session.state == {"table": 4, "user:avoids": ["nuts"], "app:loaves": 7}
        assert await opened.archive_idle(app_name="bakery", idle=0) >= 2


async def test_a_dead_holders_turn_and_its_half_done_write_are_taken_up(opened):
    async with opened.turn(**BO, session_id="turn", wait=0):
        session = await opened.get_session(**BO, session_id="turn")
        assert (texts(session.events), session.state["app:loaves"]) == (["last"], 7)
        await write(opened, session, {"app:loaves": 8})
    assert await opened.get_app_state(app_name="bakery") == {"loaves": 8}
