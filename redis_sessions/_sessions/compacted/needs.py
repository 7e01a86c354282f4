"""Decides which events ADK still needs. docs/internals/architecture.md has the reasons."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.adk.events import Event

from ... import _adk
from .. import rewinds
from .outline import Outline, checksums

# ADK's own long-running calls, which take one answer. A tool's may get any number.
_ANSWERED_ONCE = {_adk.CONFIRMATION_CALL, _adk.CREDENTIAL_CALL, _adk.INPUT_CALL}


class Selection(NamedTuple):
    """The events to give, and the outline that says so."""

    events: list[Event]
    outline: Outline
    settled: frozenset[str] = frozenset()
    """The invocations among them that ADK's next summary will not start from, unless they go on."""


def select(events: list[Event], known: Outline, overlap: int) -> Selection | None:
    """`events` are those that `known` does not skip. None if some that it skips may be needed."""
    positions = known.positions(len(events))
    length = known.skipped + len(events)
    if not known.skipped and not any(event.actions.compaction for event in events):
        return Selection(events, Outline(length))
    history = _History(events)
    unseen = range(bisect.bisect_right(positions, known.length), len(events))
    window = history.window_start(overlap)
    if known.skipped and (
        window is None
        or positions[window] < known.start
        or history.horizon < known.newest
        or any(history.reaches_back(index, known) for index in unseen)
    ):
        return None

    needed = history.needed(window or 0)
    skipped = [index for index in range(len(events)) if index not in needed]
    start = max([known.start, *(positions[index] + 1 for index in skipped[-1:])])
    invocations = {events[index].invocation_id for index in skipped}
    times = [events[index].timestamp for index in skipped if not events[index].actions.compaction]
    outline = Outline(
        length,
        start,
        [positions[index] for index in sorted(needed) if positions[index] < start],
        max([known.newest, *times]),
        known.invocations + checksums(sorted(invocations - {""})),
    )
    return Selection([events[index] for index in sorted(needed)], outline, history.settled(needed))


class _History:
    """Some events, seen as ADK sees them. All numbers here are indexes into the list."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._undone = rewinds.undone(
            [event.invocation_id for event in events],
            [event.actions.rewind_before_invocation_id for event in events],
        )
        self._invocations: dict[str | int, list[int]] = defaultdict(list)
        self._ranges: dict[int, tuple[float, float]] = {}
        """What each summary covers, unless it is undone or is a task's own."""
        self._is_ordinary = True
        for index, event in enumerate(events):
            self._invocations[event.invocation_id or index].append(index)
            summary = event.actions.compaction
            if summary and index not in self._undone and not event.isolation_scope:
                self._ranges[index] = summary.start_timestamp, summary.end_timestamp
                self._is_ordinary &= _is_seen_by_every_agent(event)
        self._current = self._not_subsumed() if self._is_ordinary else []
        self.horizon = -math.inf
        """ADK's next summary starts from the invocations that have an event after this time."""
        if self._current:
            self.horizon = min(self._ranges[max(each)][1] for each in (self._current, self._ranges))
        self._call_of, self._open = self._pair_calls()

    def window_start(self, overlap: int) -> int | None:
        """Where the next sliding window may begin. None if that is before all these events."""
        if not self._current:
            return None
        starts, new_starts = [], []
        for indexes in self._invocations.values():
            said = [index for index in indexes if self._counts_towards_a_window(index)]
            # ADK 2.8 counts a task's own events and later ones do not. Either may be reading.
            starts += [index for index in said if not self._events[index].isolation_scope][:1]
            if any(self._events[index].timestamp > self.horizon for index in said):
                new_starts.append(said[0])
        first_new = min(new_starts, default=len(self._events))
        before = sorted(start for start in starts if start < first_new)
        if len(before) < overlap:
            return None
        return min(*before[len(before) - overlap :], first_new, max(self._ranges))

    def reaches_back(self, index: int, known: Outline) -> bool:
        """Whether this event may rewind, go on with or answer something that was skipped."""
        event = self._events[index]
        return bool(
            event.actions.rewind_before_invocation_id
            or known.may_skip(event.invocation_id)
            or any(
                r.id and (index, r.id) not in self._call_of for r in event.get_function_responses()
            )
        )

    def needed(self, window: int) -> set[int]:
        """Whole invocations, and with a call all its responses."""
        partners = defaultdict(list)
        for (response, _), call in self._call_of.items():
            partners[response].append(call)
            partners[call].append(response)
        needed: set[int] = set()
        waiting = [*range(window, len(self._events)), *self._needed_for_themselves()]
        while waiting:
            if (index := waiting.pop()) not in needed:
                invocation = self._invocations[self._events[index].invocation_id or index]
                needed.update(invocation)
                waiting += (partner for each in invocation for partner in partners.get(each, ()))
        return needed

    def settled(self, indexes: set[int]) -> frozenset[str]:
        events = [self._events[index] for index in indexes if index not in self._undone]
        recent = {event.invocation_id for event in events if event.timestamp > self.horizon}
        return frozenset({self._events[index].invocation_id for index in indexes} - recent - {""})

    def _needed_for_themselves(self) -> Iterator[int]:
        yield from itertools.chain(self._undone, self._current, self._open)
        ranges = sorted(self._ranges[index] for index in self._current)
        scopes = {event.isolation_scope for event in self._events} - {None}
        last_of_its_kind = {}
        for index, event in enumerate(self._events):
            if index not in self._undone:
                last_of_its_kind[_kind(event)] = index
            if index in self._ranges:
                continue
            # No range is inside another, so the last one that has begun also ends last.
            begun = bisect.bisect_right(ranges, (event.timestamp, math.inf))
            is_covered = begun and event.timestamp <= ranges[begun - 1][1]
            if not is_covered or event.timestamp > self.horizon or event.isolation_scope:
                yield index
            elif scopes and any(call.id in scopes for call in event.get_function_calls()):
                yield index  # a task's input
        yield from last_of_its_kind.values()
        for name, indexes in self._invocations.items():
            if isinstance(name, str) and _may_be_resumed([self._events[i] for i in indexes]):
                yield indexes[0]

    def _not_subsumed(self) -> list[int]:
        """Of two summaries of the same range, the later one counts."""
        current, reached = [], -math.inf
        for index in sorted(
            self._ranges, key=lambda i: (self._ranges[i][0], -self._ranges[i][1], -i)
        ):
            if self._ranges[index][1] > reached:
                current.append(index)
                reached = self._ranges[index][1]
        return current

    def _pair_calls(self) -> tuple[dict[tuple[int, str], int], set[int]]:
        """The call that each response answers, and the calls that may still get one."""
        latest: dict[str, int] = {}
        call_of, unanswered, long_running = {}, set(), set()
        for index, event in enumerate(self._events):
            for part in (event.content.parts if event.content else None) or ():
                if (call := part.function_call) and call.id:
                    latest[call.id] = index
                    unanswered.add((index, call.id))
                    is_long = call.id in (event.long_running_tool_ids or ())
                    if is_long and call.name not in _ANSWERED_ONCE:
                        long_running.add(index)
                if (response := part.function_response) and response.id and response.id in latest:
                    call_of[index, response.id] = latest[response.id]
                    if index not in self._undone:
                        unanswered.discard((latest[response.id], response.id))
        return call_of, long_running | {index for index, _ in unanswered}

    def _counts_towards_a_window(self, index: int) -> bool:
        event = self._events[index]
        return bool(event.invocation_id) and not (event.actions.compaction or index in self._undone)


def _is_seen_by_every_agent(summary: Event) -> bool:
    compaction = summary.actions.compaction
    return bool(
        compaction
        and compaction.compacted_content is not None
        and math.isfinite(compaction.start_timestamp)
        and compaction.end_timestamp > 0
        and not (summary.branch or summary.node_info.path)
    )


def _kind(event: Event) -> tuple[object, ...]:
    """All that ADK asks when it looks back for who spoke last, a token count or a model's cache."""
    actions = event.actions
    return (
        event.author,
        actions.compaction is not None,
        actions.transfer_to_agent,
        actions.agent_state is not None or bool(actions.end_of_agent),
        bool(event.content and event.content.parts),
        event.error_code,
        event.usage_metadata is not None and event.usage_metadata.prompt_token_count is not None,
        event.cache_metadata is not None,
        bool(event.custom_metadata),
        bool(event.branch),
        bool(event.interaction_id) and (event.branch,),
    )


def _may_be_resumed(invocation: Sequence[Event]) -> bool:
    under_way: dict[str, bool] = {}
    last_said = None
    for event in invocation:
        if event.actions.agent_state is not None or event.actions.end_of_agent:
            under_way[event.author] = not event.actions.end_of_agent
        if event.content and not event.actions.compaction:
            last_said = event
    is_unanswered = last_said and (last_said.author == "user" or not last_said.is_final_response())
    return bool(is_unanswered) or any(under_way.values())
