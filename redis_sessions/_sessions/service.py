"""The public face of the package."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal, Self

from google.adk.events import Event
from google.adk.platform import uuid as platform_uuid
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from redis.asyncio import Redis, RedisCluster

from .._archive.archive import Archive
from .._archive.idle import Archiver
from .._archive.sweeping import GRACE_SECONDS
from .._backend import Backend
from .._changes.subscription import Subscription, subscribe
from .._codec.cursors import Page
from .._common.errors import DamagedSessionError
from .._common.limits import check_name, check_page_limit
from .._common.options import milliseconds, seconds, wait_seconds
from .._common.telemetry import traced
from .._state.operations import State
from .._store import origins
from .._store.keys import Owner
from .._turns import ticket
from . import open_calls
from .append import Appender
from .cache import EventCache
from .calls import Append, AppendClosing
from .compacted.config import SkipCompacted
from .compacted.partial import PartialSession
from .compacted.read import CompactedReader
from .lifecycle import Lifecycle
from .listing import Listing
from .read import SessionReader

on_lost_message: ContextVar[Callable[[Exception], None] | None] = ContextVar(
    "redis_sessions_on_lost_message", default=None
)
"""In a live call, ADK appends the user's messages from a task whose failure nobody sees."""


class RedisSessionService(BaseSessionService):
    """ADK sessions in Redis, with one view for every replica.

    One instance serves any number of tasks, threads and event loops. It connects on first use.

    Args:
        uri: A Redis URL. Its query may carry options.
        client: In place of a URL, a client whose address and login to use. It is left open.
        agents_dir: Ignored; ADK's service registry passes it.
        **options: See docs/reference/options.md. They win over the URL's.
    """

    def __init__(
        self,
        uri: str | None = None,
        *,
        client: Redis | RedisCluster | None = None,
        agents_dir: str | None = None,
        **options: Any,
    ) -> None:
        self._backend = backend = Backend(uri, client, options)
        self._span_attributes = backend.client.endpoint.span_attributes()
        self._state = State(backend)
        self._cache = cache = EventCache(backend.options.cache_bytes)
        self._archive = Archive(backend)
        self._reader = SessionReader(backend, self._state, cache, self._archive)
        self._compacted = CompactedReader(backend, self._reader)
        self._lifecycle = Lifecycle(backend, self._state, cache, self._archive)
        self._appender = Appender(backend, self._state, self._reader, cache)
        self._listing = Listing(backend, self._state)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._backend.client.endpoint}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the pooled connections. A later call opens new ones."""
        await self._backend.close()

    @traced
    async def ping(self) -> bool:
        """Returns True once every primary has answered, or raises StoreUnavailableError."""
        await self._backend.client.ping()
        return True

    @traced
    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        if session_id is None or not check_name("session_id", session_id).strip():
            session_id = platform_uuid.new_uuid()
        owner = self._backend.session(app_name, user_id, session_id)
        origins.begin_anew()
        return await self._lifecycle.create(owner, state)

    @traced
    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        owner = self._backend.session(app_name, user_id, session_id)
        recent, since = (
            (config.num_recent_events, config.after_timestamp) if config else (None, None)
        )
        if recent is not None and recent < 0:
            raise ValueError("num_recent_events must not be negative")
        if since is not None and not math.isfinite(since):
            recent, since = (recent if since < 0 else 0), None
        if isinstance(config, SkipCompacted) and recent is None and since is None:
            session = await self._compacted.session(owner, config.overlap)
        else:
            session = await self._reader.session(owner, recent=recent, since=since)
        if session and (origin := origins.origin_of(session)):
            origins.note_read(origin, session)
        return session

    @traced
    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        sessions = await self._listing.all(self._backend.owner(app_name, user_id))
        return ListSessionsResponse(sessions=sessions)

    @traced
    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        origins.begin_anew()
        await self._lifecycle.delete(self._backend.session(app_name, user_id, session_id))

    async def append_event(self, session: Session, event: Event) -> Event:
        """Stores the event and its state changes atomically.

        Raises:
            StaleSessionError: Another writer has appended since `session` was read.
            StateConflictError: A key's policy refused the write.
        """
        if not event.partial:
            await self._append_events(session, [event])
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Like `append_event` for each, but all or none, in one round trip."""
        events = list(events)
        if whole := [event for event in events if not event.partial]:
            await self._append_events(session, whole)
        return events

    @traced
    async def _append_events(
        self, session: Session, events: list[Event], kind: type[Append] = Append
    ) -> None:
        owner = self._backend.session(session.app_name, session.user_id, session.id)
        if type(session) is PartialSession:
            await session.prepare_for(events)
        try:
            await self._appender.append(owner, session, events, kind)
        except Exception as error:
            if (note := on_lost_message.get()) and events[0].author == "user":
                note(error)
            raise

    @traced
    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        return await self._state.read_unprefixed(self._backend.user(app_name, user_id))

    @traced
    async def get_app_state(self, *, app_name: str) -> dict[str, Any]:
        """The app's state, its keys without `app:`."""
        return await self._state.read_unprefixed(self._backend.owner(app_name))

    @traced
    async def update_state(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str | None = None,
        delta: Mapping[str, Any] | None = None,
        remove: Iterable[str] | None = None,
    ) -> None:
        """Sets and removes prefixed keys atomically, with no event and whatever their policies."""
        owner = self._backend.owner(app_name, user_id, session_id)
        await self._state.update(owner, delta, remove)

    @traced
    async def modify_state(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str | None = None,
        key: str,
        change: Callable[[Any], Any],
    ) -> Any:
        """Replaces a key's value (None if absent) by `change(value)`, and returns the result.

        `change` is called again whenever another writer gets in between.
        """
        owner = self._backend.owner(app_name, user_id, session_id)
        return await self._state.modify(owner, key, change)

    def turn(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        wait: float | timedelta = 30,
        lease: float | timedelta = 10,
    ) -> AbstractAsyncContextManager[None]:
        """Holds a session, which need not exist yet, against other turns on any replica.

        Raises:
            TurnTimeoutError: It did not become free within `wait` seconds.
            TurnLostError: This process stalled for `lease` seconds, and another took over.
        """
        owner = self._backend.session(app_name, user_id, session_id)
        return self._turn(owner, wait_seconds("wait", wait), seconds("lease", lease))

    def _turn(
        self,
        owner: Owner,
        wait: float,
        lease: float,
        will_adopt: Callable[[], bool] = lambda: False,
        purpose: ticket.Purpose = "turn",
    ) -> AbstractAsyncContextManager[None]:
        close_calls = functools.partial(self._close_calls, owner)
        return ticket.turn(
            self._backend,
            owner,
            wait=wait,
            lease=lease,
            close_calls=close_calls,
            will_adopt=will_adopt,
            purpose=purpose,
        )

    async def _close_calls(self, owner: Owner, since: int) -> None:
        """Those that a run left open, behind so many events."""
        with contextlib.suppress(DamagedSessionError):  # the turn may be for deleting it
            session = await self._reader.session(owner, recent=None, since=None)
            if session and (closing := open_calls.closing_of_earlier_runs(session.events, since)):
                await self._append_closing(session, closing)

    async def _append_closing(self, session: Session, events: list[Event]) -> None:
        await self._append_events(session, events, AppendClosing)

    async def _refresh_state(self, session: Session) -> None:
        """Even of the keys that it has read. A writer that still holds an old value is merged."""
        owner = self._backend.session(session.app_name, session.user_id, session.id)
        await self._appender.refresh_state(owner, session)

    def subscribe(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        session_id: str | None = None,
        after: str | None = None,
    ) -> AbstractAsyncContextManager[Subscription]:
        """Follows the changes that an app, a user or a session sees, from now or from a cursor.

        Raises:
            FeedGapError: On entry or while iterating, if a change may have been missed.
        """
        owner = self._backend.owner(app_name, user_id, session_id)
        return subscribe(self._backend, self._state.records, owner, after)

    @traced
    async def page_sessions(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Session]:
        """Sessions with their state and without events, the most recently updated first."""
        check_page_limit(limit)
        return await self._listing.page(self._backend.owner(app_name, user_id), limit, cursor)

    @traced
    async def page_events(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Event]:
        """A session's events, the last appended first."""
        check_page_limit(limit)
        owner = self._backend.session(app_name, user_id, session_id)
        return await self._reader.page(owner, limit, cursor)

    @traced
    async def set_ttl(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        ttl: float | timedelta | Literal["default"] | None,
    ) -> None:
        """Gives a session its own sliding lifetime. None pins it; "default" undoes either."""
        owner = self._backend.session(app_name, user_id, session_id)
        own = (
            ttl if ttl == "default" else milliseconds(None if ttl is None else seconds("ttl", ttl))
        )
        await self._lifecycle.set_ttl(owner, str(own))

    @traced
    async def delete_user(self, *, app_name: str, user_id: str) -> None:
        """Erases all that is stored of a user. If interrupted, call it again."""
        origins.begin_anew()
        await self._lifecycle.delete_user(self._backend.user(app_name, user_id))

    @traced
    async def archive_idle(
        self, *, app_name: str, idle: float | timedelta, grace: float | timedelta = GRACE_SECONDS
    ) -> int:
        """Moves the events of sessions unwritten for `idle` to the archive. Returns how many.

        It also deletes the rows that no session has needed for `grace`.
        """
        app, seconds = self._backend.owner(app_name), wait_seconds("idle", idle)
        archiver = Archiver(self._archive, grace=wait_seconds("grace", grace))
        await archiver.archive_idle(app, seconds)
        return archiver.tally.sessions
