"""What the routes of one server share."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from google.adk.cli.api_server import ApiServer
from google.adk.sessions import Session

from .. import _adk_server
from .._backend import Backend
from .._common import tasks
from .._runs.model import OnBusy, Settings
from .._runs.worker import Worker
from .._sessions.service import RedisSessionService
from .._store.keys import Owner
from .._turns.ticket import Purpose
from .login.rights import Rights
from .shutdown import Drain

OnDisconnect = Literal["abort", "continue"]

USER = "/apps/{app_name}/users/{user_id}"
SESSIONS = USER + "/sessions"
SESSION = SESSIONS + "/{session_id}"
AG_UI = USER + "/ag-ui"

LAST_WORDS_SECONDS = 0.25
"""Past the grace period, for a stream to say why it ends."""


class _OnLoop(NamedTuple):
    worker: Worker
    drain: Drain


@dataclass(kw_only=True)
class Replica:
    """The store, ADK's server, `create_app`'s settings, and a worker for each event loop."""

    service: RedisSessionService
    backend: Backend
    adk: ApiServer
    settings: Settings
    rights: Rights
    turn_wait: float
    on_busy: OnBusy
    on_disconnect: OnDisconnect
    _by_loop: dict[asyncio.AbstractEventLoop, _OnLoop] = field(default_factory=dict)

    @property
    def worker(self) -> Worker:
        return self._on_this_loop().worker

    @property
    def drain(self) -> Drain:
        return self._on_this_loop().drain

    async def session(self, owner: Owner) -> Session | None:
        app, user, session_id = owner.ids
        assert user is not None and session_id is not None
        return await self.service.get_session(app_name=app, user_id=user, session_id=session_id)

    def turn(
        self, owner: Owner, wait: float, purpose: Purpose = "turn"
    ) -> AbstractAsyncContextManager[None]:
        """Behind every run that came earlier, even one that has still to be adopted."""
        lease, adopts = self.settings.lease, functools.partial(self.worker.adopts, owner.app)
        return self.service._turn(owner, wait, lease, adopts, purpose)

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            with self._open(adopts=True).drain.on_signals():
                yield
        finally:
            await self._close()

    def _on_this_loop(self) -> _OnLoop:
        """A mounted app gets no lifespan, and `Runner.run` has a short-lived loop for each call."""
        if (loop := asyncio.get_running_loop()) not in self._by_loop:
            self._open(adopts=not any(other.is_running() for other in list(self._by_loop)))
            tasks.spawn(self._close_with_loop(), "close a worker with its loop", is_detached=True)
        return self._by_loop[loop]

    def _open(self, *, adopts: bool) -> _OnLoop:
        worker = Worker(
            self.service,
            self.backend,
            self.settings,
            functools.partial(_adk_server.plain_runner, self.adk),
            lambda: _adk_server.app_names(self.adk) if adopts else (),
        )
        worker.open()
        opened = _OnLoop(worker, Drain(on_begin=worker.begin_shutdown))
        self._by_loop[asyncio.get_running_loop()] = opened
        return opened

    async def _close(self) -> None:
        if opened := self._by_loop.get(loop := asyncio.get_running_loop()):
            try:
                opened.drain.begin()
                if opened.worker.is_busy:  # the ASGI server has waited only for requests
                    await opened.worker.finish()
                    await asyncio.sleep(LAST_WORDS_SECONDS)
            finally:
                self._by_loop.pop(loop, None)
                await opened.worker.close()

    async def _close_with_loop(self) -> None:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:  # as every task is, before its loop closes
            await self._close()
            raise
