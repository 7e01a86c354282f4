"""What a Session remembers of the store. It is one string: all that ADK carries along.

This is the only module that touches the private names of ADK's Session.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgpack
from google.adk.sessions import Session

from .. import _adk
from .._codec.values import pack, unpack

ABSENT = ""
UNKNOWN = "?"
"""The version of a key that a Session got from somewhere else. No stored version equals it."""

_TAG = "redis-sessions/1"

Seen = tuple[str, bytes | None]
"""A key's version, and its packed value unless its policy is to overwrite."""


class Block(NamedTuple):
    """Some keys as a marker holds them. No other key sorts between them."""

    first_key: str
    length: int
    packed: bytes

    @classmethod
    def of(cls, seen: Mapping[str, Seen]) -> "Block":
        return cls(
            min(seen), len(seen), b"".join([pack((key, *seen[key])) for key in sorted(seen)])
        )


@dataclass(slots=True)
class Marker:
    """A session's revision, and the version of each state key, as a Session last saw them."""

    epoch: str
    last: str
    packed_seen: str
    """Left packed, so that an event that sets no key costs the same however many there are."""

    @classmethod
    def of(cls, epoch: str, last: str, seen: Mapping[str, Seen]) -> "Marker":
        # Sorted, so that the markers of equal views are equal.
        entries = [(key, *seen[key]) for key in sorted(seen)]
        return cls(epoch, last, pack(entries).decode("latin-1"))

    @classmethod
    def of_blocks(cls, epoch: str, last: str, blocks: Sequence[Block]) -> "Marker":
        header = msgpack.Packer().pack_array_header(sum(block.length for block in blocks))
        packed = b"".join([header, *(block.packed for block in sorted(blocks))])
        return cls(epoch, last, packed.decode("latin-1"))

    def seen(self) -> dict[str, Seen]:
        entries = unpack(self.packed_seen.encode("latin-1"))
        return {key: (version, base) for key, version, base in entries}

    def put_on(self, session: Session) -> None:
        _adk.set_marker(session, f"{_TAG} {self.epoch} {self.last} {self.packed_seen}")

    @classmethod
    def found_on(cls, session: Session) -> "Marker | None":
        """None also for the marker of another session service."""
        tag, *fields = (_adk.marker_of(session) or "").split(" ", 3)
        return cls(*fields) if tag == _TAG else None
