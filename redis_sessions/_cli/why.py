"""`why`."""

from typing import Any

import click

from .._archive.archive import Archive
from .._backend import Backend
from .._sessions.documents import DocumentReader
from .._sessions.listing import Listing
from .._state.merge import same
from .._state.operations import State
from .._state.records import Stored, scope_of
from .._store.keys import Owner
from .._transfer.model import delta_of
from .display import as_label, as_text, masked, moment, print_json, say
from .shell import json_option, on_store

_ORIGIN_FIELDS = ("set_by", "time", "event_id", "author", "session_id")
_CAUSES = {
    "create": "create_session",
    "update": "update_state or modify_state",
    "import": "an import of a copy made",
}


@click.command()
@click.argument("key")
@click.argument("app")
@click.argument("user", required=False)
@click.argument("session", required=False)
@json_option
@on_store
async def why(
    backend: Backend, key: str, app: str, user: str | None, session: str | None, as_json: bool
) -> None:
    """Tell what last set a state key.

    An app: key needs APP, a user: key also USER, and any other key also SESSION.
    """
    state = State(backend)
    owner = state.owner_of(backend.owner(app, user, session), key)
    if not (stored := (await state.read(owner, key)).get(key)):
        raise ValueError(f"The state key {key!r} is not set")
    origin = dict(zip(_ORIGIN_FIELDS, stored.origin, strict=True))
    if origin["set_by"] == "import" and scope_of(key) != "app":
        origin |= await _imported_event(backend, owner, key, stored)
    if scope_of(key) == "session":
        origin["session_id"] = owner.session
    value = masked({key: stored.value})[key]
    if as_json:
        return print_json({"key": key, "value": value, **origin})

    say((key, "green"), " = ", as_text(value))
    author, event_id = as_label(origin["author"] or ""), as_label(origin["event_id"])
    cause = _CAUSES.get(origin["set_by"]) or f"{author or 'no author'} in event {event_id}"
    where = f", in session {origin['session_id']}" if origin["session_id"] else ""
    say(f"Set by {cause} at {moment(origin['time'])}{where}")


async def _imported_event(
    backend: Backend, owner: Owner, key: str, stored: Stored
) -> dict[str, Any]:
    """An import records no event for a key, but one of the imported events may have set it."""
    state, owners = State(backend), [owner]
    if owner.session is None:
        owners = [each async for each in Listing(backend, state).owners(owner)]
    reader = DocumentReader(backend, state, Archive(backend))
    candidates: list[dict[str, Any]] = []
    for each in owners:
        _, events = await reader.documents(each) or (None, [])
        for event in events:
            delta = delta_of(event)
            if key in delta and same(delta[key], stored.value):
                origin = ("event", float(event["timestamp"]), event.get("id"), event.get("author"))
                candidates.append(dict(zip(_ORIGIN_FIELDS, (*origin, each.session), strict=True)))
    return max(candidates, key=lambda origin: origin["time"], default={})
