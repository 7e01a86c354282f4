"""Short runs of `make chaos`, and proof that its checker sees what it is meant to."""

import copy
import socket
import time

import pytest
from support.proxy import REPLIES, REQUESTS, Proxy
from support.servers import HOST, wait_until

from chaos.checker import problems
from chaos.faults import ROUND
from chaos.run import run

pytestmark = pytest.mark.usefixtures("has_server")

ODD_COUNT = {"app:count": 0}


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["sentinel", "partitioned"])
def test_nothing_is_lost_with_replicas(topology):
    assert problems(run(topology, seconds=1, seed=1)) == []


@pytest.mark.slow
def test_a_server_that_forgets_is_caught():
    evidence = run("forgetful", seconds=0.1, seed=1, kinds=["kill_primary"])
    assert any("was acknowledged" in each for each in problems(evidence))


@pytest.mark.slow
def test_nothing_is_lost_on_one_server_and_any_tampering_is_caught():
    evidence = run("single", seconds=1, seed=1)
    assert problems(evidence) == []
    assert set(evidence.faults) == set(ROUND)
    _, _, user, session_id, position = next(
        line for line in evidence.writer_log if line[0] == "acknowledged" and len(line[1]) > 1
    )
    chosen = [(each.user_id, each.id) for each in evidence.sessions].index((user, session_id))
    heard = [i for i, line in enumerate(evidence.subscriber_log) if line[0] == "heard"]
    tamperings = [
        ("no place", lambda session, log: session.events.clear()),
        ("more often", lambda session, log: session.events.append(session.events[0])),
        ("and is at [[", lambda session, log: session.events.reverse()),
        ("not whole", lambda session, log: session.events.pop(position)),
        (
            "skip or repeat",
            lambda session, log: session.events[0].actions.state_delta.update(ODD_COUNT),
        ),
        ("torn", lambda session, log: session.state.update({"app:count": -1})),
        ("out of turn", lambda session, log: log.pop(heard[0])),
        ("differ", lambda session, log: log.pop(heard[-1])),
    ]
    for symptom, tamper in tamperings:
        forged = copy.copy(evidence)
        forged.sessions, forged.subscriber_log = [*forged.sessions], [*forged.subscriber_log]
        forged.sessions[chosen] = forged.sessions[chosen].model_copy(deep=True)
        tamper(forged.sessions[chosen], forged.subscriber_log)
        assert any(symptom in each for each in problems(forged)), symptom


def connect(proxy):
    client = socket.create_connection((HOST, proxy.port), timeout=20)
    client.sendall(b"PING\r\n")
    assert client.recv(99) == b"+PONG\r\n"
    return client


def test_the_proxy_delivers_held_bytes_after_their_sender_has_gone(server):
    with Proxy(server.port) as proxy:
        with connect(proxy) as first:
            (held,) = proxy.connections
            held.stall(REQUESTS)
            first.sendall(b"SET plan trial\r\n")
        wait_until(lambda: held.received[REQUESTS] > held.delivered[REQUESTS])
        with connect(proxy) as second:
            second.sendall(b"SET plan pro GET\r\n")
            assert second.recv(99) == b"$-1\r\n"
        held.resume()
        wait_until(lambda: server.admin.get("plan") == b"trial")
        wait_until(lambda: not proxy.connections)


def test_the_proxy_slows_and_cuts(server):
    server.admin.set("k", "x" * 1000)
    with Proxy(server.port) as proxy, connect(proxy) as client, client.makefile("rb") as replies:
        proxy.delay(0.05, REQUESTS)
        proxy.throttle(20_000, REPLIES)
        started = time.monotonic()
        client.sendall(b"GET k\r\n")
        assert replies.read(1009).endswith(b"x\r\n")
        assert time.monotonic() - started >= 0.1
        proxy.cut()
        assert replies.read() == b""
