"""The backup and the restore of docs/production.md, with its own commands."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess

import pytest
import redis
from support import belongings, postgres
from support.agents import BIN, http_server
from support.archives import Database, archive_sessions, read_back
from support.helpers import APP, REPOSITORY, USER, eventually
from support.needs import need
from support.servers import HOST, free_port, wait_until
from support.serving import AGENTS, GATED, SESSIONS, began, message

from redis_sessions import RedisSessionService

PAGE = (REPOSITORY / "docs/production.md").read_text()
STEPS = dict(re.findall(r'```sh title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))
KEY = "a2tra2tra2tra2tra2tra2tra2tra2tra2tra2tra2s="


@pytest.fixture
def port():
    """For the Redis that the page starts in the background."""
    yield (port := free_port())
    with contextlib.suppress(redis.ConnectionError), redis.Redis(HOST, port, retry=None) as admin:
        admin.shutdown(nosave=True, force=True)


@pytest.mark.slow
async def test_the_drill_brings_everything_back(server, postgres_server, port, tmp_path):
    need(shutil.which("redis-cli"), "no redis-cli is on PATH")
    lost, new = await Database.new_on(postgres_server), await Database.new_on(postgres_server)
    env = {
        "PATH": os.pathsep.join(map(str, [BIN, postgres.binaries_folder(), os.environ["PATH"]])),
        "REDIS_URL": server.url,
        "REDIS_SESSIONS_ARCHIVE": lost.url,
        "REDIS_SESSIONS_ENCRYPTION_KEYS": KEY,
        "NEW_DATABASE": new.url,
    }

    async def follow(step):
        command = ["sh", "-ec", STEPS[step].replace("6391", str(port))]
        options = {"cwd": tmp_path, "env": os.environ | env, "timeout": 120}
        await asyncio.to_thread(subprocess.run, command, check=True, **options)

    live = RedisSessionService(server.url, archive=lost.url, encryption_keys=[KEY])
    async with live, http_server("redis-sessions", "serve", AGENTS, env=env) as client:
        await archive_sessions(live, ["old"])
        await belongings.fill(live)
        await live.update_state(**USER, delta={"user:secret:pin": "1234", "app:open": True})
        await live.create_session(**GATED)
        body = message(tmp_path / "closed gate")
        run = (await client.post(f"{SESSIONS}/s1/runs", json=body)).raise_for_status().json()
        await began(live)
        await follow("back up")
    server.kill()
    await lost.execute("DROP TABLE redis_sessions_archive")

    await follow("restore")
    url = f"redis://{HOST}:{port}"
    async with RedisSessionService(url, archive=new.url, encryption_keys=[KEY]) as restored:
        await read_back(restored, "old")
        await belongings.check(restored)
        assert (await restored.get_user_state(**USER))["secret:pin"] == "1234"
        assert (await restored.get_app_state(**APP))["open"] is True
    env |= {"REDIS_URL": url, "REDIS_SESSIONS_ARCHIVE": new.url}
    async with http_server("redis-sessions", "serve", AGENTS, env=env) as client:

        async def ended():
            return (await client.get(f"{SESSIONS}/s1/runs/{run['id']}")).json()["endedAt"]

        await eventually(ended, 60)
        ending = (await client.get(f"{SESSIONS}/s1/runs/{run['id']}")).json()
    assert ending["status"] == "interrupted" and "may have lost" in ending["error"]
    with redis.Redis(HOST, port) as admin:
        wait_until(lambda: admin.info("persistence")["aof_enabled"])
