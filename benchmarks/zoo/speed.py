"""Times the eval forward of the zoo's models on one thread, and prints a Markdown table.

    python speed.py [--engines eager,oarlock] [--models all] [--only NAME,NAME] [--seconds 0.3]

Engines: eager, jit (paddle.jit with full_graph=True), jit-bytecode, inference (Paddle Inference
with oneDNN, on what paddle.jit saves), oarlock, and frozen (oarlock with freeze=True). A time is
the least of many calls, and the other cells are speed-ups over eager. An engine that raises or
disagrees with eager `fails`. A mean is over the models that the engine runs.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import paddle
from models import Model
from processes import chosen_models, new_parser, rows, words
from reference import arguments, build, compare, numbers

sys.path.append(str(Path(__file__).resolve().parents[1]))
from measuring import least_seconds, print_header, print_row
from paddle_inference import predictor_of

COMPILERS = {
    "jit": ("paddle.jit", {"full_graph": True}),
    "jit-bytecode": ("paddle.jit", {"full_graph": False}),
    "oarlock": ("oarlock", {}),
    "frozen": ("oarlock", {"freeze": True}),
}
ENGINES = ("eager", "inference", *COMPILERS)
LEAST_CALLS = 5


def time_engine(
    model: Model, engine: str, args: argparse.Namespace, folder: str, eager_done: Callable[[], None]
) -> float:
    run = layer = build(model)
    inputs = arguments(model, 0)
    with paddle.set_grad_enabled(model.differentiates):
        want = numbers(layer(*inputs))
        eager_done()
        if engine == "inference":
            run = predictor_of(layer, inputs, folder)
        elif engine in COMPILERS:
            module, options = COMPILERS[engine]
            run = importlib.import_module(module).to_static(layer, **options)
        run(*inputs)
        compare(want, numbers(run(*inputs)), engine)
        return least_seconds(lambda: run(*inputs), args.seconds, LEAST_CALLS)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--engines", type=words, default="jit,inference,oarlock,frozen")
    parser.add_argument("--seconds", type=float, default=0.3, help="of calls, for each cell")
    args = parser.parse_args()
    if not set(args.engines) <= set(ENGINES):
        parser.error(f"--engines takes {', '.join(ENGINES)}")
    chosen = chosen_models(parser, args)
    ratios: dict[str, list[float]] = {engine: [] for engine in args.engines if engine != "eager"}
    print_header("Model", "eager", *ratios)
    for model, (eager, *others) in rows(time_engine, chosen, ["eager", *ratios], args):
        cells = [f"{eager.detail * 1e3:.3g} ms" if eager.kind == "pass" else "fails"]
        for gains, verdict in zip(ratios.values(), others, strict=True):
            if eager.kind == verdict.kind == "pass":
                gains.append(eager.detail / verdict.detail)
                cells.append(f"{gains[-1]:.2f}x")
            else:
                cells.append("fails")
        print_row(model.name, *cells)
    means = [
        f"{statistics.geometric_mean(gains):.2f}x ({len(gains)} of {len(chosen)})" if gains else ""
        for gains in ratios.values()
    ]
    print_row("Geometric mean", "", *means)


if __name__ == "__main__":
    main()
