"""Times whole AdamW steps on one rank and on two, and models more ranks from what it measures.

    python benchmarks/distributed.py [--workload train_encoder] [--steps 60]

Each rank has one thread and a batch of its own, and they meet on 127.0.0.1.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

from loopback import start_ranks
from measuring import print_header, print_row

WARM_UP = 5
LINKS = {"10 Gb/s": 10e9 / 8, "100 Gb/s": 100e9 / 8}
LATENCY = 50e-6  # Assumed, for one message from machine to machine.
SMALL_COLLECTIVES = 2  # The roll call and the report.


def timed(function, count):
    """The median wall time of a call, and the least CPU time, gloo's own thread included."""
    walls, cpus = [], []
    for _ in range(WARM_UP + count):
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return statistics.median(walls[WARM_UP:]), min(cpus[WARM_UP:])


def measure_on_this_rank(workload, steps, shards):
    import paddle
    import paddle.distributed as dist
    from workloads import WORKLOADS

    import oarlock
    from oarlock.distributed.ranks import buckets_of, bytes_of

    oarlock.set_num_threads(1)
    paddle.seed(dist.get_rank())
    net, args = WORKLOADS[workload]()
    parameters = [x for x in net.parameters() if not x.stop_gradient]
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=parameters)
    strategy = {"sharding": {"enable": shards}, "full_graph": True}
    model = oarlock.distributed.to_static(net, None, lambda loss: loss, optimizer, strategy)
    step, cpu = timed(lambda: model(args, []), steps)
    sizes = [sum(bytes_of(parameters[i]) for i in bucket) for bucket in buckets_of(parameters)]
    found = {"step": step, "cpu": cpu, "samples": args[0].shape[0], "buckets": sizes}
    if dist.get_world_size() > 1:
        buckets = [paddle.zeros([size // 4]) for size in sizes]
        found["reduce"], _ = timed(lambda: list(map(dist.all_reduce, buckets)), steps)
    print(json.dumps(found))


def measure(count, options, shards=False):
    arguments = [__file__, "--rank", f"--workload={options.workload}", f"--steps={options.steps}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = start_ranks(count, arguments + ["--shards"] * shards, **pipes)
    outputs = [rank.communicate() for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit("\n".join(errors for _, errors in outputs))
    return json.loads(outputs[0][0].splitlines()[-1])


def modelled_step(one, two, count, link):
    """Rings reduce after the backward pass, at the speed of the link or of gloo."""
    size = sum(two["buckets"])
    copies = max(0, two["step"] - one["step"] - two["reduce"])
    travel = 2 * (count - 1) / count * size / min(link, size / two["reduce"])
    waits = 2 * (count - 1) * LATENCY * (len(two["buckets"]) + SMALL_COLLECTIVES)
    return one["step"] + copies + travel + waits


def modelled_gain(one, two, count, link, calls):
    """Of `calls` that accumulate, all but the last make only the small collectives."""
    accumulating = one["step"] + 2 * (count - 1) * LATENCY * SMALL_COLLECTIVES
    spent = modelled_step(one, two, count, link) + (calls - 1) * accumulating
    return count * calls * one["step"] / spent


def print_model(one, two):
    print("\nA model, not a measurement. Samples a second against one rank:\n")
    columns = [(name, calls) for name in LINKS for calls in (1, 8)]
    print_header("Ranks", *(f"{name}, k_steps={calls}" for name, calls in columns))
    for count in (2, 4, 8, 16, 32, 64):
        gains = [modelled_gain(one, two, count, LINKS[name], calls) for name, calls in columns]
        print_row(count, *(f"{gain:.1f}x" for gain in gains))


def report(options):
    one, two = measure(1, options), measure(2, options)
    rows = [("1", 1, one), ("2", 2, two), ("2, sharded", 2, measure(2, options, shards=True))]
    print_header("Ranks", "Step, ms", "Least CPU time, ms", "Samples a second", "Against one rank")
    for name, count, figures in rows:
        times = f"{figures['step'] * 1e3:.1f}", f"{figures['cpu'] * 1e3:.1f}"
        rate, gain = (
            count * figures["samples"] / figures["step"],
            count * one["step"] / figures["step"],
        )
        print_row(name, *times, f"{rate:.0f}", f"{gain:.2f}x")
    size, buckets = sum(two["buckets"]) / 1e6, len(two["buckets"])
    print(f"\n{size:.1f} MB in {buckets} buckets take {two['reduce'] * 1e3:.1f} ms to reduce.")
    print_model(one, two)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="train_encoder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--shards", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        measure_on_this_rank(options.workload, options.steps, options.shards)
    else:
        report(options)
