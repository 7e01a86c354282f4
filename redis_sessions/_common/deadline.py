"""How long a call may go on, and how long each of its attempts may meet silence."""

import contextlib
import math
import time
from collections.abc import Iterator

# The slowest link that a large write is given time for.
SLOWEST_BYTES_PER_SECOND = 256 * 1024

# Every wait ends by the deadline. One that ends this much later was not held up by Redis.
_STALL_SECONDS = 0.1
_MOST_STALLS = 3


class Deadline:
    """Shared by all the requests of one call."""

    __slots__ = ("_first_silence", "_silence", "_stalls", "at", "is_urgent", "stalled_seconds")

    def __init__(
        self,
        seconds: float,
        silence: float,
        *,
        first_silence: float = math.inf,
        is_urgent: bool = False,
    ) -> None:
        """`first_silence` is for a first attempt, whose connection may have gone dead.

        An urgent call has connections of its own, so it never queues behind the others.
        """
        self.at = time.monotonic() + seconds
        self.is_urgent = is_urgent
        self.stalled_seconds = 0.0
        self._silence = silence
        self._first_silence = first_silence
        self._stalls = 0

    def left(self) -> float:
        """If the event loop was blocked past the deadline, the call gets one more attempt."""
        left = self.at - time.monotonic()
        if left < -_STALL_SECONDS and self._stalls < _MOST_STALLS:
            self._stalls += 1
            self.stalled_seconds -= left
            self.at += self._silence - left
            return self._silence
        return left

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that has deadlines of its own, while no sending of the call may yet land."""
        began = time.monotonic()
        yield
        self.at += time.monotonic() - began

    def silence(self, *, is_first: bool = False) -> float:
        return min(self.left(), self._silence, self._first_silence if is_first else math.inf)
