"""Maxima and averages over the windows of an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import DType, Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_sizes, same, spatial_axes
from oarlock.ops.formulas.idioms import along, average, drop_axes, insert_axis, replaced, take
from oarlock.ops.formulas.sliding import (
    Sliding,
    as_image,
    as_ints,
    from_image,
    laid_out,
    spatial_shape,
    tap_axes,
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

_LOWEST = float(np.finfo("float32").min)
"""What eager's maximum starts from, in float64 too."""


def _maximum(x: Value, axes: Sequence[int]) -> Value:
    largest = p.first_maximum(x, axes)
    return p.select(largest < _LOWEST, _LOWEST, largest)


def _adaptive_counts(x: Value, layout: str, window: Any, is_global: bool) -> dict[int, Size]:
    axes = spatial_axes(x, layout)
    counts = [1] * len(axes) if is_global else as_sizes(window, low=1)
    only_if(
        len(counts) == len(axes) and x.dtype.is_float and 0 not in x.shape[axes.start : axes.stop]
    )
    return dict(zip(axes, counts, strict=True))


def _bins(x: Value, axis: int, count: Size) -> tuple[Value, Value | None]:
    """Splits an axis into bins and their elements.

    A bin that is shorter than others repeats its last element, where the mask is false.
    """
    size = x.shape[axis]
    if same(size % count, 0):
        return p.reshape(x, replaced(x.shape, axis, count, size // count)), None
    bins = insert_axis(p.iota(count), 1)
    places = p.floor_divide(bins * size, count) + p.iota(size // count + 2)
    last = p.floor_divide((bins + 1) * size - 1, count)
    mask = p.reshape(places <= last, replaced((1,) * x.rank, axis, *places.shape))
    return take(x, p.minimum(places, last), axis), mask


def _all_bins(x: Value, counts: dict[int, Size]) -> tuple[Value, list[int]]:
    """Splits each axis into bins, and also gives the axes of the bins' elements."""
    for axis in reversed(counts):
        x, _ = _bins(x, axis, counts[axis])
    return x, [axis + number for number, axis in enumerate(counts, 1)]


def _adaptive(x: Value, kind: str, counts: dict[int, Size]) -> Value:
    if all(same(x.shape[axis] % count, 0) for axis, count in counts.items()):
        x, within = _all_bins(x, counts)
        return drop_axes(_maximum(x, within) if kind == "max" else average(x, within), within)
    if kind == "max":
        return _uneven_maximum(x, counts)
    for axis, count in counts.items():
        x, mask = _bins(x, axis, count)
        if mask is None:
            x = average(x, [axis + 1])
        else:
            lengths = p.reduce_sum(p.cast(mask, x.dtype), [axis + 1])
            x = p.reduce_sum(p.select(mask, x, 0), [axis + 1]) / lengths
        x = drop_axes(x, [axis + 1])
    return x


def _uneven_maximum(x: Value, counts: dict[int, Size]) -> Value:
    """An adaptive maximum, along the rows first so that the first of a tie gets the gradient."""
    layout = "NHWC" if 1 in counts else "NCHW"
    image = as_image(x, layout)
    for axis, count in reversed(list(enumerate(counts.values(), 1))):
        image = drop_axes(_maximum(_bins(image, axis, count)[0], [axis + 1]), [axis + 1])
    return from_image(image, layout)


def _sliding(spatial: Shape, window: Any, options: Options, algorithm: str) -> Sliding:
    taps, ones = as_ints(window, 1), [1] * len(spatial)
    sliding = Sliding.over(spatial, taps, options.strides, ones, options.paddings, algorithm)
    if not options.ceil_mode:
        return sliding
    after = tuple(n + step - 1 for n, step in zip(sliding.after, sliding.strides, strict=True))
    return sliding._replace(after=after)


def _divisors(image: Value, sliding: Sliding, exclusive: bool) -> Value:
    """The divisor of each window. Eager counts as much padding after the image as before it."""
    spatial = image.shape[1:-1]
    total = p.constant(1, image.dtype)
    axes = zip(spatial, sliding.counts(spatial), *sliding, strict=True)
    for axis, (size, count, taps, step, _, before, after) in enumerate(axes, 1):
        if before == after == 0:
            total = total * taps
            continue
        starts = p.iota(count) * step - before
        ends = p.minimum(starts + taps, size if exclusive else size + before)
        lengths = ends - (p.maximum(starts, 0) if exclusive else starts)
        total = total * along(p.cast(lengths, image.dtype), axis, image.rank)
    return total


@shape_rule("pool2d", "pool3d", "lp_pool2d")
def pooled_shape(x: Value, window: Any, options: Options) -> list[Shape]:
    only_if(not isinstance(window, Value))
    given = spatial_shape(x, layout := options.data_format)
    if options.global_pooling or options.adaptive:
        return [laid_out(x, layout, [1] * len(given) if options.global_pooling else window)]
    padding = options.paddings, options.padding_algorithm
    spatial = window_counts(given, window, options.strides, *padding, options.ceil_mode)
    return [laid_out(x, layout, spatial)]


@formula(
    "pool2d",
    "pool3d",
    safety=SAFE_IF_FITTING | TOTAL,
    is_native_only=True,
    grad_kernel=GradKernel(1, takes_result=True),
)
def pool(x: Value, window: Any, options: Options) -> Value:
    layout, kind, is_global = options.data_format, options.pooling_type, options.global_pooling
    only_if(kind in ("max", "avg"))
    if is_global or options.adaptive:
        return _adaptive(x, kind, _adaptive_counts(x, layout, window, is_global))
    image = as_image(x, layout)
    sliding = _sliding(image.shape[1:-1], window, options, options.padding_algorithm)
    taps = tap_axes(image)
    if kind == "max":
        result = drop_axes(_maximum(sliding.windows(image, -np.inf), taps), taps)
    else:
        sums = drop_axes(p.reduce_sum(sliding.windows(image), taps), taps)
        result = sums / _divisors(image, sliding, options.exclusive)
    return from_image(result, layout)


def _without_nan(x: Value) -> Value:
    """`x` with the lowest number for NaN, which the kernel that also gives places skips."""
    return p.select(x > _LOWEST, x, _LOWEST)


@shape_rule("max_pool2d_with_index", "max_pool3d_with_index")
def shapes_with_places(x: Value, window: Any, options: Options) -> list[Shape]:
    options.data_format, options.padding_algorithm = "NCHW", "EXPLICIT"
    return 2 * pooled_shape(x, window, options)


@formula(
    "max_pool2d_with_index", "max_pool3d_with_index", safety=SAFE_IF_FITTING, is_native_only=True
)
def maximum_and_place(x: Value, window: Any, options: Options) -> list[Value]:
    only_if(x.dtype.is_float)
    spatial = x.shape[2:]
    count = sizes.product(spatial)
    order = p.cast(p.iota(count), DType.INT32)
    within: Sequence[int]
    if is_adaptive := options.global_pooling or options.adaptive:
        x, counts = _without_nan(x), _adaptive_counts(x, "NCHW", window, options.global_pooling)
        values, within = _all_bins(x, counts)
        order, _ = _all_bins(p.reshape(order, (1, 1, *spatial)), counts)
    else:
        image = _without_nan(as_image(x, "NCHW"))
        sliding = _sliding(spatial, window, options, "EXPLICIT")
        values, within = sliding.windows(image, _LOWEST), tap_axes(image)
        order = sliding.windows(p.reshape(order, (1, *spatial, 1)))
    largest = p.first_maximum(values, within)
    first = p.reduce_min(p.select(p.equal(values, largest), order, count), within)
    places = drop_axes(p.select(largest > _LOWEST, first, -1), within)
    if is_adaptive:
        return [_adaptive(x, "max", counts), places]
    return [from_image(y, "NCHW") for y in (drop_axes(largest, within), places)]


@shape_rule("unpool", "unpool3d")
def unpooled_shape(x: Value, places: Value, options: Options) -> list[Shape]:
    return [(*x.shape[:2], *options.output_size)]
