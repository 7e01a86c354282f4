"""Reads the records of an export. docs/internals/stored-format.md describes them."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from google.adk.events import Event
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from .._codec.events import Document, model_from
from .._codec.values import pack, unpack
from .._memory.items import digest
from .._runs.task_store import TaskRecord
from .._runs.waiting import WaitingRun
from .json_forms import EVENT, from_plain, from_tagged
from .model import (
    ArtifactEntity,
    Entity,
    MemoryEntity,
    MemoryItem,
    session_entity,
    shared_entities_in,
    shared_entity,
)
from .saved_sessions import EVENT_FIELDS, LEAST_MILLISECONDS, in_seconds, read_saved, warn_once

FORMATS = 1, 2
"""The first had no artifacts and no memory."""

_CAMEL_CASE_FIELDS = EVENT_FIELDS - Event.model_fields.keys()
_SESSION_FIELDS = {"id", "app_name", "user_id", "last_update_time", "state", "events"}
_Digest = Annotated[str, Field(pattern=r"^([0-9a-f]{20}|-{20})$")]


class _Line(BaseModel, extra="forbid"):
    type: str
    lacks_secrets: bool = False


class _ExportLine(BaseModel):
    format: PositiveInt


class _StateLine(_Line):
    copied_at: FiniteFloat
    app_name: str
    user_id: str | None
    state: dict[str, Any]


class _SessionLine(_Line):
    copied_at: FiniteFloat
    ttl_ms: Annotated[int, Field(ge=0, lt=10**13)] | None = None
    session: dict[str, Any]
    tasks: dict[str, TaskRecord] = {}
    waiting_runs: list[WaitingRun] = []


class _ArtifactLine(_Line, strict=True):
    app_name: str
    user_id: str
    session_id: str | None
    filename: str
    version: Annotated[int, Field(ge=0)]
    part: dict[str, Any]
    create_time: FiniteFloat
    mime_type: str | None
    custom_metadata: dict[str, Any]


class _Item(BaseModel, extra="forbid", strict=True):
    kind: Literal["entry", "anchor", "deleted"]
    id: _Digest
    session: _Digest
    invocation: _Digest
    entry: dict[str, Any] | None


class _MemoryLine(_Line, strict=True):
    app_name: str
    user_id: str
    items: list[_Item]


def entities_in(record: dict[str, Any]) -> Iterator[Entity]:
    """Reads one record of an export, or a session that ADK saved."""
    has_tags = record.get("tagged") is True
    if has_tags:
        record = from_tagged({name: record[name] for name in record if name != "tagged"})
    kind = record.get("type")
    if kind in ("Session", "session") and "session" not in record and "id" in record:
        kind = None  # a saved session that names its own class
    match kind:
        case None:
            session, entity = read_saved({name: record[name] for name in record if name != "type"})
            yield from shared_entities_in(session)
            yield entity
        case "state":
            shared = _StateLine.model_validate(record)
            copied_at = in_seconds("copied_at", shared.copied_at)
            state = shared_entity(shared.app_name, shared.user_id, shared.state, copied_at)
            yield state._replace(lacks_secrets=shared.lacks_secrets)
        case "session":
            yield from _entities_in_session_line(record, has_tags)
        case "artifact" | "memory" if not has_tags:
            raise ValueError(f'A record of type {kind!r} must have "tagged": true')
        case "artifact":
            yield _artifact_in(record)
        case "memory":
            yield _memory_in(record)
        case "export":
            if _ExportLine.model_validate(record).format not in FORMATS:
                raise ValueError("This release reads exports of format 1 or 2; upgrade it")
        case "end":
            pass
        case _:
            raise ValueError("This is neither a session nor a record of an export")


def _entities_in_session_line(record: dict[str, Any], has_tags: bool) -> Iterator[Entity]:
    """Stored events go around ADK's models, which would refuse, change or drop parts of them."""
    line = _SessionLine.model_validate(record)
    fields, copied_at = line.session, in_seconds("copied_at", line.copied_at)
    if _was_exported(fields, has_tags):
        session = Session.model_validate(fields | {"events": []})
        events = [each if has_tags else from_plain(each, EVENT) for each in fields["events"]]
        for event in events:
            _check_stored(event)
        entity = session_entity(session, copied_at)
        entity = entity._replace(events=events, time=session.last_update_time)
    else:
        session, entity = read_saved(fields)
    ttl = "default" if line.ttl_ms is None else str(line.ttl_ms)
    yield from shared_entities_in(session)
    tasks = {id: record.model_dump(exclude_none=True) for id, record in line.tasks.items()}
    yield entity._replace(
        copied_at=copied_at,
        ttl=ttl,
        lacks_secrets=line.lacks_secrets,
        tasks=tasks,
        waiting_runs=[each.model_dump() for each in line.waiting_runs],
    )


def _was_exported(session: dict[str, Any], has_tags: bool) -> bool:
    """If not, another program wrote the record, and ADK must fill in its defaults."""
    return (
        session.keys() == _SESSION_FIELDS
        and isinstance(session["events"], list)
        and all(isinstance(e, dict) and (has_tags or looks_stored(e)) for e in session["events"])
    )


def looks_stored(event: Document) -> bool:
    return "timestamp" in event and _CAMEL_CASE_FIELDS.isdisjoint(event)


def _check_stored(event: Document) -> None:
    try:
        is_finite = math.isfinite(float(event["timestamp"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        is_finite = False
    if not is_finite:
        raise ValueError("A timestamp is not a finite number")
    if float(event["timestamp"]) >= LEAST_MILLISECONDS:
        warn_once("An exported event's %r is too large for seconds; it is kept.", "timestamp")
    try:
        Event.model_validate(unpack(pack(event)))  # a copy: ADK's validators edit their input
    except ValidationError as error:
        for problem in error.errors(include_input=False):
            if problem["type"] != "extra_forbidden":
                name = ".".join(step for step in problem["loc"] if isinstance(step, str))
                warn_once("This version of ADK cannot load the event field %r; it is kept.", name)


def _artifact_in(record: dict[str, Any]) -> ArtifactEntity:
    line = _ArtifactLine.model_validate(record)
    ids = line.app_name, line.user_id, line.session_id, line.filename, line.version
    details = line.create_time, line.mime_type, line.custom_metadata
    return ArtifactEntity(*ids, line.part, *details, line.lacks_secrets)


def _memory_in(record: dict[str, Any]) -> MemoryEntity:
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
