"""docker-compose.yml and the Dockerfile, without a Docker engine."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time

import httpx
import pytest
from support.agents import http_server, run_request
from support.cli import cli_json
from support.helpers import REPOSITORY, SESSION, event, eventually
from support.needs import need
from support.servers import HOST, Server, free_port

DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    compose = need(shutil.which("docker-compose"), "no docker-compose is on PATH")
    command = [compose, "--profile=archive", "config", "--format=json"]
    config = subprocess.check_output(command, cwd=REPOSITORY)
    return json.loads(config)["services"]


@pytest.fixture
def image(tmp_path):
    """What the Dockerfile's COPY lines would put in its working folder."""
    for line in re.findall(r"^COPY (?:--\S+ )?(.*)", DOCKERFILE, re.MULTILINE):
        *sources, target = shlex.split(line)
        (tmp_path / target).mkdir(exist_ok=True, parents=True)
        for source in (REPOSITORY / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, tmp_path / target, dirs_exist_ok=True)
            else:
                shutil.copy(source, tmp_path / target)
    return tmp_path


def test_the_image_gets_all_that_the_package_is_built_from(image):
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", image / "package"]
    subprocess.run(command, check=True, capture_output=True)
    assert list((image / "package/dist").glob("redis_sessions-*.whl"))


async def test_the_archiver_is_optional_and_shares_the_replicas_settings(services, backend, sqlite):
    archiver = services["archiver"]
    assert archiver["profiles"] == services["postgres"]["profiles"] == ["archive"]
    assert "ports" not in services["postgres"] and "package[archive," in DOCKERFILE
    assert archiver["environment"].items() <= services["cafe-a"]["environment"].items()

    service = backend.service()
    for name, age in ("old", 8), ("recent", 6):
        session = await service.create_session(**SESSION | {"session_id": name})
        await service.append_event(session, event(timestamp=time.time() - age * 86_400))
    words = re.search("redis-sessions (.*?);", archiver["command"][-1])[1].split()
    report = await cli_json(backend, *words, env={"REDIS_SESSIONS_ARCHIVE": sqlite.url})
    assert report["archived"] == 1


@pytest.mark.usefixtures("has_server")
@pytest.mark.slow
async def test_its_commands_as_plain_processes(services, image):
    redis, a, b, chat = (services[name] for name in ("redis", "cafe-a", "cafe-b", "chat"))
    assert a | {"ports": None} == b | {"ports": None}
    assert {each["ports"][0]["host_ip"] for each in (a, b, chat)} == {HOST}
    port = re.search(r"^ENV PORT=(\d+)", DOCKERFILE, re.MULTILINE)[1]
    assert a["ports"][0]["target"] == chat["ports"][0]["target"] == int(port)
    default = json.loads(DOCKERFILE.rpartition("\nCMD ")[2])
    assert a["command"][: len(default)] == default
    command = [word.replace("0.0.0.0", HOST) for word in a["command"]]
    origin = f"http://{HOST}:{chat['ports'][0]['published']}"

    def is_healthy(replica):
        script = a["healthcheck"]["test"][-1].replace(port, str(replica.base_url.port))
        return subprocess.run([sys.executable, "-c", script], env={}).returncode == 0

    async def say(replica, text):
        return (await replica.post("/run", json=run_request(text))).raise_for_status().text

    with Server(*" ".join(redis["command"]).split(" --")[1:]) as server:
        assert server.admin.config_get("appendonly", "maxmemory-policy") == {
            "appendonly": "yes",
            "maxmemory-policy": "noeviction",
        }
        _, redis_cli, *ping = redis["healthcheck"]["test"]
        need(shutil.which(redis_cli), "no redis-cli is on PATH")
        subprocess.run([redis_cli, "-p", str(server.port), *ping], check=True)

        url = a["environment"]["REDIS_URL"].replace("redis:6379", f"{HOST}:{server.port}")
        options = {"env": {"REDIS_URL": url}, "cwd": image}
        async with http_server(*command, **options) as one, http_server(*command, **options) as two:
            assert is_healthy(one) and is_healthy(two)
            await one.post("/apps/cafe/users/ada/sessions", json={"sessionId": "s1"})
            await say(one, "I am allergic to nuts")
            server.kill()
            assert not is_healthy(one)
            server.start()
            assert "contains nuts" in await say(two, "An almond croissant, please")

            await say(one, "An espresso, please")
            await say(one, "The receipt, please")
            path = "/apps/cafe/users/ada/sessions/s1/artifacts/receipt.txt"
            receipt = await two.get(path, headers={"Origin": origin})
            assert receipt.json() == {"text": "1 x espresso"}
            assert receipt.headers["access-control-allow-origin"] == origin

    page_port = str(free_port())
    words = [word.replace("0.0.0.0", HOST).replace(port, page_port) for word in chat["command"]]
    with subprocess.Popen([sys.executable, *words[1:]], cwd=image) as static:
        try:
            async with httpx.AsyncClient(trust_env=False) as http:

                async def script():
                    with contextlib.suppress(httpx.TransportError):
                        return await http.get(f"http://{HOST}:{page_port}/chat.js")

                await eventually(script)
                assert "javascript" in (await script()).raise_for_status().headers["content-type"]
        finally:
            static.kill()
