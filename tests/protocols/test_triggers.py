"""A trigger's message runs once, however often and wherever it is delivered."""

import asyncio
import base64
import inspect

import pytest
from google.adk.cli.fast_api import get_fast_api_app
from support.agents import http_server
from support.desk import Gate
from support.helpers import eventually
from support.serving import served, statuses

from redis_sessions import RedisSessionService

AGENT = """
import asyncio, json, pathlib
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

class Model(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        gate = pathlib.Path(json.loads(llm_request.contents[-1].parts[-1].text)["data"])
        pathlib.Path(f"{gate}.reached").touch()
        while not gate.exists():
            await asyncio.sleep(0.01)
        if problem := gate.read_text():
            raise OSError(problem)
        with open(f"{gate}.done", "a") as ledger:
            print("handled", file=ledger)
        yield LlmResponse(content=types.ModelContent("done"))

root_agent = LlmAgent(name="inbox", model=Model(model="inbox"))
"""
MAIN = """
from redis_sessions import RedisSessionService
from redis_sessions.server import create_app

app = create_app(
    agents_dir=".", service=RedisSessionService({url!r}), turn_lease=1,
    trigger_sources=["pubsub"], **dict.fromkeys({verifier}, lambda _: None),
)
"""
# ADK 2.8 has no such keyword, and demands none.
VERIFIER = {"trigger_auth_verifier"} & inspect.signature(get_fast_api_app).parameters.keys()


@pytest.fixture
def replica(server, tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/agent.py").write_text(AGENT)
    triggers = {"trigger_sources": ["pubsub", "eventarc"]} | dict.fromkeys(VERIFIER, lambda _: None)
    return lambda **options: served(
        RedisSessionService(server.url), agents_dir=tmp_path, **triggers, **options
    )


async def deliver(client, gate, id="1", source="pubsub", subscription="orders"):
    message = {"data": base64.b64encode(str(gate).encode()).decode(), "messageId": id}
    body = {"message": message, "subscription": subscription}
    return (await client.post(f"/apps/inbox/trigger/{source}", json=body)).status_code


async def session_path(service):
    (session,) = (await service.list_sessions(app_name="inbox")).sessions
    return f"/apps/inbox/users/{session.user_id}/sessions/{session.id}"


@pytest.mark.parametrize("source", ["pubsub", "eventarc"])
async def test_a_message_that_is_delivered_again_runs_once(replica, server, gate, source):
    async with replica() as a, replica() as b:
        both = asyncio.gather(*(deliver(each, gate, source=source) for each in (a, b)))
        await gate.reached()
        gate.open()
        assert [*await both, await deliver(b, gate, source=source)] == [200] * 3
        server.admin.delete(*server.admin.keys("*:session:*:runs"))  # as after a day
        assert await deliver(a, gate, source=source) == 200 and gate.done == ["handled"]
        for other in {"id": "2"}, {"subscription": "audit"}, {"id": None}, {"id": None}:
            await deliver(a, gate, source=source, **other)
        assert len(gate.done) == 5


async def test_a_message_whose_run_failed_runs_again(replica, service, tmp_path):
    (file := tmp_path / "gate").write_text("out of milk")
    async with replica() as client:
        assert await deliver(client, file) == 500
        file.write_text("")
        assert [await deliver(client, file) for _ in "12"] == [200, 200]
        assert await statuses(client, await session_path(service)) == ["failed", "succeeded"]
    assert Gate(file).done == ["handled"]


async def test_events_whose_data_has_the_same_id_are_two(replica, service):
    async with replica() as client:
        for id in "1", "2", "2":
            headers = {"ce-id": id, "ce-source": "bucket"}
            await client.post("/apps/inbox/trigger/eventarc", json={"id": "file"}, headers=headers)
    assert len((await service.list_sessions(app_name="inbox")).sessions) == 2


async def test_a_message_whose_run_was_cancelled_is_not_delivered_again(replica, service, gate):
    async with replica() as client:
        delivering = asyncio.create_task(deliver(client, gate))
        await gate.reached()
        runs = f"{await session_path(service)}/runs"
        await client.post(f"{runs}/{(await client.get(runs)).json()[0]['id']}/cancel")
        gate.open()
        assert (await delivering, await deliver(client, gate), gate.done) == (200, 200, [])


async def test_its_run_outlives_its_replica(replica, server, service, gate, tmp_path):
    (tmp_path / "main.py").write_text(MAIN.format(url=server.url, verifier=VERIFIER))
    async with replica(turn_lease=1) as survivor:
        async with http_server("uvicorn", "main:app", "--port", "{port}", cwd=tmp_path) as doomed:
            delivering = asyncio.create_task(deliver(doomed, gate))
            await gate.reached()
            delivering.cancel()
        gate.open()
        await eventually(lambda: gate.done)
        assert await deliver(survivor, gate) == 200
        (run,) = (await survivor.get(f"{await session_path(service)}/runs")).json()
    assert (run["attempt"], gate.done) == (2, ["handled"])
