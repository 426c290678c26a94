"""Convolution, as products with the windows of an image. Its gradients follow from theirs."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_sizes, at_least, same, static
from oarlock.ops.formulas.idioms import move_axis, swap_last_axes
from oarlock.ops.formulas.sliding import (
    Sliding,
    as_image,
    as_ints,
    crop_image,
    from_image,
    laid_out,
    spatial_shape,
    tap_axes,
    total_paddings,
    window_counts,
)
from oarlock.ops.primitives.convolution import transformed_filters
from oarlock.ops.registry import SAFE_IF_FITTING, TOTAL, GradKernel, formula, only_if, shape_rule

_NARROW = 8
_TRANSPOSED = ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")

# In multiply-adds of a matrix product, for each transformed element.
_IMAGE_COST = 14
_WEIGHT_COST = {True: 7, False: 30}  # By whether the weights are transformed once for all calls.


def _best_tile(image: Value, weight: Value, sliding: Sliding, is_fixed: bool) -> int | None:
    """The side of Winograd's tiles that cost least, or None if the plain sum does."""
    if (sliding.taps, sliding.steps, sliding.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    if any(size not in (0, 1, 2) for size in (*sliding.before, *sliding.after)):
        return None
    batch, height, width = map(sizes.hint, (image.shape[0], *sliding.counts(image.shape[1:-1])))
    outputs, inputs = map(sizes.hint, weight.shape[:2])

    def cost(side: int | None) -> int:
        if side is None:
            return 9 * inputs * outputs * (batch * height * width + _WEIGHT_COST[True])
        tiles = batch * -(-height // side) * -(-width // side)
        products = inputs * outputs * (tiles + _WEIGHT_COST[is_fixed])
        return (side + 2) ** 2 * (products + tiles * (inputs + outputs) * _IMAGE_COST)

    return min([None, 2, 4], key=cost)


def _is_fixed(weight: Value) -> bool:
    """Whether it is a constant, or a view of one, so that rearranging it costs a call nothing."""
    while weight.node is not None and weight.node.op in (p.reshape, p.transpose, p.broadcast):
        (weight,) = weight.node.inputs
    return weight.node is not None and weight.node.op is p.constant


def _with_channels(image: Value, count: int) -> Value:
    only_if(same(image.shape[-1], count))
    return p.broadcast(image, (*image.shape[:-1], count))


def _across_groups(image: Value, weight: Value, sliding: Sliding, groups: int) -> Value:
    """A grouped convolution as a sum, vectorized across groups too narrow for a matrix product."""
    inputs, taps = weight.shape[1], tap_axes(image)
    if inputs != 1:
        grouped = swap_last_axes(p.reshape(image, (*image.shape[:-1], groups, inputs)))
        image = p.reshape(grouped, image.shape)
    patches = sliding.windows(image)
    lead = patches.shape[: taps.start]
    patches = p.reshape(patches, (*lead, 1, *sliding.taps, inputs, groups))
    patches = move_axis(patches, taps.stop + 1, taps.start + 1)
    filters = p.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    filters = p.contiguous(move_axis(filters, 0, filters.rank - 1))
    sums = p.reduce_sum(patches * filters, range(taps.start + 1, taps.stop + 2))
    sums = sums if filters.shape[0] == 1 else p.contiguous(sums)  # And so is its gradient.
    return move_axis(sums, taps.start, sums.rank - 1)


def by_products(patches: Value, weight: Value, taps: range, groups: int) -> Value:
    """A convolution as a matrix product (im2col): `[pixels, groups, outputs of a group]`."""
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    pixels, depth = sizes.product(patches.shape[: taps.start]), sizes.product(weight.shape[1:])
    patches = p.reshape(patches, (*patches.shape[:-1], groups, inputs))
    places, (group, channel) = range(taps.start), range(taps.stop, patches.rank)
    # Whichever operand is smaller is rearranged to suit the other.
    if depth != inputs and sizes.hint(pixels) < sizes.hint(outputs) and not _is_fixed(weight):
        columns = p.transpose(patches, [group, channel, *taps, *places])
        filters = p.reshape(weight, (groups, outputs, depth))
        return move_axis(p.matmul(filters, p.reshape(columns, (groups, depth, pixels))), 2, 0)
    rows = p.reshape(move_axis(patches, group, 0), (groups, pixels, depth))
    filters = p.reshape(move_axis(weight, 1, weight.rank - 1), (groups, outputs, depth))
    return move_axis(p.matmul(rows, swap_last_axes(filters)), 0, 1)


def _spans(weight: Value, dilations: Sequence[int]) -> list[Size]:
    return [gap * (size - 1) + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]


def _check_windows(x: Any, weight: Any, *options: Any) -> None:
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


_FORWARD: dict[str, Any] = {
    "safety": SAFE_IF_FITTING | TOTAL,
    "check": _check_windows,
    "is_native_only": True,
}


@shape_rule("conv2d")
def convolved_shape(x: Value, weight: Value, *options: Any) -> list[Shape]:
    strides, paddings, algorithm, dilations, _, layout = options
    spans = _spans(weight, dilations)
    spatial = window_counts(spatial_shape(x, layout), spans, strides, paddings, algorithm)
    return [laid_out(x, layout, spatial, weight.shape[0])]


@formula("conv2d", **_FORWARD, grad_kernel=GradKernel(2))
def convolution(
    x: Value,
    weight: Value,
    strides: Any,
    paddings: Any,
    algorithm: str,
    dilations: Any,
    groups: Any,
    layout: str,
) -> Value:
    groups = as_constant(groups)
    outputs, inputs, *taps = map(static, weight.shape)
    only_if(0 not in weight.shape and groups > 0 and outputs % groups == 0)
    image = _with_channels(as_image(x, layout), inputs * groups)
    spatial = image.shape[1:-1]
    sliding = Sliding.over(spatial, tuple(taps), strides, dilations, paddings, algorithm)
    if groups == 1 and (side := _best_tile(image, weight, sliding, _is_fixed(weight))):
        before, counts = tuple(map(static, sliding.before)), sliding.counts(spatial)
        operands = image, weight, transformed_filters(weight, side)
        result = p.convolve_3x3.emit(*operands, before=before, counts=counts, is_flipped=False)
        return from_image(result, layout)
    if inputs == 1 < groups or max(inputs, outputs // groups) <= _NARROW <= groups:
        result = _across_groups(image, weight, sliding, groups)
    else:
        result = by_products(sliding.windows(image), weight, tap_axes(image), groups)
    shape = (image.shape[0], *sliding.counts(spatial), outputs)
    return from_image(p.reshape(result, shape), layout)


def _as_for_conv2d(options: Sequence[Any]) -> tuple[Any, ...]:
    """The options in `conv2d`'s order. The other kernels take the groups before the dilations."""
    strides, paddings, algorithm, groups, dilations, layout = options[:6]
    return strides, paddings, algorithm, dilations, groups, layout


@shape_rule("depthwise_conv2d", "conv3d")
def shape_with_groups_first(x: Value, weight: Value, *options: Any) -> list[Shape]:
    return convolved_shape(x, weight, *_as_for_conv2d(options))


@formula("depthwise_conv2d", **_FORWARD)
@formula("conv3d", **_FORWARD, grad_kernel=GradKernel(2))
def convolution_with_groups_first(x: Value, weight: Value, *options: Any) -> Value:
    return convolution(x, weight, *_as_for_conv2d(options))


@shape_rule(
    "depthwise_conv2d_bias",
    "depthwise_conv3d_bias",
    check=lambda x, weight, _, *options: _check_windows(x, weight, *options),
)
def shape_with_bias(x: Value, weight: Value, bias: Any, *options: Any) -> list[Shape]:
    return shape_with_groups_first(x, weight, *options)


@shape_rule("deformable_conv")
def deformed_shape(x: Value, offsets: Value, weight: Value, *_: Any) -> list[Shape]:
    return [(x.shape[0], weight.shape[0], *offsets.shape[2:])]


@shape_rule(*_TRANSPOSED)
def transposed_shape(x: Value, weight: Value, *options: Any) -> list[Shape]:
    strides, paddings, extra, wanted, algorithm, groups, dilations, layout = options
    only_if(algorithm != "SAME" and not isinstance(wanted, Value))
    given, spans = spatial_shape(x, layout), _spans(weight, dilations)
    totals = total_paddings(paddings, len(given), algorithm)
    spatial = [
        (size - 1) * strides[axis] - totals[axis] + spans[axis] + (extra[axis] if extra else 0)
        for axis, size in enumerate(given)
    ]
    return [laid_out(x, layout, wanted or spatial, weight.shape[1] * groups)]


def _contributions(image: Value, weight: Value, groups: int) -> Value:
    """`[batch, *places, *taps, channels]`: what each pixel adds to its window of the result."""
    lead, (inputs, outputs, *taps) = image.shape[:-1], weight.shape
    filters = p.reshape(weight, (groups, inputs // groups, outputs, *taps))
    if inputs == groups > 1 and outputs == 1:
        filters = p.reshape(p.contiguous(move_axis(filters, 0, filters.rank - 1)), (*taps, inputs))
        return p.reshape(image, (*lead, *[1] * len(taps), inputs)) * filters
    filters = move_axis(filters, 2, filters.rank - 1)
    filters = p.reshape(filters, (*filters.shape[:2], sizes.product(filters.shape[2:])))
    rows = p.reshape(image, (sizes.product(lead), groups, inputs // groups))
    patches = p.reshape(p.matmul(move_axis(rows, 1, 0), filters), (groups, *lead, *taps, outputs))
    return p.reshape(move_axis(patches, 0, patches.rank - 2), (*lead, *taps, groups * outputs))


@formula(
    "conv2d_transpose",
    "conv3d_transpose",
    safety=SAFE_IF_FITTING | TOTAL,
    is_native_only=True,
    grad_kernel=GradKernel(2),
)
@formula("depthwise_conv2d_transpose", safety=SAFE_IF_FITTING, is_native_only=True)
def transposed_convolution(x: Value, weight: Value, *options: Any) -> Value:
    strides, paddings, extra, wanted, algorithm, groups, dilations, layout = options
    groups = as_constant(groups)
    inputs, outputs, *taps = map(static, weight.shape)
    only_if(0 not in weight.shape and groups > 0 and inputs % groups == 0)
    image = _with_channels(as_image(x, layout), inputs)
    spatial = image.shape[1:-1]
    sliding = Sliding.over(spatial, tuple(taps), strides, dilations, paddings, algorithm)
    axes = zip(spatial, sliding.steps, sliding.spans, strict=True)
    reached = [(size - 1) * step + span for size, step, span in axes]
    least = [n - a - b for n, a, b in zip(reached, sliding.before, sliding.after, strict=True)]
    more = [a - b for a, b in zip(as_sizes(wanted), least, strict=False)] or as_ints(extra, 0)
    more = more or (0,) * len(taps)
    only_if(len(more) == len(taps) and all(at_least(size, 1) for size in least))
    only_if(
        all(at_least(n, 0) and at_least(s - 1, n) for n, s in zip(more, sliding.steps, strict=True))
    )
    patches = _contributions(image, weight, groups)
    whole = (image.shape[0], *(n + m for n, m in zip(reached, more, strict=True)), groups * outputs)
    result = p.overlap_add(patches, whole, sliding.steps, sliding.dilations)
    kept = as_sizes(wanted) or [n + m for n, m in zip(least, more, strict=True)]
    return from_image(crop_image(result, sliding.before, kept), layout)
