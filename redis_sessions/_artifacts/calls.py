"""The calls of the scripts in lua/artifacts/. `file` is the digest of a file's name."""

from collections.abc import Sequence

from .._store.calls import ScriptCall
from .._store.origins import Precondition


class SaveArtifact(ScriptCall):
    LUA = "artifacts/save_artifact.lua"
    member: str
    file: str
    only_as_version: int | None
    name: bytes
    details: bytes
    part: bytes
    origins: Sequence[Precondition]


class LoadArtifact(ScriptCall):
    LUA = "artifacts/load_artifact.lua"
    file: str
    version: int | None
    """None is the latest."""


class ReadVersions(ScriptCall):
    LUA = "artifacts/read_versions.lua"
    file: str
    first: int | None
    """None is the latest."""
    limit: int


class ListArtifacts(ScriptCall):
    LUA = "artifacts/list_artifacts.lua"
    user_cursor: bytes
    session_cursor: bytes


class DeleteArtifact(ScriptCall):
    LUA = "artifacts/delete_artifact.lua"
    member: str
    file: str
