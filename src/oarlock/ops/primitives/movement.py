"""Primitives that move elements and compute nothing."""

from collections.abc import Sequence

import numpy as np

from oarlock.graph import Node, Shape, Size, TensorType, Type, Value, current_builder, sizes
from oarlock.graph.ir import OPS
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.sources import constant


class Reshape(Primitive):
    def __call__(self, x: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == x.shape:
            return x
        same = current_builder().holds(sizes.equal(sizes.product(x.shape), sizes.product(shape)))
        self.expect(same, "{} does not fit {}", x.type, list(shape))
        return self.emit(x, shape=tuple(shape))

    def infer(self, x: TensorType, *, shape: Shape) -> TensorType:
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array, *, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self.emit(grad, shape=node.inputs[0].shape)


class Transpose(Primitive):
    def __call__(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(x.rank)) else self.emit(x, order=tuple(order))

    def infer(self, x: TensorType, *, order: tuple[int, ...]) -> TensorType:
        self.expect(sorted(order) == list(range(len(x.shape))), "{} is no permutation", order)
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))

    def evaluate(self, x: Array, *, order: tuple[int, ...]) -> Array:
        return x.transpose(order)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self(grad, [node.attrs["order"].index(axis) for axis in range(grad.rank)])


def _are_made_equal(first: Size, second: Size) -> bool:
    """Whether the hints are equal, which it then guards. Unequal sizes need no guard."""
    condition = sizes.equal(first, second)
    return condition.evaluate() and current_builder().holds(condition)


class Broadcast(Primitive):
    """Repeats the axes whose size is the literal 1, and keeps the rank.

    Every other size equals the result's at run time, though it may be written differently.
    So this is also how a value takes on another spelling of its shape.
    """

    def __call__(self, x: Value, shape: Sequence[Size]) -> Value:
        self.expect(x.rank <= len(shape), "{} has more axes than {}", x.type, list(shape))
        holds = current_builder().holds
        aligned = [1] * (len(shape) - x.rank) + list(x.shape)
        for axis, (have, want) in enumerate(zip(aligned, shape, strict=True)):
            if have != 1 and not _are_made_equal(have, want):
                self.expect(holds(sizes.equal(have, 1)), "{} does not fit {}", x.type, list(shape))
                aligned[axis] = 1
        x = reshape(x, aligned)
        return x if x.shape == tuple(shape) else self.emit(x, shape=tuple(shape))

    def infer(self, x: TensorType, *, shape: Shape) -> TensorType:
        self.expect(len(x.shape) == len(shape), "the rank changes")
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array, *, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(x, shape)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        shape = node.inputs[0].shape
        total = OPS["reduce_sum"](grad, [axis for axis, size in enumerate(shape) if size == 1])
        return total if total.shape == shape else self.emit(total, shape=shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's rule gives. `broadcast` then checks each operand against it."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if size == 1 or known == 1:
                result[axis] = known if size == 1 else size
            elif _are_made_equal(known, size):
                result[axis] = size if isinstance(size, int) else known
            elif _are_made_equal(known, 1):
                result[axis] = size
    return tuple(result)


def zeros(type: Type) -> Value:
    assert isinstance(type, TensorType)
    return broadcast(constant(np.zeros((1,) * len(type.shape)), type.dtype), type.shape)


def _window(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(
        slice(0, 0) if n == 0 else slice(a, a + n * step if a + n * step >= 0 else None, step)
        for a, step, n in zip(starts, steps, shape, strict=True)
    )


class Slice(Primitive):
    """A strided slice: element `i` of an axis is the operand's `start + i * step`, in range."""

    def __call__(
        self, x: Value, starts: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]
    ) -> Value:
        if tuple(shape) == x.shape and all(a == 0 for a in starts) and all(s == 1 for s in steps):
            return x
        return self.emit(x, starts=tuple(starts), steps=tuple(steps), shape=tuple(shape))

    def infer(self, x: TensorType, *, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
        self.expect(len(x.shape) == len(starts) == len(steps) == len(shape), "ranks differ")
        return TensorType(x.dtype, shape)

    def evaluate(
        self, x: Array, *, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]
    ) -> Array:
        return x[_window(starts, steps, shape)]

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        nothing = zeros(node.inputs[0].type)
        return update_slice(nothing, grad, node.attrs["starts"], node.attrs["steps"])


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    starts = [start if other == axis else 0 for other in range(x.rank)]
    steps = [step if other == axis else 1 for other in range(x.rank)]
    return strided_slice(x, starts, steps, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


class UpdateSlice(Primitive):
    """`x` with `part` in the place that `slice` with the same starts and steps would read."""

    def __call__(
        self, x: Value, part: Value, starts: Sequence[Size], steps: Sequence[int]
    ) -> Value:
        return self.emit(x, part, starts=tuple(starts), steps=tuple(steps))

    def infer(self, x: TensorType, part: TensorType, *, starts: Shape, steps: Shape) -> TensorType:
        self.expect(x.dtype == part.dtype, "dtypes differ")
        self.expect(len(x.shape) == len(part.shape) == len(starts) == len(steps), "ranks differ")
        return x

    def evaluate(
        self, x: Array, part: Array, *, starts: Sequence[int], steps: Sequence[int]
    ) -> Array:
        result = np.array(x)
        result[_window(starts, steps, part.shape)] = part
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        part, starts, steps = node.inputs[1], node.attrs["starts"], node.attrs["steps"]
        if position == 0:
            return self(grad, zeros(part.type), starts, steps)
        return strided_slice(grad, starts, steps, part.shape)


class Concat(Primitive):
    def __call__(self, parts: Sequence[Value], axis: int) -> Value:
        holds, model, fitted = current_builder().holds, parts[0].shape, []
        for part in parts:
            self.expect(part.rank == len(model), "ranks differ")
            shape = (*model[:axis], part.shape[axis], *model[axis + 1 :])
            fits = all(holds(sizes.equal(a, b)) for a, b in zip(part.shape, shape, strict=True))
            self.expect(fits, "{} does not fit {}", part.type, parts[0].type)
            fitted.append(broadcast(part, shape))
        return fitted[0] if len(fitted) == 1 else self.emit(*fitted, axis=axis)

    def infer(self, *parts: TensorType, axis: int) -> TensorType:
        others = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
        self.expect(len(others) == 1, "the parts differ off the axis")
        ((dtype, before, after),) = others
        return TensorType(dtype, (*before, sum(part.shape[axis] for part in parts), *after))

    def evaluate(self, *parts: Array, axis: int) -> Array:
        return np.concatenate(parts, axis)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        axis = node.attrs["axis"]
        starts: list[Size] = [0] * grad.rank
        starts[axis] = sum(part.shape[axis] for part in node.inputs[:position])
        return strided_slice(grad, starts, [1] * grad.rank, node.inputs[position].shape)


class Detach(Primitive):
    """The same elements, of any dtype, through which no gradient flows."""

    def __call__(self, x: Value) -> Value:
        return self.emit(x)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


reshape = Reshape("reshape")
transpose = Transpose("transpose")
broadcast = Broadcast("broadcast")
strided_slice = Slice("slice")
update_slice = UpdateSlice("update_slice")
concat = Concat("concat")
detach = Detach("detach")
