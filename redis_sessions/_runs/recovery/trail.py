"""Tells a run's own events from the others in its session."""

import itertools
from collections.abc import Container

from google.adk.events import Event

from ..._sessions import open_calls
from ..request import RunRequest
from ..ticket import Claim

STATUS_KEY = "run_status"
"""In the `custom_metadata` of an event that marks its turn as stopped."""


class Trail:
    """What one run left in its session."""

    def __init__(
        self, events: list[Event], claim: Claim, request: RunRequest, invocation_id: str | None
    ) -> None:
        new = events[claim.events_before :]
        if claim.earlier_open_since is not None:  # it began by closing an earlier run's calls
            new = list(itertools.dropwhile(lambda each: each.author != "user", new))
        # A turn that is no run can take a lapsed lease first, so the newest events may be its own.
        is_first_ours = bool(new) and (claim.is_undisturbed or _is_message(new[0], request))
        self.invocation_id = invocation_id or (
            new[0].invocation_id if is_first_ours else request.invocation_id
        )
        # A custom agent may give its events no invocation id.
        ours = {self.invocation_id, ""} if claim.is_undisturbed else {self.invocation_id}
        self.events, self.new, self.start = events, new, len(events) - len(new)
        self._invocations = ours = open_calls.with_those_answered(ours, events, self.start)
        self._own = {n: e for n, e in enumerate(new, self.start) if e.invocation_id in ours}
        self.own = list(self._own.values())
        # A request that only resumes an invocation stores nothing before it runs a tool.
        self.has_begun = bool(new) or request.new_message is None
        self.keeps_checkpoints = claim.keeps_checkpoints
        config = request.run_config
        self.is_streamed = bool(config and config.streaming_mode.name == "SSE")
        self.is_stopped = any(
            each.interrupted and STATUS_KEY in (each.custom_metadata or ()) for each in self.own
        )
        self.is_overtaken = any(
            (each.content or each.actions.rewind_before_invocation_id)
            and each.invocation_id not in ours
            for each in new
        )

    def unanswered(self, returned: Container[str] = ()) -> open_calls.Unanswered:
        return open_calls.find(self.events, self.start, self._invocations, returned)

    def earlier_in_its_invocations(self) -> list[Event]:
        """Those of the invocation that it has taken up."""
        earlier = self._invocations - {""}
        return [each for each in self.events[: self.start] if each.invocation_id in earlier]

    def since(self, count: int) -> list[Event]:
        """Its own, behind the session's first `count`."""
        return [event for position, event in self._own.items() if position >= count]


def _is_message(event: Event, request: RunRequest) -> bool:
    ours, theirs = request.new_message, event.content
    return event.author == "user" and bool(ours and theirs and ours.parts == theirs.parts)
