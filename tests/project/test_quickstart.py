"""Follows docs/quickstart.md as a reader would, on free ports.

A Python block is saved under the name in its first line. A `sh` block is one command, which may
start a server. A `console` block must print what it shows, and a `text` block must be in a
replica's log. `redis-sessions` runs in a fork or a thread, to spare each command the import of ADK.
"""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from support.agents import BIN
from support.cli import cli
from support.helpers import REPOSITORY, eventually, processes
from support.needs import need
from support.servers import HOST, free_port

from redis_sessions._cli import main

pytestmark = pytest.mark.slow

FENCE = re.compile(r"^```(?P<info>[^\n]*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)
PORTS = re.compile(r"\b(6390|8001|8002)\b")


def whoever_wins(output):
    return re.sub(r"\b(eggs|tea)\b", "eggs or tea", output)


def run_server(words, folder):
    os.chdir(folder)
    with open("servers.log", "a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    if words[0] == "redis-sessions":
        main(words[1:])
    else:
        os.execv(words[0], words)


def is_listening(port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
        return True
    return False


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.servers = {}

    def log(self):
        return (self.folder / "servers.log").read_text()

    def save(self, source):
        (self.folder / source.splitlines()[0].removeprefix("# ")).write_text(source)

    async def start(self, command):
        program, *arguments = shlex.split(command)
        if "--port" not in arguments:
            assert await self.output_of(command) == ""
            return
        if program != "redis-sessions":
            program = need(shutil.which(program), f"no {program} is on PATH")
        port = int(arguments[arguments.index("--port") + 1])
        server = processes.Process(target=run_server, args=([program, *arguments], self.folder))
        server.start()
        self.servers[port] = server

    def are_servers_ready(self):
        assert all(server.is_alive() for server in self.servers.values()), self.log()
        return all(map(is_listening, self.servers))

    async def check(self, transcript):
        await eventually(self.are_servers_ready, 90)
        for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            assert whoever_wins(await self.output_of(command)) == whoever_wins(shown), command

    async def output_of(self, command):
        if command.startswith("redis-sessions "):
            return (await cli("", *shlex.split(command)[1:])).stdout
        ran = await asyncio.to_thread(
            subprocess.run,
            command,
            shell=True,
            cwd=self.folder,
            env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (ran.returncode, ran.stderr) == (0, ""), command
        return ran.stdout


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    for server in reader.servers.values():
        server.kill()
        server.join()


async def test_the_quickstart(reader):
    page = (REPOSITORY / "docs/quickstart.md").read_text(encoding="utf-8")
    ports = {port: str(free_port()) for port in set(PORTS.findall(page))}
    for info, body in FENCE.findall(PORTS.sub(lambda port: ports[port[0]], page)):
        match info:
            case "python":
                reader.save(body)
            case "sh":
                await reader.start(body)
            case "console":
                await reader.check(body)
            case "text":
                await eventually(reader.are_servers_ready, 90)
                assert body.strip() in reader.log()
            case _:
                assert info == 'sh title="not run"'
    assert [each.exitcode for each in reader.servers.values()] == [None, -signal.SIGKILL, None]
    assert "was overwritten" not in reader.log()
