"""Counts the items in JSON as it arrives, as parsing too many would freeze the replica."""

from .._common.limits import check_item_count


class ItemCount:
    def __init__(self, max_event_bytes: int) -> None:
        self._max_bytes = max_event_bytes
        self._containers = self._commas = 0
        self._is_in_string = False
        self._backslash = b""

    def add(self, chunk: bytes) -> None:
        """Raises LimitExceededError once there are too many."""
        text = (self._backslash + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside = b"".join(pieces[self._is_in_string :: 2])
        self._is_in_string ^= len(pieces) % 2 == 0
        self._containers += outside.count(b"[") + outside.count(b"{")
        self._commas += outside.count(b",")
        check_item_count("The request", self._containers, self._commas, self._max_bytes)
