"""Primitives that combine the elements along axes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oarlock.graph import DType, Node, TensorType, Value, current_builder, sizes
from oarlock.ops.primitives import elementwise
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.movement import broadcast, broadcast_shapes, transpose


class Reduce(Primitive):
    """Folds axes with `combine`, in any order, and keeps them with size 1."""

    def __init__(self, name: str, combine: elementwise.Elementwise) -> None:
        super().__init__(name)
        self.combine = combine

    def __call__(self, x: Value, axes: Iterable[int]) -> Value:
        folded = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
        return self.emit(x, axes=folded) if folded else x

    def identity(self, dtype: DType) -> float:
        """The result for no elements."""
        if self.combine in (elementwise.add, elementwise.multiply):
            return int(self.combine is elementwise.multiply)
        if dtype.is_integer:
            limits = np.iinfo(dtype.value)
            low, high = limits.min, limits.max
            return low if self.combine is elementwise.maximum else high
        ends = (-np.inf, np.inf) if dtype.is_float else (False, True)
        return ends[self.combine is elementwise.minimum]

    def infer(self, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        self.expect(all(0 <= axis < len(x.shape) for axis in axes), "bad axes {}", axes)
        self.combine.infer(x, x)
        return TensorType(x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    def evaluate(self, x: Array, *, axes: tuple[int, ...]) -> Array:
        ufunc: Any = self.combine.meaning
        start = self.identity(DType(x.dtype.name))
        with np.errstate(all="ignore"):
            return ufunc.reduce(x, axes, x.dtype, keepdims=True, initial=start)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        (x,), axes = node.inputs, node.attrs["axes"]
        if self.combine is elementwise.add:
            return broadcast(grad, x.shape)
        if self.combine is elementwise.multiply:
            return grad * node.output / x
        is_extreme = elementwise.equal(x, node.output)
        ties = reduce_sum(elementwise.cast(is_extreme, x.dtype), axes)
        return elementwise.select(is_extreme, grad / ties, 0)


class Matmul(Primitive):
    """`[..., m, k]` by `[..., k, n]`, with equal leading sizes."""

    def __call__(self, a: Value, b: Value) -> Value:
        self.expect(min(a.rank, b.rank) >= 2, "operands need two axes")
        inner = a.shape[-1]
        self.expect(current_builder().holds(sizes.equal(inner, b.shape[-2])), "inner sizes differ")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a = broadcast(a, (*batch, *a.shape[-2:]))
        return self.emit(a, broadcast(b, (*batch, inner, b.shape[-1])))

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        self.expect(a.dtype == b.dtype and a.dtype in elementwise.FLOATS, "{} by {}", a, b)
        self.expect(b.shape[:-1] == (*a.shape[:-2], a.shape[-1]), "{} by {}", a, b)
        return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return a @ b

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        other = node.inputs[1 - position]
        copied = (
            other.node.inputs[0] if other.node and other.node.op.name == "contiguous" else other
        )
        if copied.node and copied.node.op is transpose:  # Its original suits this product as it is.
            other = copied
        if _is_swapped(node.inputs[position]):  # Its gradient gets the same layout.
            grad = _swapped(grad)
            return _swapped(self.emit(grad, other) if position else self.emit(other, grad))
        other = _swapped(other)
        return self.emit(other, grad) if position else self.emit(grad, other)


def _swapped(x: Value) -> Value:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _is_swapped(x: Value) -> bool:
    """Whether it is a transposition whose rows run along the last axis of its original."""
    axis = x.rank - 2
    while x.node is not None and x.node.op is transpose:
        axis, x = x.node.attrs["order"][axis], x.node.inputs[0]
    return axis == x.rank - 1


reduce_sum = Reduce("reduce_sum", elementwise.add)
reduce_prod = Reduce("reduce_prod", elementwise.multiply)
reduce_max = Reduce("reduce_max", elementwise.maximum)
reduce_min = Reduce("reduce_min", elementwise.minimum)
matmul = Matmul("matmul")
