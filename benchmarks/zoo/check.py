"""Compares a jit with eager Paddle on real models from Paddle's own packages (see setup.sh).

    python check.py [--jit paddle.jit] [--models all] [--only NAME,NAME] [--check source,save]

bytecode  to_static(full_graph=False) in eval mode: two inputs of different batch and size, then new
          values in the first shape, which alone tests a jit that runs eagerly while it traces
source    the same with full_graph=True
train     two steps, the second with new data and weights: outputs, gradients, norms' statistics
save      save with None for each size in which the two inputs differ, load, all three inputs
onnx      the same with export_onnx and ONNX Runtime (oarlock only)
graphs    counts graphs, breaks and host calls; fails unless there is one graph (oarlock only)
eager     no jit: the model runs, repeats itself and is not vacuous (not run by default)

Weights are random. Times are seconds of the first and the second call, or of saving and loading
and of the first call. The exit status is 1 if anything failed or a model is broken in eager mode.
"""

from __future__ import annotations

import argparse
import collections
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from models import Model
from paddle import nn
from processes import chosen_models, new_parser, rows, words
from reference import (
    CALLS,
    Mismatch,
    arguments,
    build,
    compare,
    eager_outputs,
    eager_steps,
    infer,
    input_spec,
    nudged,
    train_step,
    trainable,
)

CHECKS = ("bytecode", "source", "train", "save")
OARLOCK_CHECKS = (*CHECKS, "onnx", "graphs")


def check_eager(model: Model) -> None:
    want, layer = eager_outputs(model)[0], build(model)
    paddle.seed(1)
    compare(want, infer(model, layer, 0), "not repeatable")
    try:
        compare(want, infer(model, layer, 0, seed=1), "")
    except Mismatch:
        pass
    else:
        raise Mismatch("vacuous: outputs do not depend on the input")
    if model.trains:
        want, layer = eager_steps(model)[0], trainable(model)
        paddle.seed(1)
        compare(want, train_step(model, layer, layer), "train step not repeatable")


def count_graphs(model: Model, compiled: nn.Layer) -> str:
    import oarlock

    with paddle.set_grad_enabled(model.differentiates):
        report = oarlock.explain(compiled, *arguments(model, 0))
    print(report)
    graphs, breaks = len(report.graphs), len(report.breaks)
    counts = f"graphs {graphs}, breaks {breaks}, host calls {len(report.host_calls)}"
    if graphs != 1 or breaks:
        raise RuntimeError("; ".join([counts, *map(str, report.breaks[:1])]))
    return counts


def in_onnx_runtime(path: str) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{path}.onnx", options)

    def run(*inputs: paddle.Tensor) -> Any:
        pairs = zip(session.get_inputs(), inputs, strict=True)
        return [*map(paddle.to_tensor, session.run(None, {x.name: y.numpy() for x, y in pairs}))]

    return run


def run_check(
    model: Model, check: str, args: argparse.Namespace, folder: str, eager_done: Callable[[], None]
) -> str:
    """Returns the times or the counts, or raises."""
    times: list[float] = []
    note = ""
    clock = time.process_time if args.cpu_time else time.perf_counter
    jit, path = importlib.import_module(args.jit), str(Path(args.keep or folder, model.name))
    options = {"backend": args.backend} if args.backend else {}

    def timed(function: Callable[..., Any], *values: Any) -> Any:
        start = clock()
        result = function(*values)
        times.append(clock() - start)
        return result

    def exported(layer: nn.Layer) -> Callable[..., Any]:
        if check == "onnx":
            jit.export_onnx(layer, path, input_spec(model))
            return in_onnx_runtime(path)
        jit.save(layer, path, input_spec=input_spec(model))
        return jit.load(path)

    if check == "eager":
        timed(check_eager, model)
    elif check == "graphs":
        layer = build(model)
        eager_done()
        return count_graphs(model, jit.to_static(layer, **options))
    elif check == "train":
        wants, layer = eager_steps(model), trainable(model)
        eager_done()
        compiled = jit.to_static(layer, full_graph=args.train_mode == "source", **options)
        for step, want in enumerate(wants):
            got = timed(train_step, model, layer, compiled, step)
            try:
                compare(want, got, f"train step {step}")
            except Mismatch:  # Rounding may decide a ReLU, in eager too.
                compare(want, got, f"train step {step}", eager_steps(nudged(model))[step])
                note = ", within eager's own spread"
    else:
        wants, layer = eager_outputs(model), build(model)
        eager_done()
        if check in ("save", "onnx"):
            compiled = timed(exported, layer)
        else:
            compiled = jit.to_static(layer, full_graph=check == "source", **options)
        for index, (call, want) in enumerate(zip(CALLS, wants, strict=True)):
            compare(want, timed(infer, model, compiled, *call), f"input {index}")
    return "+".join(f"{seconds:.1f}" for seconds in times[:2]) + "s" + note


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--jit", default="oarlock", help="module that has to_static, save and load")
    parser.add_argument("--check", type=words)
    parser.add_argument("--backend", help="for to_static")
    parser.add_argument("--train-mode", choices=CHECKS[:2], default="bytecode")
    parser.add_argument("--cpu-time", action="store_true", help="CPU seconds, for a busy machine")
    parser.add_argument("--keep", type=Path, help="folder to keep the saved models in")
    args = parser.parse_args()
    known = OARLOCK_CHECKS if args.jit == "oarlock" else CHECKS
    checks = args.check or known
    if not set(checks) <= {*known, "eager"}:
        parser.error(f"--check takes {', '.join(known)} and eager")
    if importlib.util.find_spec(args.jit) is None:
        parser.error(f"no module {args.jit}")
    importlib.import_module(args.jit)  # Once, for all the forks.
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    totals: collections.Counter[str] = collections.Counter()
    for model, verdicts in rows(run_check, chosen_models(parser, args), checks, args):
        totals.update(verdict.kind for verdict in verdicts)
        cells = [f"{check}={verdict}" for check, verdict in zip(checks, verdicts, strict=True)]
        print(f"{model.name:21}", *cells, sep="  ", flush=True)
    failed = totals["FAIL"] + totals["BROKEN"]
    print(f"{totals['pass']} passed, {failed} failed, {totals['n/a']} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
