"""Reads sessions for the command line and for copying."""

from typing import Any

from .._archive import restoring
from .._archive.archive import Archive
from .._backend import Backend
from .._codec.events import Document
from .._state.operations import State
from .._store.calls import ScriptCall
from .._store.keys import Owner
from .._store.types import Outcome
from .cache import EventCache
from .calls import ReadSession
from .read import SessionReader
from .snapshot import Snapshot


class DocumentReader(SessionReader):
    """Gives events as stored, so with the fields of a newer ADK too. It restores nothing."""

    def __init__(self, backend: Backend, state: State, archive: Archive) -> None:
        super().__init__(backend, state, EventCache(0), archive)

    async def documents(
        self, owner: Owner, *, recent: int | None = None
    ) -> tuple[Snapshot, list[Document]] | None:
        while (outcome := await self._run(ReadSession(recent=recent), owner)).status != "missing":
            snapshot, first, _, payloads, _ = await self._parse(owner, outcome)
            if outcome.status == "archived":
                copy = outcome.details[0].decode()
                entries = await restoring.read_entries(self._archive, owner, copy, snapshot.last)
                if entries is None:
                    continue
                payloads = [entry.event for entry in entries[first - 1 :]]
            documents = await self._complete(owner, first, payloads, snapshot.last)
            if documents is not None:
                return snapshot, documents
        return None

    async def _run(self, call: ScriptCall, owner: Owner) -> Outcome:
        return await self._backend.executor.run(call, owner)

    def _item(self, document: Document) -> Any:
        return document
