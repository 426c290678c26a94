"""Paddle's convolutions, as the composites that a target expands."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Shape, Size, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_sizes, at_least, same, static
from oarlock.ops.formulas.idioms import move_axis
from oarlock.ops.formulas.sliding import (
    Sliding,
    as_ints,
    laid_out,
    spatial_shape,
    total_paddings,
    window_counts,
)
from oarlock.ops.registry import (
    SAFE_IF_FITTING,
    TOTAL,
    GradKernel,
    Options,
    formula,
    only_if,
    shape_rule,
)

_TRANSPOSED = ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")


def _channels_last(x: Value, layout: str, channels: int) -> Value:
    only_if(x.dtype.is_float and x.rank > 2 and 0 not in x.shape)
    image = x if layout.endswith("C") else move_axis(x, 1, x.rank - 1)
    only_if(same(image.shape[-1], channels))
    return p.broadcast(image, (*image.shape[:-1], channels))


def _in_layout(image: Value, layout: str) -> Value:
    return image if layout.endswith("C") else move_axis(image, image.rank - 1, 1)


def _attrs(sliding: Sliding, groups: int, padded: Shape, counts: Shape) -> dict[str, Any]:
    window = {"strides": sliding.strides, "dilations": sliding.dilations, "before": sliding.before}
    return {**window, "padded": padded, "counts": counts, "groups": groups}


def _sliding(spatial: Shape, taps: Sequence[int], options: Options) -> Sliding:
    padding = options.paddings, options.padding_algorithm
    return Sliding.over(spatial, tuple(taps), options.strides, options.dilations, *padding)


def _spans(weight: Value, dilations: Sequence[int]) -> list[Size]:
    return [gap * (size - 1) + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]


def _check_windows(x: Any, weight: Any, *rest: Any) -> None:
    """Checks that a window fits. With channels last, an empty convolution divides by zero."""
    strides, paddings, algorithm, first, second, layout = rest[:6]
    if not layout.endswith("C") or algorithm == "SAME":
        return
    dilations = first if isinstance(first, list | tuple) else second  # The other is the groups.
    totals = total_paddings(paddings, len(strides), algorithm)
    for axis, size in enumerate(x.shape[1:-1]):
        span = dilations[axis] * (weight.shape[2 + axis] - 1) + 1
        if span - size - totals[axis] >= strides[axis]:
            raise IndexError(f"a window of {span} does not fit an axis of size {size}")


_FORWARD: dict[str, Any] = {
    "safety": SAFE_IF_FITTING | TOTAL,
    "check": _check_windows,
    "is_native_only": True,
}


@shape_rule("conv2d", "conv3d", "depthwise_conv2d")
def convolved_shape(x: Value, weight: Value, options: Options) -> list[Shape]:
    given, spans = spatial_shape(x, options.data_format), _spans(weight, options.dilations)
    padding = options.paddings, options.padding_algorithm
    spatial = window_counts(given, spans, options.strides, *padding)
    return [laid_out(x, options.data_format, spatial, weight.shape[0])]


@formula("conv2d", "conv3d", **_FORWARD, grad_kernel=GradKernel(2))
@formula("depthwise_conv2d", **_FORWARD)
def convolution(x: Value, weight: Value, options: Options) -> Value:
    groups, layout = as_constant(options.groups), options.data_format
    outputs, inputs, *taps = map(static, weight.shape)
    only_if(0 not in weight.shape and groups > 0 and outputs % groups == 0)
    image = _channels_last(x, layout, inputs * groups)
    spatial = image.shape[1:-1]
    sliding = _sliding(spatial, taps, options)
    attrs = _attrs(sliding, groups, sliding.padded(spatial), sliding.counts(spatial))
    return _in_layout(p.convolve.emit(image, weight, **attrs), layout)


@shape_rule(
    "depthwise_conv2d_bias",
    "depthwise_conv3d_bias",
    check=lambda x, weight, _, *rest: _check_windows(x, weight, *rest),
)
def shape_with_bias(x: Value, weight: Value, bias: Any, options: Options) -> list[Shape]:
    return convolved_shape(x, weight, options)


@shape_rule("deformable_conv")
def deformed_shape(x: Value, offsets: Value, weight: Value, *_: Any) -> list[Shape]:
    return [(x.shape[0], weight.shape[0], *offsets.shape[2:])]


@shape_rule(*_TRANSPOSED)
def transposed_shape(x: Value, weight: Value, options: Options) -> list[Shape]:
    strides, extra, wanted = options.strides, options.output_padding, options.output_size
    only_if(options.padding_algorithm != "SAME" and not isinstance(wanted, Value))
    given, spans = spatial_shape(x, options.data_format), _spans(weight, options.dilations)
    totals = total_paddings(options.paddings, len(given), options.padding_algorithm)
    spatial = [
        (size - 1) * strides[axis] - totals[axis] + spans[axis] + (extra[axis] if extra else 0)
        for axis, size in enumerate(given)
    ]
    return [laid_out(x, options.data_format, wanted or spatial, weight.shape[1] * options.groups)]


@formula(
    "conv2d_transpose",
    "conv3d_transpose",
    safety=SAFE_IF_FITTING | TOTAL,
    is_native_only=True,
    grad_kernel=GradKernel(2),
)
@formula("depthwise_conv2d_transpose", safety=SAFE_IF_FITTING, is_native_only=True)
def transposed_convolution(x: Value, weight: Value, options: Options) -> Value:
    groups, layout = as_constant(options.groups), options.data_format
    extra, wanted = options.output_padding, options.output_size
    inputs, _, *taps = map(static, weight.shape)
    only_if(0 not in weight.shape and groups > 0 and inputs % groups == 0)
    image = _channels_last(x, layout, inputs)
    spatial = image.shape[1:-1]
    sliding = _sliding(spatial, taps, options)
    axes = zip(spatial, sliding.strides, sliding.spans, strict=True)
    reached = [(size - 1) * step + span for size, step, span in axes]
    least = [n - a - b for n, a, b in zip(reached, sliding.before, sliding.after, strict=True)]
    more = [a - b for a, b in zip(as_sizes(wanted), least, strict=False)] or as_ints(extra, 0)
    more = more or (0,) * len(taps)
    only_if(len(more) == len(taps) and all(at_least(size, 1) for size in least))
    only_if(
        all(
            at_least(n, 0) and at_least(s - 1, n)
            for n, s in zip(more, sliding.strides, strict=True)
        )
    )
    padded = tuple(n + m for n, m in zip(reached, more, strict=True))
    counts = tuple(as_sizes(wanted) or [n + m for n, m in zip(least, more, strict=True)])
    attrs = _attrs(sliding, groups, padded, counts)
    return _in_layout(p.convolve_transposed.emit(image, weight, **attrs), layout)
