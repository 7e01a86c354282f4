"""The thread that renews every lease, so that a blocked event loop loses no one's ticket."""

import asyncio
import functools
import os
import threading

from .._common.locks import new_mutex

_mutex = new_mutex()


def event_loop() -> asyncio.AbstractEventLoop:
    """The thread's. It starts on first use, and lasts as long as the process."""
    with _mutex:
        return _start(os.getpid())


@functools.cache
def _start(process: int) -> asyncio.AbstractEventLoop:
    """By process, as a forked child has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="redis-sessions: leases", daemon=True).start()
    return loop
