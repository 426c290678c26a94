"""Generates the kernel of a stencil: a short sliding weighted sum, as in a depthwise convolution.

The lanes lie along the channels. A tile of neighbouring places shares the weights in registers,
and loads each element once for all the places that it counts towards.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from oarlock.codegen.cpu.body import emit_epilogue, emit_vector_loop, loop_segments
from oarlock.codegen.cpu.frame import KernelFrame, KernelRoutine, Schedule
from oarlock.codegen.cpu.loops import LONGEST_RUN
from oarlock.codegen.cpu.tiles import call_shared
from oarlock.llvm.builder import Function, Index, Module, dot, unravel
from oarlock.llvm.vectors import Pointer, Span, Vector
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import FIRST, LOAD, Kernel

_BLOCK_BYTES = 256  # Of channels. A few rows of the image then stay in the first-level cache.
_MOST_PLACES = 8
_MOST_TAPS = 11  # Of the innermost reduction axis, which is unrolled.


@dataclass(frozen=True)
class StencilSchedule(Schedule):
    total: int  # The instruction of the sum.
    image: int  # The places of its two factors.
    weights: int
    channels: int  # The axis of the lanes.
    across: int  # An axis along which the image moves and the weights do not.


def find_stencil(kernel: Kernel) -> StencilSchedule | None:
    """Matches a kernel that only sums the products of two loads along its reduction axes."""
    steps, kept, folded = (
        kernel.instructions,
        kernel.axes(AxisKind.PARALLEL),
        kernel.axes(AxisKind.REDUCTION),
    )
    sums = [number for number, inst in enumerate(steps) if isinstance(inst.op, p.Reduce)]
    taps: list[Any] = [kernel.shape[axis] for axis in folded]
    if len(sums) != 1 or not all(isinstance(n, int) for n in taps) or not taps:
        return None
    if taps[-1] > _MOST_TAPS or math.prod(taps) > LONGEST_RUN:
        return None
    (total,) = sums
    term = steps[total].operands[0]
    factors = steps[term].operands
    if steps[total].op is not p.reduce_sum or steps[term].op is not p.multiply:
        return None
    if not steps[total].dtype.is_float or any(steps[factor].op != LOAD for factor in factors):
        return None
    inner = {total, term, *factors}
    for number, inst in enumerate(steps):
        moves = any(kernel.places[i].strides[axis] != 0 for i in inst.places for axis in folded)
        if number not in inner and (
            moves or inst.op == FIRST or (inner - {total}) & {*inst.operands}
        ):
            return None
    places = [steps[factor].places[0] for factor in factors]
    for image, weights in (places, places[::-1]):
        pairs = {
            a: (kernel.places[image].strides[a], kernel.places[weights].strides[a]) for a in kept
        }
        channels = [a for a in kept if pairs[a] == (1, 1) and isinstance(kernel.shape[a], int)]
        across = [a for a in kept if pairs[a][1] == 0 and isinstance(pairs[a][0], int)]
        if channels and across and isinstance(kernel.places[image].strides[folded[-1]], int):
            return StencilSchedule(total, image, weights, channels[-1], across[-1])
    return None


def generate_stencil(module: Module, kernel: Kernel, stencil: StencilSchedule) -> KernelRoutine:
    dtype = kernel.instructions[stencil.total].dtype
    block = _BLOCK_BYTES // dtype.itemsize
    frame = KernelFrame(module, kernel, stencil, "stencil", [(dtype, _MOST_PLACES * block)])
    function, (sums,) = frame.function, frame.scratch
    channels: Any = frame.shape[stencil.channels]
    size, step = frame.shape[stencil.across], frame.strides[stencil.image][stencil.across]
    layout = [
        by_axis[axis]
        for axis in kernel.axes(AxisKind.REDUCTION)
        for by_axis in (frame.shape, frame.strides[stencil.image], frame.strides[stencil.weights])
    ]
    most: int = -(-size // -(-size // _MOST_PLACES)) if isinstance(size, int) else _MOST_PLACES
    outer = [
        a for a in kernel.axes(AxisKind.PARALLEL) if a not in (stencil.channels, stencil.across)
    ]

    def tile(indices: dict[int, Index], places: int, count: int) -> None:
        image, weights = (frame.locate(arg, indices) for arg in (stencil.image, stencil.weights))
        call_shared(function, _slide, places, count, image, step, weights, sums, block, *layout)

        def finish(place: Index) -> None:
            at = indices | {stencil.across: indices[stencil.across] + place}
            parts = loop_segments(count, 2 * module.target.width(dtype), count)
            emit_epilogue(frame, at, stencil.channels, parts, stencil.total, sums + place * block)

        function.for_range(0, places, 1, finish)

    def row(indices: dict[int, Index], count: int) -> None:
        whole = size - size % most
        function.for_range(
            0, whole, most, lambda i: tile(indices | {stencil.across: i}, most, count)
        )
        rest = size % most if isinstance(size, int) else 1
        if rest:
            function.for_range(
                whole, size, rest, lambda i: tile(indices | {stencil.across: i}, rest, count)
            )

    def blocks(indices: dict[int, Index]) -> None:
        ends = frame.thread_range(indices, frame.shape[outer[-1]]) if outer else (0, 1)

        def rows(first: Index, count: int) -> None:
            at = indices | {stencil.channels: first}
            function.for_range(*ends, 1, lambda i: row(at | dict.fromkeys(outer[-1:], i), count))

        whole = channels - channels % block
        function.for_range(0, whole, block, lambda first: rows(first, block))
        if whole < channels:
            rows(whole, channels - whole)

    frame.sweep(outer[:-1], {}, blocks)
    return frame.finish()


def _slide(
    function: Function,
    places: int,
    channels: int,
    image: Pointer,
    step: int,
    weights: Pointer,
    sums: Pointer,
    sums_step: int,
    *layout: Any,
) -> None:
    """Emits one tile. `layout` has each reduction axis's size, and image and weight strides."""
    *outer, taps, gap, weight_gap = layout
    uses = defaultdict(list)
    for place in range(places):
        for tap in range(taps):
            uses[place * step + tap * gap].append((place, tap))

    def lanes(channel: Index, span: Span) -> None:
        def row(number: Index, totals: list[Vector]) -> list[Vector]:
            at = unravel(number, outer[::3])
            source, factors = (
                image + (channel + dot(at, outer[1::3])),
                weights + (channel + dot(at, outer[2::3])),
            )
            loaded = [(factors + tap * weight_gap).load(span) for tap in range(taps)]
            for offset, pairs in sorted(uses.items()):
                element = (source + offset).load(span)
                for place, tap in pairs:
                    totals[place] = element.apply("fmuladd", loaded[tap], totals[place])
            return totals

        zeros = [Vector.literal(function, image.dtype, 0, span.width)] * places
        for place, total in enumerate(
            function.for_carried(0, math.prod(outer[::3]), 1, zeros, row)
        ):
            (sums + (channel + place * sums_step)).store(total, span)

    width = function.module.target.width(image.dtype)
    emit_vector_loop(function, loop_segments(channels, width, width), lanes)
