"""Measures this package beside its peers, and prints the figures of docs/performance.md."""

import argparse
import asyncio
import logging
import resource
import warnings

import archive
import artifacts
import counter
import holds
import login
import long_sessions
import memory
import run_index
import runs
import serving
from support import postgres
from support.helpers import processes
from support.servers import Server

PARTS = (
    "sessions",
    "serving",
    "login",
    "runs",
    "index",
    "memory",
    "artifacts",
    "long",
    "holds",
    "archive",
    "counter",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50, help="scales the number of samples")
    parser.add_argument("--only", choices=PARTS, help="one part of the benchmark")
    arguments = parser.parse_args()
    if arguments.rounds < 5:
        parser.error("--rounds must be 5 or more")
    parts = [arguments.only] if arguments.only else PARTS
    if {"sessions", "archive"} & set(parts) and not postgres.binaries_folder():
        parser.error(postgres.INSTALL_HINT)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    sockets = 8192 if hard_limit == resource.RLIM_INFINITY else min(8192, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (sockets, hard_limit))
    processes.set_forkserver_preload(["support.preloaded"])
    with Server() as server:
        print(f"Redis {server.admin.info()['redis_version']}, {arguments.rounds} rounds\n")
    if "sessions" in parts:
        import sessions  # only this part needs the peers

        with Server() as server, postgres.postgres() as postgres_url:
            asyncio.run(sessions.measure(server, postgres_url, arguments.rounds))
    if "archive" in parts:
        with Server() as server, postgres.postgres() as postgres_url:
            asyncio.run(archive.measure(server, postgres_url, arguments.rounds))
    on_redis_alone = {
        "serving": serving,
        "login": login,
        "runs": runs,
        "index": run_index,
        "memory": memory,
        "artifacts": artifacts,
        "long": long_sessions,
        "holds": holds,
        "counter": counter,
    }
    for name, part in on_redis_alone.items():
        if name in parts:
            with Server() as server:
                asyncio.run(part.measure(server, arguments.rounds))
