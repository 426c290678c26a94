"""Runs a race: times each workload under each engine in a process of its own, and prints a table.

That process is the racing script again, perhaps in an environment that has only PyTorch or only
Paddle. So those scripts import either one inside the function that needs it.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from measuring import print_header, print_row

NAMES = [
    "policy",
    "sinkhorn",
    "recurrent",
    "gated_norm",
    "encoder",
    "decoder",
    "mobilenet",
    "resnet",
    "train_mlp",
    "train_recurrent",
    "train_poisson",
    "train_encoder",
    "train_resnet",
]
PEERS = ["torch", "inductor", "onnxruntime", "openvino"]
INFERENCE_ONLY = ["inference", "onnxruntime", "openvino"]
SECONDS, WARM_UP_STEPS, LEAST_STEPS = 1.0, 3, 5


def measure(name, engine, threads, seconds, make_step):
    with tempfile.TemporaryDirectory() as scratch:
        step, check = make_step(name, engine, threads, scratch)
        times = []
        while len(times) < WARM_UP_STEPS + LEAST_STEPS or sum(times[WARM_UP_STEPS:]) < seconds:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        if check:
            check(step)
        return {"ms": statistics.median(times[WARM_UP_STEPS:]) * 1e3, "first": times[0]}


def race(name, engine, threads, warm):
    """One cell: {"ms", "first"} and if asked "warm", or {"error"}."""
    with tempfile.TemporaryDirectory() as cache:
        cell = run_cell(name, engine, threads, SECONDS, cache)
        if not warm or "error" in cell:
            return cell
        again = run_cell(name, engine, threads, 0, cache)
        return again if "error" in again else cell | {"warm": again["first"]}


def run_cell(name, engine, threads, seconds, cache):
    if name.startswith("train_") and engine in INFERENCE_ONLY:
        return {"error": "n/a"}
    python = os.environ.get("PEERS_PYTHON", sys.executable) if engine in PEERS else sys.executable
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    env |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    env |= {"TORCHINDUCTOR_CACHE_DIR": cache, "OARLOCK_CACHE_DIR": cache}
    command = [python, sys.argv[0], "--cell", name, engine, str(threads), str(seconds)]
    try:
        done = subprocess.run(
            command, check=False, env=env, capture_output=True, text=True, timeout=400
        )
    except subprocess.TimeoutExpired:
        return {"error": "timeout"}
    with contextlib.suppress(IndexError, ValueError):
        return json.loads(done.stdout.splitlines()[-1])
    print(name, engine, done.stderr.strip()[-300:], file=sys.stderr)
    return {"error": "fails"}


def cell_text(cell):
    firsts = ", ".join(f"{cell[key]:.2f}" for key in ("first", "warm") if key in cell)
    return cell.get("error") or f"{cell['ms']:.3g} ({firsts})"


def main(description, makers, default_engines, default_names):
    """`makers[engine](name, engine, threads, folder)` gives a step, and a check of it or None."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("--engines", default=default_engines)
    parser.add_argument("--only", default=",".join(default_names))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--cell", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cell:
        name, engine, threads, seconds = options.cell
        cell = measure(name, engine, int(threads), float(seconds), makers[engine])
        print("\n" + json.dumps(cell))
        return
    engines = options.engines.split(",")
    if not set(engines) <= set(makers):
        parser.error(f"--engines takes {', '.join(makers)}")
    print_header("workload", *engines)
    for name in options.only.split(","):
        cells = [race(name, engine, options.threads, options.warm) for engine in engines]
        print_row(name, *map(cell_text, cells))
