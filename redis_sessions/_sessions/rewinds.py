"""Works out which events a session's rewinds have undone."""

from collections.abc import Sequence

from google.adk.events import Event


def undone(invocations: Sequence[str], targets: Sequence[str | None]) -> dict[int, int]:
    """The index of each undone event, with the index of the rewind that undid it.

    For each event, give its invocation and the invocation before which it rewinds, if it does.
    A rewind that is itself undone has no effect, so what it had undone may be back.
    """
    starts: dict[str, int] = {}
    for index, invocation in enumerate(invocations):
        starts.setdefault(invocation, index)
    undone_by: dict[int, int] = {}
    for index in reversed(range(len(targets))):
        if (target := targets[index]) and index not in undone_by:
            undone_by |= dict.fromkeys(
                range(min(starts.get(target, index), index), index + 1), index
            )
    return undone_by


def in_effect(events: Sequence[Event]) -> dict[int, Event]:
    """By position, those that no rewind has undone."""
    targets = [each.actions.rewind_before_invocation_id for each in events]
    gone = undone([each.invocation_id for each in events], targets)
    return {position: event for position, event in enumerate(events) if position not in gone}
