"""Cumulative sums, products and extremes. They add and multiply in eager's order."""

from functools import partial
from typing import Any

from oarlock.graph import DType, Value
from oarlock.ops import primitives as p
from oarlock.ops.formula_table import formula, only_if
from oarlock.ops.formulas.arguments import as_axis, as_constant, as_dtype
from oarlock.ops.formulas.idioms import flat, is_nan, positions, take_along
from oarlock.ops.primitives.sequences import backwards


def _running(scan: p.Scan, x: Value, axis: Any, exclusive: Any, reverse: Any) -> Value:
    only_if(x.rank > 0 and not as_constant(exclusive))
    axis = as_axis(axis, x.rank)
    if as_constant(reverse):
        return backwards(scan(backwards(x, axis), axis=axis), axis)
    return scan(x, axis=axis)


@formula("cumsum")
def cumsum(x: Value, axis: Any, flatten: Any, exclusive: Any, reverse: Any) -> Value:
    x = flat(x) if as_constant(flatten) else x
    return _running(p.running_sum, x, axis, exclusive, reverse)


formula("cumprod")(partial(_running, p.running_prod))


def _extreme_so_far(scan: p.Scan, x: Value, axis: Any, dtype: Any) -> list[Value]:
    """The last of equal elements counts, and a NaN beats every number."""
    only_if(x.rank > 0)
    axis, plain = as_axis(axis, x.rank), p.detach(x)
    is_record = p.equal(plain, scan(plain, axis=axis)) | is_nan(plain)
    places = p.running_max(p.select(is_record, positions(x.shape, axis), 0), axis=axis)
    return [take_along(x, places, axis), p.cast(places, as_dtype(dtype, DType.INT64))]


formula("cummax")(partial(_extreme_so_far, p.running_max))
formula("cummin")(partial(_extreme_so_far, p.running_min))
