"""Functions of Paddle's whose own code would force a symbolic size or list to a constant."""

from typing import Any

import numpy as np
import paddle

from oarlock.host.kernels import kernel_named

_select = kernel_named("where").function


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
