"""Cumulative sums and products. They add and multiply in eager's order."""

from functools import partial
from typing import Any

from oarlock.graph import Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_axis, as_constant
from oarlock.ops.formulas.idioms import flat
from oarlock.ops.primitives.sequences import backwards
from oarlock.ops.registry import SAFE, TOTAL, formula, only_if


def _running(scan: p.Scan, x: Value, axis: Any, exclusive: Any, reverse: Any) -> Value:
    only_if(x.rank > 0 and not as_constant(exclusive))
    axis = as_axis(axis, x.rank)
    if as_constant(reverse):
        return backwards(scan(backwards(x, axis), axis=axis), axis)
    return scan(x, axis=axis)


@formula("cumsum", safety=SAFE | TOTAL)
def cumsum(x: Value, axis: Any, flatten: Any, exclusive: Any, reverse: Any) -> Value:
    x = flat(x) if as_constant(flatten) else x
    return _running(p.running_sum, x, axis, exclusive, reverse)


formula("cumprod", safety=SAFE | TOTAL)(partial(_running, p.running_prod))
