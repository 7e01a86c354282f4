"""With a login, only an operator learns where Redis is."""

import pytest
from support.login import SESSION, USER, bank, request
from support.servers import HOST

from redis_sessions import RedisSessionService

READS = ["", "/events", "/runs", "/runs/1", "/runs/1/events", "/live", "/artifacts", "/artifacts/a"]
REQUESTS = [
    *(("GET", SESSION + path, None) for path in READS),
    ("GET", f"{USER}/sessions?limit=1", None),
    ("GET", f"{USER}/changes", None),
    ("POST", f"{USER}/sessions", {"sessionId": "s2"}),
    ("POST", f"{SESSION}/runs", {"newMessage": request()["newMessage"]}),
    ("POST", f"{SESSION}/runs/1/cancel", None),
    ("POST", f"{SESSION}/artifacts", {"filename": "a", "artifact": {"text": "a"}}),
    ("POST", "/run", request()),
    ("POST", "/run_sse", request()),
    ("PATCH", f"{USER}/memory", {"sessionId": "s1"}),
    ("DELETE", SESSION, None),
    ("DELETE", USER, None),
]


@pytest.fixture
async def callers(server, issuer):
    service = RedisSessionService(server.url, call_timeout=0.3)
    async with service, bank(service, issuer) as callers:
        server.kill()
        yield callers


async def test_an_end_user_is_not_told_the_address(callers, server):
    for method, path, body in REQUESTS:
        reply = await callers.ada.request(method, path, json=body)
        assert reply.status_code == 503, path
        assert "Something went wrong" in reply.text and HOST not in reply.text, path
    assert f"{HOST}:{server.port}" in (await callers.operator.get(SESSION)).text


async def test_the_open_readiness_route_leaves_the_cause_to_the_log(callers, server, caplog):
    reply = await callers.get("/ready")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "2")
    assert HOST not in reply.text
    (line,) = (each for each in caplog.messages if "/ready was refused" in each)
    assert f"{HOST}:{server.port}" in line
