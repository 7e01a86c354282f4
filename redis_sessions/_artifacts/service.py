"""The public face of artifacts."""

from typing import Any

from google.adk.artifacts.artifact_util import get_artifact_uri
from google.adk.artifacts.base_artifact_service import (
    ArtifactVersion,
    BaseArtifactService,
    ensure_part,
)
from google.adk.errors.input_validation_error import InputValidationError
from google.adk.platform import time as platform_time
from google.genai import types

from .._codec.values import plain
from .._common.limits import check_before_copying
from .._common.options import read_options
from .._common.telemetry import traced
from .._sessions.service import RedisSessionService
from .._sessions.store_service import StoreService
from .._store.keys import Owner
from .parts import TOMBSTONE, mime_type_of, target_of
from .store import ArtifactStore, Details, File

_MOST_REFERENCES = 5


class RedisArtifactService(StoreService, BaseArtifactService):
    """ADK artifacts in Redis, with one view for every replica.

    Args:
        uri: A session service, whose connections and options it then shares, or a Redis URL.
        max_artifact_bytes: In place of the option of that name.
        **options: With a URL, the options of a session service.
    """

    def __init__(
        self,
        uri: RedisSessionService | str | None = None,
        *,
        max_artifact_bytes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(uri, options)
        limits = self._backend.options
        if max_artifact_bytes is not None:
            limits = read_options((), {"max_artifact_bytes": max_artifact_bytes})
        self._max_bytes = limits.max_artifact_bytes
        self._store = ArtifactStore(self._backend, limits.max_artifact_bytes)

    @traced
    async def save_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        artifact: types.Part | dict[str, Any],
        session_id: str | None = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> int:
        """Stores the file's next version, and returns its number.

        Raises:
            LimitExceededError: The content is past `max_artifact_bytes`.
        """
        asker, part = self._asker(app_name, user_id, session_id), ensure_part(artifact)
        if not isinstance(part, types.Part):
            raise TypeError(
                f"artifact must be a google.genai.types.Part, not {type(part).__name__}"
            )
        target_of(part, asker)
        given = dict(custom_metadata or {})
        check_before_copying("custom_metadata", [given], self._backend.options.max_event_bytes)
        metadata = plain(given)
        details = Details(float(platform_time.get_time()), mime_type_of(part), metadata)
        version = await self._store.save(File.named(asker, filename, self._backend), part, details)
        assert version is not None
        return version

    @traced
    async def load_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> types.Part | None:
        for _ in range(_MOST_REFERENCES + 1):
            asker = self._asker(app_name, user_id, session_id)
            file = File.named(asker, filename, self._backend)
            part = await self._store.load(file, _checked(version))
            if part is None or part == TOMBSTONE:
                return None
            if not (target := target_of(part, asker)):
                return part
            session_id, filename, version = target.session_id, target.filename, target.version
        raise InputValidationError(
            f"The references that lead to {filename!r} form a circle, "
            f"or a chain of more than {_MOST_REFERENCES}"
        )

    @traced
    async def list_artifact_keys(
        self, *, app_name: str, user_id: str, session_id: str | None = None
    ) -> list[str]:
        files = await self._store.files(self._asker(app_name, user_id, session_id))
        return sorted(file.name for file in files)

    @traced
    async def delete_artifact(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> None:
        await self._store.delete(self._file(app_name, user_id, session_id, filename))

    @traced
    async def list_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[int]:
        file = self._file(app_name, user_id, session_id, filename)
        return list(range(await self._store.count_versions(file)))

    @traced
    async def list_artifact_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[ArtifactVersion]:
        file = self._file(app_name, user_id, session_id, filename)
        return _described(file, await self._store.versions(file))

    @traced
    async def get_artifact_version(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> ArtifactVersion | None:
        file = self._file(app_name, user_id, session_id, filename)
        found = _described(file, await self._store.version(file, _checked(version)))
        return found[0] if found else None

    def _asker(self, app_name: str, user_id: str, session_id: str | None) -> Owner:
        if session_id is None:
            return self._backend.user(app_name, user_id)
        session = self._backend.session(app_name, user_id, session_id)
        if not session.session:
            raise InputValidationError("session_id must not be empty. None means the user's scope.")
        return session

    def _file(self, app_name: str, user_id: str, session_id: str | None, filename: str) -> File:
        return File.named(self._asker(app_name, user_id, session_id), filename, self._backend)


def _checked(version: int | None) -> int | None:
    if version is not None and type(version) is not int:
        raise TypeError(f"version must be an int or None, not {type(version).__name__}")
    return version


def _described(file: File, versions: dict[int, Details]) -> list[ArtifactVersion]:
    app, user, session = file.owner.ids
    return [
        ArtifactVersion(
            version=version,
            canonical_uri=get_artifact_uri(app, user or "", file.name, version, session),
            **details._asdict(),
        )
        for version, details in versions.items()
    ]
