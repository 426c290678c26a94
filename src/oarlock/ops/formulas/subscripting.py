"""Reading and writing through subscripts and slices."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from oarlock.graph import DType, Shape, Size, Value, current_builder, sizes
from oarlock.graph.premises import holds_unless_empty
from oarlock.host.eager import Tensor
from oarlock.host.kernels import GETITEM, SETITEM
from oarlock.ops import primitives as p
from oarlock.ops.constant_values import known_elements
from oarlock.ops.formulas.arguments import (
    as_axis,
    as_constant,
    as_items,
    as_number,
    as_size,
    at_least,
    has_open_sign,
    same,
)
from oarlock.ops.formulas.idioms import (
    drop_axes,
    insert_axis,
    instead_of,
    replaced,
    untransposed,
    wrapped,
)
from oarlock.ops.formulas.masks import true_places
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import SAFE_IF_FITTING, Arguments, Options, formula, only_if
from oarlock.ops.subscripts import (
    addressed_axes,
    is_everything,
    is_mask,
    picks_after_new_axis,
    picks_from_reversed,
    slices_in,
)

_ENDLESS = 2**31 - 1  # What callers of `slice` pass for "to the end".


def _span(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and length of a slice, as Python defines them."""
    step = 1 if item.step is None else as_constant(item.step)
    only_if(type(step) is int and step != 0)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        at = as_size(given, low=-math.inf)
        if isinstance(at, int) and at >= _ENDLESS and not isinstance(size, int):
            return high
        if has_open_sign(at):
            return sizes.maximum(sizes.minimum(_from_start(at, size), high), low)
        return sizes.minimum(at, high) if at_least(at, 0) else sizes.maximum(at + size, low)

    start = bound(item.start, low if step > 0 else high)
    stop = bound(item.stop, high if step > 0 else low)
    # The start as it was given, so that `x[1:]` and `x[:-1]` have one length.
    first = item.start if type(item.start) is int and 0 <= item.start < _ENDLESS else start
    distance = sizes.maximum(stop - first if step > 0 else start - stop, 0)
    return start, step, (distance + abs(step) - 1) // abs(step)


def _from_start(at: Size, size: Size) -> Size:
    """A position of either sign, counted from the start."""
    is_ahead = holds_unless_empty(sizes.at_least(at, 0))
    if is_ahead and all(sizes.substitute(size, {s: 0}) == 0 for s in sizes.symbols_in(at)):
        return at  # As `n - 1` on an axis of `n`, which is negative only if there is nothing.
    return at + size * sizes.minimum(sizes.maximum(-at, 0), 1)


def _index(item: Any, size: Size) -> Size | Value:
    """An item that is no slice: a size if it is known while compiling, or else a value."""
    only_if(not isinstance(item, bool) and not is_mask(item))
    if isinstance(item, Scalar):
        item = item.value
    if isinstance(item, np.ndarray):
        only_if(item.dtype.kind == "i")
        item = p.constant(item, DType.INT64)
    if not isinstance(item, Value):
        return as_size(item, low=-math.inf)
    only_if(item.dtype.is_integer)
    known = known_elements(item) if item.rank == 0 else None
    if not known or isinstance(known[0], int):
        return known[0] if known else item
    has_sign = sizes.at_least(known[0], 0).decided() is not None
    return known[0] if has_sign and abs(sizes.hint(known[0])) < sizes.hint(size) else item


class _Selection:
    """What a subscript addresses: a strided window, and within it the places that tensors pick.

    Unlike NumPy, Paddle applies every index without axes first, as it does a slice.
    """

    def __init__(self, shape: Shape, subscript: Any) -> None:
        only_if(not picks_after_new_axis(subscript))
        spans: list[tuple[Size, int, Size]] = []
        self.view_shape: list[Size] = []
        picks: dict[int, Value] = {}
        for axis, item in addressed_axes(subscript, len(shape)):
            if item is None:
                self.view_shape.append(1)
            elif isinstance(item, slice):
                spans.append(_span(item, shape[axis]))
                self.view_shape.append(spans[-1][2])
            elif isinstance(index := _index(item, shape[axis]), Value):
                spans.append((0, 1, shape[axis]))
                picks[len(self.view_shape)] = wrapped(index, shape[axis])
                self.view_shape.append(shape[axis])
            else:
                if has_open_sign(index):
                    at = _from_start(index, shape[axis])
                else:
                    at = index if at_least(index, 0) else index + shape[axis]
                only_if(at_least(at, 0) and at_least(shape[axis] - 1, at))
                spans.append((at, 1, 1))
        self.starts = [start for start, _, _ in spans]
        self.steps = [step for _, step, _ in spans]
        self.window_shape = [length for _, _, length in spans]
        self.indices = list(picks.values())
        self.is_fatal = any(index.rank for index in self.indices)
        rest = [axis for axis in range(len(self.view_shape)) if axis not in picks]
        self.picked_first = [*picks, *rest]

        # The axes of the indices replace those that they pick from if these are neighbours.
        ranked = [axis for axis, index in picks.items() if index.rank]
        are_neighbours = ranked and not any(ranked[0] < axis < ranked[-1] for axis in rest)
        at = sum(axis < ranked[0] for axis in rest) if are_neighbours else 0
        index_shape = p.broadcast_shapes((), *(index.shape for index in self.indices))
        gathered = [*index_shape, *(self.view_shape[axis] for axis in rest)]
        count = len(index_shape)
        self.order = [*range(count, count + at), *range(count), *range(count + at, len(gathered))]
        self.shape = [gathered[axis] for axis in self.order]

    def _table(self, x: Value) -> Value:
        window = p.strided_slice(x, self.starts, self.steps, self.window_shape)
        return p.transpose(p.reshape(window, self.view_shape), self.picked_first)

    def read(self, x: Value) -> Value:
        if not self.indices:
            return self._table(x)
        return p.transpose(p.gather(self._table(x), self.indices, self.is_fatal), self.order)

    def write(self, x: Value, value: Value, accumulate: bool = False) -> Value:
        value = p.broadcast(_without_leading_ones(value, len(self.shape)), self.shape)
        if self.indices:
            updates = untransposed(value, self.order)
            table = p.scatter(self._table(x), updates, self.indices, accumulate, self.is_fatal)
            value = untransposed(table, self.picked_first)
        window = p.reshape(value, self.window_shape)
        return (
            p.update_slice(x, window, self.starts, self.steps) if x.rank else instead_of(x, window)
        )


def _without_leading_ones(value: Value, rank: int) -> Value:
    return drop_axes(value, range(value.rank - rank))


def _unmasked(x: Value, subscript: Any) -> tuple[Value, Any, Size | None]:
    """Joins the axes that a mask covers, and indexes them with its places. Counts those too."""
    items = list(addressed_axes(subscript, x.rank))
    picks = [at for at, (_, item) in enumerate(items) if len(getattr(item, "shape", ()))]
    if not any(is_mask(item) for _, item in items):
        return x, subscript, None
    only_if(len(picks) == 1)
    axis, mask = items[picks[0]]
    mask = _fitting(mask, x, axis)
    count = sizes.product(mask.shape)
    places = true_places(mask)
    joined = p.reshape(x, (*x.shape[:axis], count, *x.shape[axis + mask.rank :]))
    subscript = tuple(places if at in picks else item for at, (_, item) in enumerate(items))
    return joined, subscript, places.shape[0]


def _fitting(mask: Any, x: Value, axis: int) -> Value:
    mask = mask if isinstance(mask, Value) else p.constant(mask)
    only_if(0 < mask.rank <= x.rank - axis)
    only_if(all(map(same, mask.shape, x.shape[axis:])))
    return mask


def _check_range(index: Any, size: int) -> None:
    array = index.numpy() if isinstance(index, Tensor) else index
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of range for an axis of size {size}")


def _check_subscript(x: Any, subscript: Any, *_: Any, **__: Any) -> None:
    shape = x.shape
    for axis, item in addressed_axes(subscript, len(shape)):
        # Paddle itself checks an index with no axes, which it reads as a Python int.
        if getattr(item, "shape", None) and axis < len(shape):
            _check_range(item, shape[axis])


def _unsafe_read(args: Arguments) -> str | None:
    is_unsafe = picks_from_reversed(args["subscript"])
    return "a tensor index stands beside a reversed slice" if is_unsafe else None


def _unsafe_write(args: Arguments) -> str | None:
    if picks_after_new_axis(args["subscript"]):
        return "a tensor index stands after `None` in a write"
    return _unsafe_read(args)


_SUBSCRIPTED: dict[str, Any] = {
    "safety": SAFE_IF_FITTING,
    "sizes": lambda args: slices_in(args["subscript"]),
    "check": _check_subscript,
}


@formula(GETITEM, **_SUBSCRIPTED, refusal=_unsafe_read, is_window=True)
def getitem(x: Value, subscript: Any) -> Value:
    x, subscript, _ = _unmasked(x, subscript)
    return _Selection(x.shape, subscript).read(x)


@formula(SETITEM, **_SUBSCRIPTED, refusal=_unsafe_write, writes=itemgetter("x"))
def setitem(x: Value, subscript: Any, value: Any, accumulate: bool = False) -> Value:
    if isinstance(value, np.ndarray):
        only_if(value.dtype.kind in "bif")
        value = p.constant(value, x.dtype)
    value = p.cast(value, x.dtype) if isinstance(value, Value) else as_number(value, x.dtype)
    items = list(addressed_axes(subscript, x.rank))
    picks = [(axis, item) for axis, item in items if not is_everything(item)]
    if len(picks) == 1 and is_mask(picks[0][1]):
        axis, mask = picks[0]
        mask = _fitting(mask, x, axis)
        if all(size == 1 for size in value.shape[: max(value.rank - x.rank + axis + mask.rank, 0)]):
            return _filled_where(x, mask, axis, value, accumulate)
    joined, subscript, count = _unmasked(x, subscript)
    selection = _Selection(joined.shape, subscript)
    if count is not None:
        value = _one_for_each(value, count, selection.shape)
    return p.reshape(selection.write(joined, value, accumulate), x.shape)


def _one_for_each(value: Value, count: Size, shape: Sequence[Size]) -> Value:
    """The value for a masked write. Unless it is broadcast, it must have `count` elements."""
    axis = shape.index(count) - len(shape) + value.rank
    if axis < 0 or value.shape[axis] == 1:
        return value
    current_builder().require(sizes.equal(value.shape[axis], count))
    return p.broadcast.emit(value, shape=replaced(value.shape, axis, count))


def _filled_where(x: Value, mask: Value, axis: int, value: Value, accumulate: bool) -> Value:
    """A masked write of one value for all that the mask picks, so no size depends on data."""
    trailing = x.rank - axis - mask.rank
    value = p.broadcast(_without_leading_ones(value, trailing), x.shape)
    mask = p.broadcast(p.reshape(mask, (*mask.shape, *[1] * trailing)), x.shape)
    return p.select(mask, x + value if accumulate else value, x)


def _check_index_put(*args: Any, **kwargs: Any) -> None:
    x: Any = args[0] if args else kwargs.get("x", kwargs.get("input"))
    indices = args[1] if len(args) > 1 else kwargs["indices"]
    for axis, item in addressed_axes(tuple(indices), len(x.shape)):
        if axis < len(x.shape):
            _check_range(item, x.shape[axis])


@formula("index_put", safety=SAFE_IF_FITTING, check=_check_index_put)
def index_put(x: Value, indices: Sequence[Value], value: Value, accumulate: bool = False) -> Value:
    only_if(all(index.rank for index in indices))
    return setitem(x, tuple(indices), value, as_constant(accumulate))


def _slices(x: Value, axes: Any, starts: Any, ends: Any, strides: Any) -> tuple[slice, ...]:
    subscript = [slice(None)] * x.rank
    for axis, *bounds in zip(*map(as_items, (axes, starts, ends, strides)), strict=True):
        only_if(as_constant(bounds[2]) > 0)  # Going backwards, it reads an end of -1 its own way.
        subscript[as_axis(axis, x.rank)] = slice(*bounds)
    return tuple(subscript)


@formula("strided_slice", safety=SAFE_IF_FITTING, is_window=True)
def strided_slice(x: Value, axes: Any, starts: Any, ends: Any, strides: Any) -> Value:
    return getitem(x, _slices(x, axes, starts, ends, strides))


@formula("set_value_with_tensor", safety=SAFE_IF_FITTING)
def set_value(x: Value, value: Value, starts: Any, ends: Any, options: Options) -> Value:
    axes, steps, dropped = options.axes, options.steps, options.decrease_axes
    only_if(not options.none_axes and value.rank + len(dropped) == x.rank)
    for axis in sorted(as_axis(axis, x.rank) for axis in dropped):
        value = insert_axis(value, axis)
    return setitem(x, _slices(x, axes, starts, ends, steps), value)


@formula("slice", safety=SAFE_IF_FITTING, is_window=True)
def slice_(x: Value, axes: Any, starts: Any, ends: Any, flags: Any, decrease_axis: Any) -> Value:
    part = strided_slice(x, axes, starts, ends, [1] * len(axes))
    only_if(all(axis >= 0 and part.shape[axis] == 1 for axis in decrease_axis))
    return drop_axes(part, decrease_axis)
