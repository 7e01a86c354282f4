"""Loads what an earlier version stored."""

import contextlib
import json
import re
import sqlite3
from pathlib import Path

TESTS = Path(__file__).parents[1]
KEY = "A" * 43 + "="
# Each dump holds the same data twice: the URL's query, and the encryption keys.
STORES = {"plain": ("prefix=plain", []), "sealed": ("prefix=sealed&partitions=2", [KEY])}


def load(server, dump, store):
    """Returns the URL and the encryption keys that open one of the dump's stores."""
    # Each line is a Redis command, a character standing for a byte.
    for line in (TESTS / dump).read_text().splitlines():
        server.admin.execute_command(*(word.encode("latin-1") for word in json.loads(line)))
    query, keys = STORES[store]
    return f"{server.url}?{query}&reject=*", keys


def load_archive(database, dump):
    with contextlib.closing(sqlite3.connect(database.url.removeprefix("sqlite:///"))) as opened:
        opened.executescript((TESTS / dump).read_text())


def as_if_never_restarted(server):
    """The runs in a dump name the primary that they ran on, and suspect any other of a rollback."""
    replication_id = str(server.admin.info("replication")["master_replid"])
    for key in server.admin.keys("*:session:*:runs"):
        for field, record in server.admin.hscan_iter(key, "*:record"):
            moved = json.loads(record) | {"replication_id": replication_id}
            server.admin.hset(key, field, json.dumps(moved))


def kind_of(key):
    """Its name without the hash tag and the ids. A read declares a receipt with no id."""
    name = key.partition("}:")[2]
    name = re.sub(r"^user:[^:]*", "user:USER", name)
    name = re.sub(r"^session:[^:]*:[^:]*", "session:MEMBER", name)
    return re.sub(r"[0-9a-f]{16,}|(?<=^erasing:)app|(?<=^receipt:)$", "ID", name)


def kinds_held():
    files = [*TESTS.glob("format1/*.jsonl"), *TESTS.glob("dumps/*.jsonl")]
    lines = (json.loads(line) for file in files for line in file.read_text().splitlines())
    return {kind_of(line[1]) for line in lines if isinstance(line, list)}  # not an export's records
