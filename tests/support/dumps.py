"""Loads what an earlier version stored."""

import contextlib
import json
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
