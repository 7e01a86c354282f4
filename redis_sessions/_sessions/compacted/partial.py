"""A Session that lacks some events, and gets them when they turn out to be needed."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from google.adk.events import Event
from google.adk.sessions import Session
from pydantic import PrivateAttr

from .outline import Outline


class Gaps(NamedTuple):
    """What a read left out."""

    outline: Outline
    settled: frozenset[str]
    read_all: Callable[[], Awaitable[list[Event]]]


class PartialSession(Session):
    """A Session from a read that skipped events. ADK's copies of it keep its class and its gaps."""

    _gaps: Gaps | None = PrivateAttr(None)

    def note(self, gaps: Gaps) -> None:
        self._gaps = gaps

    async def all_events(self) -> list[Event]:
        if not (gaps := self._gaps):
            return self.events
        return self._filled(gaps.outline, await gaps.read_all())

    async def prepare_for(self, events: Sequence[Event]) -> None:
        """If an old invocation goes on, ADK's next summary covers everything since it began."""
        if not (gaps := self._gaps):
            return
        if any(event.actions.rewind_before_invocation_id for event in events):
            raise ValueError(
                "This rewind was worked out from a read that skipped events, so it would restore "
                "the wrong state. Call rewind_async without SkipCompacted."
            )
        invocations = {event.invocation_id for event in events}
        if invocations & gaps.settled or any(map(gaps.outline.may_skip, invocations)):
            stored = await gaps.read_all()
            if self._gaps:  # or a parallel append was first
                self.events[:], self._gaps = self._filled(gaps.outline, stored), None

    def _filled(self, outline: Outline, stored: list[Event]) -> list[Event]:
        held = dict(zip(outline.kept, self.events, strict=False))
        earlier = [held.get(n, event) for n, event in enumerate(stored[: outline.start - 1], 1)]
        return earlier + self.events[len(outline.kept) :]


async def all_events(session: Session) -> list[Event]:
    """The session's events, with any that its read skipped."""
    return await session.all_events() if isinstance(session, PartialSession) else session.events


async def whole_session(session: Session) -> Session:
    """For a memory service that is not ours, and so would not ask for the skipped events."""
    if isinstance(session, PartialSession):
        return Session.model_validate(dict(session, events=await session.all_events()))
    return session
