"""The routes on a user as a whole: the stream of their changes, and their erasure."""

import asyncio
import contextlib
from collections.abc import Sequence

from fastapi import FastAPI, Response

from .._changes.subscription import Subscription
from .._common.errors import FeedGapError
from .._sessions.service import RedisSessionService
from . import sse
from .bodies import in_camel_case
from .errors import bad_input
from .replica import USER, Replica
from .run_routes import OptionalHeader
from .shutdown import ShuttingDownError
from .sse import ResumableStream, Stream

# A cursor ages, so a quiet client needs a new one from time to time.
_CURSOR_SECONDS = 15.0


def add_user_routes(app: FastAPI, replica: Replica, stores: Sequence[RedisSessionService]) -> None:
    """`stores` has a session service on each store that the server keeps anything in."""

    @app.delete(USER)
    async def delete_user(app_name: str, user_id: str) -> None:
        """Erases all that is stored for a user. If it fails, send it again."""
        for store in stores:
            await store.delete_user(app_name=app_name, user_id=user_id)

    @app.get(USER + "/changes", **sse.IN_SCHEMA)
    async def changes(
        app_name: str,
        user_id: str,
        session_id: str | None = None,
        last_event_id: OptionalHeader = None,
    ) -> Response:
        """Server-Sent Events for the state that a user, or one session of theirs, sees."""

        async def follow(stream: Stream, opening: str, after: str | None) -> None:
            async with contextlib.AsyncExitStack() as stack:
                with bad_input(400):
                    subscribing = replica.service.subscribe(
                        app_name=app_name, user_id=user_id, session_id=session_id, after=after
                    )
                    subscription = await stack.enter_async_context(subscribing)
                if not stream.is_open:  # only now, so that a bad cursor can set the status
                    await stream.open()
                await stream.send({}, event=opening, id=subscription.cursor)
                await _send_changes(subscription, stream)

        async def produce(stream: Stream) -> None:
            opening, after = "ready", last_event_id or None
            try:
                async with replica.drain.limit():
                    while True:
                        with contextlib.suppress(FeedGapError):
                            await follow(stream, opening, after)
                        opening, after = "gap", None
            except ShuttingDownError:
                if not stream.is_open:
                    raise

        return ResumableStream(produce)


async def _send_changes(subscription: Subscription, stream: Stream) -> None:
    while True:
        try:
            async with asyncio.timeout(_CURSOR_SECONDS):
                change = await anext(subscription)
        except TimeoutError:
            await stream.send_id(subscription.cursor)
        else:
            await stream.send(in_camel_case(change), event="change", id=change.cursor)
