"""The demo's two kinds of replica: one uses `Runs`, the other the HTTP routes."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import sysconfig
import tempfile
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

import httpx
from cafe.agent import CONFLICTS, app
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.events import Event
from google.adk.runners import Runner
from google.genai import types

from redis_sessions import RedisArtifactService, RedisMemoryService, RedisSessionService, Runs

APP = "cafe"
GUEST = f"guest-{uuid.uuid4().hex[:6]}"

LEASE_SECONDS = 2

Frames = AsyncGenerator[tuple[str, str, Event | None]]
"""The kind, cursor and event of each of a run's frames."""


class ReplicaInThisProcess:
    """For the embedded store, which no other process can reach."""

    FATE = "is shut down, with no time to finish"

    def __init__(
        self, runs: Runs, artifacts: RedisArtifactService, resources: contextlib.AsyncExitStack
    ) -> None:
        self._runs, self._artifacts, self._resources = runs, artifacts, resources

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, url: str) -> AsyncIterator["ReplicaInThisProcess"]:
        async with contextlib.AsyncExitStack() as resources:
            service = RedisSessionService(url, conflicts=CONFLICTS)
            await resources.enter_async_context(service)
            artifacts, memory = RedisArtifactService(service), RedisMemoryService(service)
            runner = Runner(
                app=app, session_service=service, artifact_service=artifacts, memory_service=memory
            )
            runs = await resources.enter_async_context(Runs(runner, shutdown_grace=0))
            yield cls(runs, artifacts, resources)

    async def start(self, session_id: str, text: str, *, streaming: bool = False) -> str:
        run = await self._runs.start(
            user_id=GUEST,
            session_id=session_id,
            new_message=types.UserContent(text),
            run_config=RunConfig(streaming_mode=StreamingMode.SSE) if streaming else None,
        )
        return run.id

    async def follow(self, session_id: str, run_id: str, after: str | None = None) -> Frames:
        frames = self._runs.follow(user_id=GUEST, session_id=session_id, run_id=run_id, after=after)
        async with contextlib.aclosing(frames):
            async for frame in frames:
                if frame.run and frame.run.error:
                    sys.exit(f"The run ended with an error: {frame.run.error}")
                yield frame.kind, frame.cursor, frame.event

    async def read_file(self, session_id: str, name: str) -> str:
        part = await self._artifacts.load_artifact(
            app_name=APP, user_id=GUEST, session_id=session_id, filename=name
        )
        assert part and part.text
        return part.text

    async def die(self) -> None:
        await self._resources.aclose()


class ReplicaInItsOwnProcess:
    """`redis-sessions serve`, over HTTP."""

    FATE = "is killed with SIGKILL"

    def __init__(self, process: asyncio.subprocess.Process, http: httpx.AsyncClient) -> None:
        self._process, self._http = process, http

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, url: str) -> AsyncIterator["ReplicaInItsOwnProcess"]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [Path(sysconfig.get_path("scripts"), "redis-sessions"), "serve"]
        command += [Path(__file__).parent, f"--port={port}", f"--turn-lease={LEASE_SECONDS}"]
        command += ["--no-use-local-storage"]  # files that `adk web` left here are not the demo's
        base_url = f"http://127.0.0.1:{port}/apps/{APP}/users/{GUEST}/sessions"
        async with httpx.AsyncClient(base_url=base_url, timeout=60, trust_env=False) as http:
            with tempfile.TemporaryFile("w+") as log:
                process = await asyncio.create_subprocess_exec(
                    *command, env=os.environ | {"REDIS_URL": url}, stdout=log, stderr=log
                )
                replica = cls(process, http)
                try:
                    while not await replica._answers():
                        if process.returncode is not None:
                            log.seek(0)
                            sys.exit(f"A replica did not start:\n{log.read()}")
                        await asyncio.sleep(0.1)
                    yield replica
                finally:
                    await replica.die()

    async def start(self, session_id: str, text: str, *, streaming: bool = False) -> str:
        body = {"newMessage": {"role": "user", "parts": [{"text": text}]}, "streaming": streaming}
        response = await self._http.post(f"{session_id}/runs", json=body)
        return str(response.raise_for_status().json()["id"])

    async def follow(self, session_id: str, run_id: str, after: str | None = None) -> Frames:
        path, fields = f"{session_id}/runs/{run_id}/events", {}
        headers = {"Last-Event-ID": after} if after else {}
        async with self._http.stream("GET", path, headers=headers) as response:
            async for line in response.raise_for_status().aiter_lines():
                name, _, fields[name] = line.partition(": ")
                if not line and "data" in fields:
                    kind, data = fields.get("event", "event"), fields["data"]
                    if kind == "end" and (error := json.loads(data).get("error")):
                        sys.exit(f"The run ended with an error: {error}")
                    event = Event.model_validate_json(data) if kind == "event" else None
                    yield kind, fields["id"], event
                    fields = {}

    async def read_file(self, session_id: str, name: str) -> str:
        response = await self._http.get(f"{session_id}/artifacts/{name}")
        return str(response.raise_for_status().json()["text"])

    async def die(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
        await self._process.wait()

    async def _answers(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return bool(await self._http.get(self._http.base_url.join("/ready")))
        return False


Replica = ReplicaInThisProcess | ReplicaInItsOwnProcess
