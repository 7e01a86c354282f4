"""The `serve` processes."""

import os
from pathlib import Path

import httpx
from support.agents import BIN
from support.forks import Forked
from support.servers import HOST, free_port, wait_until

from chaos.runs.ledger import Ledger

REPLICAS = 3
LEASE = 1.0
GRACE = 0.1


class Fleet:
    def __init__(self, url, folder):
        self.ledger, self.log = Ledger(folder / "ledger"), folder / "log"
        self._url, self._processes = url, {}
        self.ports = [free_port() for _ in range(REPLICAS)]

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def running(self):
        assert all(each.poll() is None for each in self._processes.values()), "a replica crashed"
        return list(self._processes.values())

    def fill(self):
        """Starts a replica on each port that has none."""
        taken = [port for port, process in self._processes.items() if process.poll() is None]
        ports = [port for port in self.ports if port not in taken]
        command = [BIN / "redis-sessions", "serve", Path(__file__).parent / "agents"]
        command += ["--url", self._url, "--turn-lease", LEASE, "--shutdown-grace", GRACE]
        command += ["--a2a", "--ag-ui"]
        environment = os.environ | {"ORDER_LEDGER": str(self.ledger.path)}
        for port in ports:
            address = ["--host", HOST, "--port", port]
            self._processes[port] = Forked([*command, *address], self.log, environment)
        for port in ports:
            wait_until(lambda port=port: self._answers(port), 90)

    def _answers(self, port):
        assert self._processes[port].poll() is None, self.log.read_text()[-2000:]
        try:
            return httpx.get(f"http://{HOST}:{port}/list-apps", trust_env=False, verify=False)
        except httpx.TransportError:
            return None
