"""`oarlock bench`."""

import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from oarlock.api.saving.translated_layer import TranslatedLayer, load
from oarlock.cli.samples import Shapes, arrays, largest_difference, sample
from oarlock.formats.files import weights

_ROUNDS = 10  # The engines take turns, so that a busy spell of the machine slows both.


def bench(model: str, seconds: float, shapes: Shapes, as_json: bool) -> str:
    if not 0 < seconds < math.inf:
        raise ValueError("--seconds must be a positive number")
    loaded = load(model)
    feed, expected = sample(loaded, "forward", shapes)
    tensors = [paddle.to_tensor(array) for array in feed.values()]
    predictor = _predictor(loaded)
    paddle.seed(0)
    start = time.perf_counter()
    result = loaded(*tensors)
    first_call = time.perf_counter() - start
    difference = largest_difference(arrays(result), expected, "the compiled model")
    engines = [lambda: loaded(*tensors), lambda: predictor.run(tensors)]
    rounds = [[_fastest(run, seconds / _ROUNDS) for run in engines] for _ in range(_ROUNDS)]
    compiled, baseline = map(min, zip(*rounds, strict=True))
    inputs = {name: list(array.shape) for name, array in feed.items()}
    if as_json:
        times = {"oarlock": compiled, "paddle_inference": baseline, "first_call": first_call}
        return json.dumps({"inputs": inputs, "seconds": times, "difference": difference}, indent=2)
    return "\n".join(
        [
            *(f"Input {name}: {shape}" for name, shape in inputs.items()),
            f"oarlock           {compiled * 1e3:10.3f} ms  (first call {first_call:.2f} s)",
            f"Paddle Inference  {baseline * 1e3:10.3f} ms",
            f"Speed-up          {baseline / compiled:10.2f}x",
        ]
    )


def _fastest(run: Callable[[], Any], seconds: float) -> float:
    best, end = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or best == math.inf:
        run()
        best = min(best, time.perf_counter() - start)
    return best


def _predictor(loaded: TranslatedLayer) -> Any:
    """A Paddle Inference predictor. It reads a copy, since it takes only some of our files."""
    method = loaded._method("forward")
    with tempfile.TemporaryDirectory() as folder:
        program, stored = Path(folder, "model.json"), Path(folder, "model.pdiparams")
        program.write_text(method.text, "ascii")
        declared = sorted(method.program.weights.items())
        with stored.open("wb") as file:
            file.writelines(weights.encoded((x.dtype, loaded._weight(k)) for k, x in declared))
        config = paddle.inference.Config(str(program), str(stored))
        config.disable_glog_info()
        return paddle.inference.create_predictor(config)
