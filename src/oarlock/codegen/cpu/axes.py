"""The schedules of a loop nest: which axes to vectorize, to tile and to parallelize."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from oarlock.codegen.cpu.body import cost_of, registers_a_step
from oarlock.codegen.cpu.frame import Schedule, parallel_axis
from oarlock.llvm.vectors import CLOSE_STRIDES
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import LITERAL, LOAD, STORE, Dim, Kernel, KernelInstruction
from oarlock.schedule.target import Target

TYPICAL_SIZE = 64
"""What choices assume of a size that is not known."""

TILE_DEPTH = 64
"""The steps of a transposed operand that a map packs at a time."""


class TransposedLoads(NamedTuple):
    """Transposed loads: strided along the vector axis, and contiguous along `axis`."""

    axis: int
    loads: tuple[int, ...]


@dataclass(frozen=True)
class LoopSchedule(Schedule):
    axis: int | None  # That the lanes lie along.
    register: int  # The lanes of one.
    outer_lanes: int  # Of a step, if `axis` is no reduction axis.
    crossing: TransposedLoads | None
    cut: int | None = None  # The axis that is split among threads, with all those around it.

    def plain_axes(self, kernel: Kernel) -> list[int]:
        """The outer axes that are neither vectorized nor tiled."""
        taken = (self.axis, self.crossing.axis if self.crossing else None)
        outer = kernel.axes(*set(AxisKind) - {AxisKind.REDUCTION})
        return [axis for axis in outer if axis not in taken]


def _typical(term: Dim) -> int:
    return term if isinstance(term, int) else TYPICAL_SIZE


def loop_schedules(kernel: Kernel, target: Target) -> Iterator[LoopSchedule]:
    """A schedule for each axis that lanes can lie along, and a scalar one, the cheapest first."""
    stored = [inst.dtype for inst in kernel.instructions if inst.op != LITERAL]
    register = target.vector_bytes // min(max(4, dtype.itemsize) for dtype in stored)
    arithmetic = sum(map(cost_of, kernel.instructions))
    costs: dict[int | None, float] = {None: arithmetic}
    costs.update(_vector_costs(kernel, register, arithmetic))
    for axis in sorted(costs, key=costs.__getitem__):
        lanes = 1
        if axis is not None and kernel.roles[axis] is not AxisKind.REDUCTION:
            lanes = register * registers_a_step(arithmetic)
            # Down a column, each step is in another part of memory, so it takes in more of it.
            lanes *= 2 if AxisKind.REDUCTION in kernel.roles and arithmetic <= 8 else 1
        crossing = None if axis is None else _transposed_loads(kernel, axis)
        schedule = LoopSchedule(axis, register, lanes, crossing)
        yield replace(schedule, cut=_choose_cut(kernel, schedule))


def _vector_costs(kernel: Kernel, register: int, arithmetic: int) -> Iterator[tuple[int, float]]:
    """Each axis that can be vectorized, and the instructions an element that it takes."""
    reductions = sum(isinstance(inst.op, p.Reduce) for inst in kernel.instructions)
    for axis in reversed(range(len(kernel.shape))):
        size = _typical(kernel.shape[axis])
        step = arithmetic
        tiled = crossing.loads if (crossing := _transposed_loads(kernel, axis)) else ()
        for number, inst in enumerate(kernel.instructions):
            strides = [kernel.places[place].strides[axis] for place in inst.places]
            if inst.op is p.scatter and strides == [0]:
                break  # Two lanes could write to one element.
            if number in tiled or (inst.op == LOAD and strides[0] in CLOSE_STRIDES and size >= 8):
                step += 4
            elif any(s not in (0, 1) for s in strides) or (inst.op is p.gather and strides == [0]):
                step += (3 if inst.op == STORE else 2) * min(size, register)
        else:
            collapse = 8 * reductions if kernel.roles[axis] is AxisKind.REDUCTION else 0
            yield axis, (step * -(-size // register) + collapse) / size


def _choose_cut(kernel: Kernel, schedule: LoopSchedule) -> int | None:
    last = schedule.crossing.axis if schedule.crossing else schedule.axis
    axes = schedule.plain_axes(kernel)
    if last is not None and kernel.roles[last] is not AxisKind.REDUCTION:
        axes.append(last)
    axes = list(takewhile(lambda axis: _writes_apart(kernel, axis), axes))
    cut = parallel_axis(kernel, axes)
    if cut == last and len(axes) > 1:
        size = kernel.shape[axes[-1]]
        steps = _typical(size) // (TILE_DEPTH if schedule.crossing else schedule.outer_lanes)
        around = math.prod(_typical(kernel.shape[axis]) for axis in axes[:-1])
        if isinstance(size, int) and steps < around:  # A short loop is best left constant.
            return axes[-2]
    return cut


def _transposed_loads(kernel: Kernel, axis: int) -> TransposedLoads | None:
    """The transposed loads of a kernel that is vectorized along `axis`, if it has any."""
    if AxisKind.REDUCTION in kernel.roles or any(
        inst.op is p.scatter for inst in kernel.instructions
    ):
        return None
    for other in reversed(range(len(kernel.shape))):
        loads = [
            number
            for number, inst in enumerate(kernel.instructions)
            if inst.op == LOAD
            and inst.dtype.itemsize in (4, 8)
            and (strides := kernel.places[inst.places[0]].strides)[other] == 1
            and strides[axis] not in (0, 1)
        ]
        if loads and _typical(kernel.shape[other]) >= 8:
            return TransposedLoads(other, tuple(loads))
    return None


def _writes_apart(kernel: Kernel, axis: int) -> bool:
    """Whether no element is scattered to from two places along the axis."""
    scatters = (inst for inst in kernel.instructions if inst.op is p.scatter)
    return all(_scatters_apart(kernel, inst, axis) for inst in scatters)


def _scatters_apart(kernel: Kernel, scatter: KernelInstruction, axis: int) -> bool:
    """Whether the axis steps over all that the other axes and indices reach, or fits between."""
    moves: list[Any] = [*zip(kernel.shape, kernel.places[scatter.places[0]].strides, strict=True)]
    size, step = moves.pop(axis)
    moves += zip(scatter.extents[::2], scatter.extents[1::2], strict=True)
    others = [(n, stride) for n, stride in moves if stride != 0]
    if not isinstance(step, int) or not all(isinstance(x, int) for pair in others for x in pair):
        return False
    is_outside = sum((n - 1) * abs(stride) for n, stride in others) < abs(step)
    period = math.gcd(*(stride for _, stride in others))
    return is_outside or (isinstance(size, int) and 0 < size * abs(step) <= period)
