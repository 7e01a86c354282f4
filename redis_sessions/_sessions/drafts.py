"""An event on its way to the store, and what each key of its delta was computed from."""

import hashlib
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session

from .._codec.events import Document, to_document
from .._codec.values import canonical, plain
from .._common.errors import StateConflictError
from .._common.limits import check_size
from .._state import adk_writes, failed_appends
from .._state.policies import KeyWrite
from .._state.records import TEMP_PREFIX, storable, storable_key
from .._state.revision import UNKNOWN
from .._state.tracked import TrackedState
from .._state.tracker import Plan
from .._store.keys import Owner


@dataclass(slots=True)
class Draft:
    """An event as it was when the caller handed it over."""

    event: Event
    document: Document
    delta: dict[str, Any]
    digest: bytes
    time: float
    writes: dict[str, KeyWrite] = field(default_factory=dict)
    """For each key of the delta, once it is planned."""
    plans: dict[str, Plan] = field(default_factory=dict)
    """For the Session's state, if that is tracked. They include the `temp:` keys."""


def draft(event: Event, max_bytes: int) -> Draft:
    if not math.isfinite(event.timestamp):
        raise ValueError("An event's timestamp must be a finite number")
    delta = storable(event.actions.state_delta, max_bytes)
    document = to_document(event, delta, max_bytes)
    identity = canonical(document)
    check_size("An event", len(identity), max_bytes)
    return Draft(event, document, delta, digest_of(identity), float(event.timestamp))


def digest_of(canonical_event: bytes) -> bytes:
    return hashlib.blake2b(canonical_event, digest_size=14).digest()


def plan(owner: Owner, session: Session, drafts: list[Draft], max_bytes: int) -> None:
    """Settles each delta with the writers that share the Session, and fills in its `writes`."""
    planned: set[str] = set()
    for index, each in enumerate(drafts):
        if not each.event.actions.state_delta:
            continue
        first = failed_appends.recall(owner, each, session.state)
        plans = _plans(session, each, skipping=first.keys())
        if live := {key: plan.value for key, plan in plans.items() if plan.replaces_offer}:
            each.event.actions.state_delta.update(live)  # its readers must see the result too
            each = drafts[index] = draft(each.event, max_bytes)
        each.plans, by_stored_key = plans, {storable_key(key): plans[key] for key in plans}
        for key in each.delta:
            write = _write_of(each, key, by_stored_key.get(key))
            if key in first:
                write = write._replace(kind=first[key].kind, base=first[key].base)
            elif key in planned:  # it builds on the batch's earlier event
                write = write._replace(base=None)
            each.writes[key] = write
        planned.update(each.delta)


def _plans(session: Session, each: Draft, skipping: Container[str]) -> dict[str, Plan]:
    if not isinstance(session.state, TrackedState):
        return {}
    try:
        return session.state.plan(each.event, skipping)
    except StateConflictError as error:
        if any(event.id == each.event.id for event in session.events):  # it is only sent again
            return session.state.plan(each.event, each.event.actions.state_delta)
        for key in each.delta.keys() & error.keys:
            each.writes[key] = KeyWrite(each.delta[key], "update", (UNKNOWN, None))
        raise


def _write_of(each: Draft, key: str, plan: Plan | None) -> KeyWrite:
    value, is_from_request = each.delta[key], adk_writes.is_from_request(each.event)
    if plan is None:  # nothing has followed the reads, so there may have been one
        is_assigned = is_from_request or adk_writes.assigns(each.event, key)
        return KeyWrite(
            value, "assignment" if is_assigned else "update", None, False, is_from_request
        )
    if plan.is_combined:
        value = plain(plan.value)
    return KeyWrite(value, plan.kind, plan.base, plan.has_overwritten, is_from_request)


def apply(session: Session, events: Sequence[Event], stored: Sequence[Draft]) -> None:
    """Gives the Session the events that are stored now, and every event's `temp:` keys."""
    state = session.state
    if isinstance(state, TrackedState):
        state.commit([(each.event, each.plans) for each in stored])
    committed = {id(each.event) for each in stored if each.plans}
    for event in events:
        delta = event.actions.state_delta
        if temp := {key: value for key, value in delta.items() if key.startswith(TEMP_PREFIX)}:
            if id(event) not in committed:
                state.update(temp)
            event.actions.state_delta = {key: delta[key] for key in delta if key not in temp}
    for each in stored:
        if not each.plans and each.event.actions.state_delta:
            state.update(each.event.actions.state_delta)
        session.events.append(each.event)
        session.last_update_time = each.time
