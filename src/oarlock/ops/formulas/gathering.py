"""Ops whose indices are tensors. An index that eager refuses fails the graph."""

from typing import Any

from oarlock.graph import Shape, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_axis, as_constant, at_least, same, static
from oarlock.ops.formulas.idioms import (
    drop_axes,
    move_axis,
    narrow,
    places_along,
    positions,
    take,
    wrapped,
)
from oarlock.ops.registry import SAFE_IF_FITTING, formula, only_if


@formula("embedding", safety=SAFE_IF_FITTING)
def embedding(x: Value, weight: Value, padding_idx: Any = -1, sparse: bool = False) -> Value:
    only_if(x.dtype.is_integer and not sparse)  # A sparse gradient is not a dense tensor.
    rows, padding = p.gather(weight, [x]), as_constant(padding_idx)
    if padding == -1:
        return rows
    return p.select(p.reshape(p.equal(x, padding), (*x.shape, 1)), 0, rows)


def _as_vector(index: Value) -> Value:
    """The index with at most one axis: one of shape `[n, 1]` counts as one of shape `[n]`."""
    only_if(index.rank < 2 or (index.rank == 2 and index.shape[1] == 1))
    return drop_axes(index, [1])


@formula("gather", "index_select", safety=SAFE_IF_FITTING)
def gather(x: Value, index: Value, axis: Any = 0) -> Value:
    axis = as_axis(axis, x.rank)
    only_if(x.rank > 0)
    return take(x, wrapped(_as_vector(index), x.shape[axis]), axis)


def _coordinates(x: Value, index: Value) -> list[Value]:
    last = index.rank - 1
    only_if(last >= 0)
    parts = [narrow(index, last, axis, 1) for axis in range(static(index.shape[last]))]
    return [wrapped(drop_axes(part, [last]), n) for part, n in zip(parts, x.shape, strict=False)]


@formula("gather_nd", safety=SAFE_IF_FITTING)
def gather_nd(x: Value, index: Value) -> Value:
    only_if(index.rank > 0 and index.shape[-1] != 0)
    return p.gather(x, _coordinates(x, index))


@formula("scatter_nd_add", safety=SAFE_IF_FITTING)
def scatter_nd_add(x: Value, index: Value, updates: Value) -> Value:
    only_if(index.rank > 0 and index.shape[-1] != 0)
    return p.scatter(x, updates, _coordinates(x, index), accumulate=True)


def _along_axis(shape: Shape, index: Value, axis: int) -> list[Value]:
    only_if(index.rank == len(shape) > 0)
    return places_along(wrapped(index, shape[axis]), axis)


def _check_places(x: Any, indices: Any, axis: int, **_: Any) -> None:
    """Checks the indices' shape. Only the Python function does, and probes bypass it."""
    for dim, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False)):
        if count > size and dim != axis % len(x.shape):
            raise IndexError(f"indices of shape {indices.shape} do not fit a tensor of {x.shape}")


@formula("take_along_axis", safety=SAFE_IF_FITTING, check=_check_places)
def take_along_axis(x: Value, indices: Value, axis: Any) -> Value:
    return p.gather(x, _along_axis(x.shape, indices, as_axis(axis, x.rank)))


@formula("index_sample", safety=SAFE_IF_FITTING)
def index_sample(x: Value, index: Value) -> Value:
    only_if(same(x.shape[0], index.shape[0]))
    return p.gather(x, [positions(index.shape, 0), index])


@formula(
    "put_along_axis",
    safety=SAFE_IF_FITTING,
    check=lambda x, at, _, axis, *rest: _check_places(x, at, axis),
)
def put_along_axis(
    x: Value, indices: Value, values: Value, axis: Any, reduce: str, include_self: bool
) -> Value:
    only_if(reduce == "assign" or (reduce == "add" and include_self))
    only_if(values.rank == indices.rank)
    for dim, size in enumerate(indices.shape):
        if not same(values.shape[dim], size):
            only_if(at_least(values.shape[dim], size))
            values = narrow(values, dim, 0, size)
    places = _along_axis(x.shape, indices, as_axis(axis, x.rank))
    return p.scatter(x, values, places, accumulate=reduce == "add", credits_all=False)


@formula("scatter", safety=SAFE_IF_FITTING)
def scatter(x: Value, index: Value, updates: Value, overwrite: Any = True) -> Value:
    index = _as_vector(index)
    only_if(
        index.rank == 1 and updates.rank == x.rank > 0 and same(updates.shape[0], index.shape[0])
    )
    rows = [wrapped(index, x.shape[0])]
    if as_constant(overwrite):
        return p.scatter(x, updates, rows)
    return p.scatter(p.scatter(x, p.constant(0, x.dtype), rows), updates, rows, accumulate=True)


@formula("index_add", safety=SAFE_IF_FITTING)
def index_add(x: Value, index: Value, add_value: Value, axis: Any) -> Value:
    axis = as_axis(axis, x.rank)
    table, updates = move_axis(x, axis, 0), move_axis(add_value, axis, 0)
    return move_axis(p.scatter(table, updates, [wrapped(index, x.shape[axis])], True), 0, axis)
