"""The flags that `serve` shares with `adk api_server`."""

import asyncio
import contextlib
import functools
import inspect
import shutil

import pytest
from google.adk.cli import fast_api
from google.adk.cli.cli_tools_click import cli_api_server
from support.a2a_peer import CONTEXT, get_task, send, state_of
from support.agents import http_server
from support.cli import cli_error
from support.helpers import REPOSITORY
from support.serving import AGENTS, OPEN_GATE, SESSIONS, began, gated_request

import redis_sessions.server
from redis_sessions import RedisSessionService
from redis_sessions._cli.login_options import take_auth
from redis_sessions._cli.serving import serve

ORIGIN = "https://shop.example"
SERVICES = """
from google.adk.cli.service_registry import get_service_registry
from google.adk.memory import InMemoryMemoryService

class Memory(InMemoryMemoryService):
    async def add_session_to_memory(self, session):
        open("remembered", "w").write(session.id)

get_service_registry().register_memory_service("notes", lambda uri, **_: Memory())
"""
PLUGINS = """
import logging
from google.adk.features import FeatureName, is_feature_enabled
from google.adk.plugins import BasePlugin

class Witness(BasePlugin):
    async def before_run_callback(self, *, invocation_context):
        with open("witnessed", "w") as file:
            print(
                logging.getLevelName(logging.getLogger("google_adk").getEffectiveLevel()),
                is_feature_enabled(FeatureName.SNAKE_CASE_SKILL_NAME),
                is_feature_enabled(FeatureName.PROGRESSIVE_SSE_STREAMING),
                invocation_context.run_config.max_llm_calls,
                file=file,
            )
"""
EVAL_SET = {"evalSet": {"eval_set_id": "mine", "eval_cases": []}}
NOTE = {"filename": "note", "artifact": {"text": "hello"}}


@pytest.fixture
def agents(tmp_path):
    return shutil.copytree(AGENTS, tmp_path / "agents")


async def test_the_flags_take_effect_on_two_replicas(server, agents, tmp_path):
    (agents / "services.py").write_text(SERVICES)
    (agents / "gated/plugins.py").write_text(PLUGINS)
    shared = f"--a2a --task-store-uri sqlite+aiosqlite:///{tmp_path}/tasks.db --auto-create-session"
    many = f"""
        --allow-origins https://b.example,{ORIGIN} --allow-origins regex:https://a{{1,2}}[.]example
        --url-prefix /adk --log-level error --extra-plugins gated.plugins.Witness
        --artifact-service-uri file://{tmp_path}/artifacts --memory-service-uri notes://
        --web --eval-storage-uri file://{tmp_path}/evals --max-llm-calls 7
        --enable-features SNAKE_CASE_SKILL_NAME --disable-features PROGRESSIVE_SSE_STREAMING
        --trigger-sources pubsub,eventarc --trigger-oidc-audience shop
        --trigger-oidc-service-accounts a@shop.example --avatar-config {{"avatarName":"Kai"}}
    """

    def replica(flags):
        words = ("serve", agents, "--url", server.url, *shared.split(), *flags.split())
        return http_server("redis-sessions", *words, cwd=tmp_path)

    async with contextlib.AsyncExitStack() as stack:
        few = "--no-use-local-storage --shutdown-grace 0.2"
        a, b = await asyncio.gather(*(stack.enter_async_context(replica(f)) for f in (many, few)))
        for origin, is_allowed in (ORIGIN, True), ("https://aa.example", True), ("http://x", False):
            reply = await a.get("/list-apps", headers={"Origin": origin})
            assert ("access-control-allow-origin" in reply.headers) == is_allowed
        assert "/adk/openapi.json" in (await a.get("/docs")).text

        (await a.post("/adk/run", json=gated_request())).raise_for_status()  # with no session yet
        assert (tmp_path / "witnessed").read_text().split() == ["ERROR", "True", "False", "7"]

        (await a.patch("/apps/gated/users/ada/memory", json={"sessionId": "s1"})).raise_for_status()
        assert (tmp_path / "remembered").read_text() == "s1"
        for client in a, b:
            (await client.post(f"{SESSIONS}/s1/artifacts", json=NOTE)).raise_for_status()
        kept = {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("note")}
        assert kept == {"artifacts"}
        (await a.post("/dev/apps/gated/eval-sets", json=EVAL_SET)).raise_for_status()
        assert list((tmp_path / "evals").rglob("mine*"))

        for source in "pubsub", "eventarc":  # no token, so nothing is fetched to check one
            reply = await a.post(f"/apps/gated/trigger/{source}", json={"message": {}})
            assert reply.status_code == 401

        task = await send(a, OPEN_GATE)
        assert state_of(await get_task(b, task)) == "completed"

        # A task that outlives its request goes on elsewhere.
        task = await send(b, tmp_path / "never", polling=True)
        await began(RedisSessionService(server.url), **CONTEXT)
        b.process.terminate()
        await asyncio.to_thread(b.process.wait, 10)
        run = await a.get(
            "/apps/gated/users/{user_id}/sessions/{session_id}/runs".format(**CONTEXT)
        )
        assert run.json()[0]["taskId"] == task.id


async def test_the_flags_that_need_google_cloud_reach_create_app(agents, monkeypatch):
    given = {}

    @functools.wraps(redis_sessions.server.create_app)
    def create_app(**keywords):
        given.update(keywords)
        raise ValueError("far enough")

    monkeypatch.setattr(redis_sessions.server, "create_app", create_app)
    flags = "--trace-to-cloud --otel-to-cloud --gemini-enterprise-app-name gated --express-mode"
    assert "far enough" in await cli_error("embedded://", "serve", agents, *flags.split())
    assert given["trace_to_cloud"] is given["otel_to_cloud"] is given["express_mode"] is True
    assert given["gemini_enterprise_app_name"] == "gated"


def test_serve_has_adks_flags_and_documents_its_own():
    ours = {flag.name for flag in serve.params}
    theirs = {flag.name for flag in cli_api_server.params}
    for_development = {"reload", "reload_agents", "verbose"}
    assert theirs - ours <= for_development | {"session_service_uri", "with_ui"}
    page = (REPOSITORY / "docs/reference/command-line.md").read_text()
    flags = [name for flag in serve.params for name in flag.opts if name.startswith("--")]
    assert [name for name in flags if f"`{name}" not in page] == []


def test_serve_has_the_defaults_of_create_app(agents):
    keywords = inspect.signature(redis_sessions.server.create_app).parameters.values()
    defaults = {each.name: each.default for each in keywords if each.default is not each.empty}
    flags = serve.make_context("serve", [str(agents), "--url=embedded://"]).params
    flags["auth"] = take_auth(flags, flags["host"])
    assert {name: flags[name] for name in defaults} == defaults
    assert (flags["on_disconnect"], flags["share_all"]) == ("continue", True)


async def test_a_flag_that_this_adk_lacks_is_refused(agents, monkeypatch):
    signature = inspect.signature(fast_api.get_fast_api_app)
    older = [each for each in signature.parameters.values() if each.name != "max_llm_calls"]
    older = signature.replace(parameters=older)
    monkeypatch.setattr(fast_api.get_fast_api_app, "__signature__", older, raising=False)
    error = await cli_error("embedded://", "serve", agents, "--max-llm-calls", 0, status=2)
    assert "--max-llm-calls needs a newer google-adk than 2." in error


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--task-store-uri=memory://", 2, "needs --a2a"),
        ("--express-mode", 2, "needs --gemini-enterprise-app-name"),
        ("--trigger-sources=pubsub,cron", 2, "'cron' is not one of"),
        ("--trigger-sources=pubsub --trigger-oidc-audience=", 2, "empty"),
        ("--trigger-sources=pubsub --trigger-oidc-service-accounts=a", 2, "needs --trigger-oidc-a"),
        ("--enable-features=TELEPATHY", 2, "has no feature TELEPATHY"),
        ("--avatar-config=missing.json", 2, "No such file"),
        ("--log-level=loud", 2, "'loud' is not one of"),
        ("--artifact-service-uri=nowhere://", 1, "nowhere"),
        ("--memory-service-uri=nowhere://", 1, "nowhere"),
        ("--a2a --task-store-uri=nowhere://", 1, "nowhere"),
        ("--extra-plugins=missing.Plugin", 1, "missing.Plugin cannot be loaded"),
        ("--extra-plugins=json.JSONDecoder", 1, "is not a plugin"),
    ],
)
async def test_a_mistake_stops_the_server_from_starting(monkeypatch, flags, status, cause):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    words = ("serve", AGENTS, "--no-use-local-storage", *flags.split())
    assert cause in await cli_error("embedded://", *words, status=status)


async def test_a2a_needs_an_agent_card(agents, monkeypatch):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    for card in agents.glob("*/agent.json"):
        card.unlink()
    assert "agent.json" in await cli_error("embedded://", "serve", agents, "--a2a")
