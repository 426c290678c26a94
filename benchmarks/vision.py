"""Times one network of each family in `paddle.vision.models`, at batch 1 and 16, on one thread.

    python benchmarks/vision.py [--only resnet50,vgg11] [--batches 1,16]

A time is the least of a second of calls. The other cells are speed-ups over eager, and say so if
the result differs from eager's.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import paddle
from measuring import least_seconds, print_header, print_row
from paddle_inference import predictor_of

import oarlock

NETWORKS = [
    "alexnet",
    "densenet121",
    "googlenet",
    "inception_v3",
    "mobilenet_v1",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "resnet50",
    "resnext50_32x4d",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
    "vgg11",
    "wide_resnet50_2",
]
ENGINES = {
    "Paddle Inference": predictor_of,
    "oarlock": lambda net, args, folder: oarlock.to_static(net),
    "`freeze=True`": lambda net, args, folder: oarlock.to_static(net, freeze=True),
}


def timed(run, x):
    """The least seconds, and the first result."""
    result = None

    def call():
        nonlocal result
        result = run(x)

    seconds = least_seconds(call, 1)
    return seconds, np.array(result[0] if isinstance(result, list) else result)


def measure(name, batch):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Paddle Inference prints its passes.
    paddle.set_grad_enabled(False)

    def build():
        paddle.seed(0)
        net = getattr(paddle.vision.models, name)()
        net.eval()
        return net

    side = 299 if name == "inception_v3" else 224
    x = paddle.randn([batch, 3, side, side])
    eager, want = timed(build(), x)
    ratios, marks = [], []
    for prepare in ENGINES.values():
        with tempfile.TemporaryDirectory() as folder:
            run = prepare(build(), [x], folder)
            run(x)
            seconds, got = timed(run, x)
        error = np.linalg.norm(np.float64(got) - want) / np.linalg.norm(np.float64(want))
        ratios.append(eager / seconds)
        marks.append("" if error < 1e-3 else ", differs")
    return eager, ratios, marks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(NETWORKS))
    parser.add_argument("--batches", default="1,16")
    options, rows = parser.parse_args(), []
    print_header("Network", "Batch", "Eager", *ENGINES)
    for name in options.only.split(","):
        for batch in map(int, options.batches.split(",")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                eager, ratios, marks = process.submit(measure, name, batch).result()
            rows.append(ratios)
            cells = [f"{x:.1f}x{mark}" for x, mark in zip(ratios, marks, strict=True)]
            print_row(name, batch, f"{eager * 1e3:.0f} ms", *cells)
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    print_row("Geometric mean", "", "", *(f"{mean:.1f}x" for mean in means))


if __name__ == "__main__":
    main()
