"""Writes the records of an export. docs/internals/stored-format.md describes them."""

import json
from typing import Any

from .._state.secrets import without_secrets
from .json_forms import EVENT, NO_BYTES, needs_tags, tagged, to_json
from .jsonl_reader import FORMATS, looks_stored
from .model import ArtifactEntity, Entity, MemoryEntity, SessionEntity, StateEntity

START = json.dumps({"type": "export", "format": FORMATS[-1]})
END = json.dumps({"type": "end"})


def leave_out_secrets(entity: Entity) -> Entity:
    """Gives back the same object if it has none."""
    left: Entity
    match entity:
        case SessionEntity(state=state, events=events):
            left = entity._replace(state=without_secrets(state), events=without_secrets(events))
            if runs := entity.waiting_runs:
                left = left._replace(waiting_runs=without_secrets(runs))
        case StateEntity(state=state):
            left = entity._replace(state=without_secrets(state))
        case ArtifactEntity(part=part, custom_metadata=metadata):
            part, metadata = without_secrets(part), without_secrets(metadata)
            left = entity._replace(part=part, custom_metadata=metadata)
        case MemoryEntity(items=items):
            items = [item._replace(entry=without_secrets(item.entry)) for item in items]
            left = entity._replace(items=items)
    return entity if left == entity else left._replace(lacks_secrets=True)


def to_line(entity: Entity) -> str:
    record = _record_of(entity)
    if entity.lacks_secrets:
        record["lacks_secrets"] = True
    if isinstance(entity, SessionEntity | StateEntity):
        record["copied_at"] = entity.copied_at
        if not _needs_tags(entity):
            return to_json(record)
    return to_json(tagged(record) | {"tagged": True})


def _record_of(entity: Entity) -> dict[str, Any]:
    ids = {"app_name": entity.app, "user_id": entity.user}
    match entity:
        case SessionEntity():
            session = {"id": entity.session, **ids, "last_update_time": entity.time}
            content = {"state": entity.state, "events": entity.events}
            ttl = {} if entity.ttl == "default" else {"ttl_ms": int(entity.ttl)}
            runs = {"tasks": entity.tasks, "waiting_runs": entity.waiting_runs}
            runs = {name: found for name, found in runs.items() if found}
            return {"type": "session", "session": session | content, **ttl, **runs}
        case StateEntity():
            state = {key.partition(":")[2]: value for key, value in entity.state.items()}
            return {"type": "state", **ids, "state": state}
        case MemoryEntity():
            return {"type": "memory", **ids, "items": [item._asdict() for item in entity.items]}
        case ArtifactEntity():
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
            }


def _needs_tags(entity: SessionEntity | StateEntity) -> bool:
    events = entity.events if isinstance(entity, SessionEntity) else []
    return needs_tags(entity.state, NO_BYTES) or any(
        needs_tags(event, EVENT) or not looks_stored(event) for event in events
    )
