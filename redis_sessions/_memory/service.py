"""The public face of memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.adk.events import Event
from google.adk.memory.base_memory_service import BaseMemoryService, SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session

from .._common.limits import check_name
from .._common.telemetry import traced
from .._sessions.compacted.partial import all_events
from .._sessions.service import RedisSessionService
from .._sessions.store_service import StoreService
from .._store.origins import origin_of
from . import remembering
from .items import digest
from .log import MemoryLog
from .search import Search


class RedisMemoryService(StoreService, BaseMemoryService):
    """ADK memory in Redis, with one view for every replica. It searches by words, with no model.

    Args:
        uri: A session service, whose connections and options it then shares, or a Redis URL.
        **options: With a URL, the options of a session service.
    """

    def __init__(self, uri: RedisSessionService | str | None = None, **options: Any) -> None:
        super().__init__(uri, options)
        self._search = Search(self._backend.options.cache_bytes)

    @traced
    async def add_session_to_memory(self, session: Session) -> None:
        """Adds the events that are new, and removes those that a rewind has undone."""
        user = self._backend.user(session.app_name, session.user_id)
        log = MemoryLog(self._backend, user, origin_of(session))
        events = await all_events(session)
        await remembering.add_events(log, session.id, events, {}, is_whole_session=True)

    @traced
    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        if session_id is not None:
            check_name("session_id", session_id)
        log, metadata = self._log(app_name, user_id), custom_metadata or {}
        await remembering.add_events(log, session_id, events, metadata, is_whole_session=False)

    @traced
    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Each replaces any entry with its id, an event's too. One without an id is given one."""
        log = self._log(app_name, user_id)
        await remembering.add_memories(log, memories, custom_metadata or {})

    @traced
    async def search_memory(
        self, *, app_name: str, user_id: str, query: str
    ) -> SearchMemoryResponse:
        """At most ten of the user's entries, the best first."""
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, not {type(query).__name__}")
        memories = await self._search.find(self._log(app_name, user_id), query)
        return SearchMemoryResponse(memories=memories)

    @traced
    async def delete_memory(
        self, *, app_name: str, user_id: str, memory_id: str | None = None
    ) -> None:
        """Erases an entry. Adding its session again does not bring it back."""
        if not isinstance(memory_id, str | None):
            raise TypeError(f"memory_id must be a str, not {type(memory_id).__name__}")
        if memory_id:
            await self._log(app_name, user_id).delete(digest(memory_id))

    def _log(self, app_name: str, user_id: str) -> MemoryLog:
        return MemoryLog(self._backend, self._backend.user(app_name, user_id))
