"""Damages saved models, and prints each case that is not read safely or refused clearly."""

import argparse
import collections
import sys
from pathlib import Path

from fuzz.readers.models import model_named, names
from fuzz.readers.search import search, warm_up
from fuzz.readers.trial import write


def main():
    parser = argparse.ArgumentParser("python -m fuzz.readers", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=10_000, help="how many seeds")
    parser.add_argument("--models", nargs="+", choices=names(), default=names(), metavar="NAME")
    parser.add_argument("--keep", type=Path, help="a folder for the files of each finding")
    options = parser.parse_args()
    models, counts = [model_named(name) for name in options.models], collections.Counter()
    warm_up(models)
    for seed, case, outcome in search(models, range(options.first, options.first + options.cases)):
        counts[outcome.word] += 1
        if outcome.fault:
            line = f"{seed} {case.model.name} | {outcome.fault} | {'; '.join(case.notes)}"
            print(ascii(line)[1:-1], flush=True)
            if options.keep:
                write(case.files, options.keep / str(seed))
        if counts.total() % 1000 == 0 or counts.total() == options.cases:
            listed = ", ".join(f"{count} {word}" for word, count in sorted(counts.items()))
            print(f"{counts.total()} cases: {listed}", file=sys.stderr, flush=True)
    return counts["findings"] > 0


sys.exit(main())
