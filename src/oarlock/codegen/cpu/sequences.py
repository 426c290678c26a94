"""Generates the kernels that walk along an axis in order: scans, sorting and compaction.

Each is alone in its group, whose one reduction axis is the axis that it walks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.codegen.cpu import sorting
from oarlock.codegen.cpu.body import BodyEmitter, LoopSegment, emit_vector_loop, loop_segments
from oarlock.codegen.cpu.frame import KernelFrame, KernelRoutine, Schedule, parallel_axis
from oarlock.graph import DType
from oarlock.llvm.builder import Index, Int, Module, least
from oarlock.llvm.vectors import SINGLE, Span, Vector, ramp
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import Kernel

_ROWS_AT_ONCE = 4  # They hide the latency of each other's steps.
_HEAP_RATIO = 64
"""Eager's top-k uses a heap if the row has over so many elements for each that it keeps."""


def generate_scan(module: Module, kernel: Kernel, schedule: Schedule) -> KernelRoutine:
    frame = KernelFrame(module, kernel, schedule, "scan", [])
    number = len(kernel.instructions) - 2
    function, outer, inst = (
        frame.function,
        kernel.axes(AxisKind.PARALLEL),
        kernel.instructions[number],
    )
    op: Any = inst.op
    (axis,), across = kernel.axes(AxisKind.REDUCTION), outer.pop() if outer else None

    def line(indices: dict[int, Index], span: Span) -> None:
        def step(at: Index, state: Vector) -> Vector:
            point = BodyEmitter(frame, indices | {axis: at}, across, span, {})
            for combine, operand in zip(op.steps, inst.operands, strict=True):
                state = combine.generate(state, point.value(operand))
            point.values[number] = state
            return point.value(number + 1)

        start = Vector.literal(function, inst.dtype, op.start(inst.dtype), span.width)
        function.for_carried(0, frame.shape[axis], 1, [start], lambda i, state: [step(i, *state)])

    def lines(indices: dict[int, Index]) -> None:
        if across is None:
            return line(indices, SINGLE)
        register = lanes = _ROWS_AT_ONCE
        if all(place.strides[across] in (0, 1) for place in kernel.places):
            register = module.target.width(inst.dtype)
            lanes *= register
        parts = loop_segments(frame.shape[across], lanes, register)
        return emit_vector_loop(
            function, parts, lambda at, span: line(indices | {across: at}, span)
        )

    frame.sweep(outer, {}, lines)
    return frame.finish()


def _sort_keys(x: Vector, descending: bool) -> Vector:
    """Integers in the order of the elements. Both zeros are one key, and all NaNs the largest."""
    if x.dtype.is_float:
        bits = (x + 0.0).reinterpret()
        largest = int(np.iinfo(bits.dtype.value).max)
        x = x.equals(x).select((bits < 0).select(bits ^ largest, bits), largest)
    return (~x if descending else x).cast(DType.INT64)


def generate_argsort(module: Module, kernel: Kernel, schedule: Schedule) -> KernelRoutine:
    *_, inst, store = kernel.instructions
    attrs, (axis,) = dict(inst.attrs), kernel.axes(AxisKind.REDUCTION)
    frame = KernelFrame(
        module, kernel, schedule, "argsort", [(DType.INT64, count) for count in (1, 1, 2)]
    )
    function, (keys, places, work) = frame.function, frame.scratch
    row = sorting.Row(
        keys.address(), places.address(), work.address(), is_stable=attrs["method"] == "stable sort"
    )
    size, (count,) = frame.shape[axis], frame.numbers(inst.extents)
    width = module.target.width(DType.FLOAT32)

    def top() -> None:
        uses_heap = _HEAP_RATIO * count < size
        if uses_heap is not False:
            with function.when(uses_heap):
                sorting.sort_least(row, size, count)
        if uses_heap is not True:
            with function.when(uses_heap is False or ~uses_heap):
                sorting.select(row, size, count - 1)
                if attrs["method"] == "top":
                    sorting.sort(row, count - 1)

    def rank(indices: dict[int, Index]) -> None:
        def load_keys(at: Index, span: Span) -> None:
            x = BodyEmitter(frame, indices | {axis: at}, axis, span, {}).value(inst.operands[0])
            (keys + at).store(_sort_keys(x, attrs["descending"]), span)
            first = Vector.of(function.integer(at))
            (places + at).store(first + ramp(function, span.width, 1), span)

        def store_places(at: Index, span: Span) -> None:
            frame.locate(store.places[0], indices | {axis: at}).store(
                (places + at).load(span), span
            )

        emit_vector_loop(function, loop_segments(size, width, width), load_keys)
        if attrs["method"].endswith("top"):
            top()
        else:
            sorting.sort(row, size)
        emit_vector_loop(function, loop_segments(count, width, width), store_places)

    outer = kernel.axes(AxisKind.PARALLEL)
    frame.sweep(outer, {}, rank, parallel_axis(kernel, outer))
    return frame.finish()


def generate_nonzero(module: Module, kernel: Kernel, schedule: Schedule) -> KernelRoutine:
    *_, inst, store = kernel.instructions
    frame = KernelFrame(module, kernel, schedule, "nonzero", [])
    function, result = frame.function, frame.starts[store.places[0]]
    (count,) = frame.numbers(inst.extents)

    def step(first: Index, span: Span, written: Int) -> list[Int]:
        flags = BodyEmitter(frame, {0: first}, 0, span, {}).value(inst.operands[0])
        bits = (flags & span.mask(function)).bits()

        def write(at: Index, rest: list[Int]) -> list[Int]:
            (result + at).store(Vector.of(first + rest[0].trailing_zeros()))
            return [rest[0] & (rest[0] - 1)]

        # Another thread may have changed an input since its flags were counted.
        end = function.integer(least(written + bits.count_ones(), count))
        function.for_carried(written, end, 1, [bits], write)
        return [end]

    def stretch(part: LoopSegment, written: list[Int]) -> list[Int]:
        return function.for_carried(
            part.start, part.stop, part.width, written, lambda i, n: step(i, part.span(i), *n)
        )

    written = [function.integer(0)]
    for part in loop_segments(frame.shape[0], 64, 8):
        written = stretch(part, written)
    return frame.finish()
