"""Chooses the axes of a loop nest to vectorize, to tile and to parallelize."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from oarlock.codegen.cpu.body import cost_of
from oarlock.codegen.llvm.vectors import CLOSE_STRIDES
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import LOAD, STORE, Dim, Kernel, KernelInstruction

TYPICAL_SIZE = 64
"""What choices assume of a size that is not known."""


class TransposedLoads(NamedTuple):
    """Transposed loads: strided along the vector axis, and contiguous along `axis`."""

    axis: int
    loads: list[int]


def typical(term: Dim) -> int:
    return term if isinstance(term, int) else TYPICAL_SIZE


def vector_axis(kernel: Kernel, register: int) -> int | None:
    """The axis that costs the fewest instructions an element, if vectors pay at all."""
    arithmetic = sum(map(cost_of, kernel.instructions))
    reductions = sum(isinstance(inst.op, p.Reduce) for inst in kernel.instructions)
    best, lowest = None, float(arithmetic)
    for axis in reversed(range(len(kernel.shape))):
        size = typical(kernel.shape[axis])
        step = arithmetic
        tiled = crossing.loads if (crossing := find_transposed_loads(kernel, axis)) else []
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
            if (cost := (step * -(-size // register) + collapse) / size) < lowest:
                best, lowest = axis, cost
    return best


def find_transposed_loads(kernel: Kernel, axis: int) -> TransposedLoads | None:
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
        if loads and typical(kernel.shape[other]) >= 8:
            return TransposedLoads(other, loads)
    return None


def writes_apart(kernel: Kernel, axis: int) -> bool:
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
