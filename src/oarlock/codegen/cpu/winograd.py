"""Generates the kernel of a Winograd transform: a small matrix on either side of many squares.

The lanes lie along the last of the other axes. A segment of it is multiplied down the columns of
its squares into scratch, and then along their rows, so that only a row of streams is open at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.codegen.cpu.body import emit_vector_loop, loop_segments
from oarlock.codegen.cpu.frame import KernelFrame, KernelRoutine, Schedule, parallel_axis
from oarlock.llvm.builder import Index, Module, least
from oarlock.llvm.vectors import Pointer, Span, Vector
from oarlock.schedule.kernel import Kernel

_STRETCH_BYTES = 512
_SLACK = 16  # Spreads the rows of the scratch over cache sets.


class _TileLine(NamedTuple):
    """A row or a column of squares."""

    start: Pointer
    item_stride: Index
    lane_stride: Index

    def at(self, item: int, lane: Index) -> Pointer:
        return self.start + lane * self.lane_stride + item * self.item_stride


def generate_winograd_transform(
    module: Module, kernel: Kernel, schedule: Schedule
) -> KernelRoutine:
    inst, store = kernel.instructions
    matrix = dict(inst.attrs)["matrix"]
    outputs, inputs = len(matrix), len(matrix[0])
    length, width = _STRETCH_BYTES // inst.dtype.itemsize, module.target.width(inst.dtype)
    cell = length + _SLACK
    frame = KernelFrame(
        module, kernel, schedule, "winograd_transform", [(inst.dtype, outputs * inputs * cell)]
    )
    function, (scratch,) = frame.function, frame.scratch
    source_row, source_column, target_row, target_column = frame.numbers(inst.extents)
    places = (*inst.places, *store.places)
    *outer, size = frame.shape or [1]
    source_lane, target_lane = ((frame.strides[place] or [1])[-1] for place in places)

    def multiply(count: Index, source: _TileLine, target: _TileLine) -> None:
        def step(at: Index, span: Span) -> None:
            terms = [source.at(i, at).load(span, source.lane_stride) for i in range(inputs)]
            for i, row in enumerate(matrix):
                target.at(i, at).store(_combination(row, terms), span, target.lane_stride)

        parts = loop_segments(count, width, width)
        emit_vector_loop(
            function, parts[:1] if isinstance(size, int) and size % width == 0 else parts, step
        )

    def stretch(indices: dict[int, Index], first: Index) -> None:
        source, target = (frame.locate(place, indices) for place in places)
        source, target = source + first * source_lane, target + first * target_lane
        count = least(size - first, length)

        def column(j: Index) -> None:
            kept = _TileLine(scratch + j * cell, inputs * cell, 1)
            multiply(count, _TileLine(source + j * source_column, source_row, source_lane), kept)

        def row(i: Index) -> None:
            kept = _TileLine(scratch + i * (inputs * cell), cell, 1)
            multiply(count, kept, _TileLine(target + i * target_row, target_column, target_lane))

        function.for_range(0, inputs, 1, column)
        function.for_range(0, outputs, 1, row)

    def line(indices: dict[int, Index]) -> None:
        function.for_range(0, size, length, lambda first: stretch(indices, first))

    axes = range(len(outer))
    frame.sweep(axes, {}, line, parallel_axis(kernel, axes))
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
