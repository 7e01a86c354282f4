"""No reply and no stream holds a secret."""

import json
import uuid

import httpx
import pytest
from google.adk.events import Event
from google.genai import types
from support.agents import http_server, run_request
from support.helpers import SESSION, write
from support.serving import AGENTS, message, served
from websockets.asyncio.client import connect

from redis_sessions import RedisSessionService
from redis_sessions.server import create_app

KEEPER = SESSION | {"app_name": "keeper"}
USER = "/apps/keeper/users/ada"
S1 = f"{USER}/sessions/s1"
SHOWN = "in plain sight"


def check(text):
    assert SHOWN in text, "the reply does not have the state at all"
    assert "hunter2" not in text and "secret:" not in text


async def read_until(client, path, last_words, **options):
    async with client.stream("GET", path, **options) as response:
        text = ""
        async for chunk in response.aiter_text():
            if last_words in (text := text + chunk):
                return text


async def test_sessions_events_runs_and_changes(service):
    async with served(service) as client:
        state = {"secret:first": "hunter2", "shown": SHOWN}
        check(
            (await client.post(f"{USER}/sessions", json={"sessionId": "s1", "state": state})).text
        )
        async with service.subscribe(**KEEPER) as changes:
            before = {"Last-Event-ID": changes.cursor}
        for path in "/run", "/run_sse":
            check((await client.post(path, json=run_request("hi", appName="keeper"))).text)
        run = (await client.post(f"{S1}/runs", json=message("hi"))).json()
        check((await client.get(f"{S1}/runs/{run['id']}/events")).text)
        for path in S1, f"{S1}/events", f"{USER}/sessions", f"{USER}/sessions?limit=1":
            check((await client.get(path)).raise_for_status().text)
        check((await client.patch(S1, json={"stateDelta": {"secret:e": "hunter2"}})).text)
        changed = await read_until(client, f"{USER}/changes?session_id=s1", SHOWN, headers=before)
        assert "hunter2" not in changed

        url = client.base_url.copy_with(scheme="ws", path="/run_live", params=KEEPER)
        async with connect(str(url), proxy=None) as socket:
            check(await socket.recv())


async def test_a_page_that_sends_its_state_back_overwrites_no_secret(service):
    await service.create_session(**KEEPER)
    async with served(service) as client:
        await client.post("/run", json=run_request("hi", appName="keeper"))
        before, state = (await service.get_session(**KEEPER)).state, (await client.get(S1)).json()
        assert state["state"] == {"shown": SHOWN}
        (await client.patch(S1, json={"stateDelta": state["state"]})).raise_for_status()
    assert (await service.get_session(**KEEPER)).state == before
    assert before["secret:a"] == before["profile"]["secret:pin"] == "hunter2"


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a2a(simple, method):
    said = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": said}}
    async with served(simple.service(), a2a=True) as client:
        check((await client.post("/a2a/keeper", json=body, headers={"A2A-Version": "1.0"})).text)


async def test_the_development_uis_traces():
    command = "redis-sessions", "serve", AGENTS / "keeper", "--web", "--url", "embedded://"
    async with http_server(*command) as client:
        await client.post(f"{USER}/sessions", json={"sessionId": "s1"})
        await client.post("/run", json=run_request("hi", appName="keeper"))
        traces = (await client.get("/dev/apps/keeper/debug/trace/session/s1")).text
        check(traces)
        assert "The guest: {'name': 'Ada', ********" in traces


async def test_an_error_that_quotes_a_value(service):
    session, quoted = "/apps/varied/users/ada/sessions/s1", {"name": SHOWN, "secret:pin": "hunter2"}
    await service.create_session(**SESSION | {"app_name": "varied"})
    async with served(service) as client:
        for text in repr(quoted), json.dumps(quoted):
            request = run_request(f"quote {text.encode().hex()}", appName="varied")
            check((await client.post("/run_sse", json=request)).text)
            runs = await client.get(f"{session}/runs")
            check(runs.text)
            check((await client.get(f"{session}/runs/{runs.json()[0]['id']}/events")).text)
            check((await client.get(session)).text)


async def test_a_tools_result_is_cut_only_where_it_quotes_a_dict(simple):
    service, advice = simple.service(), "Write 'secret:pin': to hide a key, then restart."
    result = {"detail": advice, "guidance": f"It failed on { {'a': 1, 'secret:pin': 'hunter2'} }"}
    content = types.UserContent(types.Part.from_function_response(name="help", response=result))
    session = await service.create_session(**KEEPER)
    await service.append_event(session, Event(author="keeper", content=content))
    async with served(service) as client:
        (event,) = (await client.get(S1)).json()["events"]
    shown = event["content"]["parts"][0]["functionResponse"]["response"]
    assert shown == {"detail": advice, "guidance": "It failed on {'a': 1, ********"}


async def test_a_file_and_a_teams_own_route_are_left_alone():
    app = create_app(
        agents_dir=AGENTS, service=RedisSessionService(f"embedded://{uuid.uuid4().hex}")
    )
    app.get("/own")(lambda: {"secret:k": 1})
    file = {"filename": "a.json", "artifact": {"text": '{"secret:k": 1}'}}
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://localhost"
    ) as client:
        await client.post(f"{S1}/artifacts", json=file)
        assert (await client.get(f"{S1}/artifacts/a.json")).json() == file["artifact"]
        assert (await client.get("/own")).json() == {"secret:k": 1}


async def test_an_integer_that_python_will_not_parse_uncovers_nothing(simple):
    service, state = simple.service(), {"secret:k": "hunter2", "shown": SHOWN, "big": 10**5000}
    await write(service, await service.create_session(**KEEPER), state)
    async with served(service) as client:
        for path in f"{S1}/events", f"{USER}/sessions?limit=1":
            check((await client.get(path)).text)
