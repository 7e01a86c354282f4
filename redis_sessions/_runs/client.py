"""What any process can do with runs, whether or not it runs agents: read, follow and cancel."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator

from pydantic import PositiveInt, TypeAdapter

from .._backend import Backend
from .._codec.cursors import Page, from_cursor, to_cursor
from .._common.errors import StoreUnavailableError
from .._common.limits import check_name, check_page_limit
from .._store.keys import Owner
from .follower import Follower
from .model import Run
from .recent import RecentFrames
from .store import RunStore, SealedFrame
from .wakeups import CHECK_SECONDS, Wakeups

CANCEL_SECONDS = 3.0
_RUN_NUMBER: TypeAdapter[int] = TypeAdapter(PositiveInt)


class RunClient:
    """Serves any number of apps, on the event loop that it is first used on."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._wakeups = Wakeups(backend.pubsub)

    async def close(self) -> None:
        await self._wakeups.close()

    def follow(
        self, owner: Owner, run_id: str | None, after: str | None = None
    ) -> AsyncGenerator[SealedFrame | None]:
        """See `Follower`."""
        run_id = None if run_id is None else check_name("run_id", run_id)
        store, in_memory = RunStore(self._backend, owner), functools.partial(self._recent, owner)
        return Follower(store, run_id, self._wakeups, in_memory, self._adopt_if_told).frames(after)

    async def get(self, owner: Owner, run_id: str) -> Run | None:
        store = RunStore(self._backend, owner)
        run = await store.get(check_name("run_id", run_id))
        await self._adopt_if_told(store)
        return run

    async def page(self, owner: Owner, limit: int, cursor: str | None) -> Page[Run]:
        check_page_limit(limit)
        store, subject = RunStore(self._backend, owner), ("runs", *owner.ids)
        before = None if cursor is None else from_cursor(subject, cursor, _RUN_NUMBER)
        found = await store.newest(limit + 1, before)
        await self._adopt_if_told(store)
        next_cursor = to_cursor(subject, found[limit - 1][0]) if len(found) > limit else None
        return Page([run for _, run in found[:limit]], next_cursor)

    async def newest(self, owner: Owner, page_size: int) -> AsyncGenerator[Run]:
        cursor = None
        while True:
            page = await self.page(owner, page_size, cursor)
            for run in page.items:
                yield run
            if (cursor := page.next_cursor) is None:
                return

    async def unfinished(self, owner: Owner) -> list[Run]:
        """Newest first."""
        store = RunStore(self._backend, owner)
        found = await store.unfinished()
        await self._adopt_if_told(store)
        return found

    async def cancel(self, owner: Owner, run_id: str, wait: float = CANCEL_SECONDS) -> Run:
        """Waits a little for the run to end. It goes on ending after that."""
        store = RunStore(self._backend, owner)
        with self._wakeups.watch(store.channel) as watch:
            count, run = watch.status.count, await store.cancel(check_name("run_id", run_id))
            await self._adopt_if_told(store)
            with contextlib.suppress(TimeoutError, StoreUnavailableError):
                async with asyncio.timeout(wait):
                    while run.ended_at is None:
                        await watch.status.wait(count, CHECK_SECONDS)
                        count, run = watch.status.count, await self.get(owner, run_id) or run
        return run

    async def status_changes(self, owner: Owner) -> AsyncGenerator[None]:
        """At once, and then whenever one of the session's runs or tasks may have changed."""
        with self._wakeups.watch(RunStore(self._backend, owner).channel) as watch:
            while True:
                count = watch.status.count
                yield
                await watch.status.wait(count, CHECK_SECONDS)

    async def wait_for_end(self, owner: Owner, run_id: str) -> Run | None:
        """None if the run is not known, or no longer."""
        async with contextlib.aclosing(self.status_changes(owner)) as changes:
            async for _ in changes:
                if not (run := await self.get(owner, run_id)) or run.ended_at is not None:
                    break
        return run

    def _recent(self, session: Owner) -> RecentFrames | None:
        """Only a worker has frames in memory."""
        return None

    async def _adopt_if_told(self, store: RunStore) -> None:
        """Follows every call. Only a worker can act on an orphan."""
