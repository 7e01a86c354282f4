"""Starts real servers on free loopback ports, for the tests, the benchmark and the chaos run."""

import contextlib
import functools
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
INSTALL_HINT = "install one with `apt install redis-server` or `brew install valkey`"


@functools.cache
def binaries():
    """Each distinct server on PATH, by a name such as 'redis-7.0'."""
    found = {}
    for folder in os.get_exec_path():
        for name in ("valkey-server", "redis-server"):
            if path := shutil.which(name, path=folder):
                banner = subprocess.check_output([path, "--version"], text=True)
                major, minor = re.search(r"v=(\d+)\.(\d+)", banner).groups()
                if int(major) >= 7:
                    found.setdefault(f"{banner.split()[0].lower()}-{major}.{minor}", path)
    return found


def first_binary():
    if not binaries():
        raise SystemExit(f"No redis-server or valkey-server 7 or later is on PATH; {INSTALL_HINT}")
    return next(iter(binaries().values()))


_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
# Below the range of outgoing connections, one of which could take a restarting server's port.
# pytest's workers share none, or one's new server could answer in place of another's dead one.
_PORTS = range(10_000 + _WORKER, 30_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
_ports_given = set()


def free_port():
    while True:
        port = secrets.choice(_PORTS)
        if port not in _ports_given:
            with contextlib.suppress(OSError), socket.create_server((HOST, port)):
                _ports_given.add(port)
                return port


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(redis.RedisError, OSError):
            if result := condition():
                return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not hold within {seconds} s")
        time.sleep(0.02)


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Server:
    def __init__(self, *config, binary=None, sentinel=False):
        self.binary = binary or first_binary()
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}/0"
        self.folder = Path(tempfile.mkdtemp(prefix="rs-"))
        self._flags = ["--sentinel"] if sentinel else []
        lines = [f"port {self.port}", f"bind {HOST}", f"dir {self.folder}", "logfile log"]
        if not sentinel:
            lines += ['save ""', "repl-diskless-sync-delay 0", "enable-debug-command local"]
        (self.folder / "conf").write_text("\n".join([*lines, *config, ""]))
        self.admin = redis.Redis(HOST, self.port, protocol=2, retry=Retry(NoBackoff(), 1))
        self.start()

    def start(self, *flags):
        self.process = subprocess.Popen([self.binary, self.folder / "conf", *self._flags, *flags])
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.admin.ping()
        except redis.AuthenticationError:
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def is_primary(self):
        return self.process.poll() is None and self.admin.role()[0] == b"master"

    def is_in_sync(self):
        return self.admin.info("replication").get("master_link_status") == "up"

    def has_reached(self, offset):
        return self.admin.info("replication")["master_repl_offset"] >= offset

    def primaries(self):
        return [self]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.admin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class _Group:
    def __init__(self, *args, **kwargs):
        with contextlib.ExitStack() as self._stack:
            self._start(*args, **kwargs)
            self._stack = self._stack.pop_all()

    def _add(self, *config, **options):
        return self._stack.enter_context(Server(*config, **options))

    def primaries(self):
        return [node for node in self.nodes if node.is_primary()]

    def _catch_up(self):
        """A replica's link is up once it has the snapshot, up to 1 s before the writes since."""
        for primary in self.primaries():
            offset = primary.admin.info("replication")["master_repl_offset"]
            for node in self.nodes:
                if node.admin.info("replication").get("master_port") == primary.port:
                    wait_until(functools.partial(node.has_reached, offset), 60)

    def kill_and_replace(self, primary):
        """Waits for its replica to take over, then brings it back as a replica."""
        before = set(self.primaries())
        primary.kill()
        wait_until(lambda: set(self.primaries()) - before, 60)
        self._rejoin(primary)
        self.settle()

    def _rejoin(self, node):
        node.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


class Sentinels(_Group):
    """A primary, its replica and three sentinels."""

    NAME = "cafe"

    def _start(self, *config, sentinel_config=()):
        primary = self._add(*config)
        self.nodes = [primary, self._add(*config, f"replicaof {HOST} {primary.port}")]
        wait_until(self.nodes[1].is_in_sync)
        watch = [
            f"sentinel monitor {self.NAME} {HOST} {primary.port} 2",
            f"sentinel down-after-milliseconds {self.NAME} 700",
            f"sentinel failover-timeout {self.NAME} 2000",
            *sentinel_config,
        ]
        self.sentinels = [self._add(*watch, sentinel=True) for _ in range(3)]
        for each in self.sentinels:  # so that a failover takes seconds, not half a minute
            each.admin.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", 1000)
            each.admin.execute_command("SENTINEL", "DEBUG", "PUBLISH-PERIOD", 500)
            # It paces reconnecting too. At 1 s, a cut connection would pass for a dead server.
            # And a replica is promoted only if its INFO, sent each second, is under 5 periods old.
            each.admin.execute_command("SENTINEL", "DEBUG", "PING-PERIOD", 300)
        hosts = ",".join(f"{HOST}:{each.port}" for each in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/{self.NAME}/0"
        self.settle()

    def primary(self):
        port = self.sentinels[0].admin.sentinel_master(self.NAME)["port"]
        return next(node for node in self.nodes if node.port == port)

    def fail_over_by_hand(self):
        old = self.primary()
        wait_until(lambda: self.sentinels[0].admin.sentinel_failover(self.NAME))
        wait_until(lambda: self.primary() is not old)
        self.settle()

    def _rejoin(self, node):
        # Told at once, which spares the time that the sentinels would take.
        (primary,) = self.primaries()
        node.start("--replicaof", HOST, str(primary.port))

    def settle(self):
        """Waits until another failover could succeed."""

        def is_ready(sentinel):
            view = sentinel.admin.sentinel_master(self.NAME)
            replicas = sentinel.admin.sentinel_slaves(self.NAME)
            return (view["flags"], view["num-other-sentinels"]) == ("master", 2) and [
                (each["flags"], each["master-link-status"]) for each in replicas
            ] == [("slave", "ok")]

        wait_until(lambda: all(map(is_ready, self.sentinels)) and len(self.primaries()) == 1, 60)
        self._catch_up()


class Cluster(_Group):
    """Three primaries, each with a replica if asked."""

    def _start(self, *config, replicas=False):
        config += ("cluster-enabled yes", "cluster-allow-replica-migration no")
        config += (f"cluster-node-timeout {1500 if replicas else 15000}",)
        config += ("cluster-replica-validity-factor 0",)
        buses = [free_port() for _ in range(6 if replicas else 3)]
        self.nodes = [self._add(*config, f"cluster-port {bus}") for bus in buses]
        for number, node in enumerate(self.nodes[:3]):
            first, end = 16384 * number // 3, 16384 * (number + 1) // 3
            self.command(node, "ADDSLOTSRANGE", first, end - 1)
            self.command(node, "SET-CONFIG-EPOCH", number + 1)
        for node in self.nodes:
            for other, bus in zip(self.nodes, buses, strict=True):
                if other.port > node.port:
                    self.command(node, "MEET", HOST, other.port, bus)
        for primary, replica in zip(self.nodes, self.nodes[3:], strict=False):
            primary_id = self.command(primary, "MYID")
            wait_until(functools.partial(self.command, replica, "REPLICATE", primary_id))
        self.url = "redis+cluster://" + ",".join(f"{HOST}:{n.port}" for n in self.nodes[:3])
        self.settle()

    @staticmethod
    def command(node, *args):
        return node.admin.execute_command("CLUSTER", *args)

    def settle(self):
        """Waits until every node sees a whole cluster and every replica is in sync."""

        def is_ready(node):
            view = self.command(node, "NODES")
            return (
                b"cluster_state:ok" in self.command(node, "INFO")
                and (view.count(b"master"), view.count(b"slave")) == (3, len(self.nodes) - 3)
                and b"fail" not in view
                and (node.is_primary() or node.is_in_sync())
            )

        wait_until(lambda: all(map(is_ready, self.nodes)), 60)
        self._catch_up()

    def owner(self, slot):
        ranges = self.command(self.primaries()[0], "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def move_slot(self, slot):
        """Moves a slot to another primary a few keys at a time, as redis-cli does."""
        source = self.owner(slot)
        target, bystander = (node for node in self.primaries() if node is not source)
        target_id = self.command(target, "MYID")
        self.command(target, "SETSLOT", slot, "IMPORTING", self.command(source, "MYID"))
        self.command(source, "SETSLOT", slot, "MIGRATING", target_id)
        while keys := self.command(source, "GETKEYSINSLOT", slot, 10):
            source.admin.execute_command("MIGRATE", HOST, target.port, "", 0, 5000, "KEYS", *keys)
        for node in (target, source, bystander):
            self.command(node, "SETSLOT", slot, "NODE", target_id)
