"""Finds the primary that serves a slot: given outright, named by Sentinel, or in a cluster."""

import asyncio
import bisect
import math
import time
from typing import Any, NamedTuple

from redis.exceptions import AuthenticationError, ConnectionError, RedisError

from .._common import tasks
from .._common.deadline import timeout_despite_lag
from . import transport
from .connection import Command
from .endpoint import Address, Endpoint

# After this long the next server is asked too, though the first may yet answer.
_HEDGE_SECONDS = 0.1
# After a failover by hand the old primary takes writes for many seconds, with no error.
_SENTINEL_TRUST_SECONDS = 1.0


class UnknownPrimaryError(RedisError):
    """Sentinel monitors no primary of that name."""


class Topology:
    """A single server."""

    def __init__(self, endpoint: Endpoint, silence: float) -> None:
        self._endpoint = endpoint
        self._silence = silence
        self.replicas: dict[Address, int] = {}
        """How many healthy ones each primary has, by the word of whoever named it."""

    def trusted_primary(self, slot: int) -> Address | None:
        """None if someone must be asked first."""
        return self._endpoint.addresses[0]

    async def primary(self, slot: int) -> Address:
        """Asks afresh. Only a call that has no trusted answer, or met a fault, waits for that."""
        return self._endpoint.addresses[0]

    def slot_per_primary(self) -> list[int]:
        return [0]

    async def close(self) -> None:
        """Stops asking, on this event loop."""


class _Discovery(NamedTuple):
    """One round of asking."""

    task: asyncio.Task[Exception | None]
    began: float


class _Discovered(Topology):
    """Asks in a task of its own, so that one caller's timeout does not end the search."""

    def __init__(self, endpoint: Endpoint, silence: float) -> None:
        super().__init__(endpoint, silence)
        self._informants = list(endpoint.addresses)
        self._is_answering = True
        # One for each event loop, as a blocked loop must not hold up the others.
        self._discoveries: dict[asyncio.AbstractEventLoop, _Discovery] = {}

    async def primary(self, slot: int) -> Address:
        task, began = self._discovery()
        if self._last_known(slot) is None:
            await asyncio.wait([task])
        elif self._is_answering:
            # The informants being down is no reason to stop using a primary that works.
            patience = began + min(1, self._silence / 2) - time.monotonic()
            await asyncio.wait([task], timeout=max(0, patience))
        if address := self._last_known(slot):
            return address
        raise (not task.cancelled() and task.result()) or ConnectionError("Discovery was stopped")

    async def close(self) -> None:
        if discovery := self._discoveries.pop(asyncio.get_running_loop(), None):
            discovery.task.cancel()
            await asyncio.wait([discovery.task])

    def _discovery(self) -> _Discovery:
        loop = asyncio.get_running_loop()
        if loop not in self._discoveries or self._discoveries[loop].task.done():
            for ended in [other for other in list(self._discoveries) if other.is_closed()]:
                self._discoveries.pop(ended, None)
            self._discoveries[loop] = _Discovery(
                tasks.spawn(self._discover(), "find the primaries"), time.monotonic()
            )
        return self._discoveries[loop]

    async def _discover(self) -> Exception | None:
        """Learns from the first informant to answer. Returns the failure if none does."""
        unasked, asking = list(self._informants), dict[asyncio.Task[None], Address]()
        failure: Exception = ConnectionError("No server to ask")
        try:
            while unasked or asking:
                if unasked:
                    informant = unasked.pop(0)
                    asking[tasks.spawn(self._learn_from(informant), "ask a node")] = informant
                timeout = _HEDGE_SECONDS if unasked else None
                done, _ = await asyncio.wait(asking, timeout=timeout, return_when="FIRST_COMPLETED")
                for task in done:
                    if not isinstance(error := task.exception(), Exception):
                        self._is_answering = True
                        return None
                    del asking[task]
                    if not isinstance(failure, AuthenticationError):  # the likeliest cause
                        failure = error
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        self._is_answering = False
        self._note_failure()
        return failure

    async def _ask(self, endpoint: Endpoint, informant: Address, *commands: Command) -> list[Any]:
        """Only the first command must succeed."""
        async with timeout_despite_lag(self._silence):
            connection = await transport.current().connect(endpoint, informant)
        try:
            replies = await connection.exchange(commands, self._silence)
        finally:
            await connection.close()
        if isinstance(replies[0], Exception):
            raise replies[0]
        return replies

    async def _learn_from(self, informant: Address) -> None:
        raise NotImplementedError

    def _last_known(self, slot: int) -> Address | None:
        raise NotImplementedError

    def _note_failure(self) -> None:
        pass


class _Sentinel(_Discovered):
    """One primary, which Sentinels name."""

    _primary: Address | None = None
    _trusted_until = -math.inf

    def trusted_primary(self, slot: int) -> Address | None:
        return self._primary if time.monotonic() < self._trusted_until else None

    def _last_known(self, slot: int) -> Address | None:
        return self._primary

    def _note_failure(self) -> None:
        self._trusted_until = time.monotonic() + 5 * _SENTINEL_TRUST_SECONDS

    async def _learn_from(self, informant: Address) -> None:
        name = self._endpoint.primary_name
        questions = [("SENTINEL", each, name) for each in ("GET-MASTER-ADDR-BY-NAME", "REPLICAS")]
        found, replicas = await self._ask(self._endpoint.of_sentinels(), informant, *questions)
        if not found:
            raise UnknownPrimaryError(f"Sentinel knows no primary named {name!r}")
        self._primary = (found[0].decode(), int(found[1]))
        self.replicas = {self._primary: _count_healthy(replicas, self._primary)}
        self._trusted_until = time.monotonic() + _SENTINEL_TRUST_SECONDS
        self._informants = list(dict.fromkeys([informant, *self._informants]))


def _count_healthy(replicas: Any, primary: Address) -> int:
    """During a failover, Sentinel still lists the new primary among the replicas."""
    listed = () if isinstance(replicas, Exception) else replicas
    fields = (r if isinstance(r, dict) else dict(zip(r[::2], r[1::2], strict=True)) for r in listed)
    return sum(
        each.get(b"master-link-status") == b"ok"
        and b"s_down" not in each[b"flags"]
        and (each[b"ip"].decode(), int(each[b"port"])) != primary
        for each in fields
    )


class _Cluster(_Discovered):
    """A primary for each range of slots."""

    _ranges: tuple[tuple[int, Address], ...] = ()
    """The first slot of each range, and its primary, in order."""

    def trusted_primary(self, slot: int) -> Address | None:
        return self._last_known(slot)  # a node that no longer has the slot says so

    def slot_per_primary(self) -> list[int]:
        return list({address: slot for slot, address in self._ranges}.values())

    def _last_known(self, slot: int) -> Address | None:
        if not (ranges := self._ranges):
            return None
        return ranges[bisect.bisect_right(ranges, slot, key=lambda found: found[0]) - 1][1]

    async def _learn_from(self, informant: Address) -> None:
        (found,) = await self._ask(self._endpoint, informant, ("CLUSTER", "SLOTS"))
        if not found:
            raise ConnectionError("The cluster has no slots assigned")
        nodes = {
            first: [((host or b"").decode() or informant[0], port) for host, port, *_ in servers]
            for first, _, *servers in found
        }
        self._ranges = tuple(sorted((first, servers[0]) for first, servers in nodes.items()))
        self.replicas = {servers[0]: len(servers) - 1 for servers in nodes.values()}
        # The next question goes to another node, in case this one's view is behind.
        known = [*self._informants, *(node for servers in nodes.values() for node in servers)]
        self._informants = [
            *(node for node in dict.fromkeys(known) if node != informant),
            informant,
        ]


def topology_of(endpoint: Endpoint, silence: float) -> Topology:
    """`silence` is how long one server may take over each step of an answer."""
    kinds: dict[str, type[Topology]] = {"sentinel": _Sentinel, "cluster": _Cluster}
    return kinds.get(endpoint.kind, Topology)(endpoint, silence)
