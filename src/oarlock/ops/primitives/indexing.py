"""Primitives whose indices come from data. An index outside `0..size - 1` fails the graph.

`fatal` says that eager would kill the process on such an index, so the failure carries an
IndexError and the code must not be run again eagerly.
"""

from collections.abc import Sequence

import numpy as np

from oarlock.graph import DType, Node, Shape, TensorType, Value, sizes
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.elementwise import COMPUTABLE, cast, equal, select
from oarlock.ops.primitives.movement import broadcast, broadcast_shapes, reshape, zeros
from oarlock.ops.primitives.sources import iota


class _Indexed(Primitive):
    """A gather or scatter. Index `k` addresses axis `k`, and all are int64 of one shape."""

    def aligned(self, indices: Sequence[Value]) -> list[Value]:
        shape = broadcast_shapes(*(index.shape for index in indices))
        return [broadcast(cast(index, DType.INT64), shape) for index in indices]

    def addressed(self, x: TensorType, indices: Sequence[TensorType]) -> Shape:
        self.expect(0 < len(indices) <= len(x.shape) and x.dtype in COMPUTABLE, "bad table {}", x)
        self.expect(set(indices) == {TensorType(DType.INT64, indices[0].shape)}, "bad indices")
        return indices[0].shape + x.shape[len(indices) :]

    def check_range(self, x: Array, indices: Sequence[Array]) -> None:
        for index, size in zip(indices, x.shape, strict=False):
            if ((index < 0) | (index >= size)).any():
                raise IndexError(f"an index is out of range for an axis of size {size}")


class Gather(_Indexed):
    def __call__(self, x: Value, indices: Sequence[Value], fatal: bool = False) -> Value:
        return self.emit(x, *self.aligned(indices), fatal=fatal)

    def infer(self, x: TensorType, *indices: TensorType, fatal: bool) -> TensorType:
        return TensorType(x.dtype, self.addressed(x, indices))

    def evaluate(self, x: Array, *indices: Array, fatal: bool) -> Array:
        self.check_range(x, indices)
        return np.asarray(x[indices])

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        x, *indices = node.inputs
        return scatter(zeros(x.type), grad, indices, accumulate=True)


class Scatter(_Indexed):
    """`x` with `updates` written, or added, where `gather` would read. The last write wins.

    If it `credits_all`, as most of eager's ops do, an overwritten update gets a gradient too.
    """

    def __call__(
        self,
        x: Value,
        updates: Value,
        indices: Sequence[Value],
        accumulate: bool = False,
        fatal: bool = False,
        credits_all: bool = True,
    ) -> Value:
        indices = self.aligned(indices)
        updates = broadcast(updates, indices[0].shape + x.shape[len(indices) :])
        attrs = {"accumulate": accumulate, "fatal": fatal, "credits_all": credits_all or accumulate}
        return self.emit(x, updates, *indices, **attrs)

    def infer(
        self, x: TensorType, updates: TensorType, *indices: TensorType, **_: bool
    ) -> TensorType:
        self.expect(updates == TensorType(x.dtype, self.addressed(x, indices)), "bad updates")
        return x

    def evaluate(
        self, x: Array, updates: Array, *indices: Array, accumulate: bool, **_: bool
    ) -> Array:
        self.check_range(x, indices)
        result = np.array(x)
        if accumulate:
            with np.errstate(all="ignore"):
                np.add.at(result, indices, updates)
        else:
            result[indices] = updates
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        _, updates, *indices = node.inputs
        if position == 0:
            return grad if node.attrs["accumulate"] else self(grad, zeros(updates.type), indices)
        if node.attrs["credits_all"]:
            return gather(grad, indices)
        serials = reshape(iota(sizes.product(updates.shape)), updates.shape)
        winners = self(zeros(TensorType(DType.INT64, grad.shape)), serials, indices)
        return select(equal(gather(winners, indices), serials), gather(grad, indices), 0)


gather = Gather("gather")
scatter = Scatter("scatter")
