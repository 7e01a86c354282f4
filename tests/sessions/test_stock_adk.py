"""ADK's own servers, unchanged, and the demo."""

import math
import os
import shutil
import subprocess
import sys

import pytest
from support.agents import http_server, run_request
from support.helpers import REPOSITORY, SESSION, write

pytestmark = pytest.mark.slow

SESSION_PATH = "/apps/cafe/users/ada/sessions/s1"
VISIT_PATH = "/apps/cafe/users/ada/sessions/s2"
SERVICES_YAML = """
services:
  - {scheme: redis, type: session, class: redis_sessions.RedisSessionService}
  - {scheme: redis+cluster, type: session, class: redis_sessions.RedisSessionService}
  - {scheme: redis, type: artifact, class: redis_sessions.RedisArtifactService}
  - {scheme: redis+cluster, type: artifact, class: redis_sessions.RedisArtifactService}
  - {scheme: redis, type: memory, class: redis_sessions.RedisMemoryService}
  - {scheme: redis+cluster, type: memory, class: redis_sessions.RedisMemoryService}
"""


def adk(command, folder, url):
    uris = [f"--{kind}_service_uri={url}" for kind in ("session", "artifact", "memory")]
    return http_server("adk", command, "--port={port}", "--no-reload", *uris, folder)


async def test_two_adk_servers_share_the_cafe_across_a_restart(extremes, tmp_path):
    async def reply(server, *message):
        response = await server.post("/run", json=run_request(*message))
        said = [event for event in response.raise_for_status().json() if "content" in event]
        return said[-1]["content"]["parts"][0]["text"]

    with_services_py = shutil.copytree(REPOSITORY / "examples", tmp_path / "py")
    with_services_yaml = shutil.copytree(
        REPOSITORY / "examples/cafe", tmp_path / "yaml/cafe"
    ).parent
    (with_services_yaml / "services.yaml").write_text(SERVICES_YAML)

    async with adk("api_server", with_services_yaml, extremes.url) as b:
        async with adk("api_server", with_services_py, extremes.url) as a:
            (await a.post(SESSION_PATH)).raise_for_status()
            await reply(a, "An oat latte, please")
            await reply(b, "I am allergic to nuts")
            assert "contains nuts" in await reply(a, "An almond croissant, please")
        async with adk("web", with_services_py, extremes.url) as restarted:
            assert "oat latte, espresso" in await reply(restarted, "An espresso, please")
            (await b.post(VISIT_PATH)).raise_for_status()
            assert "An espresso, please" in await reply(b, "Do you remember my espresso?", "s2")
            await reply(b, "A flat white, please", "s2")
            await reply(restarted, "The receipt, please", "s2")
        receipt = await b.get(f"{VISIT_PATH}/artifacts/receipt.txt")
        assert receipt.json() == {"text": "1 x flat white"}

        service = extremes.service()
        odd = {"nan": math.nan, "big": 2**80, "lone": "\ud800", "binary": b"\xff", "function": len}
        await write(service, await service.get_session(**SESSION), odd)
        session = (await b.get(SESSION_PATH)).raise_for_status().json()
    assert len(session["events"]) == 17
    assert (session["state"]["app:orders"], session["state"]["big"]) == (3, 2**80)


def check_demo(*args):
    command = [sys.executable, REPOSITORY / "examples/demo.py", *args]
    quickly = os.environ | {"CAFE_THINK_SECONDS": "0.05"}
    shown = subprocess.run(command, capture_output=True, text=True, env=quickly)
    assert shown.returncode == 0, shown.stderr
    assert "Your order: oat latte, espresso." in shown.stdout
    assert "concierge set {'user:dietary_preferences': ['nuts']}" in shown.stdout
    assert "I remember: no nuts." in shown.stdout
    assert "opens receipt.txt\n      -> 1 x oat latte, 1 x espresso" in shown.stdout
    assert 'On an earlier visit you said: "An oat latte, please."' in shown.stdout
    assert "(no policy): dairy, nuts, sesame" in shown.stdout
    assert "(add): 2 -> 4" in shown.stdout
    last_step = shown.stdout.partition("\n5. ")[2]
    assert "Coming up. Your order: espresso." in last_step.partition("takes the run over")[2]
    assert "Tool calls: ['add_to_order']. The order: ['espresso']." in last_step
    return last_step


def test_the_demo_on_the_embedded_store():
    assert "B could not be killed" in check_demo()


def test_the_demo_with_separate_processes(server):
    assert "B is killed with SIGKILL" in check_demo(server.url)
