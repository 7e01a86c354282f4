"""Each thing that befalls a run or a write is one line, with the run's id and the cause."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.errors import StaleSessionError
from support import dumps
from support.agents import Replies, call
from support.helpers import SESSION, USER, event, eventually
from support.shopkeeper import IDS, end_of, finish, start, stop_at

from redis_sessions import RedisSessionService, SessionBusyError
from redis_sessions._common.log import replica_name
from redis_sessions._runs.ticket import RunTicket


@pytest.fixture
def lines(caplog):
    def lines():
        ours = [record for record in caplog.records if record.name == "redis_sessions"]
        assert all(record.levelname in ("WARNING", "ERROR") for record in ours)
        return [record.getMessage() for record in ours]

    return lines


def about(run):
    return f"The run {run.id} on session 's1' of user 'ada' in app 'cafe'"


async def test_runs_that_succeed_or_are_cancelled_log_nothing(service, shop, lines):
    async with shop.replica(service) as runs:
        await end_of(runs, await start(runs, "search"))
        shop.hold("refund")
        running, queued = await start(runs, "refund"), await start(runs)
        await shop.reaching("refund")
        for run in queued, running:
            await runs.cancel(**IDS, run_id=run.id)
    assert lines() == []


async def test_a_hand_over_a_takeover_and_an_interruption(service, shop, lines):
    run = await stop_at("refund", shop, service, "refund", replica={"resumable": False})
    _, ended = await finish(run, shop, service, resumable=False)
    assert ended.replica == replica_name()
    assert lines() == [
        f"{about(run)} is handed over: this replica is stopping",
        f"{about(run)} is taken over: replica {run.replica} handed it over",
        f"{about(run)} was interrupted: Its replica stopped, and the app is not resumable",
    ]


async def test_a_takeover_from_a_replica_that_could_not_hand_over(
    service, shop, lines, monkeypatch
):
    async def unreachable(ticket):
        raise TimeoutError

    monkeypatch.setattr(RunTicket, "hand_over", unreachable)
    monkeypatch.setattr("redis_sessions._common.log.replica_name", lambda: "first")
    run = await stop_at("refund", shop, service, "refund", replica={"lease": 0.3})
    monkeypatch.undo()
    _, ended = await finish(run, shop, service)
    assert (run.replica, ended.replica) == ("first", replica_name())
    assert lines() == [
        f"{about(run)} is left to its lease: Redis did not answer in time",
        f"{about(run)} is taken over: the lease of replica first ran out",
    ]


async def test_a_takeover_from_a_killed_replica_of_format_1(server, shop, lines):
    url, _ = dumps.load(server, "format1/store.jsonl", "plain")
    async with RedisSessionService(url) as service, shop.replica(service):
        await eventually(lambda: len([line for line in lines() if "taken over" in line]) == 3)
    causes = {line.partition("is taken over: ")[2] for line in lines()} - {""}
    assert causes == {"the lease of its last replica ran out"}


async def test_a_failure_keeps_its_text_on_one_line(service, shop, lines):
    def brew():
        raise OSError("out of milk\nERROR: \x1b[31mforged")

    agent = LlmAgent(name="clerk", model=Replies(replies=[call(brew)]), tools=[brew])
    async with shop.replica(service, agent) as runs:
        await end_of(runs, run := await start(runs))
    assert lines() == [rf"{about(run)} failed: OSError: out of milk\nERROR: \x1b[31mforged"]


async def test_a_timeout(service, shop, lines):
    shop.hold("refund")
    async with shop.replica(service, run_timeout=0.2) as runs:
        await end_of(runs, run := await start(runs, "refund"))
    (line,) = lines()
    assert line.startswith(f"{about(run)} failed: TimeoutError: The run took longer")


async def test_a_run_whose_session_is_deleted(service, shop, lines):
    shop.hold("refund")
    async with shop.replica(service) as runs:
        run = await start(runs, "refund")
        await shop.reaching("refund")
        await service.delete_user(**USER)
        line = f"{about(run)} stops here: its session was deleted, or has expired"
        await eventually(lambda: line in lines())
    assert [each for each in lines() if " was refused" not in each] == [line]


async def test_a_conflict_is_one_refusal_and_one_failure(service, shop, lines):
    async def count(tool_context):
        tool_context.state["app:n"] = tool_context.state.get("app:n", 0) + 1
        await service.update_state(app_name="cafe", delta={"app:n": 7})
        return {"counted": True}

    agent = LlmAgent(name="clerk", model=Replies(replies=[call(count)]), tools=[count])
    async with shop.replica(service, agent) as runs:
        await end_of(runs, run := await start(runs))
    refused, failed = lines()
    assert f"in run {run.id} was refused: StateConflictError" in refused
    assert failed.startswith(f"{about(run)} failed: StateConflictError")


async def test_a_refused_write_names_the_run_that_made_it(service, shop, lines):
    old = await service.get_session(**SESSION)

    async def brew():
        with pytest.raises(StaleSessionError):
            await service.append_event(old, event("late"))
        with pytest.raises(SessionBusyError):
            await start(runs, on_busy="reject")
        return {}

    agent = LlmAgent(name="clerk", model=Replies(replies=[call(brew)]), tools=[brew])
    async with shop.replica(service, agent) as runs:
        assert (await end_of(runs, run := await start(runs))).status == "succeeded"
    stale, busy = lines()
    assert stale.startswith(f"append_events for 'cafe'/'ada'/'s1' in run {run.id} ")
    assert "was refused: StaleSessionError: The session 's1' has been modified" in stale
    assert run.id in busy and "was refused: SessionBusyError" in busy
