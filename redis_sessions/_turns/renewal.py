"""The thread that renews every lease, so that a blocked event loop loses no one's ticket."""

import asyncio
import atexit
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
    thread = threading.Thread(
        target=_serve, args=[loop], name="redis-sessions: leases", daemon=True
    )
    thread.start()

    @atexit.register
    def stop() -> None:
        if os.getpid() == process:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)

    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # On leaving, the runner cancels what is left and lets the pools close their connections.
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
