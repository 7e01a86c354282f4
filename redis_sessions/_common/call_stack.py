"""Finds what ADK is working on, where its interfaces pass a service only ids or bare values."""

import inspect
import sys
from collections.abc import Iterator
from typing import TypeVar

from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.sessions import Session

T = TypeVar("T")


def held_by_adk(kind: type[T]) -> Iterator[T]:
    """The values of that type in those of ADK's functions that led to this call, nearest first."""
    return (value for value in _adks_locals() if isinstance(value, kind))


def session_in_use() -> Session | None:
    """That of the invocation, or of the tool's or callback's context, which made this call."""
    for value in _adks_locals():
        if isinstance(value, InvocationContext | ReadonlyContext):
            return value.session
    return None


def call_site() -> object:
    """Identifies the instruction that called the function which calls this."""
    frame = sys._getframe(1).f_back
    return frame and (frame.f_code, frame.f_lasti)


def _adks_locals() -> Iterator[object]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("google.adk."):
            yield from [*frame.f_locals.values()]
