"""A read, cached or not, gives what was stored at some moment during the call."""

from collections import deque

from google.adk.errors import StaleSessionError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.sessions.base_session_service import GetSessionConfig

from simulation.calls import require
from simulation.features.feature import Feature
from simulation.model import StoredEvent, part, peek


class Reads(Feature):
    def __init__(self, world):
        super().__init__(world)
        self.loaded = deque(maxlen=5)
        """Session objects that no call is using, the newest last."""
        self.notes = {}
        """By a Session's `id`, the notes that it last loaded or wrote. It may have newer ones."""

    def operations(self):
        return {self.get_session: 10, self.get_state: 2, self.list: 1.5, self.page_events: 1}

    def keep(self, session, notes=None):
        self.loaded.append(session)
        self.notes[id(session)] = peek(session.state) if notes is None else notes

    async def get_session(self, call):
        call.user, call.session_id = self.world.draw_ids()
        recent = self.random.choice([None, None, None, 1, 3])
        since = self.random.choice([None] * 5 + [self.random.randint(1, call.number)])
        config = GetSessionConfig(num_recent_events=recent, after_timestamp=since)
        call.announce("get_session", config.model_dump(exclude_none=True) or "")
        session = await call.make(call.service.get_session(**call.address, config=config))
        if session is None:
            return require(call.session_was_missing(), f"{call} missed a session that exists")

        def wanted(events):
            return [each for each in events if each.timestamp >= (since or 0)][-(recent or 0) :]

        check_session(call, session, wanted)
        if since is None:
            self.keep(session)

    async def get_state(self, call):
        call.user = self.random.choice([None, *self.world.users])
        scope = "user" if call.user else "app"
        call.announce(f"get_{scope}_state")
        found = await call.make(getattr(call.service, f"get_{scope}_state")(**call.address))
        state = {f"{scope}:{key}": value for key, value in found.items()}
        was_stored = call.ever(lambda store: part(store.state(call.user), scope) == state)
        require(was_stored, f"{call} read {state}, which was not stored during the call")

    async def list(self, call):
        call.user = self.random.choice([None, *self.world.users])
        is_paged = self.random.random() < 0.5
        call.announce("page_sessions" if is_paged else "list_sessions")
        if is_paged:
            sessions = await call.make(self._all_pages(call.service.page_sessions, call))
        else:
            sessions = (await call.make(call.service.list_sessions(**call.address))).sessions
        for session in sessions:
            check_session(call, session, lambda events: [])
        listed = {(session.user_id, session.id) for session in sessions}
        for ids, first in call.moments()[0].sessions.items():
            later = [store.sessions.get(ids) for store in call.moments()]
            # A session that is written to may move to a page that has been read.
            stayed = all(each == first for each in later) if is_paged else all(later)
            if stayed and call.user in (None, ids[0]):
                require(ids in listed, f"{call} left out {ids}")

    async def page_events(self, call):
        call.user, call.session_id = self.world.draw_ids()
        call.announce("page_events")
        refusals = dict.fromkeys(
            (SessionNotFoundError, StaleSessionError), call.session_was_missing
        )
        pages = await call.make(self._all_pages(call.service.page_events, call), refusals)
        events = tuple(map(StoredEvent.of, reversed(pages)))
        sessions = [store.sessions.get(call.ids) for store in call.moments()]
        was_stored = any(each and each.events == events for each in sessions)
        require(was_stored, f"{call} read {events}, which were not stored during the call")

    async def _all_pages(self, read_page, call):
        items, cursor, limit = [], None, self.random.randint(1, 4)
        while True:
            page = await read_page(**call.address, limit=limit, cursor=cursor)
            items += page.items
            if not (cursor := page.next_cursor):
                return items


def check_session(call, session, wanted):
    """`wanted` picks, from all stored events, those that the read should have."""
    ids, moments = (session.user_id, session.id), call.moments()
    found = part(session.state, "session"), [*map(StoredEvent.of, session.events)]
    for index, store in enumerate(moments):
        if (stored := store.sessions.get(ids)) and (stored.state, wanted(stored.events)) == found:
            return check_shared_state(call, session, moments[index:])
    require(False, f"{call} read {found}, which was not stored during the call")


def check_shared_state(call, session, moments):
    for scope in ("user", "app"):
        state = part(session.state, scope)
        was_stored = any(part(store.state(session.user_id), scope) == state for store in moments)
        require(was_stored, f"{call} read {state}, which is older than its session or was never so")
