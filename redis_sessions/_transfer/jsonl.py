"""The records of an export. docs/migration.md describes them."""

import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from google.adk.events import Event
from google.adk.sessions import Session
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from .._codec.events import Document
from .._codec.values import pack, unpack
from .._state.secrets import without_secrets
from . import jsonl_companions
from .json_forms import EVENT, NO_BYTES, from_plain, from_tagged, needs_tags, tagged, to_json
from .model import (
    ArtifactEntity,
    Entity,
    MemoryEntity,
    SessionEntity,
    StateEntity,
    session_entity,
    shared_entities_in,
    shared_entity,
)
from .saved_sessions import EVENT_FIELDS, LEAST_MILLISECONDS, in_seconds, read_saved, warn_once

_FORMATS = 1, 2
"""The first had no artifacts and no memory."""
START = json.dumps({"type": "export", "format": _FORMATS[-1]})
END = json.dumps({"type": "end"})

_CAMEL_CASE_FIELDS = EVENT_FIELDS - Event.model_fields.keys()
_SESSION_FIELDS = {"id", "app_name", "user_id", "last_update_time", "state", "events"}


class _StateLine(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["state"]
    copied_at: FiniteFloat
    lacks_secrets: bool = False
    app_name: str
    user_id: str | None
    state: dict[str, Any]


class _SessionLine(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["session"]
    copied_at: FiniteFloat
    ttl_ms: Annotated[int, Field(ge=0, lt=10**13)] | None = None
    lacks_secrets: bool = False
    session: dict[str, Any]


def leave_out_secrets(entity: Entity) -> Entity:
    """Gives back the same object if it has none."""
    if isinstance(entity, ArtifactEntity | MemoryEntity):
        return jsonl_companions.leave_out_secrets(entity)
    state = without_secrets(entity.state)
    if isinstance(entity, StateEntity):
        return entity if state is entity.state else entity._replace(state=state, lacks_secrets=True)
    events = without_secrets(entity.events)
    if state is entity.state and events is entity.events:
        return entity
    return entity._replace(state=state, events=events, lacks_secrets=True)


def session_fields(entity: SessionEntity) -> dict[str, Any]:
    ids = {"id": entity.session, "app_name": entity.app, "user_id": entity.user}
    return ids | {"last_update_time": entity.time, "state": entity.state, "events": entity.events}


def to_line(entity: Entity) -> str:
    if isinstance(entity, ArtifactEntity | MemoryEntity):
        return to_json(tagged(jsonl_companions.record_of(entity)) | {"tagged": True})
    record: dict[str, Any]
    has_tags = needs_tags(entity.state, NO_BYTES)
    if isinstance(entity, StateEntity):
        state = {key.partition(":")[2]: value for key, value in entity.state.items()}
        record = {"type": "state", "app_name": entity.app, "user_id": entity.user, "state": state}
    else:
        record = {"type": "session", "session": session_fields(entity)}
        record |= {} if entity.ttl == "default" else {"ttl_ms": int(entity.ttl)}
        has_tags |= any(needs_tags(e, EVENT) or not _looks_stored(e) for e in entity.events)
    record |= {"lacks_secrets": True} if entity.lacks_secrets else {}
    record |= {"copied_at": entity.copied_at}
    return to_json(tagged(record) | {"tagged": True} if has_tags else record)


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
            yield jsonl_companions.artifact_in(record)
        case "memory":
            yield jsonl_companions.memory_in(record)
        case "export":
            if record.get("format") not in _FORMATS:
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
    yield entity._replace(copied_at=copied_at, ttl=ttl, lacks_secrets=line.lacks_secrets)


def _was_exported(session: dict[str, Any], has_tags: bool) -> bool:
    """If not, another program wrote the record, and ADK must fill in its defaults."""
    return (
        session.keys() == _SESSION_FIELDS
        and isinstance(session["events"], list)
        and all(isinstance(e, dict) and (has_tags or _looks_stored(e)) for e in session["events"])
    )


def _looks_stored(event: Document) -> bool:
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
