"""Tensors made from sizes and numbers, and copies."""

import math
from operator import itemgetter
from typing import Any

from oarlock.graph import DType, Polynomial, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.constant_values import known_elements
from oarlock.ops.formulas.arguments import (
    as_constant,
    as_dtype,
    as_number,
    as_size,
    as_sizes,
    at_least,
    has_open_sign,
)
from oarlock.ops.formulas.idioms import check_all, instead_of, positions
from oarlock.ops.registry import (
    INFALLIBLE,
    SAFE,
    SAFE_IF_FITTING,
    TOTAL,
    define,
    formula,
    on_every_axis,
    only_if,
)


def _on_cpu(place: Any) -> None:
    only_if(place is None or str(place).startswith(("Place(cpu", "Place(undefined")))


@formula("full", safety=SAFE | TOTAL)
def full(shape: Any, value: Any, dtype: Any, place: Any = None) -> Value:
    _on_cpu(place)
    return p.broadcast(as_number(value, as_dtype(dtype)), as_sizes(shape))


@formula("full_like", safety=INFALLIBLE, reads_only_type=True)
def full_like(x: Value, value: Any, dtype: Any = None, place: Any = None) -> Value:
    _on_cpu(place)
    return p.broadcast(as_number(value, as_dtype(dtype, x.dtype)), x.shape)


formula("full_", safety=SAFE | TOTAL)(
    lambda x, shape, value, dtype, place=None: full(shape, value, dtype, place)
)
formula("full_with_tensor", safety=SAFE_IF_FITTING)(
    lambda value, shape, dtype: full(shape, value, dtype)
)
formula("zeros", "empty", safety=SAFE | TOTAL)(
    lambda shape, dtype, place=None: full(shape, 0, dtype, place)
)
formula("ones", safety=SAFE | TOTAL)(lambda shape, dtype, place=None: full(shape, 1, dtype, place))
formula("zeros_like", "empty_like", safety=INFALLIBLE, reads_only_type=True)(
    lambda x, dtype=None, place=None: full_like(x, 0, dtype, place)
)
formula("ones_like", safety=INFALLIBLE, reads_only_type=True)(
    lambda x, dtype=None, place=None: full_like(x, 1, dtype, place)
)
formula("fill", safety=INFALLIBLE)(lambda x, value: instead_of(x, full_like(x, value)))

formula("assign", "Tensor.clone", safety=INFALLIBLE)(lambda x: x)
formula("Tensor.contiguous", safety=INFALLIBLE, copies_if_needed=True, grad_mode=True)(lambda x: x)
formula("assign_out_", safety=SAFE_IF_FITTING)(lambda x, output: x)
formula(
    "Tensor.copy_",
    safety=SAFE_IF_FITTING,
    grad_mode=False,
    writes=itemgetter("x"),
    is_versioned=False,
)(lambda x, source, blocking=True: source)


@formula("shape64", safety=INFALLIBLE)
def shape64(x: Value) -> Value:
    only_if(x.rank > 0)
    return p.concat([p.reshape(p.size_value(size), [1]) for size in x.shape], 0)


formula("shape", safety=INFALLIBLE)(lambda x: p.cast(shape64(x), DType.INT32))
formula("numel", safety=INFALLIBLE)(lambda x: p.size_value(sizes.product(x.shape)))


def _count_of_steps(start: Value, end: Value, step: Value) -> Size:
    first, last, stride = ((known_elements(x) or [None])[0] for x in (start, end, step))
    if None not in (first, last, stride) and isinstance(stride, int | float):
        only_if(stride != 0)
        if not any(isinstance(x, Polynomial) for x in (first, last)) and start.dtype.is_float:
            # Eager divides in the tensors' own precision, and an ulp can add an element.
            ratio = as_constant((end - start) / step)
            only_if(0 <= ratio < math.inf)
            return math.ceil(ratio)
        if all(isinstance(x, Polynomial) or x == int(x) for x in (first, last, stride)):
            first, last = (x if isinstance(x, Polynomial) else int(x) for x in (first, last))
            span, stride = (
                (last - first, int(stride)) if stride > 0 else (first - last, -int(stride))
            )
            span = sizes.maximum(span, 0) if has_open_sign(span) else span
            only_if(at_least(span, 0))
            return (span + stride - 1) // stride
    if start.dtype.is_integer:
        return as_size(-p.floor_divide(start - end, step))
    return as_size(p.cast(-p.floor((start - end) / step), DType.INT64))


_RANGE: dict[str, Any] = {
    "sized_by_data": on_every_axis,
    "sizes": itemgetter("start", "end", "step"),
}


@formula("arange", safety=SAFE_IF_FITTING, **_RANGE)
def arange(start: Any, end: Any, step: Any, dtype: Any, place: Any) -> Value:
    _on_cpu(place)
    start, end, step = (as_number(x, as_dtype(dtype)) for x in (start, end, step))
    index = p.iota(_count_of_steps(start, end, step))
    known = [(known_elements(x) or [math.nan])[0] for x in (start, step)]
    if start.dtype.is_integer or all(isinstance(x, Polynomial) or x * 1024 % 1 == 0 for x in known):
        return p.cast(index, start.dtype) * step + start
    # Eager adds the step again and again, and the roundings mount up.
    return p.running_sum(p.select(p.equal(index, 0), start, step), axis=0)


@formula("linspace", safety=SAFE_IF_FITTING, sizes=itemgetter("number"))
def linspace(start: Any, stop: Any, number: Any, dtype: Any, place: Any) -> Value:
    _on_cpu(place)
    dtype, count = as_dtype(dtype), as_size(number, low=1)
    only_if(dtype.is_float)
    start, stop = (p.cast(as_number(x, dtype), DType.FLOAT64) for x in (start, stop))
    index = p.cast(p.iota(count), DType.FLOAT64)
    span = p.select(p.constant(1, DType.INT64) < count, stop - start, 0)  # It may be infinite.
    step = span / sizes.maximum(count - 1, 1)
    is_early = index < sizes.maximum(count // 2, 1)
    remaining = p.subtract(count - 1, index)
    return p.cast(p.select(is_early, start + step * index, stop - step * remaining), dtype)


def _above_diagonal(shape: tuple[Size, ...]) -> Value:
    """By how much each column exceeds its row."""
    return positions(shape, len(shape) - 1) - positions(shape, len(shape) - 2)


@formula("eye", safety=SAFE | TOTAL)
def eye(num_rows: Any, num_columns: Any, dtype: Any, place: Any) -> Value:
    _on_cpu(place)
    rows, columns = as_size(num_rows), as_size(num_columns)
    shape = (rows, rows if columns == -1 else columns)
    return p.cast(p.equal(_above_diagonal(shape), 0), as_dtype(dtype))


@formula("tril", safety=SAFE | TOTAL)
def tril(x: Value, diagonal: Any = 0) -> Value:
    return p.select(_above_diagonal(x.shape) <= as_number(diagonal, DType.INT64), x, 0)


@formula("triu", safety=SAFE | TOTAL)
def triu(x: Value, diagonal: Any = 0) -> Value:
    return p.select(_above_diagonal(x.shape) >= as_number(diagonal, DType.INT64), x, 0)


@formula("one_hot", safety=SAFE_IF_FITTING)
def one_hot(x: Value, num_classes: Any) -> Value:
    shape = (*x.shape, as_size(num_classes))
    labels = p.reshape(p.cast(x, DType.INT64), (*x.shape, 1))
    check_all((labels >= 0) & (labels < shape[-1]), "a label of `one_hot` is out of range")
    return p.cast(p.equal(labels, positions(shape, x.rank)), DType.FLOAT32)


define("range_v2", **_RANGE)
define("legacy.range", "legacy.range_v2", sized_by_data=on_every_axis)
define("logspace", sizes=itemgetter("num"))
define("tril_indices", "triu_indices", safety=SAFE | TOTAL)
