import pytest
from support.desk import Gate
from support.issuer import Issuer
from support.serving import served

from redis_sessions import RedisSessionService


@pytest.fixture
def service(server):
    return RedisSessionService(server.url)


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
async def replicas(server, request):
    """Two, with the options that the test's module names."""
    options = request.module.OPTIONS
    async with (
        served(RedisSessionService(server.url), **options) as a,
        served(RedisSessionService(server.url), **options) as b,
    ):
        yield a, b
