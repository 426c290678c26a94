"""What convolution and pooling are made of. An image is `[batch, *spatial, channels]`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import DType, Node, Shape, Size, TensorType, Value, sizes
from oarlock.ops.primitives import elementwise
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.movement import reshape, strided_slice
from oarlock.ops.primitives.reductions import Reduce, reduce_min
from oarlock.ops.primitives.sources import iota

Ints: TypeAlias = tuple[int, ...]
Matrix: TypeAlias = tuple[tuple[float, ...], ...]


class Contiguous(Primitive):
    """The same elements, which native code then holds with no gaps along the last axis."""

    def __call__(self, x: Value) -> Value:
        return self.emit(x)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self.emit(grad)


class Pad(Primitive):
    """`x`, from `starts` on, in a larger tensor that is otherwise full of `fill`."""

    def __call__(self, x: Value, starts: Sequence[Size], shape: Shape, fill: float = 0) -> Value:
        return x if shape == x.shape else self.emit(x, starts=tuple(starts), shape=shape, fill=fill)

    def infer(self, x: TensorType, *, starts: Shape, shape: Shape, fill: float) -> TensorType:
        self.expect(len(x.shape) == len(starts) == len(shape), "ranks differ")
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array, *, starts: Ints, shape: Ints, fill: float) -> Array:
        result = np.full(shape, fill, x.dtype)
        result[tuple(slice(a, a + n) for a, n in zip(starts, x.shape, strict=True))] = x
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return strided_slice(grad, node.attrs["starts"], [1] * grad.rank, node.inputs[0].shape)


def _taps(shape: Ints, strides: Ints, dilations: Ints) -> list[tuple[Any, Any]]:
    """For each place within the windows of this shape, the part of the image that it sees."""
    rank = len(strides)
    counts = shape[1 : 1 + rank]
    taps = []
    for tap in np.ndindex(shape[1 + rank : -1]):
        axes = zip(tap, counts, strides, dilations, strict=True)
        part = (slice(i * gap, i * gap + n * step, step) for i, n, step, gap in axes)
        taps.append(((slice(None), *part), tap))
    return taps


class Windows(Primitive):
    """`[batch, *places, *taps, channels]`: each reads the image at `place * step + tap * gap`."""

    def __call__(
        self, x: Value, counts: Shape, taps: Shape, strides: Ints, dilations: Ints
    ) -> Value:
        shape = (x.shape[0], *counts, *taps, x.shape[-1])
        return self.emit(x, shape=shape, strides=strides, dilations=dilations)

    def infer(self, x: TensorType, *, shape: Shape, strides: Ints, dilations: Ints) -> TensorType:
        self.expect(len(x.shape) - 2 == len(strides) == len(dilations), "ranks differ")
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array, *, shape: Ints, strides: Ints, dilations: Ints) -> Array:
        result = np.empty(shape, x.dtype)
        for part, tap in _taps(shape, strides, dilations):
            result[..., *tap, :] = x[part]
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return overlap_add(
            grad, node.inputs[0].shape, node.attrs["strides"], node.attrs["dilations"]
        )


class OverlapAdd(Primitive):
    """An image of zeros, with each element added where `windows` would have read it."""

    def __call__(self, x: Value, shape: Shape, strides: Ints, dilations: Ints) -> Value:
        return self.emit(x, shape=shape, strides=strides, dilations=dilations)

    def infer(self, x: TensorType, *, shape: Shape, strides: Ints, dilations: Ints) -> TensorType:
        self.expect(x.dtype in elementwise.FLOATS, "{} is not supported", x.dtype)
        self.expect(len(x.shape) == len(shape) + len(strides), "ranks differ")
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array, *, shape: Ints, strides: Ints, dilations: Ints) -> Array:
        result = np.zeros(shape, x.dtype)
        with np.errstate(all="ignore"):
            for part, tap in _taps(x.shape, strides, dilations):
                result[part] += x[..., *tap, :]
        return result

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return windows.emit(grad, **{**node.attrs, "shape": node.inputs[0].shape})


class WinogradTransform(Primitive):
    """A Winograd transform: `matrix @ square @ matrix.T` for each square along the axes `source`.

    The result has its squares along `target`, and the other axes in their order.
    """

    def __call__(self, x: Value, matrix: Matrix, source: Ints, target: Ints) -> Value:
        return self.emit(x, matrix=matrix, source=source, target=target)

    def infer(self, x: TensorType, *, matrix: Matrix, source: Ints, target: Ints) -> TensorType:
        self.expect(x.dtype in elementwise.FLOATS, "{} is not supported", x.dtype)
        self.expect(all(x.shape[axis] == len(matrix[0]) for axis in source), "the squares differ")
        shape = [size for axis, size in enumerate(x.shape) if axis not in source]
        for axis in target:
            shape.insert(axis, len(matrix))
        return TensorType(x.dtype, tuple(shape))

    def evaluate(self, x: Array, *, matrix: Matrix, source: Ints, target: Ints) -> Array:
        squares = np.moveaxis(x, source, (0, 1))
        both = np.kron(matrix, matrix).astype(x.dtype)
        with np.errstate(all="ignore"):
            result = both @ squares.reshape(both.shape[1], squares[0, 0].size)
        result = result.reshape(len(matrix), len(matrix), *squares.shape[2:])
        return np.moveaxis(result, (0, 1), target)


class FirstMaximum(Reduce):
    """A maximum whose gradient goes to the first of equal elements alone."""

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        (x,), axes = node.inputs, node.attrs["axes"]
        folded = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        count = sizes.product(folded)
        order = reshape(elementwise.cast(iota(count), DType.INT32), folded)
        places = elementwise.select(elementwise.equal(x, node.output), order, count)
        return elementwise.select(elementwise.equal(order, reduce_min(places, axes)), grad, 0)


contiguous = Contiguous("contiguous")
pad = Pad("pad")
windows = Windows("windows")
overlap_add = OverlapAdd("overlap_add")
winograd_transform = WinogradTransform("winograd_transform")
first_maximum = FirstMaximum("first_maximum", elementwise.maximum)
