"""One test's view of a back end: services under a prefix of its own, and the raw keys."""

import contextlib
import re
import uuid

from redis_sessions import RedisSessionService


class Backend:
    def __init__(self, url, admins, partitions=1):
        self.prefix = f"t{uuid.uuid4().hex[:7]}0"  # must not end in "ada", which tests look for
        self.url = f"{url}?prefix={self.prefix}&partitions={partitions}"
        self.partitions = partitions
        self.is_embedded = url.startswith("embedded")
        self.is_cluster = "cluster" in url
        self.admins = admins
        self._services = contextlib.AsyncExitStack()

    @classmethod
    def on(cls, deployment, partitions=1):
        return cls(deployment.url, [node.admin for node in deployment.primaries()], partitions)

    def service(self, **options):
        service = RedisSessionService(self.url, **options)
        self._services.push_async_callback(service.close)
        return service

    def keys(self, pattern="*"):
        """Each matching key, with a client for the server that holds it."""
        return {
            key.decode(): admin
            for admin in self.admins
            for key in admin.scan_iter(f"{self.prefix}:{pattern}", count=5000)
        }

    def key(self, pattern):
        ((key, admin),) = self.keys(pattern).items()
        return key, admin

    def contents(self):
        readers = {
            b"hash": lambda admin, key: admin.hgetall(key),
            b"stream": lambda admin, key: admin.xrange(key),
            b"zset": lambda admin, key: admin.zrange(key, 0, -1, withscores=True),
            b"list": lambda admin, key: admin.lrange(key, 0, -1),
            b"string": lambda admin, key: admin.get(key),
        }
        kinds = {key: (admin, admin.type(key)) for key, admin in self.keys().items()}
        return {
            key: readers[kind](admin, key)
            for key, (admin, kind) in kinds.items()
            if kind in readers
        }

    def data(self):
        """The contents, less the bookkeeping that even a refused write leaves."""
        kept = self.contents().items()
        return {key: value for key, value in kept if not re.search("}:(verdicts|receipt:)", key)}

    def mentions(self, text):
        return [key for key, value in self.contents().items() if text in key + repr(value)]

    def connections(self, kind="normal"):
        return sum(len(admin.client_list(kind)) for admin in self.admins)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._services.aclose()
