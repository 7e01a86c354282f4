"""Holds turns, and gives each write the fence of the turn that it is made in."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, TypeVar

from google.adk.errors import StaleSessionError

from .._common.errors import TurnLostError, turn_lost
from .._common.locks import new_mutex
from .._store.keys import Owner
from .lease import Lease

T = TypeVar("T")


_NO_HOLDER = "0"


class _OvertakenError(TurnLostError, StaleSessionError):
    """For a writer that may know nothing of turns, and so watches for stale sessions only."""


@dataclass(eq=False)
class _Claim:
    """One block that writes under a lease."""

    token: str
    stage: Literal["open", "left", "lost", "void"]
    process: int
    task: asyncio.Task[Any] | None
    """The one that entered the block."""
    is_revoked: bool = False

    def revoke(self) -> None:
        """Refuses every further write under this claim, though the lease itself may go on."""
        self.is_revoked = True

    @property
    def fence(self) -> str:
        """What a write under this claim requires of the turn. lua/preamble/guard.lua reads it."""
        if self.is_revoked:
            return _NO_HOLDER
        if self.stage == "void":
            return ""
        has_left = self.stage == "left" or self.process != os.getpid()
        return f"~{self.token}" if has_left else self.token

    @property
    def is_adrift(self) -> bool:
        """Its block goes on in other tasks, as a generator's does when each step has its own."""
        return self.task is None or self.task.done()


# Writes made inside a turn carry its token, so that the store can refuse a holder that lost it.
_claims: ContextVar[Mapping[tuple["Turns", bytes], _Claim]] = ContextVar(
    "redis_sessions_turns", default=MappingProxyType({})
)


class Turns:
    """The turns that one service is inside."""

    def __init__(self) -> None:
        self._mutex = new_mutex()
        self._open: dict[bytes, tuple[_Claim, ...]] = {}

    async def fenced(self, owner: Owner, write: Callable[[str], Awaitable[T]]) -> T:
        """Makes a write, giving it what it must require of the session's turn."""
        while True:
            own = self._own_fence(owner)
            fence = own or self._borrowed_fence(owner)
            try:
                return await write(fence)
            except TurnLostError as error:
                if fence == (self._own_fence(owner) or self._borrowed_fence(owner)):
                    is_aware = own not in ("", _NO_HOLDER)
                    raise error if is_aware else _OvertakenError(str(error)) from None
                # The block was left while the write was on its way.

    def _own_fence(self, owner: Owner) -> str:
        claim = _claims.get().get((self, owner.keys.turn))
        return claim.fence if claim else ""

    def _borrowed_fence(self, owner: Owner) -> str:
        """A holder's write can come without its context, from another thread or task.

        If this service has several blocks open, only the last can hold the turn. The first is
        chosen, so that a doubtful write is refused rather than let through.
        """
        claims = [
            each
            for each in self._open.get(owner.keys.turn, ())
            if each.process == os.getpid() and not each.is_revoked
        ]
        if not claims:
            return ""
        return next((each for each in claims if each.is_adrift), claims[0]).fence

    @contextlib.asynccontextmanager
    async def hold(self, lease: Lease, wait: float) -> AsyncIterator[None]:
        await lease.take(wait)
        renewal, has_failed = asyncio.create_task(lease.keep()), True
        try:
            with self.writing_under(lease) as claim:
                yield
            has_failed = False
        finally:
            renewal.cancel()
            held = await (lease.abandon() if has_failed else lease.release())
            if not held and claim.stage == "left":
                claim.stage = "lost"
        if not held:
            raise turn_lost(lease.owner)

    @contextlib.contextmanager
    def writing_under(self, lease: Lease) -> Iterator[_Claim]:
        """Writes to the lease's session inside the block are refused once the lease is lost."""
        claim = _Claim(lease.token, "open", os.getpid(), asyncio.current_task())
        key = lease.owner.keys.turn
        inherited = _claims.get().get((self, key))
        _claims.set({**_claims.get(), (self, key): claim})
        with self._mutex:
            self._open[key] = (*self._open.get(key, ()), claim)
        try:
            yield claim
        finally:
            with self._mutex:
                if others := tuple(each for each in self._open.pop(key) if each is not claim):
                    self._open[key] = others
            if (claims := dict(_claims.get())).pop((self, key), None) is claim:
                _claims.set(claims | {(self, key): inherited} if inherited else claims)
            # Tasks started in the block keep the claim, and must not disturb the next holder. But
            # so does a live task that entered the block and is not the one to leave it.
            is_left_behind = not claim.is_adrift and claim.task is not asyncio.current_task()
            claim.stage, claim.task = "void" if is_left_behind else "left", None
