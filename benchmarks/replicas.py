"""Real `serve` processes with the talker agent, and one conversation with them."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, Self

import httpx
from support.agents import http_server
from support.servers import HOST

AGENTS = Path(__file__).parent / "agents"
ADDRESS = ("--host", HOST, "--port", "{port}")
Replica = httpx.AsyncClient
Starting = contextlib.AbstractAsyncContextManager[Replica]
TokenFor = Callable[[str], str] | None
FOR_EVER = 600


def ours(url: str, *flags: object) -> Starting:
    return http_server("redis-sessions", "serve", AGENTS, "--url", url, *ADDRESS, *flags)


def stock(url: str) -> Starting:
    store = ("--session_service_uri", url, "--artifact_service_uri", "memory://")
    return http_server("adk", "api_server", AGENTS, *store, *ADDRESS, "--no-reload")


class Conversation:
    """A new user's session."""

    def __init__(self) -> None:
        self.ids = {"appName": "talker", "userId": uuid.uuid4().hex, "sessionId": uuid.uuid4().hex}
        self.path = "/apps/{appName}/users/{userId}/sessions/{sessionId}".format(**self.ids)
        self.headers: dict[str, str] = {}

    async def create(self, replica: Replica, token_for: TokenFor = None) -> Self:
        if token_for:
            self.headers["Authorization"] = f"Bearer {token_for(self.ids['userId'])}"
        (await replica.post(self.path, headers=self.headers)).raise_for_status()
        return self

    async def start(self, replica: Replica, **reply: float) -> str:
        """Returns the run's path."""
        response = await replica.post(f"{self.path}/runs", json=message_for(**reply))
        return f"{self.path}/runs/{response.raise_for_status().json()['id']}"

    async def run_sse(self, replica: Replica, chunks: int) -> None:
        response = await replica.post("/run_sse", json=self.ids | message_for(chunks=chunks))
        assert response.raise_for_status().text.count('"partial":true') == chunks


async def read_until(replica: Replica, run: str, wanted: str) -> None:
    """Follows a run until a line has this text."""
    async with asyncio.timeout(120), contextlib.aclosing(lines_of(replica, run)) as lines:
        async for line in lines:
            if wanted in line:
                return
    raise AssertionError(f"{run} ended without {wanted!r}")


async def lines_of(replica: Replica, run: str) -> AsyncIterator[str]:
    async with replica.stream("GET", f"{run}/events") as response:
        async for line in response.raise_for_status().aiter_lines():
            yield line


def message_for(**reply: float) -> dict[str, Any]:
    """`reply` is as the talker reads it."""
    message = {"role": "user", "parts": [{"text": json.dumps(reply)}]}
    return {"newMessage": message, "streaming": True}
