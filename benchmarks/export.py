"""Measures saved models. docs/benchmarks.md has the figures.

python benchmarks/export.py inference [WORKLOAD ...]   # our file against paddle.jit's
python benchmarks/export.py weights [MEGABYTES ...]    # time and memory of save and load
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import paddle
from measuring import least_seconds, print_header, print_row
from paddle import nn
from paddle.static import InputSpec
from workloads import FREE_AXES, WORKLOADS

import oarlock

ROUNDS, SECONDS_PER_ROUND = 40, 0.05
WIDTH = 2048  # A layer of 16 MiB.


def free_spec(name, arguments):
    return [
        InputSpec([None if i in FREE_AXES[name] else n for i, n in enumerate(x.shape)], x.dtype)
        for x in arguments
    ]


def default_predictor(path):
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    return paddle.inference.create_predictor(config)


def inference(names, folder):
    print_header("Workload", "`paddle.jit`'s file", "Our file", "Ratio", "`oarlock.load`")
    for name in names or FREE_AXES:
        paddle.seed(0)
        layer, arguments = WORKLOADS[name]()
        layer.eval()
        ours, theirs = folder / f"{name}_ours", folder / f"{name}_theirs"
        oarlock.save(layer, ours, free_spec(name, arguments))
        try:
            paddle.jit.save(layer, str(theirs), free_spec(name, arguments))
        except Exception as error:
            print_row(name, f"fails: {type(error).__name__}", "", "", "")
            continue
        runs = [partial(default_predictor(path).run, list(arguments)) for path in (theirs, ours)]
        runs.append(partial(oarlock.load(theirs), *arguments))
        rounds = [[least_seconds(run, SECONDS_PER_ROUND) for run in runs] for _ in range(ROUNDS)]
        a, b, c = (min(times) * 1e3 for times in zip(*rounds, strict=True))
        print_row(name, f"{a:.3f} ms", f"{b:.3f} ms", f"{b / a:.2f}", f"{c:.3f} ms")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def one_step(step, megabytes, path):
    """In a process of its own. The time is the CPU's, and the peak includes the weights."""
    before = peak_megabytes()
    if step == "save":
        count = round(int(megabytes) * 2**20 / (4 * WIDTH**2))
        layer = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))
    start = time.process_time()
    oarlock.save(layer, path, [InputSpec([None, WIDTH])]) if step == "save" else oarlock.load(path)
    print(f"{time.process_time() - start:.2f} s | {peak_megabytes() - before:.0f} MiB |", end=" ")


def weights(sizes, folder):
    print_header("Weights", "Save", "Peak", "Load", "Peak")
    for megabytes in sizes or ("96", "256", "512", "1024"):
        print(f"| {megabytes} MiB |", end=" ", flush=True)
        for step in ("save", "load"):
            command = [sys.executable, "-W", "ignore", __file__, step, megabytes, folder / "model"]
            subprocess.run(command, check=True)
        print()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["inference" | "weights" as what, *rest]:
            with tempfile.TemporaryDirectory() as scratch:
                {"inference": inference, "weights": weights}[what](rest, Path(scratch))
        case ["save" | "load", _, _]:
            one_step(*sys.argv[1:])
        case _:
            sys.exit(__doc__)
