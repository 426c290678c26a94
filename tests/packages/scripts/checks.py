"""What the scripts beside this hold their results against. They know only `paddle.jit`."""

import logging
import random
from pathlib import Path

import numpy as np
import paddle


class _Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def seed():
    paddle.seed(1), np.random.seed(1), random.seed(1)


def trains_alike(name, train, tolerance=5e-2):
    """`train(to_static)` gives the model's weights before and after. Prints what was compiled."""
    logging.getLogger("oarlock").addHandler(log := _Log())
    paddle.jit.set_verbosity(1)
    steps = []
    for to_static in (False, True):
        seed()
        with paddle.utils.unique_name.guard():
            before, after = train(to_static)
        steps.append(after - before)
    error = np.linalg.norm(steps[1] - steps[0]) / np.linalg.norm(steps[0])
    assert error < tolerance, error
    graphs = sum(line.startswith("Compiled") for line in log.lines)
    print(f"checked: {name} trains, graphs={graphs} breaks={len(log.lines) - graphs}", flush=True)


def weights(model):
    """Without batch norm's statistics, whose large steps would hide a wrong gradient."""
    return np.concatenate([x.numpy().ravel() for x in model.parameters() if not x.stop_gradient])


def deploys_alike(name, prefix, feed, expected, tolerance=1e-3):
    """`feed` has the arrays by name, or as a list. Prints which inputs were saved."""
    assert '"oarlock"' in Path(f"{prefix}.json").read_text()
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.disable_onednn()
    predictor = paddle.inference.create_predictor(config)
    names = predictor.get_input_names()
    inputs = [feed[input_name] for input_name in names] if isinstance(feed, dict) else feed
    for input_name, array in zip(names, inputs, strict=True):
        predictor.get_input_handle(input_name).copy_from_cpu(array)
    predictor.run()
    inferred = [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]
    loaded = paddle.jit.load(prefix)(*map(paddle.to_tensor, inputs))
    for results in (inferred, paddle.utils.flatten(loaded)):
        for got, want in zip(results, paddle.utils.flatten(expected), strict=True):
            np.testing.assert_allclose(np.array(got), want.numpy(), tolerance, tolerance)
    print(f"checked: {name} exports, inputs={','.join(names)}", flush=True)
