"""Functions of Paddle's whose own code a graph cannot hold, or only for a constant size or list."""

from typing import Any

import numpy as np
import paddle

from oarlock.host.kernels import kernel_named

_select = kernel_named("where").function
_accuracy = kernel_named("accuracy").function


def row(tensor: Any, index: int) -> Any:
    return tensor[index]


def item_of_listed(layers: Any, index: int) -> Any:
    return list(layers)[index]


def unbind(tensor: Any, axis: int) -> list[Any]:
    before = (slice(None),) * axis
    return [tensor[(*before, index)] for index in range(tensor.shape[axis])]


def broadcast_shape(a: Any, b: Any) -> list[int]:
    a, b = [1] * (len(b) - len(a)) + list(a), [1] * (len(a) - len(b)) + list(b)
    return [broadcast_size(m, n) for m, n in zip(a, b, strict=True)]


def broadcast_size(a: int, b: int) -> int:
    if is_surely(a == 1):
        return b
    if is_surely(b == 1) or a == b or b == 1:
        return a
    if a != 1:
        raise ValueError(f"Broadcast dimension mismatch: {a} and {b}.")
    return b


def is_surely(flag: bool) -> bool:
    """While tracing, false for a test on sizes that would take a guard or a fork to settle."""
    return flag


def where(condition: Any, x: Any, y: Any) -> Any:
    """`paddle.where`, without its test for broadcasting, which would guard on every size 1."""
    x, y = [paddle.to_tensor(arg) if np.isscalar(arg) else arg for arg in (x, y)]
    shape = broadcast_shape(broadcast_shape(x.shape, y.shape), condition.shape)
    return _select(*[_broadcast(arg, shape) for arg in (condition, x, y)])


def _broadcast(x: Any, shape: list[int]) -> Any:
    pairs = zip(x.shape, shape, strict=False)
    fits = x.ndim == len(shape) and False not in [is_surely(a == b) for a, b in pairs]
    return x if fits else paddle.broadcast_to(x, shape)


def set_value(tensor: Any, value: Any) -> None:
    if isinstance(value, np.ndarray):
        value = paddle.to_tensor(value)
    if tensor.shape != value.shape or tensor.dtype != value.dtype:
        raise AssertionError("`set_value` is given another shape or dtype than the tensor has")
    with paddle.no_grad():
        tensor.copy_(value, True)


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
