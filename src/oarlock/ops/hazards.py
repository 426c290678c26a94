"""Checks for kernels that kill the process on a bad index or size. `traits` says whose they are."""

from typing import Any

import numpy as np

from oarlock.host.eager import Tensor
from oarlock.ops.formulas.sliding import total_paddings
from oarlock.ops.subscripts import addressed_axes


def _check_range(index: Any, size: int) -> None:
    array = index.numpy() if isinstance(index, Tensor) else index
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of range for an axis of size {size}")


def check_subscript(x: Any, subscript: Any, *_: Any, **__: Any) -> None:
    shape = x.shape
    for axis, item in addressed_axes(subscript, len(shape)):
        # Paddle itself checks an index with no axes, which it reads as a Python int.
        if getattr(item, "shape", None) and axis < len(shape):
            _check_range(item, shape[axis])


def check_index_put(*args: Any, **kwargs: Any) -> None:
    x: Any = args[0] if args else kwargs.get("x", kwargs.get("input"))
    indices = args[1] if len(args) > 1 else kwargs["indices"]
    for axis, item in addressed_axes(tuple(indices), len(x.shape)):
        if axis < len(x.shape):
            _check_range(item, x.shape[axis])


def check_places(x: Any, indices: Any, axis: int, **_: Any) -> None:
    """Checks the indices' shape. Only the Python function does, and probes bypass it."""
    for dim, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False)):
        if count > size and dim != axis % len(x.shape):
            raise IndexError(f"indices of shape {indices.shape} do not fit a tensor of {x.shape}")


def check_pivots(lu: Any, pivots: Any, *_: Any) -> None:
    *batch, rows, columns = lu.shape
    if list(pivots.shape) != [*batch, min(rows, columns)]:
        raise IndexError(f"pivots of shape {pivots.shape} do not fit a matrix of {lu.shape}")
    if ((pivots < 1) | (pivots > rows)).numpy().any():
        raise IndexError(f"a pivot is not within 1..{rows}")


def check_windows(x: Any, weight: Any, *options: Any) -> None:
    """Checks that a window fits. With channels last, an empty convolution divides by zero."""
    strides, paddings, algorithm, first, second, layout = options[:6]
    if not layout.endswith("C") or algorithm == "SAME":
        return
    dilations = first if isinstance(first, list | tuple) else second  # The other is the groups.
    totals = total_paddings(paddings, len(strides), algorithm)
    for axis, size in enumerate(x.shape[1:-1]):
        span = dilations[axis] * (weight.shape[2 + axis] - 1) + 1
        if span - size - totals[axis] >= strides[axis]:
            raise IndexError(f"a window of {span} does not fit an axis of size {size}")
