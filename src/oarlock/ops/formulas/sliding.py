"""Where the windows of a convolution or a pooling lie. Formulas compute with channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.graph import Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import (
    as_constant,
    as_items,
    at_least,
    channel_axis,
    spatial_axes,
)
from oarlock.ops.formulas.idioms import move_axis
from oarlock.ops.primitives.images import Ints
from oarlock.ops.registry import only_if


def as_image(x: Value, layout: str) -> Value:
    only_if(x.dtype.is_float and x.rank > 2 and 0 not in x.shape)
    return p.contiguous(x if layout.endswith("C") else move_axis(x, 1, x.rank - 1))


def from_image(image: Value, layout: str) -> Value:
    """The image in the user's layout. Layout propagation moves this past the ops that follow."""
    image = p.contiguous(image)
    return image if layout.endswith("C") else move_axis(image, image.rank - 1, 1)


def spatial_shape(x: Value, layout: str) -> Shape:
    return tuple(x.shape[axis] for axis in spatial_axes(x, layout))


def laid_out(x: Value, layout: str, spatial: Sequence[Size], channels: Size | None = None) -> Shape:
    """The shape of `x` with other spatial sizes, and other channels if they are given."""
    channels = x.shape[channel_axis(x, layout)] if channels is None else channels
    rest = (*spatial, channels) if layout.endswith("C") else (channels, *spatial)
    return (x.shape[0], *rest)


def total_paddings(paddings: Sequence[int], count: int, algorithm: str) -> list[int]:
    if algorithm == "VALID":
        return [0] * count
    if len(paddings) == count:
        return [2 * padding for padding in paddings]
    return [paddings[2 * axis] + paddings[2 * axis + 1] for axis in range(count)]


def window_counts(
    spatial: Shape,
    spans: Sequence[Size],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str,
    ceil_mode: bool = False,
) -> list[Size]:
    """The windows along each axis, for shape rules. Unlike `Sliding.counts`, it adds no guard."""
    if algorithm == "SAME":
        # Rounding up counts a last window beyond the input, if the stride leaves gaps.
        return [
            (size - 1 + (sizes.maximum(step - span, 0) if ceil_mode else 0)) // step + 1
            for size, span, step in zip(spatial, spans, strides, strict=True)
        ]
    totals = total_paddings(paddings, len(spatial), algorithm)
    return [
        (size + padding - span + (step - 1) * ceil_mode) // step + 1
        for size, span, step, padding in zip(spatial, spans, strides, totals, strict=True)
    ]


def as_ints(given: Any, low: int) -> Ints:
    numbers = tuple(map(as_constant, as_items(given)))
    only_if(all(type(number) is int and number >= low for number in numbers))
    return numbers


class Sliding(NamedTuple):
    """The geometry of a sliding window. Each field has an entry for every spatial axis."""

    taps: Ints
    strides: Ints
    dilations: Ints
    before: Shape
    after: Shape

    @staticmethod
    def over(
        spatial: Shape, taps: Ints, strides: Any, dilations: Any, paddings: Any, algorithm: str
    ) -> "Sliding":
        rank = len(spatial)
        strides, dilations, given = as_ints(strides, 1), as_ints(dilations, 1), as_ints(paddings, 0)
        only_if(
            len(taps) == len(strides) == len(dilations) == rank and len(given) in (rank, 2 * rank)
        )
        if algorithm == "SAME":
            totals = [
                sizes.maximum((size - 1) // step * step + width - size, 0)
                for size, width, step in zip(spatial, taps, strides, strict=True)
            ]
            before = tuple(total // 2 for total in totals)
            after = tuple(total - total // 2 for total in totals)
            return Sliding(taps, strides, (1,) * rank, before, after)  # Eager drops the dilation.
        given = (0,) * rank if algorithm == "VALID" else given
        sides = (given, given) if len(given) == rank else (given[::2], given[1::2])
        return Sliding(taps, strides, dilations, *sides)

    @property
    def spans(self) -> Ints:
        return tuple(gap * (n - 1) + 1 for n, gap in zip(self.taps, self.dilations, strict=True))

    def padded(self, spatial: Shape) -> Shape:
        return tuple(a + n + b for a, n, b in zip(self.before, spatial, self.after, strict=True))

    def counts(self, spatial: Shape) -> Shape:
        """How many windows fit."""
        rooms = [n - span for n, span in zip(self.padded(spatial), self.spans, strict=True)]
        only_if(all(at_least(room, 0) for room in rooms))
        return tuple(room // step + 1 for room, step in zip(rooms, self.strides, strict=True))

    def windows(self, image: Value, fill: float = 0) -> Value:
        spatial = image.shape[1:-1]
        padded = pad_image(image, self.before, self.padded(spatial), fill)
        return p.windows(padded, self.counts(spatial), self.taps, self.strides, self.dilations)


def pad_image(image: Value, before: Shape, spatial: Sequence[Size], fill: float = 0) -> Value:
    return p.pad(image, (0, *before, 0), (image.shape[0], *spatial, image.shape[-1]), fill)


def crop_image(image: Value, before: Shape, spatial: Sequence[Size]) -> Value:
    shape = (image.shape[0], *spatial, image.shape[-1])
    return p.strided_slice(image, (0, *before, 0), [1] * image.rank, shape)


def tap_axes(image: Value) -> range:
    """Where the windows of this image have their taps."""
    return range(image.rank - 1, 2 * image.rank - 3)
