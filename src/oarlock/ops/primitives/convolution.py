"""Convolution and its transpose, as composites: a target expands them into other primitives.

That comes before differentiation, so they have no gradient rule. An image is indexed as
`[batch, *spatial, channels]`, which says nothing of its layout in memory.
"""

from typing import Any

import numpy as np

from oarlock.graph import Shape, TensorType
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.images import Ints, overlap_add, pad, windows


class Convolve(Primitive):
    """A grouped convolution by weights `[outputs, inputs of a group, *taps]`.

    The image lies from `before` on in zeros of the spatial sizes `padded`. The result has `counts`
    windows of that, by `strides` and `dilations`.
    """

    def infer(
        self, image: TensorType, weight: TensorType, *, counts: Shape, groups: int, **_: Any
    ) -> TensorType:
        is_alike = image.dtype is weight.dtype and len(image.shape) == len(weight.shape)
        self.expect(is_alike, "{} does not fit {}", weight, image)
        return TensorType(image.dtype, (image.shape[0], *counts, self.channels(weight, groups)))

    def channels(self, weight: TensorType, groups: int) -> Any:
        return weight.shape[0]

    def evaluate(self, image: Array, weight: Array, *, groups: int, **attrs: Ints) -> Array:
        (batch, *_, channels), (outputs, inputs, *taps) = image.shape, weight.shape
        before, padded, counts = map(attrs.pop, ("before", "padded", "counts"))
        whole = (batch, *padded, channels)
        image = pad.evaluate(image, starts=(0, *before, 0), shape=whole, fill=0)
        patches = windows.evaluate(image, shape=(batch, *counts, *taps, channels), **attrs)
        filters = weight.reshape(groups, outputs // groups, inputs, -1)
        patches = patches.reshape(-1, filters.shape[-1], groups, inputs)
        return np.einsum("ptgi,goit->pgo", patches, filters).reshape(batch, *counts, outputs)


class ConvolveTransposed(Convolve):
    """A transposed convolution by weights `[inputs, outputs of a group, *taps]`.

    Each pixel adds to its window of `padded`, of which the result has `counts` from `before` on.
    """

    def channels(self, weight: TensorType, groups: int) -> Any:
        return weight.shape[1] * groups

    def evaluate(self, image: Array, weight: Array, *, groups: int, **attrs: Ints) -> Array:
        (inputs, outputs, *taps), channels = weight.shape, groups * weight.shape[1]
        before, padded, counts = map(attrs.pop, ("before", "padded", "counts"))
        filters = weight.reshape(groups, inputs // groups, outputs, -1)
        patches = np.einsum("pgi,giot->ptgo", image.reshape(-1, *filters.shape[:2]), filters)
        patches = patches.reshape(*image.shape[:-1], *taps, channels)
        whole = overlap_add.evaluate(patches, shape=(len(image), *padded, channels), **attrs)
        return whole[:, *(slice(a, a + n) for a, n in zip(before, counts, strict=True))]


convolve = Convolve("convolve")
convolve_transposed = ConvolveTransposed("convolve_transposed")
