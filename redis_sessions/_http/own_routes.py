"""What the routes that an app's owner adds can get of the server: its runs, and the caller."""

from typing import Self

from fastapi import FastAPI
from starlette.requests import HTTPConnection

from .. import _adk_server
from .._common.caller import Caller, act_for
from .._runs.runs import Runs
from .._runs.worker import Worker
from .login.gate import Gate
from .replica import Replica


def lend_to_own_routes(app: FastAPI, replica: Replica, gate: Gate | None) -> None:
    app.state.redis_sessions = replica, gate


def runs_of(app: FastAPI, app_name: str) -> Runs:
    """The runs of one of the agents that `app` serves. They need no `async with`."""
    replica, _ = _parts_of(app)
    if app_name not in (names := _adk_server.app_names(replica.adk)):
        raise ValueError(f"This server has no app {app_name!r}, but {sorted(names)}")
    return _ServedRuns(replica, app_name)


async def require_caller(connection: HTTPConnection) -> Caller:
    """A FastAPI dependency. It answers 401 to anyone who has not logged in.

    On a server with no login, every caller is an operator with an empty `user_id`.
    """
    if not (gate := _parts_of(connection.app)[1]):
        return Caller("", is_operator=True)
    act_for(caller := await gate.caller_of(connection))
    return caller


def _parts_of(app: FastAPI) -> tuple[Replica, Gate | None]:
    parts: tuple[Replica, Gate | None] | None = getattr(app.state, "redis_sessions", None)
    if not parts:
        raise TypeError("This FastAPI app was not made by redis_sessions.server.create_app")
    return parts


class _ServedRuns(Runs):
    """The server opens and closes the worker, which its own routes use too."""

    def __init__(self, replica: Replica, app_name: str) -> None:
        self._replica, self._backend = replica, replica.backend
        self._app, self._is_open = app_name, True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    @property
    def _worker(self) -> Worker:
        return self._replica.worker
