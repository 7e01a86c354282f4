"""What format 2 stores must open in every later release. Never regenerate a dump.

The tests of a feature open the dumps that hold only its data. These hold that of several.
"""

import base64
import inspect
import json
import math
from datetime import timedelta

import pytest
from a2a.types import ListTasksRequest
from google.adk.cli.fast_api import get_fast_api_app
from google.genai import types
from support import a2a_peer, dumps
from support.a2a_peer import answer_to, calls_in, state_of
from support.cli import cli, cli_json, tally
from support.helpers import APP, SESSION, USER, event, texts
from support.servers import HOST
from support.serving import served, statuses
from support.shopkeeper import ANSWER, IDS, Shop, frames_of, story

from redis_sessions import RedisArtifactService, RedisMemoryService, RedisSessionService
from redis_sessions._http.a2a.copies import Copies

CENTURY = timedelta(days=36500)  # the dumps' own run_ttl and stream_ttl
NEXT_KEY = "B" * 42 + "A="
DESK = {"app_name": "desk", "user_id": "ada"}
# ADK 2.8 has no such keyword, and demands none.
VERIFIER = {"trigger_auth_verifier"} & inspect.signature(get_fast_api_app).parameters.keys()
TASKS = {
    "answered": "completed",
    "raised": "failed",
    "blocked": "failed",
    "cancelled": "canceled",
    "waiting": "input_required",
    "login": "auth_required",
}
"""By the id of its first message, each task's state."""


@pytest.fixture(params=dumps.STORES)
def store(request):
    return request.param


async def test_runs_with_every_ending(server, store):
    """The last but one was cancelled after its replica had stopped, and the last is queued."""
    url, keys = dumps.load(server, "dumps/endings.jsonl", store)
    dumps.as_if_never_restarted(server)
    shop = Shop()
    async with (
        RedisSessionService(url, encryption_keys=keys) as service,
        shop.replica(service, run_timeout=CENTURY, run_ttl=CENTURY, stream_ttl=CENTURY) as runs,
    ):
        frames = [await frames_of(runs, run) for run in (await runs.page(**IDS)).items[::-1]]
    _, moved, interrupted, blocked, asking, *_ = ended = [each[-1].run for each in frames]
    assert [run.status for run in ended] == [
        *("cancelled", "succeeded", "interrupted", "failed"),
        *("succeeded", "cancelled", "succeeded"),
    ]
    assert story(frames[0]) == ["call refund", "closed refund", "end"]
    assert (story(frames[1]), moved.attempt) == (["all ", "restart", *ANSWER], 2)
    assert "not resumable" in interrupted.error and blocked.error.startswith("ModelError")
    assert [call.name for call in asking.waiting_for] == ["adk_request_confirmation"]
    assert (story(frames[-1]), shop.calls()) == (ANSWER, [])


async def tasks_of(client):
    peer = await a2a_peer.connect(client, "desk")
    found = await peer.list_tasks(ListTasksRequest(include_artifacts=True))
    return {task.history[0].message_id: task for task in found.tasks}


async def check_tasks(client):
    tasks = await tasks_of(client)
    assert {id: state_of(task) for id, task in tasks.items()} == TASKS
    assert tasks["answered"].artifacts[-1].parts[0].text == "got [{'url': 'a'}]"
    inbox = (await client.get("/apps/desk/runs", params={"waiting": True})).json()
    waiting_for = [call["name"] for run in inbox for call in run["waitingFor"]]
    assert waiting_for == ["paint", "adk_request_credential", "export"]
    answer = answer_to(*calls_in(tasks["waiting"]), url="b")
    done = await a2a_peer.send(client, answer, "desk", task_id=tasks["waiting"].id)
    assert done.artifacts[-1].parts[0].text == "got [{'url': 'b'}]"


async def test_tasks_in_every_state(server, store):
    url, keys = dumps.load(server, "dumps/served.jsonl", store)
    async with served(RedisSessionService(url, encryption_keys=keys), a2a=True) as client:
        await check_tasks(client)


async def test_the_copies_of_tasks_in_sql_open_and_go_with_their_user(server, sqlite):
    url, _ = dumps.load(server, "dumps/served.jsonl", "plain")
    dumps.load_archive(sqlite, "dumps/served.sql")
    uri = sqlite.url.replace("://", "+aiosqlite://")
    async with served(RedisSessionService(url), a2a=True) as client:
        tasks = await tasks_of(client)
    copies = Copies.at(uri, 15)
    found = {id: await copies.get(task.id, "desk", "") for id, task in tasks.items()}
    await copies.close()
    assert {id: state_of(task) for id, task in found.items()} == TASKS
    assert found["answered"] == tasks["answered"]
    async with served(RedisSessionService(url), a2a=True, task_store_uri=uri) as client:
        await client.delete("/apps/desk/users/A2A_USER_c1")
    assert await sqlite.execute("SELECT id FROM tasks") == [(tasks["login"].id,)]


async def test_a_pages_messages_and_its_open_call(server, store):
    url, keys = dumps.load(server, "dumps/served.jsonl", store)
    service = RedisSessionService(url, encryption_keys=keys)
    _, calling = (await service.get_session(**DESK, session_id="s1")).events
    (call,) = calling.get_function_calls()
    messages = [
        {"id": "m1", "role": "user", "content": "paint red"},
        {"id": "m2", "role": "tool", "toolCallId": call.id, "content": '{"painted": true}'},
    ]
    async with served(service, ag_ui=True) as client:
        request = {"threadId": "s1", "runId": "r2", "messages": messages}
        assert (
            "RUN_FINISHED" in (await client.post("/apps/desk/users/ada/ag-ui", json=request)).text
        )
    said = story((await service.get_session(**DESK, session_id="s1")).events)
    assert said == ["paint red", "call paint", "result paint", "got [{'painted': True}]"]


async def test_a_triggers_message_is_still_known(server, store):
    url, keys = dumps.load(server, "dumps/served.jsonl", store)
    service = RedisSessionService(url, encryption_keys=keys)
    orders = {"app_name": "desk", "user_id": "orders"}
    (session,) = (await service.list_sessions(**orders)).sessions
    server.admin.delete(*server.admin.keys("*:session:orders:*:runs"))  # as after run_ttl
    message = {"data": base64.b64encode(b"hello").decode(), "messageId": "1"}
    verifier = dict.fromkeys(VERIFIER, lambda _: None)
    async with served(service, trigger_sources=["pubsub"], **verifier) as client:
        body = {"message": message, "subscription": "orders"}
        assert (await client.post("/apps/desk/trigger/pubsub", json=body)).is_success
        assert await statuses(client, f"/apps/desk/users/orders/sessions/{session.id}") == []
    assert (await service.list_sessions(**orders)).sessions == [session]


async def test_an_export_with_tasks_waiting_runs_and_tags(server):
    done = await cli_json(server, "import", dumps.TESTS / "dumps/export2-sessions.jsonl")
    assert (done["sessions"], done["shared_keys"]) == (tally(copied=5), tally(copied=2))
    service = RedisSessionService(server.url)
    odd = await service.get_session(**DESK, session_id="odd")
    assert odd.state == {"$big": 2**15000, "user:milk": "oat", "app:limit": math.inf}
    assert texts(odd.events) == ["odd"]
    async with served(service, a2a=True) as client:
        await check_tasks(client)


async def test_a_finished_and_a_half_done_rotation(server, sqlite, store):
    """`rekey` has finished the cafe. In the bakery it left one session's events partly copied."""
    url, keys = dumps.load(server, "dumps/rekeyed.jsonl", store)
    dumps.load_archive(sqlite, "dumps/rekeyed.sql")

    async def check(app, *keys):
        user = USER | {"app_name": app}
        async with RedisSessionService(url, encryption_keys=keys, archive=sqlite.url) as service:
            for name in "archived", "s1":
                session = await service.get_session(**user, session_id=name)
                assert texts(session.events) == [name]
                assert session.state == {"table": 4, "user:milk": "oat", "app:open": True}
            files, memory = RedisArtifactService(service), RedisMemoryService(service)
            bill = await files.load_artifact(**user, session_id="s1", filename="bill")
            assert bill == types.Part(text="1 tea")
            assert texts((await memory.search_memory(**user, query="tea")).memories) == [
                "likes tea"
            ]
            if app == "bakery":
                session = await service.get_session(**user, session_id="long")
                assert texts(session.events) == ["0", "1", "2"]

    def having(*keys):
        return {"REDIS_SESSIONS_ENCRYPTION_KEYS": ",".join(keys)}

    await check("cafe", NEXT_KEY)
    (asking,) = await cli_json(url, "runs", "cafe", "--waiting", env=having(NEXT_KEY))
    assert asking["waiting_for"][0]["name"] == "adk_request_confirmation"
    await check("bakery", NEXT_KEY, *keys)
    await cli(url, "rekey", "--yes", "--archive", sqlite.url, env=having(NEXT_KEY, *keys))
    await check("bakery", NEXT_KEY)


async def test_what_killed_processes_left_halfway(server, sqlite, store):
    """An archiver before its commit, an import before its last step, and a live call."""
    url, keys = dumps.load(server, "dumps/midway.jsonl", store)
    dumps.load_archive(sqlite, "dumps/midway.sql")
    async with RedisSessionService(url, encryption_keys=keys, archive=sqlite.url) as service:
        assert [each.id for each in (await service.list_sessions(**APP)).sessions] == ["s1"]
        assert await service.archive_idle(**APP, idle=0) == 1
        session = await service.get_session(**SESSION)
        # It overwrote a concurrent change, which its digest records.
        await service.append_event(session, event("second", {"table": 3}, id="e2", timestamp=2))
        session = await service.get_session(**SESSION)
        assert (texts(session.events), session.state) == (["first", "second"], {"table": 3})
        async with service.turn(**DESK, session_id="s1", wait=0):
            session = await service.get_session(**DESK, session_id="s1")
            assert texts(session.events) == ["hello", "you said hello"]


async def test_the_record_of_files_that_were_copied_from_disk(server, tmp_path):
    """So a file that Redis lacks, as its user has been erased since, is not brought back."""
    for name, text in json.loads((dumps.TESTS / "dumps/copied.json").read_text()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("127.0.0.1:6379", f"{HOST}:{server.port}"))
    done = await cli_json(server, "migrate", "--from", tmp_path, "--artifacts-only")
    assert done["artifact_versions"] == tally(kept=1)
