"""Generates the kernels that are loop nests: maps, and reductions with the maps around them.

The outer loops run over the kept axes. Inside, each pass over the folded axes finishes the
reductions whose operands are ready. Lanes lie along one axis, of either sort.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from oarlock.graph import DType
from oarlock.native.assembly import Index, Module, greatest, least
from oarlock.native.kernels.points import (
    Frame,
    Point,
    Stretch,
    cost_of,
    has_effect,
    registers_a_step,
    stretches,
)
from oarlock.native.kernels.tiles import call_shared, pack_panels
from oarlock.native.planning.fusion import Role
from oarlock.native.planning.launches import FIRST, LITERAL, LOAD, STORE, Kernel, Routine, Term
from oarlock.native.vectors import CLOSE_STRIDES, SINGLE, Span, Vector
from oarlock.ops import primitives as p

Indices: TypeAlias = dict[int, Index]

TYPICAL_SIZE = 64
"""What choices assume of a size that is not known."""

LONGEST_RUN = 128
"""After so many additions a float sum moves to a float64 total, so that long rows stay exact."""

TILE_DEPTH = 64
"""A map turns so many steps of a transposed operand at a time."""


def generate_loops(module: Module, kernel: Kernel) -> Routine:
    return _Nest(module, kernel).generate()


def _guess(term: Term) -> int:
    return term if isinstance(term, int) else TYPICAL_SIZE


def _vector_axis(kernel: Kernel, register: int) -> int | None:
    """The axis that costs the fewest instructions an element, if vectors pay at all."""
    arithmetic = sum(map(cost_of, kernel.instructions))
    reductions = sum(isinstance(own.op, p.Reduce) for own in kernel.instructions)
    best, lowest = None, float(arithmetic)
    for axis in reversed(range(len(kernel.shape))):
        size = _guess(kernel.shape[axis])
        step = arithmetic
        turned = crossing[1] if (crossing := _crossing(kernel, axis)) else []
        for number, own in enumerate(kernel.instructions):
            strides = [kernel.places[place].strides[axis] for place in own.places]
            if own.op is p.scatter and strides == [0]:
                break  # Two lanes could write to one element.
            if number in turned or (own.op == LOAD and strides[0] in CLOSE_STRIDES and size >= 8):
                step += 4
            elif any(s not in (0, 1) for s in strides) or (own.op is p.gather and strides == [0]):
                step += (3 if own.op == STORE else 2) * min(size, register)
        else:
            collapse = 8 * reductions if kernel.roles[axis] is Role.FOLDED else 0
            if (cost := (step * -(-size // register) + collapse) / size) < lowest:
                best, lowest = axis, cost
    return best


def _crossing(kernel: Kernel, axis: int) -> tuple[int, list[int]] | None:
    """Another axis, and the loads that are contiguous along it but scattered along `axis`."""
    if Role.FOLDED in kernel.roles or any(own.op is p.scatter for own in kernel.instructions):
        return None
    for other in reversed(range(len(kernel.shape))):
        loads = [
            number
            for number, own in enumerate(kernel.instructions)
            if own.op == LOAD
            and own.dtype.itemsize in (4, 8)
            and (strides := kernel.places[own.places[0]].strides)[other] == 1
            and strides[axis] not in (0, 1)
        ]
        if loads and _guess(kernel.shape[other]) >= 8:
            return other, loads
    return None


def _writes_apart(kernel: Kernel, axis: int) -> bool:
    """Whether no element is scattered to from two places along the axis."""
    for own in kernel.instructions:
        if own.op is p.scatter:
            strides = kernel.places[own.places[0]].strides
            size, step = kernel.shape[axis], strides[axis]
            others: list[Any] = [*zip(own.extents[::2], own.extents[1::2], strict=True)]
            others += [
                pair for a, pair in enumerate(zip(kernel.shape, strides, strict=True)) if a != axis
            ]
            others = [(n, stride) for n, stride in others if stride != 0]
            if not isinstance(step, int) or not all(isinstance(x, int) for o in others for x in o):
                return False
            is_outside = sum((n - 1) * abs(stride) for n, stride in others) < abs(step)
            period = math.gcd(*(stride for _, stride in others))
            if not (is_outside or (isinstance(size, int) and 0 < size * abs(step) <= period)):
                return False
    return True


class _Passes:
    """When each instruction runs, and which values wait in scratch for a later pass."""

    def __init__(self, kernel: Kernel) -> None:
        self.instructions = kernel.instructions
        folded = kernel.axes(Role.FOLDED)
        self.ready: list[int] = []  # After so many passes.
        self.varies: list[bool] = []  # Along the folded axes.
        for own in self.instructions:
            reduces = isinstance(own.op, p.Reduce)
            moves = any(kernel.places[i].strides[a] != 0 for i in own.places for a in folded)
            self.ready.append(max((self.ready[i] for i in own.operands), default=0) + reduces)
            moves = moves or any(self.varies[i] for i in own.operands)
            self.varies.append(moves and not reduces and own.op != FIRST)
        self.reductions: dict[int, list[int]] = {}
        self.effects: dict[int, list[int]] = {}
        for number, own in enumerate(self.instructions):
            if isinstance(own.op, p.Reduce):
                self.reductions.setdefault(self.ready[number] - 1, []).append(number)
            elif has_effect(own) and self.varies[number]:
                self.effects.setdefault(self.ready[number], []).append(number)
        self.count = max([*self.reductions, *self.effects], default=-1) + 1
        self.first_pass: dict[int, int] = {}
        self.reloads: list[list[int]] = [[] for _ in range(self.count)]
        self.costs = [0] * self.count
        for current in range(self.count):
            seen: set[int] = set()
            for number in self.effects.get(current, []):
                self._visit(number, current, seen)
            for number in self.reductions.get(current, []):
                self._visit(self.instructions[number].operands[0], current, seen)
        self.saved = sorted({number for reloads in self.reloads for number in reloads})

    def _visit(self, number: int, current: int, seen: set[int]) -> None:
        if number in seen or not self.varies[number]:
            return
        seen.add(number)
        if self.first_pass.setdefault(number, current) < current and not self._is_cheap(number):
            self.reloads[current].append(number)
            return
        self.costs[current] += cost_of(self.instructions[number])
        for operand in self.instructions[number].operands:
            self._visit(operand, current, seen)

    def _is_cheap(self, number: int) -> bool:
        own = self.instructions[number]
        sources = [self.instructions[i].op for i in own.operands if self.varies[i]]
        return cost_of(own) <= 1 and sources in ([], [LOAD])


class _Nest:
    def __init__(self, module: Module, kernel: Kernel) -> None:
        self.kernel, self.passes = kernel, _Passes(kernel)
        stored = [own.dtype for own in kernel.instructions if own.op != LITERAL]
        self.register = module.target.vector_bytes // min(max(4, d.itemsize) for d in stored)
        self.axis = _vector_axis(kernel, self.register)
        self.outer, self.inner = (
            sorted(axes, key=lambda axis: axis == self.axis)
            for axes in (kernel.axes(*set(Role) - {Role.FOLDED}), kernel.axes(Role.FOLDED))
        )
        self.outer_lanes = 1
        if self.axis in self.outer:
            cost = sum(map(cost_of, kernel.instructions))
            # Down a column, each step is in another part of memory, so it takes in more of it.
            self.outer_lanes = self.lanes(cost) * (2 if self.inner and cost <= 8 else 1)
        scratch = [(kernel.instructions[i].dtype, self.outer_lanes) for i in self.passes.saved]
        self.crossing = None if self.axis is None else _crossing(kernel, self.axis)
        if self.crossing:
            size = TILE_DEPTH * self.outer_lanes
            scratch = [(kernel.instructions[i].dtype, size) for i in self.crossing[1]]
        self.frame = Frame(module, kernel, "reduce" if self.inner else "map", scratch)
        self.function = self.frame.function
        taken = (self.axis, self.crossing[0] if self.crossing else None)
        self.plain = [axis for axis in self.outer if axis not in taken]
        self.cut = self.choose_cut()

    def lanes(self, cost: int) -> int:
        return self.register * registers_a_step(cost)

    def generate(self) -> Routine:
        def innermost(indices: Indices) -> None:
            if self.axis is None or self.axis not in self.outer:
                self.row(Point(self.frame, indices, None, SINGLE, {}))
            elif self.crossing:
                self.tiles(self.axis, indices, *self.crossing)
            else:
                self.across(self.axis, indices, lambda at, span: self.step(indices | at, span, {}))

        self.frame.sweep(self.plain, {}, innermost, self.cut)
        return self.frame.finish()

    def choose_cut(self) -> int | None:
        """The axis that threads share, with all those around it."""
        taken = [a for a in (self.crossing[0] if self.crossing else self.axis,) if a in self.outer]
        axes = [*self.plain, *(a for a in taken if a is not None)]
        axes = list(takewhile(lambda axis: _writes_apart(self.kernel, axis), axes))
        cut = self.frame.cut_among(axes)
        if cut in taken and len(axes) > 1:
            size = self.kernel.shape[axes[-1]]
            steps = _guess(size) // (TILE_DEPTH if self.crossing else self.outer_lanes)
            around = math.prod(_guess(self.kernel.shape[axis]) for axis in axes[:-1])
            if isinstance(size, int) and steps < around:  # A short loop is best left constant.
                return axes[-2]
        return cut

    def step(self, indices: Indices, span: Span, known: dict[int, Vector]) -> None:
        self.row(Point(self.frame, indices, self.axis, span, known))

    def portion(self, axis: int, indices: Indices, unit: int) -> tuple[Index, Index]:
        size = self.frame.shape[axis]
        return self.frame.portion(indices, size, unit) if axis == self.cut else (0, size)

    def across(self, axis: int, indices: Indices, body: Callable[[Indices, Span], None]) -> None:
        parts = stretches(self.frame.shape[axis], self.outer_lanes, self.register)
        start, stop = self.portion(axis, indices, self.outer_lanes)
        for part in parts:
            ends = (part.start, part.stop)
            if axis == self.cut:
                ends = (greatest(part.start, start), least(part.stop, stop))
            self.function.each(*ends, part.width, lambda i: body({axis: i}, part.span(i)))  # noqa: B023

    def tiles(self, axis: int, indices: Indices, other: int, loads: list[int]) -> None:
        """Turns each tile of the given loads into scratch, so that all memory moves by lines."""
        frame, function = self.frame, self.function

        def tile(first: Index, at: Indices, span: Span) -> None:
            depth = least(frame.shape[other] - first, TILE_DEPTH)
            turned = dict(zip(loads, frame.scratch, strict=True))
            if not isinstance(span.count, int):
                turned = {}
            for number, buffer in turned.items():
                (place,) = self.kernel.instructions[number].places
                source = frame.locate(place, indices | at | {other: first})
                strides = (1, frame.strides[place][axis])
                call_shared(
                    function, pack_panels, span.count, 1, depth, source, *strides, buffer, 0
                )

            def step(i: Index) -> None:
                known = {n: (buffer + i * span.count).load(span) for n, buffer in turned.items()}
                self.step(indices | at | {other: first + i}, span, known)

            function.each(0, depth, 1, step)

        def strip(first: Index) -> None:
            self.across(axis, indices, lambda at, span: tile(first, at, span))

        function.each(*self.portion(other, indices, TILE_DEPTH), TILE_DEPTH, strip)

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

        return self.function.fold(0, self.frame.shape[axes[0]], 1, carried, trip)

    def row(self, point: Point) -> None:
        """Everything for one point of the outer axes."""
        passes = self.passes
        for current in range(passes.count + 1):
            for number, ready in enumerate(passes.ready):
                if ready == current and not passes.varies[number]:
                    point.value(number)
            if current < passes.count:
                point.values.update(_Pass(self, point, current).generate())


class _Pass:
    """One sweep over the folded axes."""

    def __init__(self, nest: _Nest, row: Point, current: int) -> None:
        self.nest, self.row, self.current = nest, row, current
        self.frame, self.function, self.passes = nest.frame, nest.function, nest.passes
        self.numbers = self.passes.reductions.get(current, [])
        self.reductions: list[Any] = [nest.kernel.instructions[i] for i in self.numbers]
        self.is_vector = nest.axis in nest.inner
        self.lanes = nest.lanes(self.passes.costs[current]) if self.is_vector else 1
        additions = 1
        for axis in nest.inner:
            size = nest.kernel.shape[axis]
            additions *= size if isinstance(size, int) else 2**32
        self.is_long = additions > LONGEST_RUN * self.lanes and any(map(_is_sum, self.reductions))

    def generate(self) -> dict[int, Vector]:
        totals = [
            identity.cast(DType.FLOAT64) if self.is_long and _is_sum(own) else identity
            for own, identity in zip(self.reductions, self.identities(self.row.span), strict=True)
        ]
        totals = self.nest.nest(self.nest.inner[:-1], dict(self.row.indices), totals, self.sweep)
        finished = zip(self.numbers, self.reductions, totals, strict=True)
        return {number: total.cast(own.dtype) for number, own, total in finished}

    def identities(self, span: Span) -> list[Vector]:
        return [
            Vector.literal(self.function, own.dtype, own.op.identity(own.dtype), span.width)
            for own in self.reductions
        ]

    def sweep(self, indices: Indices, totals: list[Vector]) -> list[Vector]:
        size = self.frame.shape[self.nest.inner[-1]]
        for part in stretches(size, self.lanes, self.nest.register):
            totals = self.runs(indices, part, totals)
        return totals

    def runs(self, indices: Indices, part: Stretch, totals: list[Vector]) -> list[Vector]:
        length = LONGEST_RUN * part.width

        def run(start: Index, totals: list[Vector]) -> list[Vector]:
            piece = part._replace(start=start, stop=least(start + length, part.stop))
            return self.run(indices, piece, totals)

        if self.is_long and part.start == 0:
            return self.function.fold(0, part.stop, length, totals, run)
        return self.run(indices, part, totals)

    def run(self, indices: Indices, part: Stretch, totals: list[Vector]) -> list[Vector]:
        def step(index: Index, partials: list[Vector]) -> list[Vector]:
            span = part.span(index) if self.is_vector else self.row.span
            return self.step({**indices, self.nest.inner[-1]: index}, span, partials)

        start = self.identities(Span(part.width, part.width) if self.is_vector else self.row.span)
        partials = self.function.fold(part.start, part.stop, part.width, start, step)
        results = []
        for own, total, partial in zip(self.reductions, totals, partials, strict=True):
            combine = own.op.combine.generate
            partial = partial.collapse(combine) if self.is_vector else partial
            results.append(combine(total, partial.cast(total.dtype)))
        return results

    def step(self, indices: Indices, span: Span, partials: list[Vector]) -> list[Vector]:
        passes = self.passes
        point = Point(self.frame, indices, self.nest.axis, span, self.row.values)
        offset: Index = 0
        for axis in self.nest.inner if passes.saved else ():
            offset = offset * self.frame.shape[axis] + indices[axis]
        offset = offset * self.nest.outer_lanes
        scratch = dict(zip(passes.saved, self.frame.scratch, strict=True))
        for number in passes.reloads[self.current]:
            point.values[number] = (scratch[number] + offset).load(span)
        results = []
        for own, partial, identity in zip(
            self.reductions, partials, self.identities(span), strict=True
        ):
            term = point.value(own.operands[0])
            if self.is_vector and span.count != span.width:
                term = span.mask(self.function).select(term, identity)
            results.append(own.op.combine.generate(partial, term))
        for number in passes.effects.get(self.current, []):
            point.value(number)
        for number, buffer in scratch.items():
            if passes.first_pass[number] == self.current:
                (buffer + offset).store(point.value(number), span)
        return results


def _is_sum(instruction: Any) -> bool:
    return instruction.op is p.reduce_sum and instruction.dtype.is_float
