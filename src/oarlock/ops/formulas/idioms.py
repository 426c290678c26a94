"""Small compositions of primitives that many formulas share."""

import math
from collections.abc import Iterable, Sequence

from oarlock.graph import DType, Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.primitives.elementwise import straight_through
from oarlock.ops.primitives.movement import narrow as narrow
from oarlock.ops.registry import only_if


def filled(shape: Sequence[Size], number: float, dtype: DType) -> Value:
    return p.broadcast(p.constant(number, dtype), shape)


def as_float(x: Value) -> Value:
    """`x` as a float. Paddle computes the real functions of integers in float32."""
    return x if x.dtype.is_float else p.cast(x, DType.FLOAT32)


def is_nan(x: Value) -> Value:
    return ~p.equal(x, x)


def is_finite(x: Value) -> Value:
    return p.absolute(x) < math.inf if x.dtype.is_float else p.equal(x, x)


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    """`x` within the bounds. NaN stays NaN, and the gradient is zero at the bounds too."""
    return p.select(x <= low, low, p.select(x >= high, high, x))


def clipped(x: Value, low: Value | float, high: Value | float) -> Value:
    """Like `clamp`, but the gradient passes at the bounds."""
    return p.select(x < low, low, p.select(x > high, high, x))


def all_true(flags: Value) -> Value:
    """A 0-d flag that says whether every one of these is true."""
    return p.reshape(p.reduce_min(flags, range(flags.rank)), ())


def check_all(flags: Value, message: str) -> None:
    """Fails the graph unless every flag is true."""
    p.check(all_true(flags), message)


def keeping_zero(result: Value, x: Value) -> Value:
    """The result of a function that is zero at zero, with the sign that `x` has there."""
    return with_gradient_of(p.select(p.equal(x, 0), x, result), result)


def log1p(x: Value) -> Value:
    """log(1 + x), with the error of rounding 1 + x taken out again."""
    rounded = 1 + x
    is_ordinary = (rounded > 0) & (rounded < math.inf)
    return p.log(rounded) - p.detach(p.select(is_ordinary, (rounded - 1 - x) / rounded, 0))


def expm1(x: Value) -> Value:
    """exp(x) - 1. Near zero that is 2t / (1 - t) for t = tanh(x / 2), which cancels nothing."""
    is_small = p.absolute(x) < 0.5
    half = p.tanh(p.select(is_small, x, 0) * 0.5)
    return p.select(is_small, 2 * half / (1 - half), p.exp(x) - 1)


def with_gradient_of(value: Value, carrier: Value) -> Value:
    """`value`, whose gradient goes to `carrier` instead."""
    return straight_through(p.detach(value), carrier)


def instead_of(x: Value, value: Value) -> Value:
    """`value`, from which `x` gets a gradient of zeros rather than none."""
    return p.select(p.constant(True), value, x)


def zero_if_none(count: Size, x: Value) -> Value:
    """`x`, as a factor of that many terms. An empty sum is zero, even if the factor is NaN."""
    if sizes.at_least(count, 1).decided():
        return x
    return p.select(p.size_value(count) > 0, x, 0)


def replaced(shape: Shape, axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def drop_axes(x: Value, axes: Iterable[int]) -> Value:
    """Removes axes of size 1."""
    dropped = set(axes)
    return p.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def insert_axis(x: Value, axis: int) -> Value:
    return p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def flat(x: Value) -> Value:
    return p.reshape(x, [sizes.product(x.shape)])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return p.transpose(x, order)


def untransposed(x: Value, order: Sequence[int]) -> Value:
    """Undoes a transposition in that order."""
    return p.transpose(x, [order.index(axis) for axis in range(x.rank)])


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, x.rank - 1, x.rank - 2)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis, to be broadcast over the others."""
    return p.reshape(vector, replaced((1,) * rank, axis, sizes.product(vector.shape)))


def positions(shape: Shape, axis: int) -> Value:
    return along(p.iota(shape[axis]), axis, len(shape))


def average(x: Value, axes: Sequence[int]) -> Value:
    only_if(x.dtype.is_float)
    return p.reduce_sum(x, axes) / sizes.product(x.shape[axis] for axis in axes)


def take(x: Value, index: Value, axis: int) -> Value:
    """`x` with the axes of `index` in the place of `axis`."""
    taken, count = p.gather(move_axis(x, axis, 0), [index]), index.rank
    return p.transpose(
        taken, [*range(count, count + axis), *range(count), *range(count + axis, taken.rank)]
    )


def places_along(index: Value, axis: int) -> list[Value]:
    """An index for every axis: `index` itself along `axis`, and its positions along the others."""
    return [index if dim == axis else positions(index.shape, dim) for dim in range(index.rank)]


def take_along(x: Value, index: Value, axis: int) -> Value:
    return p.gather(x, places_along(index, axis))


def wrapped(index: Value, size: Size) -> Value:
    """An index in which negative numbers count from the end."""
    only_if(index.dtype.is_integer)
    index = p.cast(index, DType.INT64)
    return p.select(index < 0, index + size, index)
