"""What the kernels of earlier releases computed, where today's compute something else.

Each function takes the arguments of today's kernel. It is all traced.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from oarlock.formats.files.program import ENDLESS, INTERPOLATIONS, Release
from oarlock.host.kernels import kernel_named

_divide = kernel_named("divide").function
_floor_divide = kernel_named("floor_divide").function
_remainder = kernel_named("remainder").function
_grid_sample = kernel_named("grid_sample").function
_strided_slice = kernel_named("strided_slice").function
_yolo_kernel = kernel_named("yolo_box").function
_matrix_rank = kernel_named("matrix_rank").function

# The first releases that do as today's does.
PYTHON_SLICES: Release = (3, 0)
TRUE_DIVISION: Release = (3, 0)
FLOORING: Release = (2, 5)
SIGN_OF_DIVISOR: Release = (2, 0)
ZERO_RANK: Release = (2, 5)

NARROWER_RESULTS = ("sum", "one_hot")
"""Ops whose result had another dtype before Paddle 3, which the file declares."""


def _is_inexact_and_negative(x: Any, y: Any) -> Any:
    return (_remainder(x, y) != 0) & ((x < 0) != (y < 0))


def _truncated_quotient(x: Any, y: Any) -> Any:
    return _floor_divide(x, y) + _is_inexact_and_negative(x, y).astype(x.dtype)


def _quotient(x: Any, y: Any) -> Any:
    return _truncated_quotient(x, y) if x.is_integer() and y.is_integer() else _divide(x, y)


def _truncated_remainder(x: Any, y: Any) -> Any:
    rest = _remainder(x, y)
    return paddle.where(_is_inexact_and_negative(x, y), rest - y, rest)


def _round_away(x: Any, decimals: int = 0) -> Any:
    """`round`, with ties going away from zero."""
    if x.is_integer():
        return x
    if decimals:
        power = 10.0 ** abs(decimals)
        return _round_away(x * power) / power if decimals > 0 else _round_away(x / power) * power
    whole = paddle.trunc(x)
    return paddle.where(paddle.abs(x - whole) == 0.5, whole + paddle.sign(x), paddle.round(x))


def _hardshrink(x: Any, threshold: float) -> Any:
    """`hardshrink`, in which the threshold itself gives zero."""
    return x * (paddle.abs(x) > threshold).astype(x.dtype)


def _sample_grid(x: Any, grid: Any, mode: str, padding: str, align_corners: bool) -> Any:
    """`grid_sample`, in which a tie goes to the pixel away from zero. Points move there first."""
    if mode == "nearest":
        sizes = x.shape[2:][::-1]
        columns = [_snapped(grid[..., i], n, padding, align_corners) for i, n in enumerate(sizes)]
        grid = paddle.stack(columns, -1)
    return _grid_sample(x, grid, mode, padding, align_corners)


def _snapped(places: Any, size: int, padding: str, align_corners: bool) -> Any:
    span, start = (size - 1, 0.0) if align_corners else (size, 0.5)
    if span == 0:
        return places
    pixels = (places + 1) * (span / 2) - start
    if padding == "reflection":
        turned = paddle.abs(pixels + start) % (2.0 * span)
        pixels = paddle.minimum(turned, 2.0 * span - turned) - start
    if padding != "zeros":
        pixels = pixels.clip(0, size - 1)
    return (_round_away(pixels) + start) * (2 / span) - 1


def reversed_end(end: int, step: int) -> int:
    """An old slice's end in Python's terms. Backwards, -1 lies before the first element."""
    return -ENDLESS if step < 0 and end == -1 else end


def _slice_of_paddle_1(x: Any, axes: list[int], starts: Any, ends: Any, steps: Any) -> Any:
    """`strided_slice`, where -1 up to 0 is the last element. That is how index -1 is written."""
    ends = [
        ENDLESS if step > 0 and start == -1 and end == 0 else reversed_end(end, step)
        for start, end, step in zip(starts, ends, steps, strict=True)
    ]
    return _strided_slice(x, axes, starts, ends, steps)


def _slice_of_paddle_2(x: Any, axes: list[int], starts: Any, ends: Any, steps: Any) -> Any:
    """`strided_slice`, where going backwards a bound before the first element is taken for 0."""
    starts, ends = list(starts), list(ends)
    for i, axis in enumerate(axes):
        if steps[i] < 0:
            size = x.shape[axis]
            starts[i] = 0 if starts[i] < -1 and starts[i] < -size else starts[i]
            ends[i] = 0 if ends[i] < -1 and ends[i] < -size else ends[i]
    return _slice_of_paddle_1(x, axes, starts, ends, steps)


def _interpolation(name: str) -> Callable[..., Any]:
    kernel = kernel_named(name).function

    def interpolate(x: Any, size: Any, sizes: Any, scale_tensor: Any, *options: Any) -> Any:
        layout, depth, height, width, scales, *rest = options
        spatial = x.shape[1:-1] if layout.endswith("C") else x.shape[2:]
        if len(scales) == len(spatial):
            scales = [_scale_for(n, scale) for n, scale in zip(spatial, scales, strict=True)]
        return kernel(x, size, sizes, scale_tensor, layout, depth, height, width, scales, *rest)

    return interpolate


def _scale_for(size: int, scale: float) -> float:
    """A scale that gives the old size: a float32 product, which may round up, as 10 * 0.7 does."""
    if float(scale * 64).is_integer() or int(np.float32(size * scale)) == int(size * scale):
        return scale
    return (int(size * scale) + 1) / size * (1 + 2**-50)


def _yolo_box(x: Any, *options: Any) -> Any:
    if x.shape[2] != x.shape[3]:
        raise ValueError("Paddle 1 saved this model, and its `yolo_box` needs a square input")
    return _yolo_kernel(x, *options)


# For each op, the releases that changed it and what it was before each, the oldest first.
_HISTORY: dict[str, list[tuple[Release, Callable[..., Any]]]] = {
    "divide": [(TRUE_DIVISION, _quotient)],
    "floor_divide": [(FLOORING, _truncated_quotient)],
    "remainder": [(SIGN_OF_DIVISOR, _truncated_remainder)],
    "round": [((2, 0), kernel_named("round").function), ((3, 1), _round_away)],
    "yolo_box": [((2, 0), _yolo_box)],
    "matrix_rank": [((3, 1), lambda *arguments: _matrix_rank(*arguments).astype("int32"))],
    "hardshrink": [((3, 1), _hardshrink)],
    "grid_sample": [((3, 2), _sample_grid)],
    "strided_slice": [((2, 0), _slice_of_paddle_1), (PYTHON_SLICES, _slice_of_paddle_2)],
    **{name: [((3, 3), _interpolation(name))] for name in INTERPOLATIONS},
}


def old_kernel(name: str, release: Release) -> Callable[..., Any] | None:
    """The op as that release computed it, or None if today's kernel does the same."""
    return next((kernel for until, kernel in _HISTORY.get(name, ()) if release < until), None)


def with_rank(x: Any, rank: int) -> Any:
    """`x` with the axis of size 1 that a reduction left before there were 0-d tensors."""
    return x.unsqueeze(-1) if x is not None and x.ndim == rank - 1 else x
