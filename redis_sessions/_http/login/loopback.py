"""The rule for a server that was given no login: it serves only this machine."""

from collections.abc import Sequence

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ..._common.addresses import is_loopback

_REFUSAL = (
    "This server has no login, so it serves only its own machine. Give it --auth-issuer and "
    "--auth-audience (auth=), or --no-auth (auth=False) if something in front of it checks callers"
)
_TEST_CLIENT = "testclient"  # Starlette's, which runs in this process


class LoopbackMiddleware:
    """It covers the routes that the app's owner adds too."""

    def __init__(self, app: ASGIApp, *, open_routes: Sequence[BaseRoute]) -> None:
        self._app, self._open_routes = app, open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_served = (
            scope["type"] == "lifespan"
            or _is_from_this_machine(scope)
            or any(route.matches(scope)[0] is Match.FULL for route in self._open_routes)
        )
        serve = self._app if is_served else JSONResponse({"detail": _REFUSAL}, 403)
        await serve(scope, receive, send)


def _is_from_this_machine(scope: Scope) -> bool:
    """A proxy on this machine names its own peer. A Unix socket has no address."""
    peer = (scope.get("client") or [None])[0]
    if "forwarded" in (headers := Headers(scope=scope)):
        return False
    forwarded = headers.getlist("x-forwarded-for") + headers.getlist("x-real-ip")
    hosts = [host.strip() for each in forwarded for host in each.split(",")]
    return all(map(is_loopback, hosts)) and (not peer or peer == _TEST_CLIENT or is_loopback(peer))
