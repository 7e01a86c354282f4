"""Knows which session a task is working for, so that its writes end when that is erased.

A tool gives the artifact and memory services only ids. Without this, one that is still running
when its user is erased would store that user's data again. A write that comes through ADK has its
Session on the call stack. A task that a turn has started inherits the session in its context.
"""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from google.adk.sessions import Session

from .. import _adk
from .calls import Key, ScriptCall
from .executor import Executor
from .keys import Owner

_Stage = Literal["read", "turn", "ending"]


class Origin(NamedTuple):
    """One life of a session, in one store."""

    executor: Executor
    session: Owner
    birth: str


class Precondition(NamedTuple):
    """A head, and the birth that it must still have. See `erased` in lua/preamble/guard.lua."""

    head: Key
    birth: str


class CheckOrigin(ScriptCall):
    LUA = "store/check_origin.lua"
    origins: Sequence[Precondition]


@dataclass(slots=True)
class _Work:
    """The tasks that ADK starts for a turn inherit this from the one that read its session."""

    origin: Origin
    task: "weakref.ref[asyncio.Task[Any]]"
    session: Callable[[], object]
    stage: _Stage

    @property
    def is_binding(self) -> bool:
        """On a task that has inherited it. The one that read the session may be ADK's caller."""
        if self.task() is asyncio.current_task():
            return False
        # ADK does not say when a turn is over, but the Runner then lets go of its Session.
        return self.stage == "turn" or (self.stage == "ending" and self.session() is not None)


_works: ContextVar[tuple[_Work, ...]] = ContextVar("redis_sessions_works", default=())


def note_read(origin: Origin, session: object) -> None:
    """That binds nothing, until a turn on the session begins."""
    _works.set((*_under_way(), _new(origin, session, "read")))


def note_turn(origin: Origin, session: object, *, may_be_over: bool) -> None:
    """After a reply there may be only callbacks to come, and then the Runner's caller goes on."""
    life = origin.session.ids, origin.birth
    for work in _works.get():
        if work.stage == "read" and (work.origin.session.ids, work.origin.birth) == life:
            work.stage = "turn"  # for the tasks that were started before this event
    _works.set((*_inherited(), _new(origin, session, "ending" if may_be_over else "turn")))


def bind_only_to(origin: Origin | None) -> None:
    """For the tasks that this one starts, which are no part of the work that started it."""
    _works.set((_new(origin, None, "turn"),) if origin else ())


def begin_anew() -> None:
    """Unless ADK has made this call, any turn that this task was running is over."""
    _works.set(_under_way())


def origin_of(session: Session | None) -> Origin | None:
    """None for a Session that was not read from a store of ours."""
    return getattr(session and session.state, "origin", None)


async def preconditions(
    executor: Executor, owner: Owner, also: Iterable[Origin] = ()
) -> list[Precondition]:
    """For a write to a user's data. Those that its script cannot reach are checked now."""
    in_use = origin_of(_adk.session_in_use())
    reachable = []
    for origin in (*([in_use] if in_use else (work.origin for work in _inherited())), *also):
        if origin.session.ids[:2] == owner.ids[:2]:
            condition = Precondition(Key(origin.session.keys.head), origin.birth)
            if origin.executor.store == executor.store:
                reachable.append(condition)
            else:
                target = origin.executor.keys.owner(*owner.ids)
                await origin.executor.run(CheckOrigin(origins=[condition]), target)
    return reachable


def _inherited() -> tuple[_Work, ...]:
    return tuple(work for work in _works.get() if work.is_binding)


def _under_way() -> tuple[_Work, ...]:
    turns = [work for work in _works.get() if work.stage != "read"]
    in_use = origin_of(_adk.session_in_use()) if turns else None
    return tuple(work for work in turns if work.is_binding or work.origin == in_use)


def _new(origin: Origin, session: object, stage: _Stage) -> _Work:
    task = asyncio.current_task()
    assert task
    return _Work(
        origin, weakref.ref(task), weakref.ref(session) if session else lambda: None, stage
    )
