"""The `artifact` and `memory` records of an export. docs/migration.md describes them."""

from typing import Annotated, Any, Literal

from google.adk.memory.memory_entry import MemoryEntry
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from .._codec.events import model_from
from .._codec.values import pack, unpack
from .._memory.items import digest
from .._state.secrets import without_secrets
from .model import ArtifactEntity, MemoryEntity, MemoryItem

_Digest = Annotated[str, Field(pattern=r"^([0-9a-f]{20}|-{20})$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Line(_Strict):
    type: str
    app_name: str
    user_id: str
    lacks_secrets: bool = False


class _ArtifactLine(_Line):
    session_id: str | None
    filename: str
    version: Annotated[int, Field(ge=0)]
    part: dict[str, Any]
    create_time: FiniteFloat
    mime_type: str | None
    custom_metadata: dict[str, Any]


class _Item(_Strict):
    kind: Literal["entry", "anchor", "deleted"]
    id: _Digest
    session: _Digest
    invocation: _Digest
    entry: dict[str, Any] | None


class _MemoryLine(_Line):
    items: list[_Item]


def leave_out_secrets(entity: ArtifactEntity | MemoryEntity) -> ArtifactEntity | MemoryEntity:
    """Gives back the same object if it has none."""
    if isinstance(entity, ArtifactEntity):
        part, metadata = without_secrets(entity.part), without_secrets(entity.custom_metadata)
        if part is entity.part and metadata is entity.custom_metadata:
            return entity
        return entity._replace(part=part, custom_metadata=metadata, lacks_secrets=True)
    items = [item._replace(entry=without_secrets(item.entry)) for item in entity.items]
    if all(item.entry is whole.entry for item, whole in zip(items, entity.items, strict=True)):
        return entity
    return entity._replace(items=items, lacks_secrets=True)


def record_of(entity: ArtifactEntity | MemoryEntity) -> dict[str, Any]:
    ids = {"app_name": entity.app, "user_id": entity.user}
    ending = {"lacks_secrets": True} if entity.lacks_secrets else {}
    if isinstance(entity, MemoryEntity):
        return {
            "type": "memory",
            **ids,
            "items": [each._asdict() for each in entity.items],
            **ending,
        }
    return {
        "type": "artifact",
        **ids,
        "session_id": entity.session,
        "filename": entity.name,
        "version": entity.version,
        "create_time": entity.create_time,
        "mime_type": entity.mime_type,
        "custom_metadata": entity.custom_metadata,
        "part": entity.part,
        **ending,
    }


def artifact_in(record: dict[str, Any]) -> ArtifactEntity:
    line = _ArtifactLine.model_validate(record)
    ids = line.app_name, line.user_id, line.session_id, line.filename, line.version
    details = line.create_time, line.mime_type, line.custom_metadata
    return ArtifactEntity(*ids, line.part, *details, line.lacks_secrets)


def memory_in(record: dict[str, Any]) -> MemoryEntity:
    line = _MemoryLine.model_validate(record)
    items = [MemoryItem(**dict(item)) for item in line.items]
    for item in items:
        if (item.kind == "entry") != (item.entry is not None):
            raise ValueError("A memory item has an entry if, and only if, its kind is 'entry'")
        if item.entry is not None:
            _check_entry(item.id, item.entry)
    return MemoryEntity(line.app_name, line.user_id, items, line.lacks_secrets)


def _check_entry(id: str, entry: dict[str, Any]) -> None:
    """One that cannot be indexed would fail every search of its user, and must be deletable."""
    match entry:
        case {"id": str(name), "content": {"parts": list(parts)}} if digest(name) == id and all(
            isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in parts
        ):
            model_from(unpack(pack(entry)), MemoryEntry)
        case _:
            raise ValueError("A memory entry needs content with parts, and the id of its item")
