"""Interpolation."""

from functools import partial, reduce
from operator import itemgetter

from oarlock.graph import DType, Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import (
    as_constant,
    as_items,
    as_size,
    as_sizes,
    at_least,
    computed_size,
    spatial_axes,
)
from oarlock.ops.formulas.idioms import along, take, untransposed
from oarlock.ops.formulas.movement import repeated
from oarlock.ops.registry import SAFE_IF_FITTING, Options, formula, only_if, shape_rule

_BLENDINGS = ("linear", "bilinear", "trilinear", "bicubic")
_SHARPNESS = -0.75  # Of the cubic kernel.
_PRECISIONS = (DType.FLOAT32, DType.FLOAT64)


def _factors(count: int, options: Options) -> list[float]:
    """The scale of each axis, or nothing if sizes are given instead."""
    if options.size_tensor or options.out_size is not None:
        return []
    scales = options.scale if options.scale_tensor is None else options.scale_tensor
    factors = [as_constant(x) for x in as_items(scales)]
    return factors * count if len(factors) == 1 else factors


def _is_simple(factor: float) -> bool:
    """Whether it is a multiple of 1/64. Eager multiplies floats, which is exact only for those."""
    return factor * 64 % 1 == 0


def _scaled(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return int(size * factor)
    if _is_simple(factor):
        numerator, denominator = float(factor).as_integer_ratio()
        return size * numerator // denominator
    product = p.as_value(size, DType.FLOAT64) * factor
    return computed_size(product, int(sizes.hint(size) * factor), low=1)


def _new_shape(x: Value, options: Options) -> Shape:
    axes = spatial_axes(x, options.data_format)
    wanted: list[Size]
    if factors := _factors(len(axes), options):
        only_if(options.scale_tensor is None or all(map(_is_simple, factors)))  # It is in float32.
        wanted = [_scaled(x.shape[axis], scale) for axis, scale in zip(axes, factors, strict=True)]
    elif options.size_tensor or options.out_size is not None:
        wanted = as_sizes(options.size_tensor or options.out_size, low=1)
    else:
        sides = options.out_d, options.out_h, options.out_w
        wanted = [as_size(size, low=1) for size in sides[-len(axes) :]]
    return (*x.shape[: axes.start], *wanted, *x.shape[axes.stop :])


@shape_rule(*(f"{method}_interp" for method in ("nearest", *_BLENDINGS)))
def interpolated_shape(x: Value, options: Options) -> list[Shape]:
    return [_new_shape(x, options)]


class _Resizing:
    """Where each element of the result lies in the image, rounded just as in eager."""

    def __init__(self, x: Value, options: Options) -> None:
        self.old, self.new = x.shape, _new_shape(x, options)
        self.aligns, self.align_mode = options.align_corners, options.align_mode
        self.axes = spatial_axes(x, options.data_format)
        only_if(all(at_least(dims[axis], 1) for dims in (self.old, self.new) for axis in self.axes))
        self.factors = dict(zip(self.axes, _factors(len(self.axes), options), strict=False))
        verdicts = [sizes.equal(self.old[a], self.new[a]).decided() for a in self.axes]
        self.is_copy = all(verdicts)
        self.copies = None  # Eager copies an image that keeps its size, whatever the scale.
        if False not in verdicts:
            pairs = ((p.size_value(self.old[a]), self.new[a]) for a in self.axes)
            self.copies = reduce(p.bit_and, (p.equal(*pair) for pair in pairs))

    def ratio(self, axis: int) -> Value:
        have, want = (p.as_value(shape[axis], DType.FLOAT32) for shape in (self.old, self.new))
        if self.aligns:
            return (have - 1) / p.maximum(want - 1, 1)
        if not self.factors:
            return have / want
        ratio = p.constant(1 / self.factors[axis], DType.FLOAT32)
        return ratio if self.copies is None else p.select(self.copies, 1, ratio)

    def sources(self, axis: int, ratio: Value, dtype: DType, is_centred: bool = False) -> Value:
        ratio, steps = p.cast(ratio, dtype), p.cast(p.iota(self.new[axis]), dtype)
        return ratio * (steps + 0.5) - 0.5 if is_centred else ratio * steps

    def order(self) -> list[int]:
        """The order of the axes. The innermost costs most, so it goes when the image is small."""
        old, new = (sizes.hint(sizes.product(shape)) for shape in (self.old, self.new))
        return list(reversed(self.axes) if new >= old else self.axes)


_SIZES = itemgetter("out_size", "size_tensor", "scale_tensor")


@formula("nearest_interp", safety=SAFE_IF_FITTING, sizes=_SIZES)
def nearest_interp(x: Value, options: Options) -> Value:
    resizing = _Resizing(x, options)
    if resizing.is_copy:
        return x
    picked: dict[int, Value] = {}
    for axis in resizing.axes:
        size, wanted = x.shape[axis], resizing.new[axis]
        times = wanted // size
        is_exact = times in (1, 2, 4, 8) and size * times == wanted
        if is_exact and not resizing.aligns and resizing.factors.get(axis, times) == times:
            x = repeated(x, axis, times, each=True)
            continue
        source = resizing.sources(axis, resizing.ratio(axis), DType.FLOAT32)
        index = p.cast(source + 0.5 if resizing.aligns else source, DType.INT64)
        picked[axis] = p.minimum(index, size - 1)
    if not picked:
        return x
    order = [*picked, *(axis for axis in range(x.rank) if axis not in picked)]
    indices = [along(index, dim, len(picked)) for dim, index in enumerate(picked.values())]
    taken = p.gather(p.transpose(x, order), indices)
    return untransposed(taken, order)


def _cubic_weights(t: Value) -> dict[int, Value]:
    def near(x: Value) -> Value:
        return ((_SHARPNESS + 2) * x - (_SHARPNESS + 3)) * x * x + 1

    def far(x: Value) -> Value:
        return ((_SHARPNESS * x - 5 * _SHARPNESS) * x + 8 * _SHARPNESS) * x - 4 * _SHARPNESS

    return {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(1 - t + 1)}


def _blended(method: str, x: Value, options: Options) -> Value:
    """Separable interpolation: along each axis, a weighted sum of the nearest two or four."""
    resizing = _Resizing(x, options)
    only_if(x.dtype.is_float)
    if resizing.is_copy:
        return x
    is_centred = not resizing.aligns and (method == "bicubic" or resizing.align_mode == 0)
    for axis in resizing.order():
        ratio, count = resizing.ratio(axis), resizing.new[axis]
        if is_centred and method == "linear":  # Eager's gradient is that of another element.
            only_if(at_least(count, 2))
        elif method != "trilinear":
            ratio = p.select(p.size_value(count) > 1, ratio, 0)
        rough, fine = (resizing.sources(axis, ratio, dtype, is_centred) for dtype in _PRECISIONS)
        fine = fine if is_centred else rough
        if method == "bicubic":
            source = p.cast(fine, x.dtype)
            first = p.cast(p.floor(p.cast(source, DType.FLOAT32)), x.dtype)
            weights = _cubic_weights(source - first)
        else:
            # Eager's kernels differ in where they round, and that shows in a large image.
            is_fine = method == "linear" or (method == "bilinear" and axis == resizing.axes[0])
            dtype = x.dtype if method == "linear" else DType.FLOAT32
            first = p.cast(p.floor(p.maximum(fine, 0)), dtype)
            share = p.maximum(p.cast(fine if is_fine else rough, dtype), 0) - first
            weights = {0: p.cast(1 - share, x.dtype), 1: p.cast(share, x.dtype)}
        first, last = p.cast(first, DType.INT64), x.shape[axis] - 1
        taps = {at: take(x, p.minimum(p.maximum(first + at, 0), last), axis) for at in weights}
        terms = (taps[at] * along(weights[at], axis, x.rank) for at in weights)
        x = reduce(p.add, terms)
        x = x if resizing.copies is None else p.select(resizing.copies, taps[0], x)
    return x


for _method in _BLENDINGS:
    formula(f"{_method}_interp", safety=SAFE_IF_FITTING, sizes=_SIZES)(partial(_blended, _method))
