"""Keeps writers that compete for one key from spinning."""

import asyncio
from collections.abc import Sequence

from redis.backoff import EqualJitterBackoff

from .._common.deadline import Deadline
from .._common.errors import StoreUnavailableError
from .._common.locks import KeyedLocks
from .._store.keys import Owner

_BACKOFF = EqualJitterBackoff(cap=0.01, base=0.001)


class Contender:
    """One call that repeats a compare-and-set. Losers queue, rather than all racing again.

    Await `ready` before each attempt, and close it after the last.
    """

    def __init__(
        self, queues: KeyedLocks, owner: Owner, keys: Sequence[str], deadline: Deadline
    ) -> None:
        user = None if any(key.startswith("app:") for key in keys) else owner.user
        # By event loop, as a blocked loop must not hold up the others.
        self._queue = asyncio.get_running_loop(), owner.app, user
        self._queues = queues
        self._deadline = deadline
        self._has_tried = False
        self._attempts_in_queue = 0

    async def ready(self) -> None:
        is_new, self._has_tried = not self._has_tried, True
        # Newcomers join a queue that has formed, or a busy one could starve those in it.
        if is_new and not self._queues.is_held(self._queue):
            return
        losses = self._attempts_in_queue
        if not losses:
            await self._queues.acquire(self._queue, self._deadline)
        self._attempts_in_queue += 1
        # Waiting makes what we know older, so only every third attempt waits.
        if losses and losses % 3 == 0:
            await asyncio.sleep(_BACKOFF.compute(min(losses // 3 - 1, 20)))
        if self._deadline.left() <= 0:
            raise StoreUnavailableError("Other writers kept winning until call_timeout")

    def close(self) -> None:
        """Leaves the queue. A further attempt is a newcomer's."""
        if self._attempts_in_queue:
            self._queues.release(self._queue)
        self._has_tried, self._attempts_in_queue = False, 0
