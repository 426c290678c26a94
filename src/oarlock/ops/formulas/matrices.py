"""Diagonals, and the small products of vectors and matrices."""

from typing import Any

from oarlock.graph import Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_axis, as_constant, as_setting, same
from oarlock.ops.formulas.idioms import drop_axes, insert_axis, move_axis, narrow, untransposed
from oarlock.ops.registry import SAFE_IF_FITTING, formula, only_if

_ANY_AXIS = 9  # Asks `cross` for the first axis of size 3.


@formula("diagonal", safety=SAFE_IF_FITTING, is_window=True)
def diagonal(x: Value, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Value:
    rows, columns, offset = as_axis(axis1, x.rank), as_axis(axis2, x.rank), as_constant(offset)
    down, right = max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(x.shape[rows] - down, x.shape[columns] - right), 0)
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    index = p.iota(length)
    picked = p.gather(p.transpose(x, [rows, columns, *others]), [index + down, index + right])
    return p.transpose(picked, [*range(1, picked.rank), 0])


@formula("trace", safety=SAFE_IF_FITTING)
def trace(x: Value, offset: Any, axis1: Any, axis2: Any) -> Value:
    line = diagonal(x, offset, axis1, axis2)
    return drop_axes(p.reduce_sum(line, [line.rank - 1]), [line.rank - 1])


@formula("diag_embed", safety=SAFE_IF_FITTING)
def diag_embed(x: Value, offset: Any, axis1: Any, axis2: Any, padding: Any = 0) -> Value:
    only_if(x.rank > 0)
    offset, rank = as_constant(offset), x.rank + 1
    axes, size = [as_axis(axis1, rank), as_axis(axis2, rank)], x.shape[-1] + abs(offset)
    index = p.iota(x.shape[-1])
    empty = p.broadcast(as_setting(padding, x.dtype), (size, size, *x.shape[:-1]))
    places = [index + max(-offset, 0), index + max(offset, 0)]
    squares = p.scatter(empty, move_axis(x, x.rank - 1, 0), places)
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    return untransposed(squares, order)


@formula("diag", safety=SAFE_IF_FITTING)
def diag(x: Value, offset: Any, padding: Any) -> Value:
    return diagonal(x, offset) if x.rank == 2 else diag_embed(x, offset, 0, 1, padding)


@formula("kron", safety=SAFE_IF_FITTING)
def kron(x: Value, y: Value) -> Value:
    rank = max(x.rank, y.rank)
    outer, inner = ((1,) * (rank - factor.rank) + factor.shape for factor in (x, y))
    x = p.reshape(x, [n for size in outer for n in (size, 1)])
    y = p.reshape(y, [n for size in inner for n in (1, size)])
    return p.reshape(x * y, [a * b for a, b in zip(outer, inner, strict=True)])


@formula("cross", safety=SAFE_IF_FITTING)
def cross(x: Value, y: Value, axis: Any) -> Value:
    only_if(x.rank == y.rank and all(map(same, x.shape, y.shape)))
    if as_constant(axis) == _ANY_AXIS:
        axis = next((dim for dim, size in enumerate(x.shape) if same(size, 3)), _ANY_AXIS)
    axis = as_axis(axis, x.rank)
    only_if(same(x.shape[axis], 3))
    a, b = ([narrow(factor, axis, at, 1) for at in range(3)] for factor in (x, y))
    return p.concat([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


@formula("bilinear", safety=SAFE_IF_FITTING)
def bilinear(x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    outputs, rows, columns = weight.shape
    halves = p.matmul(x, p.reshape(move_axis(weight, 1, 0), (rows, outputs * columns)))
    terms = p.reshape(halves, (x.shape[0], outputs, columns)) * insert_axis(y, 1)
    result = drop_axes(p.reduce_sum(terms, [2]), [2])
    return result if bias is None else result + bias
