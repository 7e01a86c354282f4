"""An attempt's newest frames in memory, so that followers in its process need not ask Redis."""

from collections import deque
from collections.abc import AsyncGenerator

from .store import SealedFrame
from .wakeups import Signal

_MOST_FRAMES, _MOST_BYTES = 64, 2**20


class RecentFrames:
    """A partial frame is here before it is in Redis, and any other only afterwards."""

    def __init__(self, run_id: str, token: str, before: int) -> None:
        """`before` is the number of the frame before the attempt's first."""
        self.run_id, self.before, self.last = run_id, before, before
        self._token = token
        self._frames = deque[SealedFrame]()
        self._bytes = 0
        self._is_closed = False
        self._changed = Signal()

    def add(self, frame: SealedFrame) -> None:
        self._frames.append(frame)
        self.last, self._bytes = frame.number, self._bytes + len(frame.body)
        while len(self._frames) > (1 if self._bytes > _MOST_BYTES else _MOST_FRAMES):
            self._bytes -= len(self._frames.popleft().body)
        self._changed.fire()

    def close(self) -> None:
        """From now on, a follower that has had all the frames here goes on in Redis."""
        self._is_closed = True
        self._changed.fire()

    def continues(self, number: int, token: str) -> bool:
        """Whether the frame behind that one is here, or is to come."""
        # An earlier attempt may have given out other frames under our numbers.
        return (token == self._token or number == self.before) and self._reaches(number)

    async def after(self, number: int) -> AsyncGenerator[SealedFrame]:
        """Ends once the caller has fallen too far behind, or has had all."""
        while self._reaches(number):
            if number < self.last:
                number += 1
                yield self._frames[number - self.last - 1]
            else:
                await self._changed.wait(self._changed.count, None)

    def _reaches(self, number: int) -> bool:
        has_had_all = self._is_closed and number >= self.last
        return number >= self.last - len(self._frames) and not has_had_all
