"""Starts a topology and the workers, causes the faults and gathers the evidence."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import tempfile
from pathlib import Path

from support.helpers import APP, processes
from support.proxy import Proxy
from support.servers import Cluster, Sentinels, Server, wait_until

from chaos import workers
from chaos.checker import Evidence
from chaos.faults import ROUND, Faults
from redis_sessions import RedisSessionService

WRITERS = 3
TOPOLOGIES = {
    "single": (lambda: Server("appendonly yes", "appendfsync always"), ""),
    "sentinel": (Sentinels, ""),
    "cluster": (lambda: Cluster(replicas=True), ""),
    "partitioned": (lambda: Cluster(replicas=True), "partitions=3"),
    # The planted fault: with no append-only file, a restart forgets acknowledged writes.
    "forgetful": (Server, ""),
}


class Scene:
    """The servers, a proxy in front of each, and the workers."""

    def __init__(self, deployment, url, folder, seed):
        self.deployment, self.url, self.folder = deployment, url, folder
        self.nodes = getattr(deployment, "nodes", [deployment])
        self.seeds = (f"{seed}.{number}" for number in itertools.count())
        self._stack = contextlib.ExitStack()
        self.proxies = {n.port: self._stack.enter_context(Proxy(n.port)) for n in self.nodes}
        self.subscriber = self._spawn(workers.subscribe, folder / "subscriber")
        self.writers = []
        self.database = f"sqlite:///{folder / 'archive.db'}"
        self.start_archiver()

    def _spawn(self, worker, *args):
        detours = {port: proxy.port for port, proxy in self.proxies.items()}
        args = (detours, worker, self.url, *args)
        process = processes.Process(target=workers.run, args=args, daemon=True)
        process.start()
        return process

    def add_writer(self):
        seed = next(self.seeds)
        log, stop = self.folder / f"writer-{seed}", self.folder / "stop"
        self.writers.append(self._spawn(workers.write, log, seed, stop, self.database))

    def start_archiver(self):
        self.archiver = self._spawn(workers.archive, self.folder / "archiver", self.database)

    def stop_archiver(self):
        self.archiver.kill()
        self.archiver.join()

    def wake(self, process):
        # One that was killed while it hung is no longer ours, and its id may be another's.
        if process in (self.subscriber, *self.writers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)

    def heal(self):
        for process in self.subscriber, *self.writers:
            self.wake(process)
        for proxy in self.proxies.values():
            proxy.delay(0)
            proxy.resume()

    def close(self):
        self.stop_archiver()
        for process in self.subscriber, *self.writers:
            process.kill()
        self._stack.close()

    def stop(self):
        (self.folder / "stop").touch()
        for writer in self.writers:
            writer.join(60)
            assert writer.exitcode == 0, "a writer crashed or hung"

        def subscriber_has_heard_all():
            # Said again and again: one that is starting over after a gap would miss it.
            asyncio.run(_say_done(self.url))
            self.subscriber.join(1)
            return self.subscriber.exitcode is not None

        wait_until(subscriber_has_heard_all, 60)
        assert self.subscriber.exitcode == 0, "the subscriber crashed"

    def read_logs(self, pattern):
        texts = (path.read_text() for path in self.folder.glob(pattern))
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


async def _create_sessions(url):
    async with RedisSessionService(url) as service:
        for ids in workers.SESSIONS:
            await service.create_session(**ids)


async def _say_done(url):
    async with RedisSessionService(url) as service:
        for user in workers.USERS:
            await service.update_state(**APP, user_id=user, delta={"user:done": 1, "app:done": 1})


async def _read_sessions(url, database):
    async with RedisSessionService(url, cache_bytes=0, archive=database) as service:
        return [await service.get_session(**ids) for ids in workers.SESSIONS]


def run(topology, seconds, seed, kinds=ROUND):
    start, options = TOPOLOGIES[topology]
    with start() as deployment, tempfile.TemporaryDirectory() as folder:
        url = f"{deployment.url}?{options}"
        asyncio.run(_create_sessions(url))
        if topology == "forgetful":
            deployment.admin.save()
        with contextlib.closing(Scene(deployment, url, Path(folder), seed)) as scene:
            wait_until(lambda: scene.read_logs("subscriber"), 60)
            for _ in range(WRITERS):
                scene.add_writer()
            wait_until(lambda: len(scene.read_logs("writer-*")) > 100, 60)
            wait_until(lambda: any(count for _, count in scene.read_logs("archiver")), 60)
            faults = Faults(scene, random.Random(seed)).cause(kinds, seconds)
            scene.stop()
        sessions = asyncio.run(_read_sessions(url, scene.database))
        logs = map(scene.read_logs, ("writer-*", "subscriber", "archiver"))
        return Evidence(sessions, *logs, faults)
