"""A session as the scripts give it, and the ADK Session that is built from that."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from google.adk.events import Event
from google.adk.sessions import Session

from .._state.operations import State
from .._state.records import version_of
from .._state.revision import Marker
from .._state.views import View
from .._store.keys import Owner
from .._store.types import Records, birth_of

AnySession = TypeVar("AnySession", bound=Session)


class Snapshot(NamedTuple):
    """A session without its events."""

    epoch: str
    last: str
    time: float
    ttl: str
    own_records: Records
    user_records: Records
    app_records: Records

    @classmethod
    def parse(cls, fields: Sequence[Any], app_records: Records) -> "Snapshot":
        epoch, last, time, ttl, own, user = fields
        return cls(epoch.decode(), last.decode(), float(time), ttl.decode(), own, user, app_records)

    @property
    def records(self) -> Records:
        return self.own_records + self.user_records + self.app_records


def build_session(
    kind: type[AnySession],
    state: State,
    owner: Owner,
    snapshot: Snapshot,
    view: View,
    events: list[Event],
) -> AnySession:
    assert owner.user is not None and owner.session is not None
    session = kind(
        id=owner.session, app_name=owner.app, user_id=owner.user, last_update_time=snapshot.time
    )
    view.versions.setdefault("session", version_of(snapshot.own_records))
    tracked = state.tracked(owner, birth_of(snapshot.epoch), view)
    session.state, session.events = tracked, events  # not validated again
    Marker.of_blocks(snapshot.epoch, snapshot.last, view.seen).put_on(session)
    return session
