"""What the Runner's plugin does for a live call, which holds a bare ticket and is no run."""

import asyncio
from contextvars import ContextVar

from google.adk.sessions import Session

from .._sessions.service import RedisSessionService, on_lost_message
from .._store import origins
from .failed_calls import FailedCalls

_current: ContextVar["LiveCall | None"] = ContextVar("redis_sessions_live_call", default=None)


class LiveCall:
    def __init__(self, service: RedisSessionService) -> None:
        self.failed_calls = FailedCalls()
        self.failure: Exception | None = None
        """The first that has ended it. ADK's route would report it as a crash, or not at all."""
        self._has_lost_message = asyncio.Event()
        self._service = service

    @staticmethod
    def current() -> "LiveCall | None":
        return _current.get()

    def begin(self) -> None:
        """For this task and those that it starts."""
        _current.set(self)
        on_lost_message.set(self._note_lost_message)

    async def lost_message(self) -> Exception:
        """Waits until one could not be stored. ADK then hears nothing more from its user."""
        await self._has_lost_message.wait()
        assert self.failure
        return self.failure

    def _note_lost_message(self, error: Exception) -> None:
        self.failure = self.failure or error
        self._has_lost_message.set()

    async def refresh(self, session: Session) -> None:
        """Before each tool. One Session serves the whole call, and may be an hour old."""
        if origins.origin_of(session):  # an AgentTool's agent has a session in memory
            await self._service._refresh_state(session)
