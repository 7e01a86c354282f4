"""Knows which session a task is working for, so that its writes end when that is erased.

A tool gives the artifact and memory services only ids. Without this, one that is still running
when its user is erased would store that user's data again.
"""

import asyncio
import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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
    """A head, and the birth that it must still have. See `erased` in lua/lib/guard.lua."""

    head: Key
    birth: str


@dataclass(kw_only=True, slots=True)
class CheckOrigin(ScriptCall):
    LUA = "store/check_origin.lua"
    origins: Sequence[Precondition]


@dataclass(slots=True)
class _Work:
    """The tasks that ADK starts for a turn inherit this from the one that read its session."""

    origin: Origin
    task: "weakref.ref[asyncio.Task[Any]]"
    session: "weakref.ref[object] | None"
    stage: _Stage

    @property
    def is_binding(self) -> bool:
        """ADK does not say when a turn is over, but the Runner then lets go of its Session."""
        if self.stage == "turn" and self.task() is not asyncio.current_task():
            return True
        return self.stage != "read" and self.session is not None and self.session() is not None


_works: ContextVar[tuple[_Work, ...]] = ContextVar("redis_sessions_works", default=())


def note_read(origin: Origin, session: object) -> None:
    """That binds nothing, until a turn on the session begins."""
    binding = (work for work in _works.get() if work.is_binding)
    _works.set((*binding, _new(origin, session, "read")))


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
    """What this task does next is new work. The tasks that it has started stay bound."""
    _works.set(_inherited())


async def preconditions(
    executor: Executor, owner: Owner, also: Iterable[Origin] = ()
) -> list[Precondition]:
    """For a write to a user's data. Those that its script cannot reach are checked now."""
    reachable = []
    for origin in (*(work.origin for work in _works.get() if work.is_binding), *also):
        if origin.session.ids[:2] == owner.ids[:2]:
            condition = Precondition(Key(origin.session.keys.head), origin.birth)
            if origin.executor.store == executor.store:
                reachable.append(condition)
            else:
                await origin.executor.run(CheckOrigin(origins=[condition]), origin.session)
    return reachable


def _inherited() -> tuple[_Work, ...]:
    task = asyncio.current_task()
    return tuple(work for work in _works.get() if work.is_binding and work.task() is not task)


def _new(origin: Origin, session: object, stage: _Stage) -> _Work:
    task = asyncio.current_task()
    assert task
    return _Work(origin, weakref.ref(task), weakref.ref(session) if session else None, stage)
