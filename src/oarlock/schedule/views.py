"""Buffers and strided views: where the elements of a value are."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from oarlock.graph import DType, Shape, Size, sizes


class BufferKind(enum.Enum):
    TEMPORARY = enum.auto()  # In the workspace, or only in registers.
    SHARED = enum.auto()  # A reference-counted buffer or list, which can outlive its block.
    INPUT = enum.auto()  # `origin` is the position of the argument.
    CONSTANT = enum.auto()  # `origin` is the array.
    LITERAL = enum.auto()  # Every element is `origin`.
    COUNTER = enum.auto()  # Every element is its own offset.
    BITS = enum.auto()  # `origin` is a view of int32, and every element is one of its bits.


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    shape: Shape
    kind: BufferKind = BufferKind.TEMPORARY
    origin: Any = None
    tensor_layout: tuple[Shape, Shape] | None = None  # Of the Paddle tensor that holds it.

    @property
    def is_owned(self) -> bool:
        return self.kind in (BufferKind.TEMPORARY, BufferKind.SHARED)

    @property
    def is_in_memory(self) -> bool:
        """Whether each element has an address."""
        return self.kind not in (BufferKind.LITERAL, BufferKind.COUNTER, BufferKind.BITS)

    def whole(self) -> View:
        return View(self, self.shape, dense_strides(self.shape))


def dense_strides(shape: Shape) -> Shape:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size
    return tuple(reversed(strides))


def exact_quotient(size: Size, factor: Size) -> Size | None:
    if factor == 0:
        return None
    quotient = size // factor
    return quotient if quotient * factor == size else None


def refine(first: Shape, second: Shape) -> list[tuple[Size, int, int]] | None:
    """Splits the axes of two row-major shapes without ones until they agree.

    Gives each piece's size and the axis that it comes from on either side, outermost first.
    """
    pieces: list[tuple[Size, int, int]] = []
    left, right = list(first), list(second)
    while left and right:
        place = len(left) - 1, len(right) - 1
        a, b = left.pop(), right.pop()
        if a == b:
            pieces.append((a, *place))
        elif (rest := exact_quotient(a, b)) is not None:
            pieces.append((b, *place))
            left.append(rest)
        elif (rest := exact_quotient(b, a)) is not None:
            pieces.append((a, *place))
            right.append(rest)
        else:
            return None
    return None if left or right else pieces[::-1]


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drops axes of size 1, and joins the neighbours that all the strides treat as one."""
    joined: list[Size] = []
    kept: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if kept and all(steps[kept[-1]] == steps[axis] * size for steps in strides):
            joined[-1], kept[-1] = joined[-1] * size, axis
        else:
            joined.append(size)
            kept.append(axis)
    return tuple(joined), [tuple(steps[axis] for axis in kept) for steps in strides]


@dataclass(frozen=True, slots=True)
class View:
    storage: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def literal(dtype: DType, number: float, shape: Shape) -> View:
        return View(Buffer(dtype, (), BufferKind.LITERAL, number), shape, (0,) * len(shape))

    @staticmethod
    def counter(shape: Shape, first: Size) -> View:
        return View(Buffer(DType.INT64, (), BufferKind.COUNTER), shape, dense_strides(shape), first)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_tensor(self) -> bool:
        """Whether a Paddle tensor with just these elements exists already."""
        return self.offset == 0 and (self.shape, self.strides) == self.storage.tensor_layout

    @property
    def is_whole(self) -> bool:
        """Whether this is all of a storage that is in memory, in row-major order."""
        if not self.storage.is_in_memory or self.offset != 0:
            return False
        if sizes.product(self.shape) != sizes.product(self.storage.shape):
            return False
        return coalesce(self.shape, [self.strides])[1] in ([()], [(1,)])

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(seq[axis] for axis in order) for seq in (self.shape, self.strides))
        return View(self.storage, shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> View:
        pairs = zip(self.shape, self.strides, strict=True)
        strides = tuple(0 if size == 1 else stride for size, stride in pairs)
        return View(self.storage, shape, strides, self.offset)

    def sliced(self, starts: Sequence[Size], steps: Sequence[int], shape: Shape) -> View:
        offset = sum((a * b for a, b in zip(starts, self.strides, strict=True)), self.offset)
        strides = tuple(a * b for a, b in zip(self.strides, steps, strict=True))
        return View(self.storage, shape, strides, offset)

    def narrowed(self, axis: int, start: Size, size: Size) -> View:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return View(self.storage, shape, self.strides, self.offset + start * self.strides[axis])

    def with_axes(self, position: int, shape: Shape) -> View:
        """The view with more axes, of stride 0."""
        return View(
            self.storage,
            (*self.shape[:position], *shape, *self.shape[position:]),
            (*self.strides[:position], *[0] * len(shape), *self.strides[position:]),
            self.offset,
        )

    def windows(self, shape: Shape, steps: Sequence[int], dilations: Sequence[int]) -> View:
        """The view that the primitive `windows` gives."""
        first, *spatial, last = self.strides
        inner = (
            a * b for factors in (steps, dilations) for a, b in zip(spatial, factors, strict=True)
        )
        return View(self.storage, shape, (first, *inner, last), self.offset)

    def without(self, axes: Sequence[int]) -> View:
        """The view without those axes, at index 0 of each."""
        return self.transposed([axis for axis in range(len(self.shape)) if axis not in axes])

    def reshaped(self, shape: Shape) -> View | None:
        """The view in another shape, or None if no strides give that shape."""
        runs, (steps,) = coalesce(self.shape, [self.strides])
        if len(runs) <= 1 or self.is_empty:
            step = steps[0] if steps else 0
            return replace(self, shape=shape, strides=tuple(step * s for s in dense_strides(shape)))
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        pieces = refine(runs, tuple(shape[axis] for axis in axes))
        if pieces is None or len(pieces) != len(axes):
            return None
        strides: list[Size] = [0] * len(shape)
        pending = list(steps)
        for size, run, axis in reversed(pieces):
            strides[axes[axis]] = pending[run]
            pending[run] = pending[run] * size
        return replace(self, shape=shape, strides=tuple(strides))
