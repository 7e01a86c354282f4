"""Runs writers, a subscriber and agents under random faults, then checks that nothing was lost."""

import argparse
import sys

from support.helpers import processes

from chaos import checker, run
from chaos.runs import checker as runs_checker
from chaos.runs import run as runs

parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
parser.add_argument("--only", choices=("writes", "runs"))
parser.add_argument("--topology", choices=run.TOPOLOGIES, action="append")
parser.add_argument("--seconds", type=float, default=30, help="of writes, for each topology")
parser.add_argument("--runs", type=int, default=1000)
parser.add_argument("--faults", type=int, default=80, help="to spread over the runs")
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()
if not 1 <= arguments.faults <= arguments.runs:
    parser.error("--faults must be from 1 to --runs")
processes.set_forkserver_preload(["support.preloaded"])


def report(title, evidence, problems):
    found = problems(evidence)
    print(f"{title}: {evidence}; {len(found)} problems", *found[:20], sep="\n  ", flush=True)
    return bool(found)


failed = False
if arguments.only != "runs":
    for topology in arguments.topology or ("single", "sentinel", "cluster", "partitioned"):
        evidence = run.run(topology, arguments.seconds, arguments.seed)
        failed |= report(f"writes on {topology}", evidence, checker.problems)
if arguments.only != "writes":
    for topology in arguments.topology or ("sentinel", "cluster"):
        evidence = runs.run(topology, arguments.runs, arguments.faults, arguments.seed)
        failed |= report(f"runs on {topology}", evidence, runs_checker.problems)
        fewer = max(1, arguments.runs // 4), max(1, arguments.faults // 5)
        evidence = runs.run(topology, *fewer, arguments.seed, loses_writes=True)
        failed |= report(f"rollbacks on {topology}", evidence, runs_checker.problems)
sys.exit(failed)
