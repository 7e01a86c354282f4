"""What the client asks a server on a new connection, before the first call uses it."""

import time
import weakref
from collections.abc import Mapping

from redis.exceptions import ReadOnlyError

from .._common.errors import RedisSessionsError
from . import failures
from .connection import Command
from .endpoint import Endpoint
from .primary import Primary, parse_info
from .transport import Connection

WAIT_FOR_NONE: Command = ("WAIT", 0, 1)
"""Answered at once by a server that has WAIT."""


def major_version(info: Mapping[str, str]) -> int | None:
    """None if the server does not say: a managed service may leave out any field."""
    major = info.get("redis_version", "").partition(".")[0]
    return int(major) if major.isdecimal() else None


def lacks_wait(reply: object) -> bool:
    """A replica refuses WAIT too, but only until the failover is over."""
    return (
        isinstance(reply, Exception)
        and not failures.is_passing(reply)
        and "with replica instances" not in str(reply)
    )


class Handshake:
    """Checks once that each server is fit to use, and reads its clock on each connection."""

    def __init__(self, endpoint: Endpoint, *, needs_wait: bool = False) -> None:
        self._endpoint = endpoint
        self._probes = [WAIT_FOR_NONE] if needs_wait else []
        self._without_wait = weakref.WeakKeyDictionary[Connection, str]()
        self.accepts_any_server = False

    async def run(
        self, connection: Connection, primary: Primary, seconds: float, known_offset: float
    ) -> float:
        """Returns the server's clock less `time.monotonic()`, or a little less."""
        if self._endpoint.kind == "sentinel":
            await _refuse_replica(connection, seconds)
        if self._endpoint.kind != "embedded" and primary.is_unknown:
            info = parse_info(*await connection.exchange([("INFO",)], seconds))
            self._inspect(info)
            primary.learn(info)
        asked_at = time.monotonic()
        now, *probed = await connection.exchange([("TIME",), *self._probes], seconds)
        if probed and lacks_wait(probed[0]):
            self._without_wait[connection] = str(probed[0]).partition(", with args")[0]
        if isinstance(now, Exception):  # every script needs TIME too, and will name the cause
            return 0
        # A reply that is read late makes deadlines earlier, so a better reading that fits is kept.
        clock = int(now[0]) + int(now[1]) / 1e6
        least, most = clock - time.monotonic(), clock - asked_at
        return known_offset if least <= known_offset <= most else least

    def require_wait(self, connection: Connection, may_have_landed: bool) -> None:
        """Refuses a write that would be applied and could never be confirmed. Reads go on."""
        if refusal := self._without_wait.get(connection):
            cause = (
                f"does not allow WAIT, which wait_replicas needs ({refusal}). "
                "Allow the command, or leave wait_replicas at auto"
            )
            raise failures.unavailable(self._endpoint, cause, may_have_landed)

    def _inspect(self, info: Mapping[str, str]) -> None:
        if self.accepts_any_server:
            return
        endpoint = self._endpoint
        if (major_version(info) or 7) < 7:
            version = info["redis_version"]
            raise RedisSessionsError(f"Redis 7.0 or later is needed; {endpoint} is {version}")
        if info.get("cluster_enabled") == "1" and endpoint.kind != "cluster":
            raise RedisSessionsError(f"{endpoint} is a cluster: use a redis+cluster:// URL")


async def _refuse_replica(connection: Connection, seconds: float) -> None:
    """Sentinel can still name a demoted primary, which would answer reads with old data."""
    (info,) = await connection.exchange([("INFO", "replication")], seconds)
    if isinstance(info, bytes) and b"role:slave" in info:
        raise ReadOnlyError("the primary that Sentinel named has become a replica")
