"""Reads from one agent's events how its last step ended."""

import itertools
from collections.abc import Iterable, Sequence

from google.adk.events import Event


def last_step(newest_first: Iterable[Event]) -> Event | None:
    """The event by which ADK decides whether the agent goes on, transfers or ends.

    ADK stores the results of parallel calls as one event, but a hand-over stores them one by one.
    """
    said = (each for each in newest_first if each.content or each.error_code)
    if (last := next(said, None)) is None or not last.get_function_responses():
        return last
    results = [last, *itertools.takewhile(Event.get_function_responses, said)]
    return next(filter(ends_the_work, results), last)


def ends_the_work(event: Event) -> bool:
    return bool(event.actions.transfer_to_agent) or event.is_final_response()


def ends_with_code(event: Event) -> bool:
    """ADK takes it for a final response, though it goes on to run the code."""
    return bool(event.content and event.content.parts and event.content.parts[-1].executable_code)


def may_be_cut_short(event: Event, *, is_streamed: bool) -> bool:
    """For one that looks final. A stream may give text and calls as separate whole events."""
    if not (event.content and event.content.parts):
        return bool(event.error_code)  # ADK stores this one before it raises the model's error
    if not event.is_final_response() or not all(part.text for part in event.content.parts):
        return False
    return not event.finish_reason and (is_streamed or not text_of(event))


def has_callback_event(author: str, events: Sequence[Event]) -> bool:
    """Among events that came outside the agent's work. ADK's checkpoints are the only others."""
    return any(
        each.author == author and each.actions.agent_state is None and not each.actions.end_of_agent
        for each in events
    )


def text_of(event: Event) -> str:
    parts = event.content.parts if event.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)
