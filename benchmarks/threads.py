"""Times workloads on one thread and on two by turns, in one process.

    python benchmarks/threads.py [--only encoder,resnet] [--seconds 10]

A shared machine changes from second to second, so each round gives a gain of its own. It also
runs a loop on registers alone on one core and on two, which shows what the machine has to give.
"""

import argparse
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

from measuring import print_header, print_row
from peak import spinner
from race import paddle_step

import oarlock


def seconds_on(count, step):
    oarlock.set_num_threads(count)
    step()
    return statistics.median(timeit.repeat(step, number=1, repeat=3))


def quartiles(values):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="encoder,resnet,train_encoder,train_resnet")
    parser.add_argument("--seconds", type=float, default=10)
    options, (spin, _), pool = parser.parse_args(), spinner(), ThreadPoolExecutor(2)

    def spinning(count):
        def long_spin(_):
            timeit.timeit(spin, number=5)

        return timeit.timeit(lambda: list(pool.map(long_spin, range(count))), number=1)

    print_header(
        "Workload", "One thread, ms", "Two", "Gain (quartiles)", "Gain of a loop on registers"
    )
    for name in options.only.split(","):
        step, _ = paddle_step(name, "oarlock-frozen", 1, None)
        step()
        rounds, end = [], time.perf_counter() + options.seconds
        while time.perf_counter() < end:
            one, two = seconds_on(1, step), seconds_on(2, step)
            rounds.append((one, two, one / two, 2 * spinning(1) / spinning(2)))
        ones, twos, gains, bounds = zip(*rounds, strict=True)
        times = [f"{statistics.median(samples) * 1e3:.3g}" for samples in (ones, twos)]
        print_row(f"`{name}`", *times, quartiles(gains), quartiles(bounds))


if __name__ == "__main__":
    main()
