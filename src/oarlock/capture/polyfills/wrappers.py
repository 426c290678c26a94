"""What some functions of Paddle's compute, in ops that a graph can hold."""

from typing import Any

import paddle

from oarlock.host.kernels import kernel_named

_accuracy = kernel_named("accuracy").function


def narrow(input: Any, dim: int, start: Any, length: int) -> Any:
    if isinstance(start, paddle.Tensor):
        if start.ndim or start.dtype not in (paddle.int32, paddle.int64):
            raise AssertionError("start must be a 0-d tensor of integers")
        start = start.item()
    if not input.ndim or length < 0:
        raise AssertionError("narrow() needs a tensor with axes, and a length of 0 or more")
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= size - length:
        raise AssertionError("narrow() is given a range that the axis does not hold")
    return input[(*[slice(None)] * (dim % input.ndim), slice(first, first + length))]


def parameters_to_vector(parameters: Any, name: Any = None) -> Any:
    parts = [parameters[i].detach().reshape([-1]) for i in range(len(parameters))]
    vector = paddle.concat(parts)
    vector.stop_gradient = False
    return vector


def accuracy(scores: Any, label: Any, k: int) -> Any:
    label = label.astype("int64") if label.dtype == paddle.int32 else label
    return _accuracy(*paddle.topk(scores, k), label)[0]
