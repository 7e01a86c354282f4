"""Copies a source into the store, and reports what became of each thing."""

from collections import Counter

from .._common.errors import DamagedSessionError
from .._transfer.importer import Importer
from .._transfer.model import (
    ArtifactEntity,
    Entity,
    MemoryEntity,
    MismatchError,
    SessionEntity,
    Source,
    StateEntity,
    Unreadable,
    cause_of,
)
from .display import print_json, say, showing_progress, warn

_RESULTS = ("copied", "unchanged", "kept", "failed")
_ALWAYS_PRINTED = ("sessions", "shared_keys")
_MOST_NAMED = 20


async def copy_in(source: Source, importer: Importer, as_json: bool) -> None:
    with showing_progress("Reading the source"):
        total = await source.count_sessions()
    copier = _Copier(importer)
    label = "Copying sessions" if total else "Copying"
    with showing_progress(label, total or None) as step:
        async for entity in source.entities():
            await copier.put(entity)
            if isinstance(entity, SessionEntity) or not total:
                step()
    _report(copier.tallies, dry_run=importer.dry_run, as_json=as_json)


class _Copier:
    """Counts the results, and names what was kept or failed."""

    def __init__(self, importer: Importer) -> None:
        names = (*_ALWAYS_PRINTED, "artifact_versions", "memory_items")
        self.tallies = {name: Counter[str]() for name in names}
        self._importer = importer
        self._named = 0
        self._last_kept_file: object = None

    async def put(self, entity: Entity | Unreadable) -> None:
        name, size = _counted_as(entity)
        try:
            self.tallies[name].update(await self._results(entity))
        except (ValueError, MismatchError, DamagedSessionError) as error:
            self.tallies[name].update(["failed"] * size)
            warn(f"Could not copy {entity}: {cause_of(error)}")

    async def _results(self, entity: Entity | Unreadable) -> list[str]:
        results: list[tuple[object, str]]
        match entity:
            case Unreadable():
                raise ValueError(entity.cause)
            case ArtifactEntity():
                return [await self._put_artifact(entity)]
            case SessionEntity():
                results = [(entity, await self._importer.put_session(entity))]
            case StateEntity():
                by_key = await self._importer.put_state(entity)
                results = [(f"{key!r} in {entity}", result) for key, result in by_key.items()]
            case MemoryEntity():
                pairs = zip(entity.items, await self._importer.memory.put(entity), strict=True)
                results = [(f"{item} in {entity}", result) for item, result in pairs]
        for what in (what for what, result in results if result == "kept"):
            self._named += 1
            if self._named <= _MOST_NAMED:
                warn(f"Kept the store's own version of {what}.")
        return [result for _, result in results]

    async def _put_artifact(self, entity: ArtifactEntity) -> str:
        """Every file that differs is named, however many there are."""
        result = await self._importer.artifacts.put(entity)
        file = entity.app, entity.user, entity.session, entity.name
        if result == "kept" and file != self._last_kept_file:
            self._last_kept_file = file
            what = f"Kept the store's own {entity}, which differs."
            if entity.was_offered:
                what = (
                    f"Left {entity}, which the store has deleted or replaced since an earlier run."
                )
            warn(f"{what} No later version was copied.")
        return result


def _counted_as(entity: Entity | Unreadable) -> tuple[str, int]:
    match entity:
        case Unreadable():
            return entity.counts_in, 1
        case SessionEntity():
            return "sessions", 1
        case StateEntity():
            return "shared_keys", len(entity.state)
        case ArtifactEntity():
            return "artifact_versions", 1
        case MemoryEntity():
            return "memory_items", len(entity.items)


def _report(tallies: dict[str, Counter[str]], *, dry_run: bool, as_json: bool) -> None:
    tallies = {name: tally for name, tally in tallies.items() if tally or name in _ALWAYS_PRINTED}
    if as_json:
        counts = {name: {each: tally[each] for each in _RESULTS} for name, tally in tallies.items()}
        print_json({"dry_run": dry_run, **counts})
    else:
        for name, tally in tallies.items():
            counted = ", ".join(f"{tally[each]:,} {each}" for each in _RESULTS)
            say((f"{name.replace('_', ' ').capitalize()}: ", "bold"), counted)
        say("Dry run: nothing was written." if dry_run else "Each copy was read back and compared.")
    if any(tally["failed"] for tally in tallies.values()):
        raise ValueError("Not everything was copied")
    if not any(tallies.values()):
        raise ValueError("The source has no sessions and no state, and no artifacts or memory")
