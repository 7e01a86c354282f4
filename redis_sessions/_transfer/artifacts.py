"""Reads a store's artifacts as entities, and writes them in, one version at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable

from google.genai import types

from .._artifacts.parts import mime_type_of
from .._artifacts.store import ArtifactStore, Details, File
from .._backend import Backend
from .._codec.events import document_of
from .._codec.values import canonical
from .._state.secrets import without_secrets
from .._store import scan
from .._store.keys import Owner
from .model import ArtifactEntity, MismatchError, Result, Unreadable


async def artifacts_of(
    backend: Backend, app: str, selects: Callable[[Owner], Awaitable[bool]]
) -> AsyncIterator[ArtifactEntity | Unreadable]:
    store = ArtifactStore(backend, backend.options.max_artifact_bytes)
    async for owner in scan.owners_with(backend.client, backend.keys, app, "artifacts"):
        if not await selects(owner):
            continue
        files = [file for file in await store.files(owner) if file.owner.ids == owner.ids]
        for file in sorted(files, key=lambda file: file.name):
            async for entity in _versions_of(store, file):
                yield entity


async def _versions_of(
    store: ArtifactStore, file: File
) -> AsyncIterator[ArtifactEntity | Unreadable]:
    first = await _first_create_time(store, file)
    for version in range(await store.count_versions(file)):
        entity = await _read(store, file, version)
        # A file that is deleted and saved again reuses the numbers. Its two lives must not mix.
        if entity is None or await _first_create_time(store, file) != first:
            what = f"artifact {file.name!r} of user {file.owner.user!r} in app {file.owner.app!r}"
            yield Unreadable(what, "It was deleted while it was read", "artifact_versions")
            return
        yield entity


async def _first_create_time(store: ArtifactStore, file: File) -> list[float]:
    return [details.create_time for details in (await store.version(file, 0)).values()]


async def _read(store: ArtifactStore, file: File, version: int) -> ArtifactEntity | None:
    details = (await store.version(file, version)).get(version)
    if details is None or (part := await store.load(file, version)) is None:
        return None
    app, user, session = file.owner.ids
    return ArtifactEntity(app, user or "", session, file.name, version, document_of(part), *details)


class ArtifactImporter:
    """Adds a version only behind earlier ones that it has just found to be the source's."""

    def __init__(self, backend: Backend, dry_run: bool) -> None:
        self._backend = backend
        self._dry_run = dry_run
        self._store = ArtifactStore(backend, backend.options.max_artifact_bytes)
        self._previous: dict[tuple[object, ...], Result] = {}
        self.offered: set[str] = set()
        """The `on_disk` of each version that has not failed."""

    def check(self, entity: ArtifactEntity) -> tuple[File, types.Part, Details]:
        """Raises ValueError for what the store would refuse."""
        owner = self._backend.owner(entity.app, entity.user, entity.session)
        if owner.session != entity.session or owner.session == "":
            raise ValueError("A session id must not be blank, or start or end with a space")
        file = File.named(owner, entity.name, self._backend)
        if (file.owner.ids, file.name) != (owner.ids, entity.name):
            raise ValueError(
                "An artifact's name starts with user: if, and only if, it has no session"
            )
        part = types.Part.model_validate(entity.part)
        mime_type_of(part)
        details = Details(entity.create_time, entity.mime_type, entity.custom_metadata)
        self._store.packed(file, part, details)
        return file, part, details

    async def put(self, entity: ArtifactEntity) -> Result:
        ids = entity.app, entity.user, entity.session, entity.name
        result = self._previous.get((*ids, entity.version - 1)) if entity.version else "unchanged"
        self._previous = {}
        if result is None:
            raise ValueError("The version before it was not copied")
        if result != "kept":
            result = await self._put(entity)
        self._previous = {(*ids, entity.version): result}
        self.offered.add(entity.on_disk)
        return result

    async def _put(self, entity: ArtifactEntity) -> Result:
        file, part, details = self.check(entity)
        entity = entity._replace(part=document_of(part))
        is_written = False
        if not (present := await _read(self._store, file, entity.version)):
            if entity.was_offered:
                return "kept"
            if self._dry_run:
                return "copied"
            saved = await self._store.save(file, part, details, only_as_version=entity.version)
            is_written = saved is not None
            present = await _read(self._store, file, entity.version)
        if present and _content(present, entity.lacks_secrets) == _content(entity, False):
            return "copied" if is_written else "unchanged"
        if is_written or not present:
            raise MismatchError
        return "kept"


def _content(entity: ArtifactEntity, strip: bool) -> bytes:
    content = [entity.part, entity.create_time, entity.mime_type, entity.custom_metadata]
    return canonical([without_secrets(each) for each in content] if strip else content)
