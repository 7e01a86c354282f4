"""A shutdown or a disconnect can end a reply at any moment, also while its headers are sent."""

import asyncio

import pytest

from redis_sessions._http.sse import Stream


async def test_a_stream_that_counts_as_open_has_sent_its_headers():
    sent = []

    async def send(message):
        await asyncio.sleep(0)  # as ADK's middleware does
        sent.append(message["type"])

    stream = Stream(send)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await stream.open()
    assert (stream.is_open, sent) == (True, ["http.response.start"])
