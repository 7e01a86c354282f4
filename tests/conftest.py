import contextlib
import gc
import os
import uuid

import fakeredis
import pytest
from hypothesis import HealthCheck, settings
from support import matrix, postgres, servers
from support.archives import Database
from support.backend import Backend
from support.helpers import processes
from support.needs import need
from support.wire import Wire

from redis_sessions._redis import endpoint, transport

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests must never reach a real model, or a store that the environment names.
OURS = "REDIS_URL", "REDIS_SESSIONS_ENCRYPTION_KEYS", "REDIS_SESSIONS_ARCHIVE"
for variable in ("GOOGLE_API_KEY", "GEMINI_API_KEY", *OURS):
    os.environ.pop(variable, None)

# Named from the checkout's root, as Python 3.11's forkserver does not get pytest's path.
processes.set_forkserver_preload(["redis_sessions", "tests.support.preloaded"])

# The longest files start first, so that no worker is left with one at the end.
LONGEST = (
    *("test_crashes", "test_runs_under_faults"),
    *("test_chaos", "test_durability", "test_failover", "test_packaging", "test_simulation"),
    *("test_chat_page", "test_slow_networks", "test_runs", "test_chat_routes", "test_partitions"),
)
NO_SERVER = f"no redis-server or valkey-server 7 or later is on PATH; {servers.INSTALL_HINT}"


def pytest_addoption(parser):
    parser.addoption(
        "--every-backend", action="store_true", help="repeat each test on all of its back ends"
    )


def pytest_generate_tests(metafunc):
    for fixture in metafunc.fixturenames:
        if fixture in matrix.USUAL:
            names = matrix.backends(fixture, metafunc.definition)
            metafunc.parametrize(fixture, names, indirect=True)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    for reason in sorted(set(reasons)):
        terminalreporter.write_line(f"{reasons.count(reason)} tests: {reason}", yellow=True)


@pytest.fixture(autouse=True)
def _short_collector_pauses():
    """A full collection of all that earlier tests imported can outlast a test's call_timeout."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def has_server():
    need(servers.binaries(), NO_SERVER)


@pytest.fixture
def server(has_server):
    with servers.Server() as started:
        yield started


@pytest.fixture(scope="session")
def open_backend():
    """Opens a back end by name. Servers start on first use and are shared."""
    running = {}

    def open_backend(name):
        if name == "embedded":
            url = f"embedded://{uuid.uuid4().hex}"
            server = endpoint.from_url(url)[0].settings["server"]
            return Backend(url, [fakeredis.FakeRedis(server=server, protocol=2)])
        need(servers.binaries(), NO_SERVER)
        kind = "cluster" if name == "partitioned" else name
        if kind not in running:
            binary = servers.binaries().get(kind)
            started = servers.Server(binary=binary) if binary else servers.Cluster()
            running[kind] = stack.enter_context(started)
        for node in running[kind].primaries():
            node.admin.flushall()
        return Backend.on(running[kind], partitions=4 if name == "partitioned" else 1)

    with contextlib.ExitStack() as stack:
        yield open_backend


def backend_fixture(params=None):
    @pytest.fixture(params=params)
    async def fixture(request, open_backend):
        async with open_backend(request.param) as opened:
            yield opened

    return fixture


simple = backend_fixture(["embedded"])
partitioned = backend_fixture(["partitioned"])
# support/matrix.py lists the back ends of these three, and of start_server.
backend = backend_fixture()
real = backend_fixture()
extremes = backend_fixture()


@pytest.fixture
def start_server(request, has_server):
    """Starts servers that a test may configure, break or restart."""
    binary = servers.binaries()[request.param]
    with contextlib.ExitStack() as stack:
        yield lambda *config: stack.enter_context(servers.Server(*config, binary=binary))


@pytest.fixture
def service(backend):
    return backend.service()


@pytest.fixture
def wire():
    wire = Wire()
    with transport.using(wire):
        yield wire
    assert wire.all_fired, "a planned fault never happened"


@pytest.fixture(scope="session")
def postgres_server():
    need(postgres.binaries_folder(), postgres.INSTALL_HINT)
    with postgres.postgres() as url:
        yield url


@pytest.fixture
def sqlite(tmp_path):
    return Database.in_file(tmp_path / "archive.db")


@pytest.fixture(params=["sqlite", "postgresql"])
async def database(request, sqlite):
    """An empty database for an archive."""
    if request.param == "sqlite":
        return sqlite
    return await Database.new_on(request.getfixturevalue("postgres_server"))
