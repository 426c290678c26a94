"""Emits a kernel's loop body: its instructions at one point of its axes, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from oarlock.codegen.cpu.frame import KernelFrame
from oarlock.graph import DType
from oarlock.llvm.builder import Function, Index, Module, greatest, least
from oarlock.llvm.vectors import Pointer, Span, Vector, ramp
from oarlock.ops import primitives as p
from oarlock.schedule.kernel import (
    BIT,
    COUNTER,
    FIRST,
    LITERAL,
    LOAD,
    STORE,
    KernelInstruction,
)

INLINING_BUDGET = 12_000
"""Once a module has so many instructions of inlined math, it calls the rest, to compile fast."""


def cost_of(instruction: KernelInstruction) -> int:
    return 0 if instruction.op == LITERAL else getattr(instruction.op, "cost", 1)


def registers_a_step(cost: int) -> int:
    """The unroll factor. Several registers a step hide latency, while the body stays small."""
    return 4 if cost <= 64 else 2 if cost <= 200 else 1


def has_effect(instruction: KernelInstruction) -> bool:
    return instruction.op in (STORE, p.scatter)


class LoopSegment(NamedTuple):
    """A loop segment: the part of an axis that one vector loop covers."""

    start: Index
    stop: Index
    width: int
    filled: int | None  # Of the lanes at each step. None is as many as are left, by a mask.

    def span(self, index: Index) -> Span:
        return Span(self.width, self.filled or least(self.stop - index, self.width))


def loop_segments(size: Index, lanes: int, register: int) -> list[LoopSegment]:
    """Splits an axis into a main loop of whole vectors, and a remainder loop."""
    whole = size - size % lanes
    parts = [] if whole == 0 else [LoopSegment(0, whole, lanes, lanes)]
    if not isinstance(size, int):
        return (
            parts if lanes == 1 else [*parts, LoopSegment(whole, size, min(lanes, register), None)]
        )
    if rest := size % lanes:
        parts.append(LoopSegment(whole, size, Span.covering(rest).width, rest))
    return parts


def emit_vector_loop(
    function: Function,
    parts: list[LoopSegment],
    step: Callable[[Index, Span], None],
    within: tuple[Index, Index] | None = None,
) -> None:
    """Emits a vector loop for each segment, clipped to the start and stop in `within`."""

    def one(part: LoopSegment) -> None:
        start, stop = part.start, part.stop
        if within:
            start, stop = greatest(start, within[0]), least(stop, within[1])
        function.for_range(start, stop, part.width, lambda at: step(at, part.span(at)))

    for part in parts:
        one(part)


def emit_epilogue(
    frame: KernelFrame,
    start: dict[int, Index],
    axis: int,
    parts: list[LoopSegment],
    number: int,
    results: Pointer,
) -> None:
    """Emits the epilogue along an axis: the rest of a kernel, after `results` in memory."""

    def step(offset: Index, span: Span) -> None:
        at = {**start, axis: start[axis] + offset}
        point = BodyEmitter(frame, at, axis, span, {number: (results + offset).load(span)})
        for position, instruction in enumerate(frame.kernel.instructions):
            if has_effect(instruction):
                point.value(position)

    emit_vector_loop(frame.function, parts, step)


class BodyEmitter:
    """The emitter of a loop body. It emits each value on demand, with lanes along `axis`."""

    def __init__(
        self,
        frame: KernelFrame,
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
                start = BodyEmitter(self.frame, self.indices, self.axis, self.span, self.values)
                return self.values.setdefault(number, start.value(instruction.operands[0]))
            operands = [self.value(operand) for operand in instruction.operands]
            self.frame.function.span, self.frame.function.current_instruction = self.span, number
            self.values[number] = self._compute(instruction, operands)
        return self.values[number]

    def _compute(self, instruction: KernelInstruction, operands: list[Vector]) -> Vector:
        function, op, span = self.frame.function, instruction.op, self.span
        if isinstance(op, p.Lanewise):
            return self._lanewise(op, instruction, operands)
        if op == LITERAL:
            parse = float if instruction.dtype.is_float else int
            return Vector.literal(function, instruction.dtype, parse(instruction.attrs[0][1]))
        if op == BIT:
            words, first = (self.frame.locate(place, self.indices) for place in instruction.places)
            return words.load_bits(first, span, self.stride(instruction.places[1]))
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

    def _offsets(self, instruction: KernelInstruction, indices: list[Vector]) -> Vector:
        function = self.frame.function
        extents = [Vector.of(function.integer(n)) for n in self.frame.numbers(instruction.extents)]
        total = indices[0].full(0)
        for index, size, stride in zip(indices, extents[::2], extents[1::2], strict=True):
            ((index < 0) | (size <= index)).fail("an index is out of range")
            total = total + index * stride
        return total

    def _lanewise(
        self, op: p.Lanewise, instruction: KernelInstruction, operands: list[Vector]
    ) -> Any:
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
    function.ret(result)
    return function.name
