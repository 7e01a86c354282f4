"""Replicas of the desk agent, and the files by which a test steers and watches it."""

import contextlib
from pathlib import Path

from support.agents import http_server
from support.helpers import eventually
from support.serving import AGENTS

KEY = "sk-hunter2"


class Gate:
    """Its text is the path in a message."""

    def __init__(self, path):
        self._path = path

    def __str__(self):
        return str(self._path)

    def open(self):
        self._path.touch()
        return self

    async def reached(self):
        await eventually(Path(f"{self}.reached").exists)

    @property
    def done(self):
        ledger = Path(f"{self}.done")
        return ledger.read_text().split() if ledger.exists() else []


@contextlib.asynccontextmanager
async def mortal(server, *flags):
    """A replica in a process of its own. The block ends with SIGKILL."""
    words = "serve", AGENTS / "desk", "--url", server.url, "--turn-lease", 1, *flags
    async with http_server("redis-sessions", *words) as client:
        yield client
