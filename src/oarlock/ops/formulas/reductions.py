"""Sums, extremes, norms and scans along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oarlock.graph import DType, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import (
    as_axes,
    as_axis,
    as_constant,
    as_dtype,
    as_setting,
    at_least,
)
from oarlock.ops.formulas.arithmetic import isclose, power
from oarlock.ops.formulas.idioms import (
    average,
    drop_axes,
    flat,
    is_nan,
    positions,
    with_gradient_of,
)
from oarlock.ops.primitives.sequences import backwards
from oarlock.ops.registry import SAFE, SAFE_IF_FITTING, TOTAL, formula, only_if

Fold = Callable[[Value, Sequence[int]], Value]


def _reduced(
    fold: Fold, x: Value, axis: Any = None, keepdim: Any = False, reduce_all: Any = False
) -> Value:
    axes = as_axes(None if as_constant(reduce_all) is True else axis, x.rank)
    folded = fold(x, axes)
    return folded if as_constant(keepdim) else drop_axes(folded, axes)


def _needing_elements(fold: Fold) -> Fold:
    def checked(x: Value, axes: Sequence[int]) -> Value:
        only_if(all(at_least(x.shape[axis], 1) for axis in axes))
        return fold(x, axes)

    return checked


def _logsumexp(x: Value, axes: Sequence[int]) -> Value:
    shift = p.detach(p.reduce_max(x, axes))
    return p.log(p.reduce_sum(p.exp(x - shift), axes)) + shift


def _root(total: Value, order: float = 2) -> Value:
    """A root whose gradient at zero is zero, as that of a norm is."""
    is_zero = p.equal(total, 0)
    safe = p.select(is_zero, 1, total)
    return p.select(
        is_zero,
        0,
        p.sqrt(safe) if order == 2 else p.power(safe, as_setting(1 / order, total.dtype)),
    )


_FOLDS: dict[str, Fold] = {
    "mean": average,
    "prod": p.reduce_prod,
    "max": _needing_elements(p.reduce_max),
    "min": _needing_elements(p.reduce_min),
    "amax": _needing_elements(p.reduce_max),
    "amin": _needing_elements(p.reduce_min),
    "all": lambda x, axes: p.reduce_min(p.cast(x, DType.BOOL), axes),
    "any": lambda x, axes: p.reduce_max(p.cast(x, DType.BOOL), axes),
    "logsumexp": _needing_elements(_logsumexp),
}
for _name, _fold in _FOLDS.items():
    formula(_name, safety=SAFE | TOTAL)(partial(_reduced, _fold))

formula("frobenius_norm", safety=SAFE_IF_FITTING)(
    partial(_reduced, lambda x, axes: _root(p.reduce_sum(x * x, axes)))
)
formula("mean_all", safety=SAFE_IF_FITTING)(lambda x: _reduced(average, x))
formula("squared_l2_norm", safety=SAFE_IF_FITTING)(lambda x: p.reduce_sum(flat(x * x), [0]))


@formula("allclose", safety=SAFE_IF_FITTING)
def allclose(
    x: Value, y: Value, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Value:
    return _reduced(p.reduce_min, isclose(x, y, rtol, atol, equal_nan))


def _sum_arguments(
    x: Any, axis: Any = None, dtype: Any = None, keepdim: Any = False, name: Any = None
) -> tuple[Any, ...]:
    if isinstance(dtype, bool):
        dtype, keepdim = keepdim or None, dtype
    return x, axis, dtype, keepdim


@formula("sum", safety=SAFE | TOTAL, public_form=_sum_arguments)
def sum_(x: Value, axis: Any = None, dtype: Any = None, keepdim: Any = False) -> Value:
    if isinstance(dtype, bool):  # The third argument may also be `keepdim`, as in PyTorch.
        dtype, keepdim = keepdim or None, dtype
    x = p.cast(x, as_dtype(dtype, x.dtype if x.dtype.is_float else DType.INT64))
    return _reduced(p.reduce_sum, x, axis, keepdim)


def _position_of(
    fold: p.Reduce, x: Value, axis: Any = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    """The first position of the extreme. Eager's comparisons pass over NaN."""
    rank = x.rank
    line = flat(x) if axis is None or rank == 0 else x
    along = 0 if axis is None else as_axis(axis, rank)
    only_if(at_least(line.shape[along], 1))
    if x.dtype.is_float:
        line = p.select(is_nan(line), fold.identity(x.dtype), line)
    is_extreme = p.equal(line, fold(line, [along]))
    candidates = p.select(is_extreme, positions(line.shape, along), line.shape[along])
    first = p.cast(p.reduce_min(candidates, [along]), as_dtype(dtype, DType.INT64))
    if not as_constant(keepdim):
        return drop_axes(first, [along])
    return p.reshape(first, (1,) * rank) if axis is None or rank == 0 else first


def _extreme_arguments(
    x: Any, axis: Any = None, keepdim: Any = False, dtype: Any = None, name: Any = None
) -> tuple[Any, ...]:
    return x, 0 if axis is None else axis, keepdim, axis is None, dtype or DType.INT64


formula("argmax", safety=SAFE | TOTAL, public_form=_extreme_arguments)(
    partial(_position_of, p.reduce_max)
)
formula("argmin", safety=SAFE | TOTAL, public_form=_extreme_arguments)(
    partial(_position_of, p.reduce_min)
)


@formula("p_norm", safety=SAFE_IF_FITTING)
def p_norm(x: Value, porder: Any, axis: Any, epsilon: Any, keepdim: Any, asvector: Any) -> Value:
    order = as_constant(porder)
    only_if(x.dtype.is_float and (order >= 0 or order == -math.inf))

    def fold(x: Value, axes: Sequence[int]) -> Value:
        if order == 0:
            return p.reduce_sum(p.cast(~p.equal(x, 0), x.dtype), axes)
        if math.isinf(order):
            # Unlike `max`, this gives each tied element the whole gradient.
            size = p.absolute(x)
            extreme = _FOLDS["max" if order > 0 else "min"](size, axes)
            ties = p.reduce_sum(p.select(p.equal(size, extreme), size, 0), axes)
            return with_gradient_of(extreme, ties)
        total = p.reduce_sum(x * x if order == 2 else power(p.absolute(x), order), axes)
        return total if order == 1 else _root(total, order)

    return _reduced(fold, x, axis, keepdim, asvector)


def _running(scan: p.Scan, x: Value, axis: Any, exclusive: Any, reverse: Any) -> Value:
    """A scan, which adds or multiplies in eager's order."""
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
