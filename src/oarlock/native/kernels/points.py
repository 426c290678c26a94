"""Generates a kernel's instructions at one point of its axes, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.graph import DType
from oarlock.native.assembly import Function, Index, Int, Module, dot, greatest, least
from oarlock.native.planning.launches import (
    COUNTER,
    FIRST,
    LITERAL,
    LOAD,
    STORE,
    Instruction,
    Kernel,
    Routine,
    Term,
)
from oarlock.native.support.threads import task_for
from oarlock.native.vectors import KernelFunction, Pointer, Span, Vector, ramp
from oarlock.ops import primitives as p

INLINING_BUDGET = 12_000
"""Once a module has so many instructions of inlined math, it calls the rest, to compile fast."""

EVEN_POINTS = 64
"""So many can be shared about evenly among any likely number of threads."""


def cost_of(instruction: Instruction) -> int:
    return 0 if instruction.op == LITERAL else getattr(instruction.op, "cost", 1)


def registers_a_step(cost: int) -> int:
    """Several registers a step hide the latency of each, while the body stays small."""
    return 4 if cost <= 64 else 2 if cost <= 200 else 1


def has_effect(instruction: Instruction) -> bool:
    return instruction.op in (STORE, p.scatter)


class Stretch(NamedTuple):
    """A part of an axis that one loop covers."""

    start: Index
    stop: Index
    width: int
    filled: int | None  # Of the lanes at each step. None is as many as are left, by a mask.

    def span(self, index: Index) -> Span:
        return Span(self.width, self.filled or least(self.stop - index, self.width))


class Frame:
    """A kernel's function while it is written, and its arguments."""

    def __init__(
        self, module: Module, kernel: Kernel, stem: str, scratch: list[tuple[DType, int]]
    ) -> None:
        self.kernel = kernel
        types = ["ptr" if place.is_memory else "i64" for place in kernel.places]
        types += ["i64"] * kernel.parameter_count + ["ptr"] * len(scratch)
        name = module.fresh_name(stem)
        self.function = function = KernelFunction(
            module, name, types + ["i64"] * 2 * kernel.is_large, "i64"
        )
        module.functions[name] = function
        names = iter(function.parameters)
        self.starts: list[Any] = [
            Pointer(function, place.dtype, next(names))
            if place.is_memory
            else Int(function, next(names))
            for place in kernel.places
        ]
        self._parameters = [Int(function, next(names)) for _ in range(kernel.parameter_count)]
        self.scratch = [Pointer(function, dtype, next(names)) for dtype, _ in scratch]
        self.shape = self.numbers(kernel.shape)
        self.strides = [self.numbers(place.strides) for place in kernel.places]
        self._part = [Int(function, name) for name in names]
        self._types, self._is_cut = tuple(types), False
        self._routine = Routine(name, function.failures, scratch)

    def numbers(self, terms: Sequence[Term]) -> list[Index]:
        return [t if isinstance(t, int) else self._parameters[t.position] for t in terms]

    def locate(self, place: int, indices: Mapping[int, Index]) -> Any:
        """Axes that `indices` leaves out are at their start."""
        strides = [self.strides[place][axis] for axis in indices]
        return self.starts[place] + dot(list(indices.values()), strides)

    def portion(
        self, outer: Mapping[int, Index], size: Index, unit: int = 1
    ) -> tuple[Index, Index]:
        """Where this part starts and stops along an axis, within the loops over `outer`.

        The parts cut all those points into equal runs, at multiples of `unit`. A kernel that asks
        for its portion must do all its work within one.
        """
        if not self._part:
            return 0, size
        self._is_cut, (part, parts) = True, self._part
        total = units = (size + (unit - 1)) // unit
        before: Index = 0
        for axis, index in reversed([*outer.items()]):
            before, total = before + index * total, total * self.shape[axis]
        start, stop = (
            least(greatest(least(total * own // parts - before, units), 0) * unit, size)
            for own in (part, part + 1)
        )
        return start, stop

    def cut_among(self, axes: Sequence[int]) -> int | None:
        """The outermost of nested axes along which parts come out even, or else the innermost."""
        points = 1
        for axis in axes:
            size = self.shape[axis]
            if (points := points * (size if isinstance(size, int) else 1)) >= EVEN_POINTS:
                return axis
        return axes[-1] if axes else None

    def sweep(
        self,
        axes: Sequence[int],
        indices: dict[int, Index],
        body: Callable[[dict[int, Index]], None],
        cut: int | None = None,
    ) -> None:
        """Nests a loop for each of the axes. That over `cut` covers only this part's portion."""
        if not axes:
            body(indices)
            return
        axis, *inner = axes
        size = self.shape[axis]
        ends = self.portion(indices, size) if axis == cut else (0, size)
        self.function.each(*ends, 1, lambda i: self.sweep(inner, {**indices, axis: i}, body, cut))

    def finish(self) -> Routine:
        self.function.give()
        if not self._is_cut:
            return self._routine
        task = task_for(self.function.module, self.function.name, self._types, len(self.scratch))
        return self._routine._replace(task=task)


def stretches(size: Index, lanes: int, register: int) -> list[Stretch]:
    """Covers an axis with whole vectors, and then what is left."""
    whole = size - size % lanes
    parts = [] if whole == 0 else [Stretch(0, whole, lanes, lanes)]
    if not isinstance(size, int):
        return parts if lanes == 1 else [*parts, Stretch(whole, size, min(lanes, register), None)]
    if rest := size % lanes:
        parts.append(Stretch(whole, size, Span.covering(rest).width, rest))
    return parts


def cover(function: Function, parts: list[Stretch], step: Callable[[Index, Span], None]) -> None:
    def one(part: Stretch) -> None:
        function.each(part.start, part.stop, part.width, lambda at: step(at, part.span(at)))

    for part in parts:
        one(part)


def finish_run(
    frame: Frame,
    start: dict[int, Index],
    axis: int,
    parts: list[Stretch],
    number: int,
    results: Pointer,
) -> None:
    """Runs the rest of a kernel along an axis, given the results of one instruction in memory."""

    def step(offset: Index, span: Span) -> None:
        at = {**start, axis: start[axis] + offset}
        point = Point(frame, at, axis, span, {number: (results + offset).load(span)})
        for own, instruction in enumerate(frame.kernel.instructions):
            if has_effect(instruction):
                point.value(own)

    cover(frame.function, parts, step)


class Point:
    """Computes each value when it is first asked for. The lanes lie along `axis`."""

    def __init__(
        self,
        frame: Frame,
        indices: Mapping[int, Index],
        axis: int | None,
        span: Span,
        known: Mapping[int, Vector],
    ) -> None:
        self.frame, self.indices, self.axis, self.span = frame, indices, axis, span
        self.values = dict(known)

    def stride(self, place: int) -> Index:
        return 0 if self.axis is None else self.frame.strides[place][self.axis]

    def value(self, number: int) -> Vector:
        if number not in self.values:
            instruction = self.frame.kernel.instructions[number]
            if instruction.op == FIRST:
                # What the operand needs is true only of the start, so it is kept apart.
                start = Point(self.frame, self.indices, self.axis, self.span, self.values)
                return self.values.setdefault(number, start.value(instruction.operands[0]))
            operands = [self.value(operand) for operand in instruction.operands]
            self.frame.function.span, self.frame.function.culprit = self.span, number
            self.values[number] = self._compute(instruction, operands)
        return self.values[number]

    def _compute(self, instruction: Instruction, operands: list[Vector]) -> Vector:
        function, op, span = self.frame.function, instruction.op, self.span
        if isinstance(op, p.Lanewise):
            return self._lanewise(op, instruction, operands)
        if op == LITERAL:
            parse = float if instruction.dtype.is_float else int
            return Vector.literal(function, instruction.dtype, parse(instruction.attrs[0][1]))
        (place,) = instruction.places
        start, stride = self.frame.locate(place, self.indices), self.stride(place)
        if op == LOAD:
            return start.load(span, stride)
        if op == COUNTER:
            first = Vector.of(start)
            return first if stride == 0 else first + ramp(function, span.width, stride)
        if op is p.gather:
            offsets = self._offsets(instruction, operands)
            if offsets.width == 1:
                return (start + offsets.as_int()).load(span, stride)
            return start.load(span, offsets + ramp(function, span.width, stride))
        stored = operands[0]
        if op is p.scatter:
            if indices := operands[1:]:
                start = start + self._offsets(instruction, indices).as_int()
            if dict(instruction.attrs)["accumulate"]:
                before = start.load(span, stride)
                stored = before | stored if stored.dtype is DType.BOOL else before + stored
        start.store(stored, span, stride)
        return stored

    def _offsets(self, instruction: Instruction, indices: list[Vector]) -> Vector:
        function = self.frame.function
        extents = [Vector.of(function.integer(n)) for n in self.frame.numbers(instruction.extents)]
        total = indices[0].full(0)
        for index, size, stride in zip(indices, extents[::2], extents[1::2], strict=True):
            ((index < 0) | (size <= index)).fail("an index is out of range")
            total = total + index * stride
        return total

    def _lanewise(self, op: p.Lanewise, instruction: Instruction, operands: list[Vector]) -> Any:
        function, module = self.frame.function, self.frame.function.module
        if op.cost > 10 and instruction.dtype.is_float:
            operands = operands[0].aligned(*operands[1:])
            first = operands[0]
            module.inlined_cost += op.cost * max(1, first.width // module.target.width(first.dtype))
            if module.inlined_cost > INLINING_BUDGET:
                name = module.once(_outlined, op, first.dtype, first.width, len(operands))
                return first.renamed(function.invoke(first.type, name, operands))
        return op.generate(*operands, **dict(instruction.attrs))


def _outlined(module: Module, op: p.Lanewise, dtype: DType, width: int, arity: int) -> str:
    type = Vector.spell(dtype, width)
    function = module.function(module.fresh_name(op.name), [type] * arity, type)
    result: Any = op.generate(*(Vector(function, dtype, width, n) for n in function.parameters))
    function.give(result)
    return function.name
