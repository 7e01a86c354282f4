"""Finds the artifacts that ADK keeps in an agents folder, and that `migrate` has not copied yet."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from .._backend import Backend

logger = logging.getLogger("redis_sessions")

# Beside the files: they must count as copied even once their user is erased from the store.
_RECORD = "copied-to-redis.{database}.{prefix}.json"
_APPS = ".adk/artifacts/apps"


def has_uncopied_files(agents_dir: Path, store: Backend) -> bool:
    trees = (tree for depth in range(4) for tree in agents_dir.glob("*/" * depth + _APPS))
    return any(versions_in(tree) - _copied(_record(tree, store)) for tree in trees)


def versions_in(tree: Path, app: str | None = None) -> set[str]:
    return {
        Path(folder, name).relative_to(tree).as_posix()
        for folder, inside, _ in os.walk(tree / (app or ""))
        if Path(folder).name == "versions"
        for name in inside
        if name.isdecimal()
    }


def note_copied(tree: Path, versions: Iterable[str], store: Backend) -> None:
    if tree.as_posix().endswith(_APPS):
        record = _record(tree, store)
        try:
            record.write_text(json.dumps(sorted({*_copied(record), *versions})))
        except OSError as error:
            logger.warning("The files are copied, but `serve` will not know that: %s", error)


def _record(tree: Path, store: Backend) -> Path:
    """A copy under another prefix must not count. The host may go by several names."""
    prefix = quote(store.options.prefix)
    return tree.with_name(_RECORD.format(database=store.client.endpoint.db, prefix=prefix))


def _copied(record: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return set(json.loads(record.read_bytes()))
    return set()
