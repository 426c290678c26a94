"""Generates the kernels that are loop nests: maps, and reductions with the maps around them.

The outer loops run over the parallel axes. Inside, each pass over the reduction axes finishes the
reductions whose operands are ready. Lanes lie along one axis, of either sort.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.codegen.cpu.axes import TILE_DEPTH, LoopSchedule, TransposedLoads
from oarlock.codegen.cpu.body import (
    BodyEmitter,
    LoopSegment,
    emit_vector_loop,
    loop_segments,
    registers_a_step,
)
from oarlock.codegen.cpu.frame import KernelFrame, KernelRoutine
from oarlock.codegen.cpu.passes import Passes
from oarlock.codegen.cpu.tiles import call_shared, pack_panels
from oarlock.graph import DType
from oarlock.llvm.builder import Index, Module, least
from oarlock.llvm.vectors import SINGLE, Span, Vector
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import Kernel

Indices: TypeAlias = dict[int, Index]

LONGEST_RUN = 128
"""After so many additions a float sum moves to a float64 total, so that long rows stay exact."""


def generate_loops(module: Module, kernel: Kernel, schedule: LoopSchedule) -> KernelRoutine:
    return _Nest(module, kernel, schedule).generate()


class _Nest:
    def __init__(self, module: Module, kernel: Kernel, schedule: LoopSchedule) -> None:
        self.kernel, self.schedule, self.passes = kernel, schedule, Passes(kernel)
        self.axis, self.crossing, self.cut = schedule.axis, schedule.crossing, schedule.cut
        self.register, self.outer_lanes = schedule.register, schedule.outer_lanes
        self.inner = sorted(kernel.axes(AxisKind.REDUCTION), key=lambda axis: axis == self.axis)
        scratch = [(kernel.instructions[i].dtype, self.outer_lanes) for i in self.passes.saved]
        if self.crossing:
            size = TILE_DEPTH * self.outer_lanes
            scratch = [(kernel.instructions[i].dtype, size) for i in self.crossing.loads]
        self.frame = KernelFrame(
            module, kernel, schedule, "reduce" if self.inner else "map", scratch
        )
        self.function = self.frame.function

    def generate(self) -> KernelRoutine:
        def innermost(indices: Indices) -> None:
            if self.axis is None or self.axis in self.inner:
                self.row(BodyEmitter(self.frame, indices, None, SINGLE, {}))
            elif self.crossing:
                self.tiles(self.axis, indices, self.crossing)
            else:
                self.across(self.axis, indices, lambda at, span: self.step(indices | at, span, {}))

        self.frame.sweep(self.schedule.plain_axes(self.kernel), {}, innermost, self.cut)
        return self.frame.finish()

    def step(self, indices: Indices, span: Span, known: dict[int, Vector]) -> None:
        self.row(BodyEmitter(self.frame, indices, self.axis, span, known))

    def thread_range(self, axis: int, indices: Indices, unit: int) -> tuple[Index, Index]:
        size = self.frame.shape[axis]
        return self.frame.thread_range(indices, size, unit) if axis == self.cut else (0, size)

    def across(self, axis: int, indices: Indices, body: Callable[[Indices, Span], None]) -> None:
        parts = loop_segments(self.frame.shape[axis], self.outer_lanes, self.register)
        within = self.thread_range(axis, indices, self.outer_lanes) if axis == self.cut else None
        emit_vector_loop(self.function, parts, lambda at, span: body({axis: at}, span), within)

    def tiles(self, axis: int, indices: Indices, crossing: TransposedLoads) -> None:
        """Transposes each tile of strided loads into scratch, so memory moves by cache lines."""
        frame, function, (other, loads) = self.frame, self.function, crossing

        def tile(first: Index, at: Indices, span: Span) -> None:
            depth = least(frame.shape[other] - first, TILE_DEPTH)
            packed = dict(zip(loads, frame.scratch, strict=True))
            if not isinstance(span.count, int):
                packed = {}
            for number, buffer in packed.items():
                (place,) = self.kernel.instructions[number].places
                source = frame.locate(place, indices | at | {other: first})
                strides = (1, frame.strides[place][axis])
                call_shared(
                    function, pack_panels, span.count, 1, depth, source, *strides, buffer, 0
                )

            def step(i: Index) -> None:
                known = {n: (buffer + i * span.count).load(span) for n, buffer in packed.items()}
                self.step(indices | at | {other: first + i}, span, known)

            function.for_range(0, depth, 1, step)

        def strip(first: Index) -> None:
            self.across(axis, indices, lambda at, span: tile(first, at, span))

        function.for_range(*self.thread_range(other, indices, TILE_DEPTH), TILE_DEPTH, strip)

    def nest(
        self,
        axes: Sequence[int],
        indices: Indices,
        carried: list[Vector],
        body: Callable[[Indices, list[Vector]], list[Vector]],
    ) -> list[Vector]:
        if not axes:
            return body(indices, carried)

        def trip(index: Index, values: list[Vector]) -> list[Vector]:
            return self.nest(axes[1:], {**indices, axes[0]: index}, values, body)

        return self.function.for_carried(0, self.frame.shape[axes[0]], 1, carried, trip)

    def row(self, point: BodyEmitter) -> None:
        """Emits all the passes for one point of the outer axes."""
        passes = self.passes
        for current in range(passes.count + 1):
            for number, ready in enumerate(passes.ready):
                if ready == current and not passes.varies[number]:
                    point.value(number)
            if current < passes.count:
                point.values.update(_ReductionPass(self, point, current).generate())


class _ReductionPass:
    """One loop nest over the reduction axes."""

    def __init__(self, nest: _Nest, row: BodyEmitter, current: int) -> None:
        self.nest, self.row, self.current = nest, row, current
        self.frame, self.function, self.passes = nest.frame, nest.function, nest.passes
        self.numbers = self.passes.reductions.get(current, [])
        self.reductions: list[Any] = [nest.kernel.instructions[i] for i in self.numbers]
        self.is_vector = nest.axis in nest.inner
        unroll = registers_a_step(self.passes.costs[current])
        self.lanes = nest.register * unroll if self.is_vector else 1
        additions = 1
        for axis in nest.inner:
            size = nest.kernel.shape[axis]
            additions *= size if isinstance(size, int) else 2**32
        self.is_long = additions > LONGEST_RUN * self.lanes and any(map(_is_sum, self.reductions))

    def generate(self) -> dict[int, Vector]:
        totals = [
            identity.cast(DType.FLOAT64) if self.is_long and _is_sum(inst) else identity
            for inst, identity in zip(self.reductions, self.identities(self.row.span), strict=True)
        ]
        totals = self.nest.nest(self.nest.inner[:-1], dict(self.row.indices), totals, self.sweep)
        finished = zip(self.numbers, self.reductions, totals, strict=True)
        return {number: total.cast(inst.dtype) for number, inst, total in finished}

    def identities(self, span: Span) -> list[Vector]:
        return [
            Vector.literal(self.function, inst.dtype, inst.op.identity(inst.dtype), span.width)
            for inst in self.reductions
        ]

    def sweep(self, indices: Indices, totals: list[Vector]) -> list[Vector]:
        size = self.frame.shape[self.nest.inner[-1]]
        for part in loop_segments(size, self.lanes, self.nest.register):
            totals = self.runs(indices, part, totals)
        return totals

    def runs(self, indices: Indices, part: LoopSegment, totals: list[Vector]) -> list[Vector]:
        length = LONGEST_RUN * part.width

        def run(start: Index, totals: list[Vector]) -> list[Vector]:
            piece = part._replace(start=start, stop=least(start + length, part.stop))
            return self.run(indices, piece, totals)

        if self.is_long and part.start == 0:
            return self.function.for_carried(0, part.stop, length, totals, run)
        return self.run(indices, part, totals)

    def run(self, indices: Indices, part: LoopSegment, totals: list[Vector]) -> list[Vector]:
        def step(index: Index, partials: list[Vector]) -> list[Vector]:
            span = part.span(index) if self.is_vector else self.row.span
            return self.step({**indices, self.nest.inner[-1]: index}, span, partials)

        start = self.identities(Span(part.width, part.width) if self.is_vector else self.row.span)
        partials = self.function.for_carried(part.start, part.stop, part.width, start, step)
        results = []
        for inst, total, partial in zip(self.reductions, totals, partials, strict=True):
            combine = inst.op.combine.generate
            partial = partial.horizontal_reduce(combine) if self.is_vector else partial
            results.append(combine(total, partial.cast(total.dtype)))
        return results

    def step(self, indices: Indices, span: Span, partials: list[Vector]) -> list[Vector]:
        passes = self.passes
        point = BodyEmitter(self.frame, indices, self.nest.axis, span, self.row.values)
        offset: Index = 0
        for axis in self.nest.inner if passes.saved else ():
            offset = offset * self.frame.shape[axis] + indices[axis]
        offset = offset * self.nest.outer_lanes
        scratch = dict(zip(passes.saved, self.frame.scratch, strict=True))
        for number in passes.reloads[self.current]:
            point.values[number] = (scratch[number] + offset).load(span)
        results = []
        for inst, partial, identity in zip(
            self.reductions, partials, self.identities(span), strict=True
        ):
            term = point.value(inst.operands[0])
            if self.is_vector and span.count != span.width:
                term = span.mask(self.function).select(term, identity)
            results.append(inst.op.combine.generate(partial, term))
        for number in passes.effects.get(self.current, []):
            point.value(number)
        for number, buffer in scratch.items():
            if passes.first_pass[number] == self.current:
                (buffer + offset).store(point.value(number), span)
        return results


def _is_sum(instruction: Any) -> bool:
    return instruction.op is p.reduce_sum and instruction.dtype.is_float
