"""Cotangents, and their accumulation where several edges reach one value."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from oarlock.graph import Block, DType, Node, TensorType, Value, current_builder, sizes
from oarlock.ops import primitives as p
from oarlock.ops.autograd import grad_defined
from oarlock.transforms.queries import made_by, uniform_value

INTEGER = TensorType(DType.INT64, ())
"""The type of the counts, sizes and flags that travel beside the gradients."""

_SHALLOW = 64
"""A product over at most so many terms costs less than a pass over its result."""


class Cotangent(NamedTuple):
    """A gradient, and whether it exists: where `reached` is false, `value` may hold anything.

    That differs from a gradient of zero, which turns into NaN beside an infinity and gives a
    parameter a `grad`. A flag of None is always true.
    """

    value: Value
    reached: Value | None = None

    @property
    def flag(self) -> Value:
        return p.constant(True, DType.BOOL) if self.reached is None else self.reached

    def or_zeros(self) -> Value:
        return (
            self.value if self.reached is None else _masked(self.value, grad_defined(self.reached))
        )


def cast_cotangent(cotangent: Cotangent, type: TensorType) -> Cotangent:
    """Casts the shape of a cotangent that has crossed a block's edge to this side's sizes."""
    value, reached = cotangent
    if value.type == type:
        return cotangent
    (respelled,) = where_reached(reached, lambda: [p.broadcast.emit(value, shape=type.shape)])
    return Cotangent(respelled, reached)


def where_reached(reached: Value | None, compute: Callable[[], list[Value]]) -> list[Value]:
    """Runs `compute` in a branch on the flag. Where that is false, the results are zeros."""
    if reached is None:
        return compute()
    builder, taken, skipped = current_builder(), Block(), Block()
    with builder.inside(taken):
        taken.results = compute()
    types = [x.type for x in taken.results]
    with builder.inside(skipped):
        skipped.results = [p.zeros(type) for type in types]
    return builder.add(p.branch, [reached], types, blocks=[taken, skipped]).outputs


def either(terms: Sequence[Cotangent]) -> Value | None:
    flags = dict.fromkeys(term.reached for term in terms)
    return None if None in flags else reduce(p.bit_or, [f for f in flags if f is not None])


def total(terms: Sequence[Cotangent]) -> Cotangent:
    if len(terms) == 1:
        return terms[0]
    is_alike = len({term.reached for term in terms}) == 1
    values = [term.value if is_alike else term.or_zeros() for term in terms]
    return Cotangent(_sum(values), either(terms))


def _sparse(value: Value) -> Node | None:
    """The node that writes the value's few elements into zeros, if there is one."""
    node = made_by(value, p.update_slice) or made_by(value, p.scatter)
    is_sum = node is not None and node.attrs.get("accumulate", True)
    return node if node and is_sum and uniform_value(node.inputs[0]) == 0 else None


def _masked(value: Value, flag: Value) -> Value:
    node = _sparse(value)
    if node is None:
        return p.select(flag, value, 0)
    assert isinstance(node.op, p.Primitive)
    nothing, part, *indices = node.inputs
    return node.op.emit(nothing, p.select(flag, part, 0), *indices, **node.attrs)


def _sum(values: list[Value]) -> Value:
    """The sum, with work in proportion to what sparse terms hold rather than to their shape."""
    sparse = [node for node in map(_sparse, values) if node is not None]
    dense = _joined_products([value for value in values if _sparse(value) is None])
    if (tiled := _tiled(sparse)) is not None:
        dense, sparse = [*dense, tiled], []
    result = reduce(p.add, dense) if dense else sparse.pop(0).output
    for node in sparse:
        _, part, *indices = node.inputs
        if node.op is p.scatter:
            result = p.scatter(result, part, indices, accumulate=True)
        else:
            window = node.attrs["starts"], node.attrs["steps"]
            part = p.strided_slice(result, *window, part.shape) + part
            result = p.update_slice(result, part, *window)
    return result


def _tiled(nodes: list[Node]) -> Value | None:
    """The sum of slices that lie side by side along one axis, and cover it."""
    if not nodes or any(n.op is p.scatter or set(n.attrs["steps"]) != {1} for n in nodes):
        return None
    shape = nodes[0].output.shape
    axes = {i for node in nodes for i, size in enumerate(node.inputs[1].shape) if size != shape[i]}
    if len(axes) != 1:
        return None
    (axis,) = axes
    parts: list[Value] = []
    end: sizes.Size = 0
    for node in sorted(nodes, key=lambda node: sizes.hint(node.attrs["starts"][axis])):
        if node.attrs["starts"][axis] != end:
            return None
        parts.append(node.inputs[1])
        end = end + parts[-1].shape[axis]
    return p.concat.emit(*parts, axis=axis) if end == shape[axis] else None


def _joined_products(values: list[Value]) -> list[Value]:
    """Merges shallow products into one, as the gradients of a recurrence's shared weight are."""
    shallow = [value for value in values if is_shallow_product(value)]
    if len(shallow) < 2:
        return values
    lefts, rights = zip(*(value.node.inputs for value in shallow if value.node), strict=True)
    left = p.concat.emit(*(p.transpose(x, [1, 0]) for x in lefts), axis=0)
    product = p.matmul.emit(p.transpose(left, [1, 0]), p.concat.emit(*rights, axis=0))
    taken = set(shallow)
    return [product, *(value for value in values if value not in taken)]


def is_shallow_product(value: Value) -> bool:
    product = made_by(value, p.matmul)
    if product is None or product.output.rank != 2:
        return False
    return sizes.hint(product.inputs[0].shape[1]) <= _SHALLOW


def integer_vector(numbers: Sequence[Value]) -> Value:
    return p.concat([p.reshape(p.cast(x, DType.INT64), [1]) for x in numbers], 0)
