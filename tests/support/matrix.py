"""Which back ends a test runs on. Its fixture and its marker decide.

Marker               make test          make test-all
(none)               the first USUAL    all USUAL
one_backend          the first USUAL    the same
one_backend(NAME)    NAME               the same
every_backend        all USUAL          EVERY
"""

import pytest

from support import servers

SINGLE_SERVERS = list(servers.binaries()) or ["server"]
SERVER = SINGLE_SERVERS[0]

# The client has code of its own for each of these. "partitioned" is a cluster with four partitions.
USUAL = {
    "backend": [SERVER, "partitioned", "embedded"] if servers.binaries() else ["embedded"],
    "real": [SERVER, "partitioned"],
    "extremes": [SERVER, "partitioned"],
    "start_server": [SERVER],
}
# The others differ only in the server behind them. "cluster" has one partition.
EVERY = {
    "backend": [*SINGLE_SERVERS, "cluster", "partitioned", "embedded"],
    "real": [*SINGLE_SERVERS, "cluster", "partitioned"],
    "extremes": USUAL["extremes"],
    "start_server": SINGLE_SERVERS,
}


def backends(fixture, test):
    """The parameters of `fixture` for one test function."""
    quick, names = USUAL[fixture][:1], USUAL[fixture]
    if test.get_closest_marker("every_backend"):
        quick, names = USUAL[fixture], EVERY[fixture]
    elif marker := test.get_closest_marker("one_backend"):
        quick = names = marker.args or quick
    if test.config.getoption("every_backend"):
        names = EVERY[fixture]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
