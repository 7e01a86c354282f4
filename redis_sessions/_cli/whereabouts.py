"""Tells whoever starts `serve` where its data is kept, who else sees it and what it survives."""

import asyncio
from typing import TYPE_CHECKING, NamedTuple

from .._backend import Backend
from .._common.errors import RedisSessionsError
from .._redis.primary import evicting_policy, replicas_in_sync
from .._sessions.companion import Companion, sessions_of
from .._sessions.service import RedisSessionService, backend_of
from .display import say, warn

if TYPE_CHECKING:
    from google.adk.cli.api_server import ApiServer

_LONGEST_LOOK_SECONDS = 2

# By name, as some of these classes are private to ADK, and some are not in every version.
_LOCAL = {
    "InMemoryArtifactService": "in this process",
    "InMemoryMemoryService": "in this process",
    "FileArtifactService": "on disk",
    "PerAgentFileArtifactService": "on disk",
    "SqliteMemoryService": "in SQLite",
}


class _Location(NamedTuple):
    words: str
    is_local: bool


def announce_storage(adk: "ApiServer") -> None:
    kept = {
        "sessions": _location(adk.session_service),
        "artifacts": _location(adk.artifact_service),
        "memory": _location(adk.memory_service),
    }
    assert isinstance(adk.session_service, RedisSessionService)
    survival, weakness = asyncio.run(_survival(backend_of(adk.session_service)))
    places = ", ".join(f"{what} {at.words}" for what, at in kept.items())
    say(f"Keeping {places}. {survival}", stderr=True)
    if local := [what for what, at in kept.items() if at.is_local]:
        remedy = "a Redis server in --url" if "sessions" in local else "--share-all or a shared URI"
        warn(f"Local to this replica: {', '.join(local)}. With several replicas, use {remedy}.")
    if weakness:
        warn(weakness)


async def _survival(backend: Backend) -> tuple[str, str | None]:
    """What a crash of the store would leave, and what to do about it, if anything."""
    client = backend.client
    if client.endpoint.kind == "embedded":
        return "Nothing survives this process.", None
    try:
        async with asyncio.timeout(_LONGEST_LOOK_SECONDS):
            infos = await client.describe_primaries()
            is_waited_for = backend.options.wait_replicas != 0 and await client.has_wait()
    except (RedisSessionsError, TimeoutError) as error:
        cause = str(error) or "Redis did not answer in time."
        return "What would survive a crash is unknown.", cause
    finally:
        await client.close()
    survival, weakness = _what_survives(infos, is_waited_for=is_waited_for)
    if policy := next(filter(None, map(evicting_policy, infos)), None):
        effect = "it may drop data" if backend.options.allow_eviction else "writes are refused"
        weakness = f"Redis has maxmemory-policy {policy}, so {effect}. Set it to noeviction."
    return survival, weakness


def _what_survives(infos: list[dict[str, str]], *, is_waited_for: bool) -> tuple[str, str | None]:
    """By the weakest primary."""
    if all(map(replicas_in_sync, infos)):
        which = "all acknowledged writes" if is_waited_for else "all but the last writes"
        return f"If Redis crashes, {which} survive on its replica.", None
    if all(info.get("aof_enabled") == "1" or replicas_in_sync(info) for info in infos):
        return "If Redis crashes, what it has synced to its append-only file survives.", None
    if not all("aof_enabled" in info and "connected_slaves" in info for info in infos):
        return "Redis does not say what would survive a crash.", None
    return (
        "If Redis crashes, nothing survives but its last snapshot, if it has one.",
        "Redis has no append-only file and no replica. Set appendonly yes, or add a replica.",
    )


def _location(service: object) -> _Location:
    if isinstance(service, Companion):
        service = sessions_of(service)
    if isinstance(service, RedisSessionService):
        endpoint = backend_of(service).client.endpoint
        if endpoint.kind == "embedded":
            return _Location(f"in {endpoint}", is_local=True)
        database = f" (database {endpoint.db})" if endpoint.db else ""
        return _Location(f"in Redis at {endpoint}{database}", is_local=False)
    for kind in type(service).__mro__:
        if kind.__name__ in _LOCAL:
            return _Location(_LOCAL[kind.__name__], is_local=True)
    return _Location(f"in {type(service).__name__}", is_local=False)
