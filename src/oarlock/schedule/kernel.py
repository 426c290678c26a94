"""The kernel IR: a group without its buffers and symbols, so that equal groups share code."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph import DType, Node, Op, Shape, Size, sizes
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind, FusedOp, Group
from oarlock.schedule.views import Buffer, BufferKind, View, coalesce

LOAD, STORE, LITERAL, COUNTER = "load", "store", "literal", "counter"
BIT = "bit"  # Of the words at its first place, the one that its second place counts to.
FIRST = "first"  # Its operand at the start of the reduction axes.

_ACCESS_COST = 4


class DimArg(NamedTuple):
    """A size that is passed to the kernel as an argument."""

    position: int


Dim: TypeAlias = int | DimArg


class BufferArg(NamedTuple):
    """A buffer argument of a kernel, or the start of a counter, with its stride by axis."""

    dtype: DType
    strides: tuple[Dim, ...]
    is_memory: bool


class KernelInstruction(NamedTuple):
    op: Op | str
    dtype: DType
    operands: tuple[int, ...] = ()  # Earlier instructions.
    places: tuple[int, ...] = ()
    attrs: tuple[tuple[str, Any], ...] = ()
    extents: tuple[Dim, ...] = ()


class Kernel(NamedTuple):
    """A hashable loop nest. Its axes are sorted by kind, then from the outermost in memory."""

    shape: tuple[Dim, ...]
    roles: tuple[AxisKind, ...]
    places: tuple[BufferArg, ...]
    instructions: tuple[KernelInstruction, ...]
    parameter_count: int

    def axes(self, *roles: AxisKind) -> list[int]:
        return [axis for axis, role in enumerate(self.roles) if role in roles]


@dataclass
class Launch:
    """A kernel, and what one call of it works on."""

    kernel: Kernel
    places: list[View]
    parameters: list[Size]
    nodes: list[Node | None]  # By instruction.
    folded: Shape
    work: Size


def describe(group: Group, needed: Container[Buffer]) -> Launch | None:
    """The launch that stores the `needed` results of the group, if it has any."""
    operations = _live_operations(group, needed)
    if not operations:
        return None
    builder = _KernelBuilder()
    for operation in operations:
        builder.add(operation, operation.write.storage in needed)
    views = list(builder.places)
    shape, roles, strides = _simplest_axes(group, views)
    places = tuple(
        BufferArg(
            view.storage.dtype, builder.terms(steps), view.storage.kind is not BufferKind.COUNTER
        )
        for view, steps in zip(views, strides, strict=True)
    )
    terms = builder.terms(shape)
    folded = tuple(
        size for size, role in zip(shape, roles, strict=True) if role is AxisKind.REDUCTION
    )
    work = sizes.product(shape) * (sum(map(_work_of, operations)) + _ACCESS_COST * len(places))
    kernel = Kernel(terms, roles, places, tuple(builder.instructions), len(builder.parameters))
    return Launch(kernel, views, list(builder.parameters), builder.nodes, folded, work)


def _work_of(operation: FusedOp) -> Size:
    """The cost at one point, roughly in arithmetic operations."""
    if operation.op is p.winograd_transform:
        matrix = dict(operation.attrs)["matrix"]
        return 4 * _ACCESS_COST * len(matrix) * len(matrix[0])
    return operation.extents[0] if operation.op is p.matmul else getattr(operation.op, "cost", 1)


def _live_operations(group: Group, needed: Container[Buffer]) -> list[FusedOp]:
    live: list[FusedOp] = []
    read: set[Buffer] = set()
    for operation in reversed(group.operations):
        if operation.write.storage in needed or operation.write.storage in read:
            live.append(operation)
            read.update(view.storage for view in operation.reads)
    return live[::-1]


def _simplest_axes(
    group: Group, views: list[View]
) -> tuple[Shape, tuple[AxisKind, ...], list[Shape]]:
    shape: Shape = ()
    roles: tuple[AxisKind, ...] = ()
    strides: list[Shape] = [()] * len(views)
    for role in AxisKind:
        axes = group.axes(role)
        if not axes:
            continue
        part_strides = [tuple(view.strides[axis] for axis in axes) for view in views]
        part, part_strides = coalesce(tuple(group.shape[axis] for axis in axes), part_strides)
        # Overwriting is sensitive to order: the last write to an element wins.
        if (
            role in (AxisKind.POINTWISE, AxisKind.PARALLEL, AxisKind.REDUCTION)
            and not group.is_sealed
        ):
            part, part_strides = coalesce(*_outermost_first(part, part_strides))
        shape, roles = shape + part, roles + (role,) * len(part)
        strides = [before + more for before, more in zip(strides, part_strides, strict=True)]
    return shape, roles, strides


def _outermost_first(shape: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    order = sorted(
        range(len(shape)), key=lambda a: -sum(abs(sizes.hint(steps[a])) for steps in strides)
    )
    return tuple(shape[a] for a in order), [tuple(steps[a] for a in order) for steps in strides]


class _KernelBuilder:
    def __init__(self) -> None:
        self.instructions: list[KernelInstruction] = []
        self.nodes: list[Node | None] = []
        self.places: dict[View, int] = {}
        self.parameters: dict[Size, int] = {}
        self.values: dict[View, int] = {}
        self.results: dict[Buffer, int] = {}

    def terms(self, shape: Shape) -> tuple[Dim, ...]:
        known = self.parameters
        return tuple(
            size if isinstance(size, int) else DimArg(known.setdefault(size, len(known)))
            for size in shape
        )

    def append(self, instruction: KernelInstruction, node: Node | None = None) -> int:
        self.instructions.append(instruction)
        self.nodes.append(node)
        return len(self.instructions) - 1

    def place(self, view: View) -> int:
        return self.places.setdefault(view, len(self.places))

    def value(self, view: View) -> int:
        if (known := self.values.get(view)) is None:
            storage = view.storage
            if storage in self.results:
                source = KernelInstruction(FIRST, storage.dtype, (self.results[storage],))
            elif storage.kind is BufferKind.LITERAL:
                # As text, which unlike a float tells 0.0 from -0.0 and takes NaN for NaN.
                text = repr(storage.origin if storage.dtype.is_float else int(storage.origin))
                source = KernelInstruction(LITERAL, storage.dtype, attrs=(("text", text),))
            elif storage.kind is BufferKind.BITS:
                words = storage.origin.without([0]).with_axes(0, view.shape)
                counter = replace(view, storage=Buffer(DType.INT64, (), BufferKind.COUNTER))
                source = KernelInstruction(
                    BIT, DType.BOOL, (), (self.place(words), self.place(counter))
                )
            else:
                op = COUNTER if storage.kind is BufferKind.COUNTER else LOAD
                source = KernelInstruction(op, storage.dtype, places=(self.place(view),))
            known = self.values[view] = self.append(source)
        return known

    def add(self, operation: FusedOp, is_stored: bool) -> None:
        op, write = operation.op, operation.write
        operands = tuple(map(self.value, operation.reads[operation.indexed_operands :]))
        indexed_operands = (
            [write] if op is p.scatter else operation.reads[: operation.indexed_operands]
        )
        dtype, extents = write.storage.dtype, self.terms(operation.extents)
        if op is p.detach:
            (result,) = operands
        else:
            places = tuple(map(self.place, indexed_operands))
            instruction = KernelInstruction(op, dtype, operands, places, operation.attrs, extents)
            result = self.append(instruction, operation.node)
        self.values[write] = self.results[write.storage] = result
        if is_stored and op is not p.scatter:
            self.append(KernelInstruction(STORE, dtype, (result,), (self.place(write),)))
