"""A run's caller on every replica, a login of one's own, and what one caller may hold open."""

import asyncio
import contextlib
import dataclasses
import datetime

import pytest
from support.dumps import KEY
from support.helpers import eventually
from support.login import (
    BANK,
    SESSION,
    USER,
    bank,
    bearer,
    live,
    request,
    result_in,
    say,
)
from support.serving import blocks_in, event_stream, reaches
from websockets.exceptions import ConnectionClosed, InvalidStatus

from redis_sessions import Caller
from redis_sessions._http.login import gate


def test_a_callers_token_is_in_none_of_its_forms():
    caller = Caller("ada", claims={"plan": "gold"}, token="hunter2")
    assert "hunter2" not in f"{caller} {caller!r} {dataclasses.asdict(caller)}"
    assert caller == Caller("ada", claims={"plan": "gold"}) and caller.token == "hunter2"
    with pytest.raises(TypeError, match="is_operator"):
        Caller("ada", is_operator="false")


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "encrypted"])
async def test_a_run_that_moves_keeps_its_caller(backend, issuer, tmp_path, keys):
    go, options = tmp_path / "go", {"shutdown_grace": 0, "repeatable_tools": ["wait"]}
    service = backend.service(encryption_keys=keys)
    async with bank(service, issuer, is_stopped_in_full=True, **options) as first:
        here, token = result_in(await say(first.ada, "whoami")), first.ada.token
        await first.ada.post(f"{SESSION}/runs", json=request(f"wait {go}"))
        await first.operator.post(f"{SESSION}/runs", json=request("whoami"))
        await eventually(tmp_path.joinpath("go.reached").exists)
    assert not backend.mentions(token[-20:])
    go.touch()
    async with bank(backend.service(encryption_keys=keys), issuer, **options) as second:
        await reaches(second.ada, *["succeeded"] * 3, session=SESSION)
        events = (await second.ada.get(SESSION)).json()["events"]
    moved, queued = result_in(events[:8]), result_in(events)
    assert moved["caller"] == here["caller"] and here["caller"]["user_id"] == "ada"
    assert (queued["caller"]["user_id"], queued["caller"]["is_operator"]) == ("operator", True)
    assert here["token_length"] == len(token)
    assert (str(len(token)) if keys else "Set encryption_keys") in str(moved["token_length"])


async def test_callers_at_once_and_in_threads_are_kept_apart(service, issuer):
    async with bank(service, issuer, tool_threads=2, auto_create_session=True) as nobody:
        names = ["ada", "bob", "operator"] * 3
        turns = [
            say(getattr(nobody, name), "whoami", userId=name, sessionId=str(number))
            for number, name in enumerate(names)
        ]
        results = map(result_in, await asyncio.gather(*turns))
    assert [each["caller"]["user_id"] for each in results] == names


async def test_with_no_login_there_is_no_caller(service, issuer):
    async with bank(service, issuer, auth=None) as nobody:
        assert result_in(await say(nobody.ada, "whoami")) == {"caller": None}


async def test_a_retry_with_a_newer_token_gets_the_same_run(service, issuer):
    async with bank(service, issuer) as nobody:
        run_ids = set()
        for seconds in 100, 200:
            headers = bearer(issuer.token("ada", seconds=seconds)) | {"Idempotency-Key": "k"}
            reply = await nobody.post("/run", json=request(), headers=headers)
            run_ids.add(reply.raise_for_status().headers["x-run-id"])
    assert len(run_ids) == 1


async def test_a_login_of_ones_own(service, issuer):
    async def by_name(connection):
        match connection.headers.get("authorization", "").removeprefix("Bearer "):
            case "":
                return None
            case "crash":
                raise OSError("hunter2")
            case "sloppy":
                return "ada"
            case name:
                return Caller(name, claims={"since": datetime.date(2020, 1, 2)})

    async with bank(service, issuer, auth=by_name) as client:
        assert (await client.get(SESSION)).status_code == 401
        for name, status in ("bob", 403), ("crash", 500), ("sloppy", 500), ("ada", 200):
            client.headers = bearer(name) | {"Connection": "close"}
            reply = await client.get(SESSION)
            assert reply.status_code == status and "hunter2" not in reply.text
        assert result_in(await say(client, "whoami"))["caller"]["claims"] == {"since": "2020-01-02"}
        async with live(client, "ada"):
            pass


@pytest.mark.parametrize("on_disconnect", ["continue", "abort"])
async def test_a_stream_ends_with_its_token_and_the_run_goes_on(
    service, issuer, tmp_path, on_disconnect
):
    await service.create_session(**BANK | {"session_id": "s2"})
    async with bank(service, issuer, on_disconnect=on_disconnect) as nobody:
        await say(nobody.ada, "hello", sessionId="s2")  # so that nothing below is slow to begin
        nobody.headers = bearer(token := issuer.token("ada", seconds=3))
        async with live(nobody, token, session_id="s2") as socket:
            replies = await asyncio.gather(
                nobody.post("/run_sse", json=request(f"wait {tmp_path / 'go'}")),
                nobody.get(f"{SESSION}/live"),
                nobody.get(f"{USER}/changes"),
            )
            with pytest.raises(ConnectionClosed, match=r"1008.*expired"):
                await socket.recv()
        for last in (blocks_in(each)[-1] for each in replies):
            assert (last["event"], last["data"]["status"]) == ("error", 401)
        (tmp_path / "go").touch()
        await reaches(nobody.ada, "succeeded", session=SESSION)


async def test_an_end_users_runs_are_bounded(service, issuer, tmp_path):
    async def start(client, user, session, **options):
        path = f"/apps/bank/users/{user}/sessions/{session}/runs"
        return await client.post(path, json=request(f"wait {tmp_path / 'go'}"), **options)

    async with bank(service, issuer, auto_create_session=True) as nobody:
        key = {"headers": {"Idempotency-Key": "k"}}
        replies = await asyncio.gather(*(start(nobody.ada, "ada", n, **key) for n in range(25)))
        statuses = [each.status_code for each in replies]
        assert sorted(statuses) == [202] * 20 + [429] * 5
        refusal = await start(nobody.ada, "ada", "s1")
        assert "--max-per-user" in refusal.text and refusal.headers["retry-after"] == "1"
        assert (await start(nobody.ada, "ada", statuses.index(202), **key)).status_code == 202
        assert (await start(nobody.bob, "bob", "s1")).status_code == 202
        assert (await start(nobody.operator, "ada", "s1")).status_code == 202
        (tmp_path / "go").touch()

        async def has_room():
            return (await start(nobody.ada, "ada", "s1")).status_code == 202

        await eventually(has_room)


async def test_one_user_never_gets_all_of_a_small_replica(service, issuer, tmp_path):
    body = request(f"wait {tmp_path / 'go'}")
    async with bank(service, issuer, max_runs=2) as nobody:
        replies = [await nobody.ada.post(f"{SESSION}/runs", json=body) for _ in range(2)]
        (tmp_path / "go").touch()
    assert [each.status_code for each in replies] == [202, 429]


async def test_an_end_users_streams_are_bounded(service, issuer):
    async with bank(service, issuer, max_per_user=2) as nobody:
        ada = nobody.ada
        async with event_stream(ada, f"{USER}/changes"), event_stream(ada, f"{SESSION}/live"):
            for path in "/run", "/run_sse":
                assert (await ada.post(path, json=request())).status_code == 429
            refusal = await ada.get(f"{SESSION}/live")
            assert "--max-per-user" in refusal.text and refusal.headers["retry-after"] == "1"
            with pytest.raises(InvalidStatus, match="429"):
                await live(ada)
            assert (await ada.get(f"{SESSION}/runs")).json() == []
            async with contextlib.AsyncExitStack() as stack:
                await stack.enter_async_context(
                    event_stream(nobody.bob, "/apps/bank/users/bob/changes")
                )
                for _ in range(3):
                    await stack.enter_async_context(
                        event_stream(nobody.operator, f"{USER}/changes")
                    )

        async def has_room():
            return (await ada.post("/run", json=request())).status_code == 200

        await eventually(has_room)


async def test_an_end_users_waiting_requests_are_bounded(service, issuer, monkeypatch):
    monkeypatch.setattr(gate, "_MAX_REQUESTS", 2)
    async with bank(service, issuer) as nobody:
        async with service.turn(**BANK):
            patch = {"stateDelta": {}}
            sent = [asyncio.create_task(nobody.ada.patch(SESSION, json=patch)) for _ in range(3)]
            await asyncio.wait(sent, timeout=20, return_when="FIRST_COMPLETED")
        assert sorted([(await each).status_code for each in sent]) == [200, 200, 429]
