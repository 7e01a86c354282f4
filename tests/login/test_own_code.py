"""What a team's own code gets: the server's runs, the caller, the schema and the flags."""

import json
import shutil
import subprocess
from typing import Annotated

import httpx
import pytest
from fastapi import Depends, FastAPI
from google.genai import types
from support.agents import http_server
from support.cli import cli_error
from support.issuer import AUDIENCE
from support.login import BANK, SESSION, bearer, jwt_auth, result_in
from support.needs import need
from support.serving import AGENTS

from redis_sessions import Caller
from redis_sessions.server import create_app, require_caller, runs_of

CLIENT = """
import type { components, paths } from "./api";

type Session = "/apps/{app_name}/users/{user_id}/sessions/{session_id}";
type Replies<P extends keyof paths, M extends "get" | "post"> =
  paths[P][M] extends { responses: infer R } ? R : never;

declare const started: Replies<`${Session}/runs`, "post">;
declare const runs: Replies<`${Session}/runs`, "get">[200];
declare const events: Replies<`${Session}/events`, "get">[200];
declare const stream: Replies<"/run_sse", "post">[200];

const run: components["schemas"]["Run"] = started[202].content["application/json"];
export const endedAt: number | null = run.endedAt;
export const isDone = runs.content["application/json"][0].status === "succeeded";
export const next: string | undefined = runs.headers.Link;
export const author: string = events.content["application/json"][0].author;
export const text: string = stream.content["text/event-stream"];
export const why: string = started[403].content["application/json"].detail;
// @ts-expect-error: no run has this status
export const isNever = run.status === "done";
// @ts-expect-error: a stream is not JSON
stream.content["application/json"];
"""


def app_with(service, **options):
    return create_app(agents_dir=AGENTS, service=service, use_local_storage=False, **options)


@pytest.mark.parametrize("has_login", [True, False])
async def test_a_route_of_ones_own_gets_the_caller_and_the_servers_runs(service, issuer, has_login):
    app = app_with(service, auth=has_login and jwt_auth(issuer))
    runs, ids = runs_of(app, "bank"), {"user_id": "ada", "session_id": "s1"}
    app.get("/open")(lambda: {"error": "mine", "secret:a": 1})

    @app.post("/ask")
    async def ask(caller: Annotated[Caller, Depends(require_caller)]):
        run = await runs.start(**ids, new_message=types.UserContent("whoami"))
        frames = [each async for each in runs.follow(**ids, run_id=run.id)]
        return {"caller": caller, "run": frames[-1].run}

    await service.create_session(**BANK)
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as http,
    ):
        assert (await http.get("/open")).json() == {"error": "mine", "secret:a": 1}
        if has_login:
            assert (await http.post("/ask")).status_code == 401
        http.headers = bearer(token := issuer.token("ada"))
        reply = await http.post("/ask")
        caller, run = reply.json().values()
        assert (await http.get(f"{SESSION}/runs/{run['id']}")).json()["status"] == "succeeded"
        in_tool = result_in((await http.get(SESSION)).json()["events"])["caller"]
    assert token not in reply.text and caller["is_operator"] is not has_login
    assert in_tool == (caller if has_login else None)


def test_what_is_no_login_or_no_server_of_ours_is_refused(service):
    for wrong in {"auth": True}, {"auth": "jwt"}, {"client_state": "page"}, {"client_tools": [1]}:
        with pytest.raises(TypeError, match=next(iter(wrong))):
            app_with(service, **wrong)
    with pytest.raises(TypeError, match="create_app"):
        runs_of(FastAPI(), "bank")
    with pytest.raises(ValueError, match="no app 'none'"):
        runs_of(app_with(service), "none")


async def test_what_is_no_caller_starts_no_run(service):
    runs, message = runs_of(app_with(service), "bank"), types.UserContent("hello")
    with pytest.raises(TypeError, match="caller must be a Caller"):
        await runs.start(
            user_id="ada", session_id="s1", new_message=message, caller="ada", idempotency_key="k"
        )


def test_the_schema_declares_the_login_and_the_streams(service, issuer):
    schema = app_with(service, auth=jwt_auth(issuer)).openapi()
    assert schema["components"]["securitySchemes"]["login"] == {"type": "http", "scheme": "bearer"}
    operations = [(path, each) for path, item in schema["paths"].items() for each in item.values()]
    assert {path for path, each in operations if "security" not in each} == {"/health", "/ready"}
    streams = [path for path, each in operations if "text/event-stream" in str(each["responses"])]
    assert {path.rpartition("/")[2] for path in streams} == {"run_sse", "events", "live", "changes"}

    behind_iap = app_with(service, auth=jwt_auth(issuer, header="x-jwt")).openapi()
    assert behind_iap["components"]["securitySchemes"]["login"]["name"] == "x-jwt"
    assert "security" not in json.dumps(app_with(service).openapi()["paths"])


@pytest.mark.slow
def test_a_typescript_clients_types_are_generated_from_the_schema(service, issuer, tmp_path):
    for program in "openapi-typescript", "tsc":
        need(shutil.which(program), f"no {program} is on PATH")
    schema = app_with(service, auth=jwt_auth(issuer)).openapi()
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    (tmp_path / "client.ts").write_text(CLIENT)
    for command in (
        "openapi-typescript openapi.json --output api.ts",
        "tsc --strict --noEmit --lib es2022 client.ts",
    ):
        done = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--host 0.0.0.0", "--no-auth if something in front"),
        ("--host=", "--no-auth if something in front"),
        ("--auth-issuer https://example.com", "both --auth-issuer and --auth-audience"),
        ("--auth-operator scope=operate", "both --auth-issuer and --auth-audience"),
        ("--auth-operator operate", "CLAIM=VALUE"),
        ("--no-auth --auth-audience a", "--no-auth lets anyone"),
        ("--no-auth --client-state page", "--no-auth lets anyone"),
    ],
)
async def test_serve_needs_one_whole_choice_of_login(flags, advice):
    """The URL is wrong too, so that nothing would listen if the flags passed."""
    assert advice in await cli_error("none://", "serve", AGENTS, *flags.split(), status=2)


async def test_serve_with_every_flag_of_the_login(server, issuer, tmp_path):
    flags = f"""--url {server.url} --auth-issuer {issuer.url} --auth-audience {AUDIENCE}
        --auth-jwks-url {issuer.url}/keys --auth-header X-Token --max-per-user 1
        --auth-operator role=boss --auth-operator role=cron --client-state page --client-tool x"""
    agents = shutil.copytree(AGENTS, tmp_path / "agents")
    async with http_server("redis-sessions", "serve", agents, *flags.split()) as http:
        http.headers = {"X-Token": issuer.token("ada")}
        assert (await http.post(SESSION, json={"plan": 1})).status_code == 403
        assert (await http.post(SESSION, json={"page": 1})).status_code == 200
        for role, status in ("boss", 200), ("cron", 200), ("clerk", 403):
            http.headers = {"X-Token": issuer.token("bob", role=role)}
            assert (await http.get(SESSION)).status_code == status
