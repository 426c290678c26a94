"""Rewrites eager's subscripts and windows as the slices, gathers and scatters of programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.formats.export.calls import add_call, as_dtype, call_like, unless_declined
from oarlock.formats.files.program import ENDLESS
from oarlock.graph import DType, Node, Polynomial, Symbol, TensorType, Value, current_builder
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT
from oarlock.graph.sizes import at_least, bounds
from oarlock.ops import primitives as p
from oarlock.ops.calls import amend_call, called_name
from oarlock.ops.operands import Scalar
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.registry import Declined, only_if
from oarlock.ops.subscripts import addressed_axes, is_everything, is_mask


def _positions(mask: Value, binds: Sequence[Symbol]) -> Value:
    (count,) = binds or [Symbol(UNKNOWN_SIZE_HINT)]
    return add_call(
        "nonzero", TensorType(DType.INT64, (count.size, mask.rank)), mask, binds=[count]
    )


def _lone_mask(x: Value, subscript: Any) -> tuple[int, Value] | None:
    picks = [pair for pair in addressed_axes(subscript, x.rank) if not is_everything(pair[1])]
    if len(picks) != 1 or not is_mask(picks[0][1]) or not picks[0][1].shape:
        return None
    return picks[0][0], as_dtype(DType.BOOL, picks[0][1])


def _columns(table: Value) -> list[Value]:
    count, width = table.shape
    assert isinstance(width, int)
    parts = (p.strided_slice(table, [0, i], [1, 1], [count, 1]) for i in range(width))
    return [p.reshape(part, [count]) for part in parts]


def _masked_first(x: Value, axis: int, count: int) -> list[int]:
    return [*range(axis, axis + count), *range(axis), *range(axis + count, x.rank)]


def _read_mask(node: Node, x: Value, axis: int, mask: Value) -> Value:
    positions = _positions(mask, node.binds[:1])
    table = p.transpose(x, _masked_first(x, axis, mask.rank))
    type = TensorType(x.dtype, (positions.shape[0], *table.shape[mask.rank :]))
    picked = add_call("gather_nd", type, table, positions)
    picked = p.transpose(picked, [*range(1, axis + 1), 0, *range(axis + 1, picked.rank)])
    only_if(picked.type == node.output.type or not node.binds)
    return picked


def read(node: Node, x: Value, subscript: Any) -> Value:
    if masked := _lone_mask(x, subscript):
        return _read_mask(node, x, *masked)
    axes, starts, ends, dropped, kept, in_range = [], [], [], [], [], []
    sizes = iter(node.output.shape)
    for axis, item in addressed_axes(subscript, x.rank):
        if item is None:
            next(sizes)
            continue
        if isinstance(item, slice):
            only_if(item.step is None or (type(item.step) is int and item.step == 1))
            kept.append(next(sizes))
            if is_everything(item):
                continue
            start = 0 if item.start is None else item.start
            end = ENDLESS if item.stop is None else item.stop
        else:
            only_if(type(item) is int or (type(item) is Polynomial and bounds(item)[0] >= 0))
            start, end = item, ENDLESS if item == -1 else item + 1
            in_range.append(at_least(x.shape[axis] - 1, item))
            dropped.append(axis)
        axes.append(axis)
        starts.append(_bound(start))
        ends.append(_bound(end))
    if axes:
        type_, flags = TensorType(x.dtype, tuple(kept)), [1] * len(axes)
        x = add_call("slice", type_, x, axes, starts, ends, flags, dropped, binds=node.binds)
    only_if(not node.binds or x.type == node.output.type)
    nodes = current_builder().block.nodes  # The op itself fails on an index out of range.
    nodes[:] = [n for n in nodes if n.op is not p.require or n.attrs["condition"] not in in_range]
    return x if x.type == node.output.type else p.reshape.emit(x, shape=node.output.shape)


def _bound(given: Any) -> Any:
    if isinstance(given, Value | Scalar):
        return p.reshape(as_dtype(DType.INT64, given), ())
    only_if(isinstance(given, int | np.integer | Polynomial))
    return given if isinstance(given, Polynomial) else max(-ENDLESS, min(int(given), ENDLESS))


def write(node: Node, x: Value, subscript: Any, value: Any) -> Value:
    """A write of many values through a mask, which is the only one that has no formula."""
    masked = _lone_mask(x, subscript)
    if masked is None or not isinstance(value, Value):
        raise Declined
    axis, mask = masked
    varying = value.shape[: max(value.rank - (x.rank - mask.rank), 0)]
    only_if(axis == 0 and any(size != 1 for size in varying))
    indices = _columns(_positions(mask, ()))
    return call_like(node, "index_put", x, indices, as_dtype(x.dtype, value), False)


def subscript_of_another_dtype(node: Node, x: Value, subscript: Any, *written: Any) -> Value:
    """A subscript in a dtype that has a formula. It only moves elements, so any will do."""
    name, dtype, shape = called_name(node), x.dtype, node.output.shape
    if not written and (sliced := unless_declined(read, node, x, subscript)) is not None:
        return sliced
    only_if(not node.binds)
    operands = [x, *(as_dtype(dtype, value) for value in written)]

    def moved(parts: list[Value]) -> Value:
        first, *others = parts
        made = add_call(name, TensorType(first.dtype, shape), first, subscript, *others)
        assert made.node is not None
        if written:
            amend_call(made.node, results=(), writes=(0,))
        spelled = unless_declined(write if written else read, made.node, first, subscript, *others)
        return made if spelled is None else spelled

    if not dtype.is_complex:
        return as_dtype(dtype, moved([as_dtype(dtype.widened, v) for v in operands]))
    real = DType.FLOAT32 if dtype is DType.COMPLEX64 else DType.FLOAT64
    halves = [
        moved([add_call(half, TensorType(real, v.shape), v) for v in operands])
        for half in ("real", "imag")
    ]
    return call_like(node, "complex", *halves)


def windows(node: Node, x: Value, axis: Any, size: Any, step: Any) -> Value:
    only_if(type(axis) is type(size) is type(step) is int and x.rank > 0 and not node.binds)
    if x.dtype not in COMPUTABLE:
        only_if(not x.dtype.is_complex)
        return as_dtype(x.dtype, windows(node, as_dtype(x.dtype.widened, x), axis, size, step))
    axis, count = axis % x.rank, node.output.shape[axis % x.rank]
    index = p.reshape(p.iota(count), [count, 1]) * step + p.iota(size)
    picked = p.gather(p.transpose(x, _masked_first(x, axis, 1)), [index])
    return p.transpose(picked, [*range(2, axis + 2), 0, *range(axis + 2, picked.rank), 1])
