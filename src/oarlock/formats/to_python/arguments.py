"""Refuses the arguments from a file that Paddle's kernels take on trust, and would die of.

An attribute is checked when the model is loaded. What hangs on a tensor is checked by the loaded
function, since the types that a file declares may be untrue. Those checks are traced, and so cost
nothing at a call as long as they ask only for ranks, dtypes and sizes that no model leaves free.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import paddle

from oarlock.formats.errors import Malformed
from oarlock.formats.files.program import INTERPOLATIONS, Operation
from oarlock.graph import DType
from oarlock.host.signatures import OpParameter

# Kernels divide by these, or step by them.
_POSITIVE = {
    *("strides", "dilations", "groups", "group", "num", "kernel_sizes"),
    *("upscale_factor", "downscale_factor", "hidden_size", "num_layers"),
    *("deformable_groups", "im2col_step"),
}
_GATES = {"LSTM": 4, "GRU": 3}
_MOST_LEVELS = 100  # Of a pyramid, as in Paddle's own function.
_MOST_SAMPLES = 1024  # Along one side of a bin.


def check_attribute(op: str, parameter: OpParameter, value: Any) -> None:
    items = value if isinstance(value, list) else [value]
    is_typed = parameter.kind != "dtype" or isinstance(value, DType | None)
    if not is_typed or (parameter.name in _POSITIVE and any(item < 1 for item in items)):
        raise Malformed(f"its op {op!r} has {value!r} as its {parameter.name}")


def check_sizes(operation: Operation, name: str, items: list[Any]) -> None:
    """Refuses negative sizes, whose product could pass for a count of elements."""
    is_window = name == "kernel_size" and not operation.attrs.get("global_pooling")
    least = 0 if is_window else -1  # A shape may leave a size to the op.
    if (is_window or name == "shape") and any(isinstance(x, int) and x < least for x in items):
        raise Malformed(f"its op {operation.name!r} has a negative size in its {name}")


@cache
def guarded(op: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, behind a check of its arguments if it needs one."""
    if (fits := _FITS.get(op)) is None:
        return kernel
    message = f"the saved model gives its op {op!r} arguments that do not fit it"

    def checked(*arguments: Any) -> Any:
        if not fits(*arguments):
            raise ValueError(message)
        return kernel(*arguments)

    return checked


def _are_integers(*tensors: Any) -> bool:
    return all(x is None or x.dtype in (paddle.int32, paddle.int64) for x in tensors)


def _are_boxes(x: Any) -> bool:
    return x.ndim == 2 and x.shape[1] == 4


def _convolution(dilations_at: int) -> Callable[..., bool]:
    def fits(*arguments: Any) -> bool:
        return len(arguments[dilations_at]) == arguments[0].ndim - 2

    return fits


def _deformable(x: Any, offsets: Any, weight: Any, mask: Any, *options: Any) -> bool:
    _, _, dilations = options[:3]
    return len(dilations) == 2 and 0 not in weight.shape


def _flatten(x: Any, start: int, stop: int) -> bool:
    rank = max(x.ndim, 1)
    return -rank <= start < rank and -rank <= stop < rank


def _fourier(x: Any, axes: list[int], *_: Any) -> bool:
    return 0 < len(axes) == len(set(axes)) and all(-x.ndim <= axis < x.ndim for axis in axes)


def _interpolation(x: Any, size: Any, sizes: Any, *_: Any) -> bool:
    return _are_integers(size, *(sizes or ()))


def _pool_with_index(x: Any, window: Any, strides: Any, paddings: Any, *flags: bool) -> bool:
    is_global = flags[0]
    return is_global or min(window, default=0) > 0


def _rnn(x: Any, state: Any, weights: Any, lengths: Any, _: Any, *options: Any) -> bool:
    _, is_bidirectional, _, hidden, layers, mode = options[:6]
    ways, rows = 1 + is_bidirectional, hidden * _GATES.get(mode, 1)
    if len(weights) != 4 * ways * layers:
        return False
    half = len(weights) // 2  # The matrices come first, and then the biases.
    return all(
        weight.ndim == (2 if position < half else 1) and weight.shape[0] == rows
        for position, weight in enumerate(weights)
    )


def _box_coder(priors: Any, spreads: Any, targets: Any, *_: Any) -> bool:
    return priors.dtype == targets.dtype


def _by_level(boxes: Any, counts: Any, first: int, last: int, *_: Any) -> bool:
    return _are_boxes(boxes) and _are_integers(counts) and 0 <= last - first < _MOST_LEVELS


def _proposals(scores: Any, deltas: Any, shapes: Any, *_: Any) -> bool:
    is_ranked = scores.ndim == deltas.ndim == 4 and shapes.ndim == 2
    return is_ranked and deltas.shape[1] == 4 * scores.shape[1] and shapes.shape[1] >= 2


def _roi_align(x: Any, boxes: Any, counts: Any, *options: Any) -> bool:
    _, _, _, samples, _ = options
    return _are_boxes(boxes) and _are_integers(counts) and samples <= _MOST_SAMPLES


def _suppression(boxes: Any, scores: Any, counts: Any, *_: Any) -> bool:
    return scores.ndim == 3 or counts is not None


_FITS: dict[str, Callable[..., bool]] = {
    "conv2d": _convolution(5),
    **dict.fromkeys(["conv3d", "depthwise_conv2d"], _convolution(6)),
    **dict.fromkeys(
        ["conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose"], _convolution(8)
    ),
    "deformable_conv": _deformable,
    "flatten": _flatten,
    **dict.fromkeys(["fft_r2c", "fft_c2r", "fft_c2c"], _fourier),
    **dict.fromkeys(INTERPOLATIONS, _interpolation),
    **dict.fromkeys(["max_pool2d_with_index", "max_pool3d_with_index"], _pool_with_index),
    "index_put": lambda x, *_: x.ndim > 0,
    "pad3d": lambda x, paddings, mode, *_: mode in ("constant", "reflect", "replicate", "circular"),
    "unpool": lambda x, places, window, strides, paddings, size, _: len(size) > 0,
    "rnn": _rnn,
    "box_coder": _box_coder,
    "distribute_fpn_proposals": _by_level,
    "generate_proposals": _proposals,
    "roi_align": _roi_align,
    "multiclass_nms3": _suppression,
    "matrix_nms": lambda boxes, scores, least, most, *_: most != 0,
}
