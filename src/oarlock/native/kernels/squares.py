"""Generates the kernel of a Winograd transform: a small matrix on either side of many squares.

The lanes lie along the last of the other axes. A segment of it is multiplied down the columns of
its squares into scratch, and then along their rows, so that only a row of streams is open at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.native.assembly import Index, Module, least
from oarlock.native.kernels.frame import Frame, Routine
from oarlock.native.kernels.points import cover, stretches
from oarlock.native.planning.launches import Kernel
from oarlock.native.vectors import Pointer, Span, Vector

_STRETCH_BYTES = 512
_SLACK = 16  # Spreads the rows of the scratch over cache sets.


class _Line(NamedTuple):
    """A row or a column of squares."""

    start: Pointer
    item_stride: Index
    lane_stride: Index

    def at(self, item: int, lane: Index) -> Pointer:
        return self.start + lane * self.lane_stride + item * self.item_stride


def generate_sandwich(module: Module, kernel: Kernel) -> Routine:
    inst, store = kernel.instructions
    matrix = dict(inst.attrs)["matrix"]
    outputs, inputs = len(matrix), len(matrix[0])
    length, width = _STRETCH_BYTES // inst.dtype.itemsize, module.target.width(inst.dtype)
    cell = length + _SLACK
    frame = Frame(module, kernel, "sandwich", [(inst.dtype, outputs * inputs * cell)])
    function, (scratch,) = frame.function, frame.scratch
    source_row, source_column, target_row, target_column = frame.numbers(inst.extents)
    places = (*inst.places, *store.places)
    *outer, size = frame.shape or [1]
    source_lane, target_lane = ((frame.strides[place] or [1])[-1] for place in places)

    def multiply(count: Index, source: _Line, target: _Line) -> None:
        def step(at: Index, span: Span) -> None:
            terms = [source.at(i, at).load(span, source.lane_stride) for i in range(inputs)]
            for i, row in enumerate(matrix):
                target.at(i, at).store(_combination(row, terms), span, target.lane_stride)

        parts = stretches(count, width, width)
        cover(function, parts[:1] if isinstance(size, int) and size % width == 0 else parts, step)

    def stretch(indices: dict[int, Index], first: Index) -> None:
        source, target = (frame.locate(place, indices) for place in places)
        source, target = source + first * source_lane, target + first * target_lane
        count = least(size - first, length)

        def column(j: Index) -> None:
            kept = _Line(scratch + j * cell, inputs * cell, 1)
            multiply(count, _Line(source + j * source_column, source_row, source_lane), kept)

        def row(i: Index) -> None:
            kept = _Line(scratch + i * (inputs * cell), cell, 1)
            multiply(count, kept, _Line(target + i * target_row, target_column, target_lane))

        function.each(0, inputs, 1, column)
        function.each(0, outputs, 1, row)

    def line(indices: dict[int, Index]) -> None:
        function.each(0, size, length, lambda first: stretch(indices, first))

    axes = range(len(outer))
    frame.sweep(axes, {}, line, frame.cut_among(axes))
    return frame.finish()


def _combination(factors: Sequence[float], terms: Sequence[Vector]) -> Vector:
    """A linear combination. It starts from a term that needs no multiplication, if any."""
    pairs = [(factor, term) for factor, term in zip(factors, terms, strict=True) if factor]
    (factor, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, term in rest:
        if abs(factor) == 1:
            total = total + term if factor > 0 else total - term
        else:
            total = term.apply("fmuladd", factor, total)
    return total
