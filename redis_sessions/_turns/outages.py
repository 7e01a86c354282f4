"""Notices outages of Redis, so that nobody loses a lease that it had no way to renew."""

import contextlib
import math
import time
from collections.abc import Iterator

# An outage may begin this long before a poll meets it.
_POLL_SECONDS = 0.5


class OutageWatch:
    """For one who polls Redis for leases that have run out.

    Leases are renewed four times in their length, so a shorter silence harms none.
    """

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._unanswered_since: float | None = None
        self._began = self._ended = -math.inf

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a call. One that raises has not been answered."""
        if self._unanswered_since is None:
            self._unanswered_since = time.monotonic()
        since = self._unanswered_since
        yield
        self._unanswered_since = None
        if (now := time.monotonic()) - since > self._lease / 4:
            self._began, self._ended = since, now

    def milliseconds_ago(self) -> int:
        """When an outage began that lasts, or that ended less than a lease ago. Otherwise 0."""
        now, since = time.monotonic(), self._unanswered_since
        began = [since] if since is not None and now - since > self._lease / 4 else []
        began += [self._began] if now < self._ended + self._lease else []
        return int(1000 * (now - min(began) + _POLL_SECONDS)) if began else 0
