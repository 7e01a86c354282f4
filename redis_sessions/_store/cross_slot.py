"""Writes that span the app's slot and a partition's. See docs/internals/architecture.md."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Literal

from redis.backoff import EqualJitterBackoff

from .._common.deadline import Deadline
from .._common.errors import RedisSessionsError, StoreUnavailableError
from .._common.locks import KeyedLocks
from .calls import ScriptCall
from .executor import Executor, failing_as
from .keys import Owner
from .types import Change, Outcome

# How long a crashed writer keeps others from writing app state.
_ALLOWANCE_MS = 2000
_LONGEST_ALLOWANCE_MS = 30_000
_OVERDUE_INTENT = "0:"
_TRY_SECONDS = 1.0
_BACKOFF = EqualJitterBackoff(cap=0.05, base=0.001)


class StateWrite(ScriptCall):
    """A call that may change state in any scope, and so may have to commit an intent."""

    write_id: str
    changes: Sequence[Change]
    member: str
    intent_id: str = ""


class OpenIntent(ScriptCall):
    LUA = "store/open_intent.lua"
    nonce: str
    allowance_ms: int
    partition: int
    write_id: str
    changes: Sequence[Change]


class JudgeIntent(ScriptCall):
    LUA = "store/judge_intent.lua"
    SKIPS = ("layout", "rights", "types")
    intent_id: bytes
    withdrawn: bool
    """By its own writer, who need not wait for the deadline."""


class FinishIntent(ScriptCall):
    LUA = "store/finish_intent.lua"
    intent_id: bytes
    verdict: Literal[b"committed", b"refused"]


class ReadVerdict(ScriptCall):
    LUA = "store/read_verdict.lua"
    SKIPS = ("layout",)
    intent_id: bytes


class CrossSlot:
    """Makes a state write atomic, whether its scopes share a slot or not."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._keys = executor.keys
        self._locks = KeyedLocks()

    def write(self, call: StateWrite, owner: Owner, deadline: Deadline) -> Awaitable[Outcome]:
        is_apart = self._keys.partitioned and owner.user is not None
        if is_apart and any(change.scope == "app" for change in call.changes):
            return self._write_with_intent(call, owner, deadline)
        return self._executor.run(call, owner, deadline)

    async def make_way(
        self, app: Owner, pending: Sequence[bytes], deadline: Deadline, attempt: int
    ) -> None:
        """Settles another writer's intent that is in the way, or else waits a little for it."""
        if deadline.left() <= 0:
            raise StoreUnavailableError(f"Other writers kept the state of {app.app!r} busy")
        with failing_as(may_have_landed=False):
            settled = await self._settle(app, pending, deadline)
        if not settled:
            await asyncio.sleep(_BACKOFF.compute(min(attempt, 20)))

    async def is_committed(
        self, app: Owner, pending: Sequence[bytes], deadline: Deadline | None
    ) -> bool:
        """For readers. Settling would be a write, which a missing replica holds up."""
        intent_id, partition = pending
        writers = self._keys.partition(app.app, int(partition))
        outcome = await self._executor.run(ReadVerdict(intent_id=intent_id), writers, deadline)
        return outcome.status == "ok"

    async def try_to_settle(self, app: Owner, pending: Sequence[bytes]) -> None:
        with contextlib.suppress(StoreUnavailableError):
            await self._settle(app, pending, Deadline(_TRY_SECONDS, _TRY_SECONDS))

    async def _write_with_intent(
        self, call: StateWrite, owner: Owner, deadline: Deadline
    ) -> Outcome:
        app_changes = [change for change in call.changes if change.scope == "app"]
        call = replace(call, changes=[change for change in call.changes if change.scope != "app"])
        # By event loop, as a blocked loop must not hold up the others.
        async with self._locks.hold((asyncio.get_running_loop(), owner.app), deadline):
            app, allowance, attempts = self._keys.owner(owner.app), _ALLOWANCE_MS, itertools.count()
            while True:
                opening = OpenIntent(
                    nonce=secrets.token_hex(8),
                    allowance_ms=allowance,
                    partition=owner.partition,
                    write_id=call.write_id,
                    changes=app_changes,
                )
                with failing_as(may_have_landed=False):
                    opened = await self._executor.run(opening, app, deadline)
                if opened.status == "busy":
                    await self.make_way(app, opened.details[0], deadline, next(attempts))
                    continue
                if opened.status == "conflict":
                    return await self._refusal(opened, call, owner, deadline)
                intent_id, overwritten = opened.details
                began = time.monotonic()
                outcome = await self._commit(intent_id, call, owner, deadline)
                if outcome.status != "late":
                    return outcome._replace(overwritten_app_keys=overwritten)
                # A large write on a slow link needs as long again.
                needed = int(2000 * (time.monotonic() - began))
                allowance = min(max(2 * allowance, needed), _LONGEST_ALLOWANCE_MS)

    async def _refusal(
        self, conflict: Outcome, call: StateWrite, owner: Owner, deadline: Deadline
    ) -> Outcome:
        """A duplicate or a stale writer outranks a conflict. This commits nothing."""
        overdue = replace(call, intent_id=_OVERDUE_INTENT)
        checked = await self._executor.run(overdue, owner, deadline)
        if checked.status == "conflict":
            return Outcome("conflict", [conflict.details[0] + checked.details[0]])
        return conflict if checked.status == "late" else checked

    async def _commit(
        self, intent_id: bytes, call: StateWrite, owner: Owner, deadline: Deadline
    ) -> Outcome:
        app, outcome = self._keys.owner(owner.app), None
        try:
            committing = replace(call, intent_id=intent_id.decode())
            outcome = await self._executor.run(committing, owner, deadline)
            return outcome
        finally:
            # The write's fate is decided; if this fails, whoever meets the intent finishes it.
            with contextlib.suppress(RedisSessionsError):
                if outcome and outcome.status == "ok":
                    finishing = FinishIntent(intent_id=intent_id, verdict=b"committed")
                    await self._executor.run(finishing, app, deadline)
                elif not _cancelling():
                    pending = intent_id, b"%d" % owner.partition
                    await self._settle(app, pending, deadline, withdraw=True)

    async def _settle(
        self, app: Owner, pending: Sequence[bytes], deadline: Deadline, *, withdraw: bool = False
    ) -> bool:
        """Applies or drops an intent. False if its writer may yet commit."""
        intent_id, partition = pending
        writers = self._keys.partition(app.app, int(partition))
        judging = JudgeIntent(intent_id=intent_id, withdrawn=withdraw)
        judged = await self._executor.run(judging, writers, deadline)
        if judged.status == "undecided":
            return False
        finishing = FinishIntent(intent_id=intent_id, verdict=judged.details[0])
        await self._executor.run(finishing, app, deadline)
        return True


def _cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
