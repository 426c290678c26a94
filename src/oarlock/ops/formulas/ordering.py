"""Sorting, the largest elements, and searching what is sorted."""

import sys
from typing import Any

from oarlock.graph import DType, Size, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_axis, as_constant, as_size, at_least, same, static
from oarlock.ops.formulas.idioms import drop_axes, filled, is_finite, move_axis, narrow, take_along
from oarlock.ops.primitives.sequences import Method
from oarlock.ops.registry import SAFE, SAFE_IF_FITTING, TOTAL, formula, only_if


def _ranked(x: Value, axis: int, count: Size, descending: Any, method: Method) -> Value:
    # Elsewhere Paddle is built with another C++ library, which orders ties in another way.
    only_if(x.rank > 0 and (sys.platform == "linux" or method == "stable sort"))
    last = x.rank - 1
    places = p.argsort(move_axis(x, axis, last), count, bool(as_constant(descending)), method)
    return move_axis(places, last, axis)


def _top(x: Value, axis: int, k: Any, largest: Any, method: Method) -> Value:
    count = as_size(k, low=1)
    only_if(x.rank > 0 and at_least(count, 1) and at_least(x.shape[axis], count))
    return _ranked(x, axis, count, largest, method)


@formula("argsort", safety=SAFE | TOTAL)
def argsort(x: Value, axis: Any, descending: Any, stable: Any) -> list[Value]:
    only_if(x.rank > 0)
    axis = as_axis(axis, x.rank)
    method: Method = "stable sort" if as_constant(stable) else "sort"
    places = _ranked(x, axis, x.shape[axis], descending, method)
    return [take_along(x, places, axis), places]


@formula("topk", safety=SAFE | TOTAL)
def topk(x: Value, k: Any, axis: Any, largest: Any, is_sorted: Any) -> list[Value]:
    axis = as_axis(axis, x.rank)
    places = _top(x, axis, k, largest, "top" if as_constant(is_sorted) else "unsorted top")
    return [take_along(x, places, axis), places]


@formula("kthvalue", safety=SAFE_IF_FITTING)
def kthvalue(x: Value, k: Any, axis: Any, keepdim: Any) -> list[Value]:
    axis = as_axis(axis, x.rank)
    places = _top(x, axis, k, False, "unsorted top")
    place = narrow(places, axis, places.shape[axis] - 1, 1)
    results = [take_along(x, place, axis), place]
    return results if as_constant(keepdim) else [drop_axes(result, [axis]) for result in results]


@formula("searchsorted", safety=SAFE_IF_FITTING)
def searchsorted(sequence: Value, values: Value, out_int32: Any, right: Any) -> Value:
    """Eager's bisection, step for step, so that a sequence out of order gives its answer too."""
    only_if(sequence.rank > 0 and sequence.dtype == values.dtype)
    if sequence.rank > 1:
        only_if(sequence.rank == values.rank)
        only_if(all(map(same, sequence.shape[:-1], values.shape[:-1])))
    size, last = static(sequence.shape[-1]), sequence.rank - 1
    first = filled(values.shape, 0, DType.INT64)
    end = first + size
    for _ in range(size.bit_length()):
        middle = p.cast(p.cast(first + end, DType.FLOAT64) * 0.5, DType.INT64)
        place = p.minimum(middle, size - 1)
        pivot = take_along(sequence, place, last) if last else p.gather(sequence, [place])
        is_later = (~(values < pivot) if as_constant(right) else pivot < values) & (first < end)
        first, end = p.select(is_later, middle + 1, first), p.select(is_later, end, middle)
    result = p.select(is_finite(values), first, size)
    return p.cast(result, DType.INT32 if as_constant(out_int32) else DType.INT64)
