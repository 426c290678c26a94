"""What the benchmarks share: the timing loop, and printing Markdown tables."""

import time


def least_seconds(run, seconds, calls=1, clock=time.perf_counter):
    """The time of the fastest call, out of at least `calls` that last at least `seconds`."""
    times, end = [], clock() + seconds
    while (start := clock()) < end or len(times) < calls:
        run()
        times.append(clock() - start)
    return min(times)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
