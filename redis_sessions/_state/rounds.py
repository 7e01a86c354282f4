"""Tells which tool calls' results may carry a write, by when the calls were asked for."""

from collections.abc import Iterable

from google.adk.events import Event
from google.adk.tools.tool_context import ToolContext

from .. import _adk
from .adk_writes import parts_of

_Call = tuple[str | None, str]
"""Its branch and id. Some models give calls in two branches the same id."""


class Rounds:
    """Each appended event that asks for calls begins a round. No call makes an earlier write."""

    def __init__(self) -> None:
        self._latest = 0
        self._of_open_calls: dict[_Call, int] = {}

    @property
    def oldest_open(self) -> int | None:
        return min(self._of_open_calls.values(), default=None)

    def note_appended(self, event: Event) -> None:
        for call in _answered_by(event):
            self._of_open_calls.pop(call, None)
        if calls := _calls_in(event, (part.function_call for part in parts_of(event))):
            self._latest += 1
            self._of_open_calls |= dict.fromkeys(calls, self._latest)

    def note_write(self) -> int:
        """Returns its round. A resumed call shows only now, as an earlier turn asked for it."""
        context = next(_adk.on_call_stack(ToolContext), None)
        if context and context.function_call_id:
            self._of_open_calls.setdefault((context.branch, context.function_call_id), self._latest)
        return self._latest

    def first_carried_by(self, event: Event) -> int:
        return min((self._of_open_calls.get(call, 0) for call in _answered_by(event)), default=0)


def _answered_by(event: Event) -> list[_Call]:
    return _calls_in(event, (part.function_response for part in parts_of(event)))


def _calls_in(event: Event, calls_or_results: Iterable[object]) -> list[_Call]:
    """A field that was assigned past pydantic's checks may hold anything."""
    names = ((event.branch, getattr(each, "id", None)) for each in calls_or_results)
    return [
        (branch, id) for branch, id in names if type(id) is str and isinstance(branch, str | None)
    ]
