"""Reads a session that ADK saved, or that another program wrote in its shape."""

import functools
import logging
import uuid
from collections.abc import Iterator
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session
from pydantic import ValidationError

from .._codec.events import Document
from .model import SessionEntity, cause_of, event_document, session_entity

logger = logging.getLogger("redis_sessions")

EVENT_FIELDS = {*Event.model_fields, *(field.alias for field in Event.model_fields.values())}

# As seconds, this is the year 5138; as milliseconds, 1973.
LEAST_MILLISECONDS = 10**11


def read_saved(fields: dict[str, Any]) -> tuple[Session, SessionEntity]:
    """The Session has no events: as models, all at once, they take many times the file's size."""
    events = fields.get("events", [])
    session = Session.model_validate(fields | {"events": []} if type(events) is list else fields)
    session.last_update_time = in_seconds("last_update_time", session.last_update_time)
    documents = list(_documents(session, events))
    entity = session_entity(session, session.last_update_time)
    latest = max((document["timestamp"] for document in documents), default=0.0)
    return session, entity._replace(events=documents, time=entity.time or latest)


def _documents(session: Session, events: list[Any]) -> Iterator[Document]:
    """What an event lacks comes from the file alone, so that a rerun gives the same."""
    times = (each.get("timestamp") for each in events if isinstance(each, dict))
    time = next((each for each in times if each is not None), session.last_update_time)
    for position, fields in enumerate(events):
        if not isinstance(fields, dict):
            raise ValueError(f"events.{position}: A JSON object is expected")
        if fields.get("timestamp") is not None:
            time = fields["timestamp"]
        event_id = fields.get("id") or _id_at(session, position)
        try:
            event = Event.model_validate(fields | {"id": event_id, "timestamp": time})
        except ValidationError as error:
            raise ValueError(f"events.{position}.{cause_of(error)}") from None
        _convert_times(event)
        yield event_document(event)
        # Event passes over these, so reading back would not notice the loss.
        for name in fields.keys() - EVENT_FIELDS:
            warn_once("This version of ADK knows no event field %r; it is left out.", name)


def _id_at(session: Session, position: int) -> str:
    name = ascii((session.app_name, session.user_id, session.id, position))
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def _convert_times(event: Event) -> None:
    event.timestamp = in_seconds("timestamp", event.timestamp)
    if span := event.actions.compaction:  # ADK compares its bounds with the times of events
        span.start_timestamp = in_seconds("start_timestamp", span.start_timestamp)
        span.end_timestamp = in_seconds("end_timestamp", span.end_timestamp)


def in_seconds(field: str, time: float) -> float:
    if not LEAST_MILLISECONDS <= time < float("inf"):
        return time
    if time >= LEAST_MILLISECONDS * 1000:
        raise ValueError(f"The {field} {time:.16g} is too large for Unix seconds or milliseconds")
    warn_once("The field %r is in milliseconds; it is converted to seconds.", field)
    return time / 1000


@functools.cache
def warn_once(message: str, name: str) -> None:
    logger.warning(message, name)
