"""What `show` and `rm` tell of artifacts and memory."""

from collections import deque
from typing import Any

from .._artifacts.store import ArtifactStore
from .._backend import Backend
from .._memory.items import ENTRY, Item
from .._memory.log import MemoryLog
from .._store.keys import Owner
from .display import masked


async def artifacts_seen_by(backend: Backend, owner: Owner) -> list[dict[str, Any]]:
    """The latest version of each file. It reads no content."""
    store, rows = ArtifactStore(backend, backend.options.max_artifact_bytes), []
    for file in sorted(await store.files(owner), key=lambda file: file.name):
        for version, details in (await store.version(file, None)).items():
            rows.append({"filename": file.name, "version": version, **masked(details._asdict())})
    return rows


async def latest_memories(backend: Backend, user: Owner, limit: int) -> dict[str, Any]:
    log, latest, count = MemoryLog(backend, user), deque[Item](maxlen=limit), 0
    async for item in log.items():
        if item.kind == ENTRY:
            latest.append(item)
            count += 1
    return {"count": count, "entries": [masked(log.document_in(item)) for item in latest]}


async def count_artifacts(backend: Backend, owner: Owner) -> int:
    """A session's own files, or a user's and all their sessions'. It decodes nothing."""
    store = ArtifactStore(backend, backend.options.max_artifact_bytes)
    of_user, of_session = await store.sealed_names(owner)
    if owner.session is not None:
        return len(of_session)
    count, index = len(of_user), owner.keys.sessions_with_artifacts
    for member in await backend.client.read("ZRANGE", index, 0, -1, slot=owner.slot):
        count += await count_artifacts(backend, backend.keys.session_named(owner.app, member))
    return count
