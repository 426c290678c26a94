"""Dense 3x3 convolution with stride 1, and the gradient of its filters, as composites.

They stay whole through differentiation, so that each of the three products can check its own
operands. `winograd.py` then expands them, with tiles of `side` by `side` results.
"""

from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from oarlock.graph import Node, Shape, TensorType, Value, sizes
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.images import Ints, Matrix, contiguous, pad, windows, winograd_transform
from oarlock.ops.primitives.movement import detach, transpose

# By the side of a tile. These lose a third of the accuracy that the usual 1 and 2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def _windows_of(image: Array, before: Ints, counts: Ints) -> Array:
    batch, channels = image.shape[0], image.shape[-1]
    shape = (batch, *(count + 2 for count in counts), channels)
    padded = pad.evaluate(image, starts=(0, *before, 0), shape=shape, fill=0)
    shape = (batch, *counts, 3, 3, channels)
    return windows.evaluate(padded, shape=shape, strides=(1, 1), dilations=(1, 1))


def opposite_padding(before: Ints) -> Ints:
    """The padding of the convolution that takes a gradient back to the image."""
    return tuple(2 - size for size in before)


@cache
def winograd_matrices(side: int) -> list[Matrix]:
    """Winograd's matrices for image, weights and products, from the points and infinity."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, i) for i in range(len(points))]
    for_image = [*([*polyfromroots(rest), 0] for rest in others), polyfromroots(points)]
    scales = np.prod(points[:, None] - others, axis=1, keepdims=True)
    for_weights = [*np.vander(points, 3, increasing=True) / scales, [0, 0, 1]]
    for_products = np.vstack([np.vander(points, side, increasing=True), np.eye(side)[-1]]).T
    matrices = (for_image, for_weights, for_products)
    return [tuple(map(tuple, np.array(matrix).tolist())) for matrix in matrices]


def transformed_filters(weight: Value, side: int) -> Value:
    """The filters as `[side + 2, side + 2, inputs, outputs]`. Their gradient goes to `weight`."""
    filters = contiguous(transpose(detach(weight), [1, 2, 3, 0]))
    return winograd_transform(filters, winograd_matrices(side)[1], (1, 2), (0, 1))


class Convolve3x3(Primitive):
    """A 3x3 convolution to `counts` results down and across, with at most two rows of padding.

    It takes the weights, and their `transformed_filters`. If it `is_flipped`, as a gradient is,
    the taps are reversed and the inputs and outputs change places.
    """

    def infer(
        self,
        image: TensorType,
        weight: TensorType,
        _: TensorType,
        *,
        before: Ints,
        counts: Shape,
        is_flipped: bool,
    ) -> TensorType:
        self.expect(weight.shape[not is_flipped] == image.shape[-1], "bad filters {}", weight)
        return TensorType(image.dtype, (image.shape[0], *counts, weight.shape[is_flipped]))

    def evaluate(
        self, image: Array, weight: Array, _: Array, *, before: Ints, counts: Ints, is_flipped: bool
    ) -> Array:
        weight = weight.swapaxes(0, 1)[..., ::-1, ::-1] if is_flipped else weight
        with np.errstate(all="ignore"):
            return np.tensordot(_windows_of(image, before, counts), weight, ((3, 4, 5), (2, 3, 1)))

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        image, weight, transformed = node.inputs
        before, is_flipped = node.attrs["before"], node.attrs["is_flipped"]
        opposite, side = opposite_padding(before), sizes.hint(transformed.shape[0]) - 2
        if position == 0:
            attrs = {"before": opposite, "counts": image.shape[1:3], "is_flipped": not is_flipped}
            return self.emit(grad, weight, transformed, **attrs)
        if is_flipped:
            return filter_gradient.emit(grad, image, before=opposite, side=side)
        return filter_gradient.emit(image, grad, before=before, side=side)


class FilterGradient(Primitive):
    """The gradient of the filters of `convolve_3x3`, from its image and its result's gradient."""

    def infer(self, image: TensorType, grad: TensorType, *, before: Ints, side: int) -> TensorType:
        return TensorType(image.dtype, (grad.shape[-1], image.shape[-1], 3, 3))

    def evaluate(self, image: Array, grad: Array, *, before: Ints, side: int) -> Array:
        with np.errstate(all="ignore"):
            sums = np.tensordot(grad, _windows_of(image, before, grad.shape[1:3]), ([0, 1, 2],) * 2)
        return sums.transpose(0, 3, 1, 2)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        before, is_flipped = node.attrs["before"], position == 0
        return convolve_3x3.emit(
            node.inputs[1 - position],
            grad,
            transformed_filters(grad, node.attrs["side"]),
            before=opposite_padding(before) if is_flipped else before,
            counts=node.inputs[position].shape[1:3],
            is_flipped=is_flipped,
        )


convolve_3x3 = Convolve3x3("convolve_3x3")
filter_gradient = FilterGradient("filter_gradient")
