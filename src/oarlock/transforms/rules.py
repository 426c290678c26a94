"""Peephole rewrites. Each keeps NaN, infinities, the sign of zero and rounding as they are.

A rule that `drops_operand` does not keep gradients. What it drops would have had one of zeros,
which an optimizer tells from none, and which turns into NaN beside an infinity.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import DType, Node, Op, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.primitives.elementwise import COMPUTABLE, straight_through
from oarlock.transforms.queries import before_broadcast, made_by, may_fail, uniform_value

# A rule gives a value of the node's type to use in its place, or None.
Rule: TypeAlias = Callable[[Node], Value | None]

_MOST_FOLDED = 64
_RULES: dict[Op, list[Rule]] = {}
_DROPPING: set[Rule] = set()


def simpler(node: Node, keeps_gradients: bool) -> Value | None:
    """What to use in place of a primitive that has not been added yet."""
    for rule in (_fold, _compute_before_broadcast, *_RULES.get(node.op, ())):
        if keeps_gradients and rule in _DROPPING and node.output.dtype.is_float:
            continue
        if (value := rule(node)) is not None:
            return value
    return None


def _rule(*ops: Op, drops_operand: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        if drops_operand:
            _DROPPING.add(rule)
        return rule

    return register


def _is_small(value: Value) -> bool:
    known = [size for size in value.shape if type(size) is int]
    return len(known) == value.rank and math.prod(known) <= _MOST_FOLDED


def _small_array(value: Value) -> Any:
    source = before_broadcast(value).node
    if source is None or source.op not in (p.constant, p.iota) or not _is_small(value):
        return None
    assert isinstance(source.op, p.Primitive)
    return np.broadcast_to(source.op.evaluate(**source.attrs), tuple(map(sizes.hint, value.shape)))


def _fold(node: Node) -> Value | None:
    arrays = []
    for value in node.inputs:
        if (array := _small_array(value)) is None:
            return None
        arrays.append(array)
    # A broadcast is left as it is, for it says that one number serves everywhere.
    if not arrays or node.op is p.broadcast or not _is_small(node.output):
        return None
    if sizes.symbols_in(node.attrs):
        return None
    assert isinstance(node.op, p.Primitive)
    try:
        result = np.asarray(node.op.evaluate(*arrays, **node.attrs), node.output.dtype.value)
    except (ArithmeticError, IndexError):  # It fails if and when it runs.
        return None
    if result.size > 1 and result.tobytes() == result.flat[0].tobytes() * result.size:
        return p.broadcast(p.constant(result.flat[0]), result.shape)
    return p.constant(result)


def _compute_before_broadcast(node: Node) -> Value | None:
    if not isinstance(node.op, p.Elementwise) and node.op not in (p.cast, p.select):
        return None
    sources = [before_broadcast(value) for value in node.inputs]
    if any(source is value for source, value in zip(sources, node.inputs, strict=True)):
        return None
    full = node.output.shape
    shape = tuple(n if any(x.shape[i] != 1 for x in sources) else 1 for i, n in enumerate(full))
    if shape == full or may_fail(node):  # With no elements, nothing would have failed.
        return None
    assert isinstance(node.op, p.Primitive)
    operands = [p.broadcast.emit(source, shape=shape) for source in sources]
    return p.broadcast.emit(node.op.emit(*operands, **node.attrs), shape=full)


@_rule(p.reshape, p.broadcast)
def _same_shape(node: Node) -> Value | None:
    return node.inputs[0] if node.inputs[0].type == node.output.type else None


@_rule(p.reshape, p.transpose, p.strided_slice)
def _view_of_one_element(node: Node) -> Value | None:
    (x,) = node.inputs
    source = before_broadcast(x)
    if source is x or any(size != 1 for size in source.shape):
        return None
    single = p.reshape.emit(source, shape=(1,) * node.output.rank)
    return p.broadcast.emit(single, shape=node.output.shape)


@_rule(p.reshape)
def _reshape_of_reshape(node: Node) -> Value | None:
    inner = made_by(node.inputs[0], p.reshape)
    return p.reshape.emit(inner.inputs[0], **node.attrs) if inner else None


@_rule(p.broadcast)
def _broadcast_of_broadcast(node: Node) -> Value | None:
    source = before_broadcast(node.inputs[0])
    return None if source is node.inputs[0] else p.broadcast.emit(source, **node.attrs)


@_rule(p.transpose)
def _transpose_of_transpose(node: Node) -> Value | None:
    inner = made_by(node.inputs[0], p.transpose)
    if inner is None:
        return None
    return p.transpose(inner.inputs[0], [inner.attrs["order"][i] for i in node.attrs["order"]])


@_rule(p.transpose)
def _transpose_of_unit_axes(node: Node) -> Value | None:
    (x,) = node.inputs
    moved = [axis for axis in node.attrs["order"] if x.shape[axis] != 1]
    return p.reshape.emit(x, shape=node.output.shape) if moved == sorted(moved) else None


@_rule(p.strided_slice)
def _slice_of_slice(node: Node) -> Value | None:
    inner = made_by(node.inputs[0], p.strided_slice)
    if inner is None:
        return None
    outer_starts, outer_steps = node.attrs["starts"], node.attrs["steps"]
    first, strides = inner.attrs["starts"], inner.attrs["steps"]
    starts = [a + b * step for a, b, step in zip(first, outer_starts, strides, strict=True)]
    steps = [a * b for a, b in zip(strides, outer_steps, strict=True)]
    return p.strided_slice(inner.inputs[0], starts, steps, node.output.shape)


@_rule(p.strided_slice, drops_operand=True)
def _slice_within_one_part(node: Node) -> Value | None:
    joined = made_by(node.inputs[0], p.concat)
    if joined is None or node.attrs["steps"][axis := joined.attrs["axis"]] != 1:
        return None
    starts, length = list(node.attrs["starts"]), node.output.shape[axis]
    for part in joined.inputs:
        if not sizes.at_least(starts[axis], 0).decided():
            break
        if sizes.at_least(part.shape[axis], starts[axis] + length).decided():
            if made_by(part, p.concat):  # A long chain of these would recurse as deep.
                break
            return p.strided_slice(part, starts, node.attrs["steps"], node.output.shape)
        starts[axis] -= part.shape[axis]
    return None


@_rule(p.update_slice, drops_operand=True)
def _update_of_everything(node: Node) -> Value | None:
    x, part = node.inputs
    return part if part.type == x.type and set(node.attrs["steps"]) <= {1} else None


@_rule(p.concat, drops_operand=True)
def _concat_without_empty_parts(node: Node) -> Value | None:
    axis = node.attrs["axis"]
    parts = [part for part in node.inputs if part.shape[axis] != 0]
    return p.concat(parts, axis) if 0 < len(parts) < len(node.inputs) else None


@_rule(p.detach)
def _nothing_to_detach(node: Node) -> Value | None:
    (x,) = node.inputs
    is_cut = made_by(x, p.detach) or made_by(before_broadcast(x), p.constant)
    return x if is_cut or x.dtype.is_integer or x.dtype is DType.BOOL else None


_HELD_EXACTLY = {
    DType.BOOL: COMPUTABLE,
    DType.INT32: {DType.INT64, DType.FLOAT64},
    DType.FLOAT32: {DType.FLOAT64},
}


@_rule(p.cast)
def _cast_back_from_wider(node: Node) -> Value | None:
    inner = made_by(node.inputs[0], p.cast)
    if inner is None or inner.inputs[0].dtype != node.output.dtype:
        return None
    (x,) = inner.inputs
    return x if inner.output.dtype in _HELD_EXACTLY.get(x.dtype, ()) else None


@_rule(p.multiply, p.divide, p.floor_divide)
def _by_one(node: Node) -> Value | None:
    x, y = node.inputs
    if uniform_value(y) == 1:
        return x
    return y if node.op is p.multiply and uniform_value(x) == 1 else None


@_rule(p.add, p.subtract)
def _integer_zero(node: Node) -> Value | None:
    """Drops `+ 0` and `- 0` for integers only: among floats, -0.0 + 0.0 is 0.0."""
    x, y = node.inputs
    return x if x.dtype.is_integer and uniform_value(y) == 0 else None


@_rule(p.bit_not, p.negate)
def _twice(node: Node) -> Value | None:
    inner = made_by(node.inputs[0], node.op)
    return inner.inputs[0] if inner else None


@_rule(p.bit_and, p.bit_or)
def _logic_with_a_constant(node: Node) -> Value | None:
    if node.output.dtype is DType.BOOL:
        for x, y in (node.inputs, node.inputs[::-1]):
            if (flag := uniform_value(y)) is not None:
                return x if flag == (node.op is p.bit_and) else y
    return None


@_rule(p.select, drops_operand=True)
def _select_by_a_constant(node: Node) -> Value | None:
    condition, chosen, other = node.inputs
    if (flag := uniform_value(condition)) is None:
        return None
    return chosen if flag else other


@_rule(straight_through, drops_operand=True)
def _without_carrier(node: Node) -> Value | None:
    detached = made_by(node.inputs[0], p.detach)
    return (detached or node).inputs[0]


@_rule(p.select)
def _needless_select(node: Node) -> Value | None:
    condition, chosen, other = node.inputs
    if chosen is other:
        return chosen
    if chosen.dtype is DType.BOOL and {uniform_value(chosen), uniform_value(other)} == {0, 1}:
        return condition if uniform_value(chosen) else ~condition
    return None


@_rule(p.matmul)
def _one_matrix_for_the_batch(node: Node) -> Value | None:
    a, b = node.inputs
    source = before_broadcast(b)
    if a.rank == 2 or any(n != 1 for n in source.shape[:-2]) or source.shape[-2:] != b.shape[-2:]:
        return None
    rows: Size = sizes.product(a.shape[:-1])
    flat = p.reshape.emit(a, shape=(rows, a.shape[-1]))
    product = p.matmul.emit(flat, p.reshape.emit(source, shape=b.shape[-2:]))
    return p.reshape.emit(product, shape=node.output.shape)
