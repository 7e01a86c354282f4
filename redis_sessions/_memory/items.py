"""The items of a user's memory log. docs/internals/stored-format.md describes them."""

import hashlib
from typing import NamedTuple

ENTRY, ANCHOR, DELETED, UNDONE, ERASURE = "e", "a", "d", "r", "x"
"""The kinds. An anchor marks where an invocation began, in case it is rewound. An erasure names an
earlier item that has lost its content, and has become deleted or undone."""

_STAMP_LENGTH, _DIGEST_LENGTH = 18, 20
_HEADER_LENGTH = _STAMP_LENGTH + 1 + 3 * _DIGEST_LENGTH


def digest(name: str | None) -> str:
    return hashlib.sha256((name or "").encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]


NO_SESSION = digest(None)
"""In place of the session of events that were added without one."""
DIRECT = "-" * _DIGEST_LENGTH
"""In place of the session and the invocation of what `add_memory` added."""


class Item(NamedTuple):
    """One item. Its id, session and invocation are digests."""

    kind: str
    id: str
    session: str
    invocation: str
    body: bytes = b""
    """An entry's sealed content, or the number that an erasure names."""

    @classmethod
    def parse(cls, stored: bytes) -> "Item":
        if not stored:  # it has been swept
            return cls(UNDONE, "", "", "")
        header, n = stored[_STAMP_LENGTH:_HEADER_LENGTH].decode(), _DIGEST_LENGTH
        kind, place = header[0], header[1:]
        return cls(kind, place[:n], place[n : 2 * n], place[2 * n :], stored[_HEADER_LENGTH:])


class Watermark(NamedTuple):
    """How far a reader has come."""

    number: int = 0
    anchor: int = 0
    """That item, or the log's last when the reader began. It knows of every erasure up to there."""
    stamp: bytes = b""
    """The anchor's: a digest of all the writes up to it."""


class LogPage(NamedTuple):
    """Consecutive items. They start at 1 again if the log no longer has the reader's watermark."""

    first: int
    items: list[Item]
    end: Watermark
    is_last: bool
