"""Checks that run before the kernels which kill the process on indices out of range."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph import DType
from oarlock.host.eager import Tensor
from oarlock.ops.subscripts import addressed_axes, picks_after_new_axis, picks_from_reversed
from oarlock.ops.traits import GETITEM, SETITEM


def _check_range(index: Any, size: int) -> None:
    array = index.numpy() if isinstance(index, Tensor) else index
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of range for an axis of size {size}")


def _check_subscript(x: Any, subscript: Any, *_: Any, **__: Any) -> None:
    shape = x.shape
    for axis, item in addressed_axes(subscript, len(shape)):
        # Paddle itself checks an index with no axes, which it reads as a Python int.
        if getattr(item, "shape", None) and axis < len(shape):
            _check_range(item, shape[axis])


def _check_index_put(*args: Any, **kwargs: Any) -> None:
    x: Any = args[0] if args else kwargs.get("x", kwargs.get("input"))
    indices = args[1] if len(args) > 1 else kwargs["indices"]
    for axis, item in addressed_axes(tuple(indices), len(x.shape)):
        if axis < len(x.shape):
            _check_range(item, x.shape[axis])


def _check_places(x: Any, indices: Any, axis: int, **_: Any) -> None:
    """Only the Python function checks this, and made-up sizes do not go through it."""
    for own, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False)):
        if count > size and own != axis % len(x.shape):
            raise IndexError(f"indices of shape {indices.shape} do not fit a tensor of {x.shape}")


def _check_pivots(lu: Any, pivots: Any, *_: Any) -> None:
    *batch, rows, columns = lu.shape
    if list(pivots.shape) != [*batch, min(rows, columns)]:
        raise IndexError(f"pivots of shape {pivots.shape} do not fit a matrix of {lu.shape}")
    if ((pivots < 1) | (pivots > rows)).numpy().any():
        raise IndexError(f"a pivot is not within 1..{rows}")


_CHECKS: dict[str, Callable[..., None]] = {
    GETITEM: _check_subscript,
    SETITEM: _check_subscript,
    "index_put": _check_index_put,
    "take_along_axis": _check_places,
    "put_along_axis": lambda x, indices, values, axis, *_: _check_places(x, indices, axis),
    "lu_unpack": _check_pivots,
    "lu_solve": lambda b, lu, pivots, trans: _check_pivots(lu, pivots),
}


_DIE_OF_ZERO = re.compile(
    r".*(div|remainder|mod).*"
    r"|lu_solve|lu_unpack_?"  # Pivots count from 1.
    r"|warpctc|warprnnt|edit_distance|viterbi_decode"  # They read the last step of each sequence.
)


def only_safe_element(kernel: str, dtype: DType) -> float | None:
    """What a made-up operand must be filled with, if the usual ones could kill the process."""
    kernel = kernel.removeprefix("legacy.")
    if dtype.is_integer:
        return 1 if _DIE_OF_ZERO.fullmatch(kernel) else None
    # A box at 1 lies beyond the last cell of the grid.
    return 0.5 if dtype.is_float and kernel in ("yolo_loss", "yolov3_loss") else None


_CHECK_THEIR_SIZES = re.compile(r".*(roi_|_nms|proposals|yolo_box|segment_pool|send_u).*|warpctc")


def checks_its_sizes(kernel: str) -> bool:
    """Whether a kernel with an integer operand has been seen to survive sizes that do not fit."""
    return _CHECK_THEIR_SIZES.fullmatch(kernel) is not None


def why_unsafe_to_probe(kernel: str, args: tuple[Any, ...]) -> str | None:
    """Some calls may kill the process whatever the elements of their operands are."""
    if kernel in ("warpctc", "edit_distance") and any(x is None for x in args[2:4]):
        return f"`{kernel}` is given no lengths"
    if kernel == "class_center_sample" and args[5] != 1:
        return f"`{kernel}` is spread over several ranks"
    if kernel in (GETITEM, SETITEM) and picks_from_reversed(args[1]):
        return "a tensor index stands beside a reversed slice"
    if kernel == SETITEM and picks_after_new_axis(args[1]):
        return "a tensor index stands after `None` in a write"
    return None


def hazard_check(kernel: str) -> Callable[..., None] | None:
    """A function of the kernel's arguments that raises what the kernel should have raised."""
    return _CHECKS.get(kernel) or _CHECKS.get(kernel.removesuffix("_"))
