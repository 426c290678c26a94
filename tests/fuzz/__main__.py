"""Holds random programs against eager, and prints each that goes wrong, made small, as a script."""

import argparse
import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import sys
import time

from fuzz.engines import prepare
from fuzz.search import Examiner, try_seed


@functools.cache
def _examiners():
    return Examiner(), Examiner()


def _try(seed):
    return try_seed(*_examiners(), seed)


def _in_order(seeds, jobs):
    forking = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(jobs, forking) as pool:
        # Enough are under way that shrinking one holds up no other process.
        futures = (pool.submit(_try, seed) for seed in seeds)
        pending = collections.deque(itertools.islice(futures, 100 * jobs - 99))
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=1000, help="how many seeds")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    options = parser.parse_args()
    prepare()
    counts, clean, start = collections.Counter(), 0, time.monotonic()
    seeds = range(options.first, options.first + options.programs)
    for done, (words, finding) in enumerate(_in_order(seeds, options.jobs), 1):
        counts.update(words)
        clean = 0 if finding else clean + 1
        if finding:
            print(finding, end="\n\n", flush=True)
        if done % 50 == 0 or done == len(seeds):
            rate = f"{done / (time.monotonic() - start):.1f} a second"
            listed = ", ".join(f"{count} {word}" for word, count in sorted(counts.items()))
            progress = f"{done} programs, {rate}, {clean} since the last finding: {listed}"
            print(progress, file=sys.stderr, flush=True)
    return counts["findings"] > 0


sys.exit(main())
