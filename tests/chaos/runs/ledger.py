"""Reads the file in which the app notes what it does. No fault can undo a line of it."""

import json
from typing import NamedTuple

from support.servers import wait_until


class Entry(NamedTuple):
    order: str
    invocation_id: str
    what: str
    """A tool is "called" and has "returned", an agent is "prompted" or "misprompted"."""
    name: str
    pid: int
    at: float


class Ledger:
    def __init__(self, path):
        self.path = path
        path.touch()

    def size(self):
        return self.path.stat().st_size

    def entries(self, since=0):
        lines = self.path.read_bytes()[since:].split(b"\n")[:-1]
        return [Entry(*json.loads(line)) for line in lines]

    def wait_for(self, since, *, seconds=30, **fields):
        """Gives the first entry with these fields, among those behind the first `since` bytes."""

        def found():
            return [e for e in self.entries(since) if fields.items() <= e._asdict().items()]

        return wait_until(found, seconds)[0]
