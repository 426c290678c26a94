"""The shapes of results of kernels that slide a window or resample, for sizes that are symbols."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oarlock.graph import Shape, Size, Value
from oarlock.ops.formula_table import only_if
from oarlock.ops.formulas.resampling import interpolated_shape


def _spatial(x: Value, layout: str) -> Shape:
    return x.shape[1:-1] if layout.endswith("C") else x.shape[2:]


def _laid_out(x: Value, layout: str, spatial: Sequence[Size], channels: Size | None) -> Shape:
    is_last = layout.endswith("C")
    channels = x.shape[-1 if is_last else 1] if channels is None else channels
    return (x.shape[0], *spatial, channels) if is_last else (x.shape[0], channels, *spatial)


def _total_paddings(paddings: Sequence[int], count: int, algorithm: str) -> list[int]:
    if algorithm == "VALID":
        return [0] * count
    if len(paddings) == count:
        return [2 * padding for padding in paddings]
    return [paddings[2 * axis] + paddings[2 * axis + 1] for axis in range(count)]


def _positions(
    sizes: Shape,
    spans: Sequence[Size],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str,
    ceil_mode: bool = False,
) -> list[Size]:
    """How many places a window takes along each axis."""
    if algorithm == "SAME":
        return [(size + step - 1) // step for size, step in zip(sizes, strides, strict=True)]
    totals = _total_paddings(paddings, len(sizes), algorithm)
    return [
        (size + padding - span + (step - 1) * ceil_mode) // step + 1
        for size, span, step, padding in zip(sizes, spans, strides, totals, strict=True)
    ]


def _spans(weight: Value, dilations: Sequence[int]) -> list[Size]:
    return [gap * (size - 1) + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]


def _convolution(x: Value, weight: Value, *options: Any, depthwise: bool = False) -> list[Shape]:
    strides, paddings, algorithm, dilations, groups, layout = options
    spans = _spans(weight, groups if depthwise else dilations)
    spatial = _positions(_spatial(x, layout), spans, strides, paddings, algorithm)
    return [_laid_out(x, layout, spatial, weight.shape[0])]


def _depthwise_with_bias(x: Value, weight: Value, bias: Any, *options: Any) -> list[Shape]:
    return _convolution(x, weight, *options, depthwise=True)


def _transposed_convolution(x: Value, weight: Value, *options: Any) -> list[Shape]:
    strides, paddings, extra, wanted, algorithm, groups, dilations, layout = options
    only_if(algorithm != "SAME" and not isinstance(wanted, Value))
    sizes, spans = _spatial(x, layout), _spans(weight, dilations)
    totals = _total_paddings(paddings, len(sizes), algorithm)
    spatial = [
        (size - 1) * strides[axis] - totals[axis] + spans[axis] + (extra[axis] if extra else 0)
        for axis, size in enumerate(sizes)
    ]
    return [_laid_out(x, layout, wanted or spatial, weight.shape[1] * groups)]


def _pooling(x: Value, window: Any, strides: Any, paddings: Any, *options: Any) -> list[Shape]:
    ceil_mode, _, layout, _, is_global, is_adaptive, algorithm = options[:7]
    only_if(not isinstance(window, Value))
    sizes = _spatial(x, layout)
    if is_global or is_adaptive:
        return [_laid_out(x, layout, [1] * len(sizes) if is_global else window, None)]
    spatial = _positions(sizes, window, strides, paddings, algorithm, ceil_mode)
    return [_laid_out(x, layout, spatial, None)]


def _pooling_with_index(x: Value, *options: Any) -> list[Shape]:
    *window, is_global, is_adaptive, ceil_mode = options
    return 2 * _pooling(x, *window, ceil_mode, True, "NCHW", "max", is_global, is_adaptive, "")


def _unpooling(x: Value, places: Value, *options: Any) -> list[Shape]:
    return [(*x.shape[:2], *options[3])]


def _deformable_convolution(x: Value, offsets: Value, weight: Value, *_: Any) -> list[Shape]:
    return [(x.shape[0], weight.shape[0], *offsets.shape[2:])]


def _yolo_boxes(x: Value, sizes: Value, anchors: Any, classes: int, *_: Any) -> list[Shape]:
    count = len(anchors) // 2 * x.shape[2] * x.shape[3]
    return [(x.shape[0], count, 4), (x.shape[0], count, classes)]


def _interpolation(x: Value, *options: Any) -> list[Shape]:
    return [interpolated_shape(x, *options)]


SHAPE_RULES: dict[str, Callable[..., list[Shape]]] = {
    "conv2d": _convolution,
    **dict.fromkeys(["depthwise_conv2d", "conv3d"], partial(_convolution, depthwise=True)),
    **dict.fromkeys(["depthwise_conv2d_bias", "depthwise_conv3d_bias"], _depthwise_with_bias),
    **dict.fromkeys(
        ["conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose"],
        _transposed_convolution,
    ),
    **dict.fromkeys(["pool2d", "pool3d", "lp_pool2d"], _pooling),
    **dict.fromkeys(["max_pool2d_with_index", "max_pool3d_with_index"], _pooling_with_index),
    **{f"{k}_interp": _interpolation for k in ("nearest", "linear", "bilinear", "bicubic")},
    "trilinear_interp": _interpolation,
    **dict.fromkeys(["unpool", "unpool3d"], _unpooling),
    "deformable_conv": _deformable_convolution,
    "yolo_box": _yolo_boxes,
}
