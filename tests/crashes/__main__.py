"""Crashes runs of generated agent trees at every point, and compares them with undisturbed ones."""

import argparse
import asyncio
import gc
import logging
import re
import sys
import time
import warnings
from collections import Counter

from support.servers import Server

from crashes.search import Search

parser = argparse.ArgumentParser(prog="make crashes ARGS=", description=__doc__)
parser.add_argument("--seed", type=int, default=1, help="of the first tree; the next has one more")
parser.add_argument("--trees", type=int, default=50)
parser.add_argument("--only", metavar="STOP", help="as a fault names it; also shows the log")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
logging.disable(logging.NOTSET if arguments.only else logging.CRITICAL)


async def main(search):
    started, tally, obstacles, faulty = time.perf_counter(), Counter(), Counter(), 0
    for seed in range(arguments.seed, arguments.seed + arguments.trees):
        result = await search.examine(seed, arguments.only)
        tally += result.tally
        for text, count in result.obstacles.items():
            obstacles[re.sub(r"\b[a-z]\d+\b", "X", text)] += count
        if result.faults:
            faulty += 1
            print(result.report(), end="\n\n", flush=True)
    for name, count in [*sorted(tally.items()), *obstacles.most_common()]:
        print(f"{count:>9,}  {name}")
    print(f"{faulty} trees with faults in {time.perf_counter() - started:.0f} s")
    return faulty


gc.freeze()
gc.set_threshold(50_000)
with Server() as server:
    sys.exit(bool(asyncio.run(main(Search(server)))))
