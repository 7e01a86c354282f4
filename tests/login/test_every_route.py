"""Walks every route of an app with all flags on, as each kind of caller."""

import asyncio
import contextlib
import re
import shutil

import httpx
import pytest
from fastapi import APIRouter, HTTPException
from support.login import BANK, SESSION, USER, bank, bearer, live, request, say
from support.servers import HOST
from support.serving import AGENTS, event_stream
from websockets.exceptions import InvalidStatus

import redis_sessions.server
from redis_sessions._http.login.access import Access, access_to
from redis_sessions.server import create_app

ALL_FLAGS = {
    "web": True,
    "a2a": True,
    "ag_ui": True,
    "auto_create_session": True,
    "allow_origins": ["http://localhost"],
    "trigger_sources": ["pubsub", "eventarc"],
    "trigger_oidc_audience": "triggers",
}
OPEN = re.compile(r"/health|/ready|/a2a/\w+/\.well-known/agent-card\.json")
OF_A_USER = re.compile(r"/apps/{app_name}/users/{user_id}(/.*)?|/run|/run_sse|/run_live")
A2A = re.compile(r"/a2a/\w+/?")
BODIES = {
    "/run": request(),
    "/run_sse": request(),
    "/runs": {"newMessage": request()["newMessage"]},
    "/memory": {"sessionId": "s1"},
    "/artifacts": {"filename": "note", "artifact": {"text": "hello"}},
    "/rewind": {"rewindBeforeInvocationId": "none"},
}


@pytest.fixture
def built(monkeypatch):
    """ADK's apps, each with routes that a later release might have."""
    apps, build = [], redis_sessions.server.get_fast_api_app

    def with_new_routes(**options):
        app, router = build(**options), APIRouter()
        app.get("/apps/{app_name}/users/{user_id}/new")(lambda: "all users' data")
        router.get("/included")(lambda: "all users' data")
        app.include_router(router)
        apps.append(app)
        return app

    monkeypatch.setattr(redis_sessions.server, "get_fast_api_app", with_new_routes)
    return apps


def requests_to(app):
    """Those that delete come last."""
    found = {("GET", "/included")}
    for route in app.routes:
        if path := getattr(route, "path", None):
            is_mount = hasattr(route, "routes")
            methods = ["GET"] if is_mount else getattr(route, "methods", ["WEBSOCKET"])
            found |= {(method, path + "/index.html" * is_mount) for method in methods}
    return sorted(found, key=lambda each: (each[0] == "DELETE", -len(each[1]), each))


async def status_of(client, method, template, run_id):
    if method == "WEBSOCKET":
        try:
            async with live(client):
                return 101
        except InvalidStatus as refusal:
            return refusal.response.status_code
    ids = BANK | {"run_id": run_id, "artifact_name": "note", "version_id": "0"}
    path = re.sub(r"{(\w+)[^}]*}", lambda name: ids.get(name[1], "x"), template)
    body = next((body for end, body in BODIES.items() if path.endswith(end)), {"stateDelta": {}})
    body = {} if (method, path) == ("POST", SESSION) else body
    async with client.stream(method, path, json=None if method == "GET" else body) as response:
        if response.status_code in (401, 403) and method != "HEAD":
            await response.aread()
            assert "--" in response.json()["detail"], "it names no flag"
        return response.status_code


@pytest.mark.one_backend
async def test_each_caller_reaches_just_what_is_theirs(backend, issuer, built, tmp_path):
    agents = shutil.copytree(AGENTS, tmp_path / "agents")
    async with bank(backend.service(), issuer, agents_dir=agents, **ALL_FLAGS) as nobody:
        run_id = (await nobody.ada.post("/run", json=request())).headers["x-run-id"]
        await nobody.ada.post(f"{SESSION}/artifacts", json=BODIES["/artifacts"])
        requests, before = requests_to(built[0]), backend.data()
        assert len(requests) > 70

        async def walk(client, expected):
            for method, path in requests:
                if (wanted := expected(path)) is not None:
                    status = await status_of(client, method, path, run_id)
                    assert (status in (401, 403) and status) == wanted, (method, path, status)

        def for_others(path):
            return not (OPEN.fullmatch(path) or A2A.fullmatch(path)) and 403

        def for_owner(path):
            return (path.endswith("/new") or not OF_A_USER.fullmatch(path)) and for_others(path)

        await walk(nobody, lambda path: not OPEN.fullmatch(path) and 401)
        await walk(nobody.bob, for_others)
        assert backend.data() == before
        await walk(nobody.ada, for_owner)
        await backend.service().create_session(**BANK)
        # Not the routes that would ask Google, or change this machine's settings.
        acts_outside = re.compile("/trigger/|/deploy/|/agent-identity/|/config/telemetry|/tests/")
        await walk(nobody.operator, lambda path: None if acts_outside.search(path) else False)


def test_every_route_on_a_user_has_been_classified(service):
    """It fails when ADK adds one. Until `_http/login/access.py` lists it, it is for operators."""
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False)
    closed = [each.path for each in app.routes if access_to(each) is Access.OPERATOR]
    assert [path for path in closed if OF_A_USER.fullmatch(path)] == []


async def test_a_refusal_is_the_same_whether_or_not_the_id_exists_and_asks_redis_nothing(
    service, issuer, wire
):
    async with bank(service, issuer) as nobody:
        paths = SESSION, f"{USER}/sessions/none", "/apps/bank/users/none/sessions/s1"
        wire.reset()
        replies = [await nobody.bob.get(path) for path in paths]
        replies += [await nobody.bob.post("/run", json=request(userId=id)) for id in ("ada", "")]
    assert len({(each.status_code, each.text) for each in replies}) == 1
    assert replies[0].status_code == 403 and set(wire.trips) <= {"find_orphans"}


@pytest.mark.parametrize(("caller", "status"), [(None, b"401"), ("bob", b"403")])
async def test_a_refusal_comes_before_the_body(service, issuer, caller, status):
    async with bank(service, issuer) as nobody:
        reader, writer = await asyncio.open_connection(HOST, nobody.base_url.port)
        login_header = f"Authorization: Bearer {issuer.token(caller)}\r\n" if caller else ""
        head = f"POST {SESSION}/runs HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 1000000000\r\n"
        writer.write(f"{head}{login_header}\r\n".encode())
        with contextlib.closing(writer):
            assert (await asyncio.wait_for(reader.readline(), 20)).split()[1] == status


@pytest.mark.parametrize("spelling", ["userId", "user_id"])
async def test_an_id_in_a_body_is_judged_as_the_handler_reads_it(service, issuer, spelling):
    async with bank(service, issuer) as nobody:
        body = request(userId="bob", user_id="bob") | {spelling: "ada"}
        assert (await nobody.bob.post("/run", json=body)).status_code in (403, 404)
    assert (await service.get_session(**BANK)).events == []


@pytest.mark.parametrize("users", [["bob", "ada"], ["ada", "bob"]])
async def test_an_id_that_a_query_has_twice(service, issuer, users):
    async with bank(service, issuer) as nobody:
        with pytest.raises(InvalidStatus, match="403"):
            await live(nobody.bob, user_id=users)


async def test_a_path_without_the_default_app(service, issuer):
    async with bank(service, issuer, agents_dir=AGENTS / "bank") as nobody:
        callers = nobody, nobody.bob, nobody.ada
        replies = [await each.get("/users/ada/sessions/s1") for each in callers]
    assert [each.status_code for each in replies] == [401, 403, 200]


async def test_another_users_cursors_run_ids_and_keys_lead_nowhere(service, issuer):
    await service.create_session(**BANK | {"user_id": "bob"})
    await service.create_session(**BANK | {"session_id": "s2"})
    bobs, key = SESSION.replace("ada", "bob"), {"Idempotency-Key": "k1"}
    async with bank(service, issuer) as nobody:
        ada, bob = nobody.ada, nobody.bob
        await say(ada, "hello")
        run_id = (await ada.post("/run", json=request(), headers=key)).headers["x-run-id"]
        for page in f"{SESSION}/events", f"{SESSION}/runs", f"{USER}/sessions":
            link = (await ada.get(page, params={"limit": 1})).links["next"]["url"]
            assert (await bob.get(link)).status_code == 403
            assert (await bob.get(link.replace("/ada/", "/bob/"))).status_code == 400
        for path, taken_to in [
            (f"{USER}/changes", "/apps/bank/users/bob/changes"),
            (f"{SESSION}/runs/{run_id}/events", f"{bobs}/live"),
        ]:
            async with event_stream(ada, path) as blocks:
                cursor = {"Last-Event-ID": (await anext(blocks))["id"]}
            assert (await bob.get(taken_to, headers=cursor)).status_code == 400
        assert (await bob.get(f"{bobs}/runs/{run_id}")).status_code == 404
        assert (await bob.post(f"{bobs}/runs/{run_id}/cancel")).status_code == 404
        own = await bob.post("/run", json=request(userId="bob"), headers=key)
        assert own.raise_for_status().headers["x-run-id"] != run_id


async def test_a_change_to_the_apps_state_does_not_say_who_made_it(service, issuer):
    async with (
        bank(service, issuer) as nobody,
        event_stream(nobody.bob, "/apps/bank/users/bob/changes") as blocks,
    ):
        await anext(blocks)
        await say(nobody.ada, "announce")
        data = (await anext(blocks))["data"]
    assert "app:news" in data and '"ada"' not in data and '"s1"' not in data


async def test_a_trigger_goes_by_its_own_login_only_if_that_names_who_may_call(service, issuer):
    def verify(request):
        if request.headers.get("authorization") != "Bearer google":
            raise HTTPException(401)

    async def statuses(**options):
        async with bank(service, issuer, trigger_sources=["pubsub"], **options) as nobody:
            return [
                (await nobody.post(path, json={"message": {}}, headers=headers)).status_code
                for headers in ({}, nobody.ada.headers, bearer("google"))
            ]

    path = "/apps/bank/trigger/pubsub"
    assert await statuses(trigger_auth_verifier=verify) == [401, 403, 200]
    assert await statuses(trigger_oidc_audience="triggers") == [401, 403, 401]


@pytest.mark.parametrize(
    ("peer", "headers", "auth", "status"),
    [
        ("127.0.0.1", None, None, 200),
        ("::1", {"X-Forwarded-For": "127.0.0.1"}, None, 200),
        ("::ffff:127.0.0.1", None, None, 200),
        ("192.0.2.7", None, None, 403),
        ("unknown", None, None, 403),
        ("127.0.0.1", {"X-Forwarded-For": "127.0.0.1, 192.0.2.7"}, None, 403),
        ("127.0.0.1", {"X-Real-IP": "192.0.2.7"}, None, 403),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.7"}, None, 403),
        ("192.0.2.7", None, False, 200),
    ],
)
async def test_with_no_login_only_this_machine_is_served(service, peer, headers, auth, status):
    """The peer is only a name in the request's scope."""
    app = create_app(agents_dir=AGENTS, service=service, use_local_storage=False, auth=auth)
    app.get("/own")(lambda: "mine")
    transport = httpx.ASGITransport(app, client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://a", headers=headers) as http:
        replies = [await http.get(path) for path in (f"{USER}/sessions", "/own", "/health")]
    assert [each.status_code for each in replies] == [status, status, 200]
    assert ("--no-auth" in replies[0].text) == (status == 403)


async def test_a_page_on_another_origin_can_send_a_token_and_read_a_refusal(service, issuer):
    origin = {"Origin": "http://localhost:3000"}
    asking = {"Access-Control-Request-Method": "GET"}
    asking["Access-Control-Request-Headers"] = "authorization"
    async with bank(service, issuer, allow_origins=[origin["Origin"]]) as nobody:
        assert (await nobody.options(SESSION, headers=origin | asking)).status_code == 200
        refusal = await nobody.get(SESSION, headers=origin)
    assert refusal.headers["access-control-allow-origin"] == origin["Origin"]
    assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")
