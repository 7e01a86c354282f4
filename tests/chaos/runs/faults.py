"""The faults. Each returns once its victim is back, and runs go on meanwhile."""

import contextlib
import functools
import os
import time
from typing import NamedTuple

from support.servers import Cluster, Sentinels, Server, frozen, wait_until

from chaos.runs.fleet import LEASE

OF_REPLICAS = ("kill_replica", "stop_replica", "hang_replica")
ROUND = (*OF_REPLICAS, "cut_connections", "kill_primary", "hang_primary", "pause_writes", "fill_up")
LOSSY_ROUND = ("roll_back", "roll_back_and_kill")


class Fault(NamedTuple):
    kind: str
    began: float
    ended: float
    pid: int | None
    """Of the replica that it struck."""

    def spans(self, first, last=None):
        """Whether it overlaps these times, which Redis has rounded down to milliseconds."""
        return self.began <= (last or first) + 0.001 and first <= self.ended


class Faults:
    def __init__(self, deployment, fleet, chance):
        self.caused = []
        self._deployment, self._fleet, self._chance = deployment, fleet, chance
        self._is_lone = isinstance(deployment, Server)

    def cause(self, kind):
        began, victim = time.time(), getattr(self, kind)()
        self.caused.append(Fault(kind, began, time.time(), victim and victim.pid))
        self._fleet.fill()

    def kill_replica(self):
        victim = self._chance.choice(self._fleet.running())
        victim.kill()
        victim.wait()
        return victim

    def stop_replica(self):
        victim = self._chance.choice(self._fleet.running())
        victim.terminate()
        victim.wait(30)
        return victim

    def hang_replica(self):
        """It wakes up in the middle of runs that others have taken over."""
        victim = self._chance.choice(self._fleet.running())
        with frozen(victim):
            self._outlast_lease()
        return victim

    def cut_connections(self):
        primary = self._primary()
        for kind in ("normal", "pubsub"):
            primary.admin.client_kill_filter(_type=kind, skipme=True)

    def kill_primary(self):
        if self._is_lone:
            self._deployment.restart()
        else:
            self._deployment.kill_and_replace(self._primary())

    def hang_primary(self):
        with self._without_failover() as primary, frozen(primary.process):
            self._outlast_lease()

    def pause_writes(self):
        with self._without_failover() as primary:
            primary.admin.client_pause(60_000, all=False)
            self._outlast_lease()
            primary.admin.client_unpause()

    def fill_up(self):
        admin = self._primary().admin
        admin.config_set("maxmemory", 1)
        time.sleep(self._chance.uniform(0.2, 1))
        admin.config_set("maxmemory", 0)

    def roll_back(self, kills=False):
        """Redis forgets its last moments, in which a tool has run if any run was about to."""
        primary, ledger, victim = self._primary(), self._fleet.ledger, None
        with (self._truncating if self._is_lone else self._failing_over)(primary):
            with contextlib.suppress(TimeoutError):
                ledger.wait_for(ledger.size(), what="called", seconds=1)
            time.sleep(self._chance.uniform(0, 0.3))
            primary.kill()
            if kills:  # so that nobody can vouch for its runs
                victim = self.kill_replica()
        return victim

    roll_back_and_kill = functools.partialmethod(roll_back, kills=True)

    @contextlib.contextmanager
    def _truncating(self, primary):
        """The block kills the primary. It restarts from its append-only file as that is now."""
        sizes = {path: path.stat().st_size for path in primary.folder.glob("*/*.incr.aof")}
        yield
        for path, size in sizes.items():
            os.truncate(path, size)
        primary.start()

    @contextlib.contextmanager
    def _failing_over(self, primary):
        """The block kills the primary. Its replica, which is cut off from now, takes over."""
        standby, offset = self._standby(primary), primary.admin.info()["master_repl_offset"]
        wait_until(lambda: standby.has_reached(offset))
        standby.admin.config_set("masterauth", "wrong")
        standby.admin.client_kill_filter(_type="master")
        yield
        standby.admin.config_set("masterauth", "")
        wait_until(standby.is_primary, 60)
        self._deployment._rejoin(primary)
        self._deployment.settle()

    @contextlib.contextmanager
    def _without_failover(self):
        """Gives a primary that stays one. If deposed, it would wake, take writes and lose them."""
        deployment, primary = self._deployment, self._primary()
        with contextlib.ExitStack() as stack:
            if isinstance(deployment, Sentinels):
                for sentinel in deployment.sentinels:
                    stack.enter_context(_patient_sentinel(sentinel.admin))
            elif not self._is_lone:
                for node in deployment.nodes:
                    stack.enter_context(_patient_node(node))
            yield primary
        assert primary.is_primary()

    def _outlast_lease(self):
        time.sleep(LEASE * self._chance.uniform(1.1, 2))

    def _primary(self):
        """One that has runs: on a cluster, an app without partitions is on one shard."""
        return self._chance.choice([n for n in self._deployment.primaries() if n.admin.dbsize()])

    def _standby(self, primary):
        nodes = getattr(self._deployment, "nodes", [])
        return next((n for n in nodes if n.admin.info().get("master_port") == primary.port), None)


@contextlib.contextmanager
def _patient_sentinel(admin):
    name, setting = Sentinels.NAME, "down-after-milliseconds"
    usual = admin.sentinel_master(name)[setting]
    admin.sentinel_set(name, setting, 60_000)
    yield
    wait_until(lambda: not admin.sentinel_master(name)["last-ping-sent"])
    admin.sentinel_set(name, setting, usual)


@contextlib.contextmanager
def _patient_node(node):
    def pings_are_answered():
        return all(line.split()[4] == b"0" for line in Cluster.command(node, "NODES").splitlines())

    ((setting, usual),) = node.admin.config_get("cluster-node-timeout").items()
    node.admin.config_set(setting, 60_000)
    yield
    wait_until(pings_are_answered)
    node.admin.config_set(setting, usual)
