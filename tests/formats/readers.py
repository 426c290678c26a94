"""Runs saved models under oarlock and under the tools that deploy them. All take arrays."""

import numpy as np
import onnx
import onnxruntime
import paddle
from harness.comparing import same

import oarlock


def arrays(result):
    return [np.array(x.numpy()) for x in paddle.utils.flatten(result)]


def _layer(loaded):
    return lambda *inputs: arrays(loaded(*map(paddle.to_tensor, inputs)))


def with_oarlock(path):
    return _layer(oarlock.load(path))


def with_paddle_jit(path):
    return _layer(paddle.jit.load(str(path)))


def with_paddle_inference(path):
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    config.disable_onednn()
    predictor = paddle.inference.create_predictor(config)

    def run(*inputs):
        for name, array in zip(predictor.get_input_names(), inputs, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(np.array(array))
        predictor.run()
        return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]

    return run


def with_onnx_runtime(path):
    onnx.checker.check_model(f"{path}.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(f"{path}.onnx", options)
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


PADDLE_READERS = (with_oarlock, with_paddle_jit, with_paddle_inference)
READERS = (*PADDLE_READERS, with_onnx_runtime)


def survives(model, input_spec, calls, folder, readers=READERS, tolerance=1e-4):
    """Saves the model once, and holds every reader against eager on every call."""
    path = folder / "model"
    expected = [arrays(model(*map(paddle.to_tensor, call))) for call in calls]
    oarlock.save(model, path, input_spec)
    if with_onnx_runtime in readers:
        oarlock.export_onnx(model, path, input_spec)
    for reader in readers:
        run = reader(path)
        for call, want in zip(calls, expected, strict=True):
            same(run(*call), want, tolerance, where=reader.__name__)
    return path
