"""Primitives that walk along an axis in order: scans, sorting and compaction."""

from typing import Any, Literal, TypeAlias

import numpy as np

from oarlock.graph import DType, Node, Size, TensorType, Value, sizes
from oarlock.host import eager
from oarlock.ops.primitives import elementwise, reductions
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.movement import broadcast, concat, narrow, zeros
from oarlock.ops.primitives.sources import constant

Method: TypeAlias = Literal["sort", "stable sort", "top", "unsorted top"]


def backwards(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def delayed(x: Value, axis: int, first: float) -> Value:
    """Each element moves one place on, and `first` takes the first place."""
    shape = [1 if dim == axis else size for dim, size in enumerate(x.shape)]
    joined = concat([broadcast(constant(first, x.dtype), shape), x], axis)
    return narrow(joined, axis, 0, x.shape[axis])


class Sequential(Primitive):
    """A primitive whose native code walks along one axis, and fuses with nothing."""

    cost = 4  # At an element, roughly in instructions.


class Scan(Sequential):
    """Carries a state along an axis, one element at a time, and gives every state.

    At each place, each of the `steps` combines the state with the element of its operand.
    """

    def __init__(self, name: str, *steps: elementwise.Elementwise) -> None:
        super().__init__(name)
        self.steps = steps

    def __call__(self, *operands: Value, axis: int) -> Value:
        return operands[-1] if operands[0].shape[axis] == 1 else self.emit(*operands, axis=axis)

    def infer(self, x: TensorType, *others: TensorType, axis: int) -> TensorType:
        self.expect(0 <= axis < len(x.shape), "bad axis {}", axis)
        self.expect(x.dtype in elementwise.NUMBERS and {*others} <= {x}, "bad operand {}", x)
        return x

    def start(self, dtype: DType) -> float:
        return 0


class Running(Scan):
    """A cumulative reduction, such as a prefix sum."""

    def __init__(self, name: str, fold: reductions.Reduce) -> None:
        super().__init__(name, fold.combine)
        self.fold = fold

    def start(self, dtype: DType) -> float:
        return self.fold.identity(dtype)

    def evaluate(self, x: Array, *, axis: int) -> Array:
        ufunc: Any = self.fold.combine.meaning
        with np.errstate(all="ignore"):
            start = x.dtype.type(self.start(DType(x.dtype.name)))
            return ufunc(start, ufunc.accumulate(x, axis, x.dtype))

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        (x,), axis = node.inputs, node.attrs["axis"]
        if self.fold is reductions.reduce_sum:
            return backwards(self(backwards(grad, axis), axis=axis), axis)
        return _through_factors(grad, x, axis) * delayed(node.output, axis, 1)


class Recurrence(Scan):
    """The linear recurrence `state * factor + term`, from zero. `cumprod`'s gradient uses it."""

    def evaluate(self, factors: Array, terms: Array, *, axis: int) -> Array:
        result = np.empty_like(terms)
        state = terms.dtype.type(0)
        lines = (np.moveaxis(array, axis, 0)[:, None] for array in (result, factors, terms))
        with np.errstate(all="ignore"):
            for place, factor, term in zip(*lines, strict=True):
                place[:] = state = state * factor + term
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        axis = node.attrs["axis"]
        total = _through_factors(grad, node.inputs[0], axis)
        return total if position else total * delayed(node.output, axis, 0)


def _through_factors(grad: Value, factors: Value, axis: int) -> Value:
    """The whole gradient of each state: its own, and that of the states that follow from it."""
    later = delayed(backwards(factors, axis), axis, 0)
    return backwards(recurrence(later, backwards(grad, axis), axis=axis), axis)


class Argsort(Sequential):
    """Argsort: the places of the first `count` elements of the sorted last axis. NaN is largest.

    Equal elements come in the order that eager's algorithm for the method leaves them in, so
    eager's kernel is the meaning of this primitive.
    """

    cost = 60

    def __call__(self, x: Value, count: Size, descending: bool, method: Method) -> Value:
        if x.shape[-1] == 1:
            return zeros(self.infer(x.type, count=count))
        return self.emit(x, count=count, descending=descending, method=method)

    def infer(self, x: Any, *, count: Size, **_: Any) -> TensorType:
        self.expect(len(x.shape) > 0 and x.dtype in elementwise.NUMBERS, "bad operand {}", x)
        return TensorType(DType.INT64, (*x.shape[:-1], count))

    def evaluate(self, x: Array, *, count: int, descending: bool, method: Method) -> Array:
        if x.size == 0 or count == 0:
            return np.zeros((*x.shape[:-1], count), "int64")
        tensor = eager.from_array(np.ascontiguousarray(x))
        if method.endswith("top"):
            return tensor.topk(count, -1, descending, method == "top")[1].numpy()
        return tensor.argsort(-1, descending, method == "stable sort").numpy()


class Nonzero(Sequential):
    """The places of the true elements of a vector, which has `count` of them."""

    def __call__(self, flags: Value, count: Size) -> Value:
        if flags.shape == (1,):
            return zeros(TensorType(DType.INT64, (count,)))
        return self.emit(flags, count=count)

    def infer(self, flags: TensorType, *, count: Size) -> TensorType:
        self.expect(flags == TensorType(DType.BOOL, (sizes.product(flags.shape),)), "bad flags")
        return TensorType(DType.INT64, (count,))

    def evaluate(self, flags: Array, *, count: int) -> Array:
        return np.flatnonzero(flags)


running_sum = Running("running_sum", reductions.reduce_sum)
running_prod = Running("running_prod", reductions.reduce_prod)
recurrence = Recurrence("recurrence", elementwise.multiply, elementwise.add)
argsort = Argsort("argsort")
nonzero = Nonzero("nonzero")
