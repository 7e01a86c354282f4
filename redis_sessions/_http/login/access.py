"""Who may use each route. One that is not listed here is for operators."""

import enum
import re

from starlette.routing import BaseRoute

from ..replica import AG_UI, SESSION, SESSIONS, USER


class Access(enum.Enum):
    OPEN = enum.auto()
    OWNER = enum.auto()
    """An end user, for their own data, or an operator."""
    OWNER_STREAM = enum.auto()
    """The same, for a request that stays open while something else goes on."""
    TRIGGER = enum.auto()
    """An operator, or whoever passes the triggers' own check of Google's tokens."""
    OPERATOR = enum.auto()


_RUN = SESSION + "/runs/{run_id}"
_FILE = SESSION + "/artifacts/{artifact_name:path}"
_A2A = "/a2a/{app_name}"
_ROUTES = {
    Access.OPEN: [
        ("GET", "/health"),
        ("GET", "/ready"),
        ("GET", _A2A + "/.well-known/agent-card.json"),
    ],
    Access.OWNER: [
        ("DELETE", USER),
        ("PATCH", USER + "/memory"),
        ("GET", SESSIONS),
        ("POST", SESSIONS),
        ("GET", SESSION),
        ("POST", SESSION),
        ("PATCH", SESSION),
        ("DELETE", SESSION),
        ("GET", SESSION + "/events"),
        ("POST", SESSION + "/rewind"),
        ("GET", SESSION + "/runs"),
        ("POST", SESSION + "/runs"),
        ("GET", _RUN),
        ("POST", _RUN + "/cancel"),
        ("GET", SESSION + "/artifacts"),
        ("POST", SESSION + "/artifacts"),
        ("GET", _FILE),
        ("DELETE", _FILE),
        ("GET", _FILE + "/versions"),
        ("GET", _FILE + "/versions/metadata"),
        ("GET", _FILE + "/versions/{version_id}"),
        ("GET", _FILE + "/versions/{version_id}/metadata"),
        ("POST", _A2A),
        ("POST", _A2A + "/"),
        ("POST", AG_UI + "/stop"),
    ],
    Access.OWNER_STREAM: [
        ("POST", "/run"),
        ("POST", "/run_sse"),
        ("WEBSOCKET", "/run_live"),
        ("POST", AG_UI),
        ("GET", _RUN + "/events"),
        ("GET", SESSION + "/live"),
        ("GET", USER + "/changes"),
    ],
    Access.TRIGGER: [
        ("POST", "/apps/{app_name}/trigger/pubsub"),
        ("POST", "/apps/{app_name}/trigger/eventarc"),
    ],
}
_ACCESS = {route: access for access, routes in _ROUTES.items() for route in routes}


def access_to(route: BaseRoute) -> Access:
    path = re.sub(r"^/a2a/[^/{]+", _A2A, getattr(route, "path", ""))
    return _ACCESS.get((method_of(route), path), Access.OPERATOR)


def method_of(route: BaseRoute) -> str:
    """A route with several matches no entry."""
    methods = getattr(route, "methods", ["WEBSOCKET"]) or []
    return " ".join(each for each in methods if each != "HEAD")
