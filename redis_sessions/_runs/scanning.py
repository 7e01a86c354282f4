"""Looks for orphans in each partition's schedule, at one pace however many there are."""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection

from .._backend import Backend
from .._common.errors import RedisSessionsError
from .._store.keys import Owner
from .._turns import run_keys
from .._turns.outages import OutageWatch
from .calls import FindOrphans
from .wakeups import CHECK_SECONDS

logger = logging.getLogger("redis_sessions")

# So the turn of each of 64 partitions comes within the default lease.
_PARTITIONS_PER_ROUND = 4
_ORPHANS_PER_LOOK = 100


class Scanner:
    """Each partition has its turn, and also a look when a lease that was seen there runs out."""

    def __init__(
        self,
        backend: Backend,
        lease: float,
        apps: Callable[[], Collection[str]],
        adopt: Callable[[Owner], Awaitable[None]],
    ) -> None:
        self.outages_by_app = defaultdict[str, OutageWatch](lambda: OutageWatch(lease))
        self._backend, self._apps, self._adopt = backend, apps, adopt
        self._due_by_app = defaultdict[str, dict[int, float]](dict)

    def look_soon(self, app: str, partitions: Collection[int]) -> None:
        self._due_by_app[app] |= dict.fromkeys(partitions, 0)

    async def keep_scanning(self) -> None:
        for round in itertools.count():
            await asyncio.sleep(CHECK_SECONDS)
            apps = sorted(self._apps())
            partitions = [*itertools.product(apps, self._backend.keys.partitions)]
            # Far apart, so that each round reaches several shards, and notices their outages.
            stride = math.ceil(len(partitions) / _PARTITIONS_PER_ROUND) or 1
            for app, number in partitions[round % stride :: stride]:
                self.look_soon(app, [number])
            # A fault in one app must not keep the scan from the others.
            results = await asyncio.gather(*map(self._scan, apps), return_exceptions=True)
            for error in filter(None, results):
                raise error

    async def _scan(self, app: str) -> None:
        due, now = self._due_by_app[app], time.monotonic()
        for number in [number for number, moment in due.items() if moment <= now]:
            del due[number]
            try:
                next_look = await self._look(self._backend.keys.partition(app, number))
            except RedisSessionsError as error:
                self.look_soon(app, [number])
                return logger.debug("The runs of %r could not be scanned: %s", app, error)
            due.setdefault(number, next_look)

    async def _look(self, partition: Owner) -> float:
        """Returns when to look again."""
        call = FindOrphans(schedule=run_keys.schedule(partition), limit=_ORPHANS_PER_LOOK)
        with self.outages_by_app[partition.app].asking():
            members, *milliseconds = (await self._backend.executor.run(call, partition)).details
        for member in members:
            await self._adopt(self._backend.keys.session_named(partition.app, member))
        return 0 if members else time.monotonic() + min(milliseconds, default=math.inf) / 1000
