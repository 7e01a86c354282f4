"""Finds the artifacts that ADK keeps in an agents folder, and records what `migrate` copies."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from .._backend import Backend

logger = logging.getLogger("redis_sessions")

_APPS = ".adk/artifacts/apps"


class Tree:
    """An `apps` folder, or one app's part of it, and what each store has been given of that.

    The record is beside the files: they must count as copied even once their user is erased.
    """

    def __init__(self, path: Path, app: str | None = None) -> None:
        self.path = path
        self.app = app
        self._record_file = path.with_name("copied-to-redis.json")
        self._by_store: dict[str, set[str]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = dict(json.loads(self._record_file.read_bytes()))
            self._by_store = {store: set(versions) for store, versions in stored.items()}

    @property
    def stores(self) -> Iterable[str]:
        return self._by_store.keys()

    def versions(self) -> set[str]:
        return {
            self.version_at(Path(folder, name))
            for folder, inside, _ in os.walk(self.path / (self.app or ""))
            if Path(folder).name == "versions"
            for name in inside
            if name.isdecimal()
        }

    def version_at(self, folder: Path) -> str:
        """A file that is deleted and saved again reuses the numbers, but not the create time."""
        identity = hashlib.sha256(os.fsencode(folder.relative_to(self.path).as_posix()))
        with contextlib.suppress(OSError):
            identity.update((folder / "metadata.json").read_bytes())
        return identity.hexdigest()[:32]

    def record_of(self, store: Backend) -> set[str]:
        return self._by_store.get(name_of(store), set())

    def record(self, store: Backend, versions: set[str]) -> None:
        if not self.path.as_posix().endswith(_APPS) or store.client.endpoint.kind == "embedded":
            return
        self._by_store.setdefault(name_of(store), set()).update(versions)
        try:
            self._record_file.write_text(json.dumps(self._by_store, default=sorted))
        except OSError as error:
            logger.warning("The files are copied, but `serve` will not know that: %s", error)


def name_of(store: Backend) -> str:
    where = store.client.endpoint
    path = "/".join(filter(None, [str(where), where.primary_name, str(where.db)]))
    return f"{path} (prefix {store.options.prefix})"


def uncopied_trees(agents_dir: Path, store: Backend) -> list[Tree]:
    paths = (path for depth in range(4) for path in agents_dir.glob("*/" * depth + _APPS))
    trees = [*map(Tree, paths), *tree_above(agents_dir)]
    return [tree for tree in trees if tree.versions() - tree.record_of(store)]


def tree_above(folder: Path) -> list[Tree]:
    """Given one agent's folder, ADK also looks for that agent's files in the folder above."""
    from google.adk.cli.utils.agent_loader import is_single_agent_directory

    tree = Tree(folder.parent / _APPS, folder.name)
    return [tree] if is_single_agent_directory(folder) and tree.versions() else []
