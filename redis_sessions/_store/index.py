"""Walks the index of a partition's or a user's sessions."""

from collections.abc import AsyncIterator

from .calls import ScriptCall
from .executor import Executor
from .keys import Owner


class ScanIndex(ScriptCall):
    LUA = "store/scan_index.lua"
    cursor: bytes


async def scan_index(executor: Executor, index: Owner) -> AsyncIterator[dict[bytes, float]]:
    """Each member that is listed throughout, with its update time, at least once."""
    cursor = None
    while cursor != b"0":
        cursor, found = (await executor.run(ScanIndex(cursor=cursor or b"0"), index)).details
        yield dict(zip(found[::2], map(float, found[1::2]), strict=True))
