"""Does long work in batches, so that the event loop, or Redis, serves others in between."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SCRIPT_ITEMS = 200
_SCRIPT_BYTES = 2**20


async def in_batches(
    work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T], size: int
) -> list[R]:
    """The results of `work` for each batch, joined. A single batch costs no yield."""
    results: list[R] = []
    for start in range(0, len(items), size):
        results += work(items[start : start + size])
        if len(items) > size:
            await asyncio.sleep(0)
    return results


def script_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Each is small enough for one script. A larger item goes alone."""
    batch: list[T] = []
    room = _SCRIPT_BYTES
    for item in items:
        size = size_of(item)
        if batch and (size > room or len(batch) == _SCRIPT_ITEMS):
            yield batch
            batch, room = [], _SCRIPT_BYTES
        batch.append(item)
        room -= size
    if batch:
        yield batch
