"""Ops that read an image between its pixels, at places that come from data."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

from oarlock.graph import DType, Size, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_sizes, at_least, same
from oarlock.ops.formulas.idioms import along, clipped, drop_axes, narrow, positions
from oarlock.ops.formulas.sliding import as_image, from_image
from oarlock.ops.registry import SAFE_IF_FITTING, formula, only_if


def _pixels(image: Value, batch: Value, places: Sequence[Value]) -> Value:
    """The channels at places that are whole numbers, and zero outside the image."""
    ends = (size - 1 for size in image.shape[1:-1])
    sides = ((at >= 0) & (at <= end) for at, end in zip(places, ends, strict=True))
    is_inside = reduce(p.bit_and, sides)
    indices = [p.cast(p.select(is_inside, at, 0), DType.INT64) for at in places]
    pixels = p.gather(image, [batch, *indices])
    return p.select(p.reshape(is_inside, (*is_inside.shape, 1)), pixels, 0)


def _between_pixels(image: Value, batch: Value, places: Sequence[Value]) -> Value:
    sides = []
    for at in places:
        low = p.detach(p.floor(at))
        sides.append([(low, low + 1 - at), (low + 1, at - low)])
    terms = []
    for corner in product(*sides):
        weight = reduce(p.multiply, (weight for _, weight in corner))
        pixels = _pixels(image, batch, [at for at, _ in corner])
        terms.append(pixels * p.reshape(weight, (*weight.shape, 1)))
    return reduce(p.add, terms)


def _in_pixels(at: Value, size: Size, padding: str, aligns: bool) -> Value:
    """Maps -1..1 to pixel coordinates. If it `aligns`, those are the outer pixels' centres."""
    last = p.as_value(size - 1, at.dtype)
    at = (at + 1) * (last * 0.5) if aligns else (at + 1) * ((last + 1) * 0.5) - 0.5
    if padding == "reflection":
        only_if(at_least(size, 2))
        period = last * 2 if aligns else (last + 1) * 2
        shifted = at if aligns else at + 0.5
        distance = p.select(shifted < 0, -shifted, shifted)
        rest = distance - p.detach(p.floor(distance / period)) * period
        at = p.select(rest > period - rest, period - rest, rest)
        return at if aligns else clipped(at - 0.5, 0, last)
    return clipped(at, 0, last) if padding == "border" else at


@formula("grid_sample", safety=SAFE_IF_FITTING)
def grid_sample(
    x: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = True,
) -> Value:
    only_if(mode in ("bilinear", "nearest") and padding_mode in ("zeros", "border", "reflection"))
    padding, aligns = padding_mode, as_constant(align_corners)
    only_if(grid.dtype == x.dtype and 0 not in grid.shape and same(x.shape[0], grid.shape[0]))
    image, last = as_image(x, "NCHW"), grid.rank - 1
    given = (drop_axes(narrow(grid, last, at, 1), [last]) for at in reversed(range(x.rank - 2)))
    places = [_in_pixels(*pair, padding, aligns) for pair in zip(given, x.shape[2:], strict=True)]
    batch = positions(grid.shape[:-1], 0)
    if mode == "nearest":
        return from_image(_pixels(image, batch, [p.rint(at) for at in places]), "NCHW")
    return from_image(_between_pixels(image, batch, places), "NCHW")


def _spread(count: Size, aligns: bool, dtype: DType) -> Value:
    """The centres of so many pixels, from -1 to 1."""
    total, index = p.as_value(count, dtype), p.cast(p.iota(count), dtype)
    if aligns:
        only_if(at_least(count, 2))
        return index * (2 / (total - 1)) - 1
    return index * (2 / total) - (total - 1) / total


@formula("affine_grid", safety=SAFE_IF_FITTING)
def affine_grid(theta: Value, shape: Any, aligns: bool) -> Value:
    batch, _, *spatial = as_sizes(shape, low=1)
    count = len(spatial)
    only_if(theta.shape[1:] == (count, count + 1) and same(batch, theta.shape[0]))
    columns = [narrow(theta, 2, at, 1) for at in range(count + 1)]
    *factors, total = (p.reshape(column, (batch, *[1] * count, count)) for column in columns)
    for axis, factor in enumerate(reversed(factors)):
        total = total + factor * along(
            _spread(spatial[axis], aligns, theta.dtype), axis + 1, count + 2
        )
    return total
