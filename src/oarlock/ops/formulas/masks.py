"""Ops whose number of elements depends on data, such as those that a mask picks."""

from typing import Any

from oarlock.graph import DType, Value, sizes
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import (
    as_axis,
    as_constant,
    as_dtype,
    as_size,
    at_least,
    computed_size,
    same,
)
from oarlock.ops.formulas.idioms import check_all, filled, flat, insert_axis, take
from oarlock.ops.registry import (
    SAFE,
    SAFE_IF_FITTING,
    TOTAL,
    define,
    formula,
    on_axis,
    on_every_axis,
    only_if,
)


def _total(counts: Value) -> Value:
    return p.reduce_sum(p.cast(flat(counts), DType.INT64), [0])


def true_places(mask: Value) -> Value:
    """Where the flattened mask is true."""
    flags = flat(mask)
    hint = 2 if sizes.hint(flags.shape[0]) == 2 else UNKNOWN_SIZE_HINT  # As many as a probe finds.
    return p.nonzero(flags, computed_size(_total(flags), hint))


@formula("nonzero", safety=SAFE | TOTAL, sized_by_data=on_axis(0))
def nonzero(x: Value) -> Value:
    only_if(x.rank > 0 and 0 not in x.shape)
    rest, columns = insert_axis(true_places(p.cast(x, DType.BOOL)), 1), []
    for size in reversed(x.shape[1:]):
        # In floats, which is exact for any count of elements and takes a vector at a time.
        outer = p.cast(p.cast(rest, DType.FLOAT64) / size, DType.INT64)
        columns.append(rest - outer * size)
        rest = outer
    return p.concat([rest, *reversed(columns)], 1)


@formula("masked_select", safety=SAFE_IF_FITTING, sized_by_data=on_axis(0))
def masked_select(x: Value, mask: Value) -> Value:
    shape = p.broadcast_shapes(x.shape, mask.shape)
    return p.gather(flat(p.broadcast(x, shape)), [true_places(p.broadcast(mask, shape))])


@formula("sequence_mask", safety=SAFE_IF_FITTING, sized_by_data=on_axis(-1))
def sequence_mask(x: Value, max_len: Any, dtype: Any) -> Value:
    only_if(x.dtype.is_integer)
    lengths, longest = p.cast(x, DType.INT64), as_size(max_len, low=1)
    if longest == -1:
        only_if(all(at_least(size, 1) for size in x.shape))
        longest = as_size(p.reduce_max(flat(lengths), [0]))
    only_if(at_least(longest, 0))
    return p.cast(p.iota(longest) < insert_axis(lengths, x.rank), as_dtype(dtype))


@formula("repeat_interleave_with_tensor_index", safety=SAFE_IF_FITTING, sized_by_data=on_every_axis)
def repeat_each(x: Value, repeats: Value, axis: Any, output_size: Any = -1) -> Value:
    only_if(x.rank > 0 and repeats.rank == 1 and as_constant(output_size) == -1)
    axis, repeats = as_axis(axis, x.rank), p.cast(repeats, DType.INT64)
    only_if(same(repeats.shape[0], x.shape[axis]))
    check_all(repeats >= 0, "a count of repeats is negative")
    count, ends = as_size(_total(repeats)), p.running_sum(repeats, axis=0)
    marks = p.scatter(filled([count + 1], 0, DType.INT64), p.constant(1, DType.INT64), [ends], True)
    return take(x, p.running_sum(p.strided_slice(marks, [0], [1], [count]), axis=0), axis)


define("legacy.where_index", "legacy.masked_select", sized_by_data=on_axis(0))
define("legacy.sequence_mask", sized_by_data=on_axis(-1))
