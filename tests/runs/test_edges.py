"""Runs with careless callers, unusual agents and replicas that are set up wrongly."""

import asyncio
import base64
import threading

import pytest
from google.adk.agents import BaseAgent, SequentialAgent
from google.adk.events import Event
from google.adk.workflow import Workflow
from google.genai import types
from support.helpers import SESSION, eventually
from support.shopkeeper import IDS, Shop, end_of, frames_of, start, story

from redis_sessions._runs.request import RunRequest

KEYS = [base64.b64encode(bytes(32)).decode()]


class Custom(BaseAgent):
    """Like many a hand-written agent, it gives its events no invocation id."""

    script: object

    async def _run_async_impl(self, ctx):
        async for text, partial in self.script():
            yield Event(author=self.name, content=types.ModelContent(text), partial=partial)


async def test_a_retry_may_send_the_very_message_that_has_run(service, shop):
    message = types.Content(parts=[types.Part(text="please")])  # ADK fills in the role
    async with shop.replica(service) as runs:
        run = await start(runs, new_message=message, idempotency_key="k")
        await end_of(runs, run)
        assert (await start(runs, new_message=message, idempotency_key="k")).id == run.id


async def test_a_run_is_of_the_request_as_it_was_accepted(service, shop):
    message, delta = types.UserContent("please search"), {"cart": ["tea"], "temp:token": 1}
    async with shop.replica(service) as runs:
        async with service.turn(**SESSION):
            run = await start(runs, new_message=message, state_delta=delta)
            message.parts[0].text = "please refund"
            delta["cart"].append("cake")
        await end_of(runs, run)
    state = (await service.get_session(**SESSION)).state
    assert (shop.calls(), state) == (["search"], {"cart": ["tea"]})


async def test_the_text_before_a_failure_is_followed_whole(wire, extremes, shop):
    async def fails():
        for word in "abc":
            yield word, True
        raise ValueError("no more")

    service = extremes.service()
    await service.create_session(**SESSION)
    wire.before("add_frames", lambda: asyncio.sleep(0.2))
    async with shop.replica(service, Custom(name="a", script=fails)) as runs:
        frames = await frames_of(runs, await start(runs))
    assert story(frames) == ["a", "b", "c", "end"]
    assert frames[-1].run.error == "ValueError: no more"


async def test_an_event_with_no_invocation_id_makes_a_cancel_repeat_no_frame(service, shop):
    async def waits():
        yield "one moment", False
        await shop.step("wait")

    shop.hold("wait")
    root = SequentialAgent(name="root", sub_agents=[shop.agent(), Custom(name="a", script=waits)])
    async with shop.replica(service, root, resumable=False) as runs:
        run = await start(runs)
        await shop.reaching("wait")
        await runs.cancel(**IDS, run_id=run.id)
        told = story(await frames_of(runs, run))
    assert told == ["all ", "done", "all done", "one moment", "end"]


async def test_an_event_with_no_invocation_id_is_not_taken_for_another_turn(service, shop):
    async def greets():
        yield "welcome", False

    def root():
        steps = [Custom(name="a", script=greets), shop.agent()]
        return SequentialAgent(name="root", sub_agents=steps)

    shop.hold("refund")
    async with shop.replica(service, root()) as runs:
        run = await start(runs, "refund")
        await shop.reaching("refund")
    async with shop.replica(service, root()) as runs:
        ended = await end_of(runs, run)
    assert (ended.status, ended.error, shop.calls()) == ("succeeded", None, ["refund"])


async def test_a_replica_does_not_take_a_run_over_from_itself(wire, extremes, shop):
    """As after an outage, or a spell without CPU, that was longer than the lease."""
    service, gate, is_back = extremes.service(), shop.hold("refund"), threading.Event()
    await service.create_session(**SESSION)
    async with shop.replica(service, resumable=False, lease=0.4) as runs:
        run = await start(runs, "refund")
        await shop.reaching("refund")
        for _ in range(2):
            wire.before("renew_runs", lambda: eventually(is_back.is_set))
        await eventually(lambda: "adopt_run" in wire.trips)
        is_back.set()
        gate.set()
        ended = await end_of(runs, run)
    wire.forget_plans()
    assert (ended.status, ended.error) == ("succeeded", None)


async def test_a_replica_without_the_key_leaves_a_run_to_one_that_has_it(extremes, shop):
    service = extremes.service(encryption_keys=KEYS)
    await service.create_session(**SESSION)
    async with service.turn(**SESSION), shop.replica(service) as runs:
        run = await start(runs, "refund")
    async with Shop().replica(extremes.service(), shutdown_grace=5) as keyless:
        await keyless.get(**IDS, run_id=run.id)
    async with shop.replica(service) as runs:
        ended = await end_of(runs, run)
    assert (ended.status, ended.error) == ("succeeded", None)


async def test_a_request_without_a_key_leaves_no_digest_to_check_a_guess_by(extremes, shop):
    service, message = extremes.service(encryption_keys=KEYS), types.UserContent("please")
    await service.create_session(**SESSION)
    async with shop.replica(service) as runs:
        await end_of(runs, await start(runs, new_message=message))
    assert not extremes.mentions(RunRequest(new_message=message).encode(10_000).digest)


async def test_leaving_the_block_waits_for_a_start_that_is_on_its_way(wire, extremes, shop):
    service, is_sent = extremes.service(), asyncio.Event()
    await service.create_session(**SESSION)
    wire.after("accept_run", lambda: is_sent.set() or asyncio.sleep(0.2))
    async with shop.replica(service, shutdown_grace=30) as runs:
        starting = asyncio.create_task(start(runs, "refund"))
        await is_sent.wait()
    calls = shop.calls()
    assert (await runs.get(**IDS, run_id=(await starting).id)).status == "succeeded"
    assert calls == ["refund"]


async def test_a_start_that_is_given_up_does_not_hold_the_session_for_a_lease(wire, extremes, shop):
    service, is_sent = extremes.service(), asyncio.Event()
    await service.create_session(**SESSION)
    wire.after("accept_run", lambda: is_sent.set() or asyncio.sleep(0.2))
    async with shop.replica(service, lease=600) as runs:
        starting = asyncio.create_task(start(runs, "refund", idempotency_key="k"))
        await is_sent.wait()
        starting.cancel()
        async with asyncio.timeout(5):
            ended = await end_of(runs, await start(runs, "refund", idempotency_key="k"))
    assert (ended.status, shop.calls()) == ("succeeded", ["refund"])


@pytest.mark.parametrize(
    ("step", "repeatable", "status", "node_runs"),
    [
        ("refund", [], "succeeded", 1),
        ("answer", [], "succeeded", 1),
        ("next node", [], "interrupted", 1),
        ("next node", ["next_node"], "succeeded", 2),
    ],
)
async def test_a_workflow_repeats_nothing_unasked(
    service, shop, step, repeatable, status, node_runs
):
    async def next_node():
        await shop.step("next node")

    def root():
        return Workflow(name="root", edges=[("START", shop.agent(), next_node)])

    gate = shop.hold(step)
    async with shop.replica(service, root()) as runs:
        run = await start(runs, "refund")
        await shop.reaching(step)
    gate.set()
    async with shop.replica(service, root(), repeatable_tools=repeatable) as runs:
        ended = await end_of(runs, run)
    assert (ended.status, shop.calls()) == (status, ["refund"])
    assert shop.reached["next node"] == node_runs
