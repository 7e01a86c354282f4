"""Walks the whole keyspace. For the command line only: no request path may."""

from collections.abc import AsyncIterator
from typing import Literal

from redis.crc import key_slot

from .._redis.client import Client
from .keys import KeySpace, Owner


async def scan(client: Client, pattern: str, kind: str) -> AsyncIterator[bytes]:
    """Every matching key of one Redis type that exists throughout, at least once."""
    for slot in await client.ping():
        cursor = None
        while cursor != b"0":
            options = ("MATCH", pattern, "COUNT", 1000, "TYPE", kind)
            cursor, keys = await client.read("SCAN", cursor or 0, *options, slot=slot)
            for key in keys:
                yield key


async def apps(client: Client, keys: KeySpace) -> list[str]:
    found = set()
    async for key in scan(client, keys.layout_pattern(), "hash"):
        # Deleting a user of an app that was never written leaves a layout with no format.
        if await client.read("HEXISTS", key, "format", slot=key_slot(key)):
            found.add(keys.app_in(key))
    return sorted(found)


async def owners_with(
    client: Client, keys: KeySpace, app: str, part: Literal["artifacts", "memory", "state"]
) -> AsyncIterator[Owner]:
    """They need have nothing else in the store. For "state", it gives only users."""
    pattern = keys.part_pattern(app, part, of="user" if part == "state" else "*")
    # Each once and in order, as a scan's order changes whenever Redis rehashes.
    for key in sorted({key async for key in scan(client, pattern, "hash")}):
        if owner := keys.owner_of_part(app, key):
            yield owner
