"""What a login adds to a served turn."""

import functools
import statistics
import time

from replicas import ours
from serving import turn_cost
from starlette.requests import HTTPConnection
from support.issuer import AUDIENCE, Issuer, public_jwk
from support.servers import Server
from timing import interleave, milliseconds, print_table, target

from redis_sessions.server import JwtAuth

CHECKS = 200


async def check_cost(auth: JwtAuth, token: str) -> float:
    """CPU seconds."""
    scope = {"type": "http", "headers": [(b"authorization", f"Bearer {token}".encode())]}
    started = time.process_time()
    for _ in range(CHECKS):
        assert await auth(HTTPConnection(scope))
    return (time.process_time() - started) / CHECKS


async def measure(server: Server, rounds: int) -> None:
    """On a turn with no chunks, which is the cheapest. Each turn is by an end user."""
    with Issuer() as issuer:
        issuer.keys.append(public_jwk("ec"))
        auth = JwtAuth(issuer=issuer.url, audience=AUDIENCE)
        flags = "--auth-issuer", issuer.url, "--auth-audience", AUDIENCE
        async with ours(server.url) as without, ours(server.url, *flags) as with_login:

            async def turn(replica: object) -> float:
                return (await turn_cost(server, replica, {"chunks": 0}, issuer.token))["server"]

            samplers = {
                "A turn with no login": functools.partial(turn, without),
                "A turn with a login": functools.partial(turn, with_login),
                "Checking an RS256 token": lambda: check_cost(auth, issuer.token("ada")),
                "Checking an ES256 token": lambda: check_cost(auth, issuer.token("ada", "ec")),
            }
            await interleave(samplers, 1)  # each process loads the agent and the keys
            costs = await interleave(samplers, rounds)
    plain, logged_in, *checks = costs.values()

    def ratio(samples: list[float]) -> float:
        return statistics.median(each / base for each, base in zip(samples, plain, strict=True))

    rows = ([name, milliseconds(each.p50), f"{ratio(each):.1%}"] for name, each in costs.items())
    print_table(["", "Server CPU, ms", "Of a turn with no login"], rows)
    print_table(
        ["Measure", "Target", "Measured", "Result"],
        [
            target("Checking a token, % of a turn", 100 * max(map(ratio, checks)), most=5),
            target("A turn with a login over one without", ratio(logged_in), most=1.05),
        ],
    )
