"""Operator fusion: gathers straight-line operations into groups, each of which is one kernel.

Two groups merge if their axes can be matched so that each element that one reads from the other
is the element written at the same point, or at the start of the same row. Only that test decides
what is correct; how the axes are matched is a guess, which at worst misses a fusion.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from oarlock.graph import Node, Op, Shape, Size, sizes
from oarlock.ops.primitives import matmul, overlap_add
from oarlock.schedule.views import Buffer, View, coalesce, refine

# LLVM's time grows faster than the size of a loop's body.
MOST_OPERATIONS, MOST_COST = 64, 500


class AxisKind(enum.Enum):
    """The kind of an axis, with respect to the reductions or the matrix product of its group."""

    POINTWISE = enum.auto()
    PARALLEL = enum.auto()
    REDUCTION = enum.auto()
    BATCH = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()


@dataclass(eq=False, slots=True)
class FusedOp:
    """One op of a fusion group. All its views have the shape of the group."""

    op: Op
    node: Node | None
    reads: list[View]
    write: View
    attrs: tuple[tuple[str, Any], ...] = ()
    indexed_operands: int = 0  # The leading reads that are indexed by `extents`, not pointwise.
    extents: Shape = ()


@dataclass(eq=False, slots=True)
class Group:
    shape: Shape
    roles: tuple[AxisKind, ...]
    operations: list[FusedOp]
    cost: int
    position: int
    is_sealed: bool  # It writes over earlier contents, and merges with nothing more.
    producers: set[Group] = field(default_factory=set)
    consumers: set[Group] = field(default_factory=set)

    def axes(self, role: AxisKind) -> list[int]:
        return [axis for axis, axis_role in enumerate(self.roles) if axis_role is role]


class _Piece(NamedTuple):
    """An axis of a merged group, and the axis of either group that it is a factor of."""

    size: Size
    first: int | None
    second: int | None


class Fuser:
    def __init__(self) -> None:
        self._groups: dict[Group, None] = {}
        self._writers: dict[Buffer, list[Group]] = {}
        self._waiting: set[Group] = set()
        self._count = 0

    def add(
        self,
        operation: FusedOp,
        roles: Sequence[AxisKind] | None = None,
        overwrites: bool = False,
        waits: bool = False,
    ) -> None:
        """Adds an operation, fused with its producers. If it `waits`, its consumer goes first."""
        shape = operation.write.shape
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if len(axes) < len(shape):
            operation.reads = [view.transposed(axes) for view in operation.reads]
            operation.write = operation.write.transposed(axes)
        self._count += 1
        kept_roles = tuple(roles[axis] if roles else AxisKind.POINTWISE for axis in axes)
        cost = getattr(operation.op, "cost", 1)
        group = Group(operation.write.shape, kept_roles, [operation], cost, self._count, overwrites)
        for view in [*operation.reads, operation.write] if overwrites else operation.reads:
            group.producers.update(self._writers.get(view.storage, ()))
        for producer in group.producers:
            producer.consumers.add(group)
        self._groups[group] = None
        self._writers.setdefault(operation.write.storage, []).append(group)
        if waits:
            self._waiting.add(group)
        else:
            self._absorb_producers(group)

    def finish(self) -> list[Group]:
        """The groups so far, in an order that they can run in. Later ones start afresh."""
        groups = sorted(self._groups, key=lambda group: group.position)
        for group in groups:
            group.producers.clear()
            group.consumers.clear()
        self._groups, self._writers, self._waiting = {}, {}, set()
        return groups

    def _absorb_producers(self, group: Group) -> None:
        candidates = set(group.producers)
        while candidates:
            producer = max(candidates, key=lambda candidate: candidate.position)
            candidates.remove(producer)
            more = set(producer.producers) if producer in self._waiting else set()
            if self._merge(producer, group):
                self._waiting.discard(producer)
                group = producer
                candidates |= more

    def _merge(self, first: Group, second: Group) -> bool:
        """Fuses `second` into its producer `first`, and says whether that was possible."""
        position = _merged_position(first, second)
        if (
            position is None
            or first.is_sealed
            or (
                second.is_sealed
                and not (_sums_afresh(second) and set(first.roles) <= {AxisKind.POINTWISE})
            )
            or len(first.operations) + len(second.operations) > MOST_OPERATIONS
            or first.cost + second.cost > MOST_COST
        ):
            return False
        written = {operation.write.storage: operation.write for operation in first.operations}
        edges = []
        for operation in second.operations:
            for index, read in enumerate(operation.reads):
                if read.storage in written:
                    if index < operation.indexed_operands or len(self._writers[read.storage]) > 1:
                        return False
                    edges.append((_part_read(first, written[read.storage], read), read))
        if not edges or not _unite(first, second, edges):
            return False
        first.position, first.is_sealed = position, second.is_sealed
        first.cost += second.cost
        for operation in second.operations:
            writers = self._writers[operation.write.storage]
            writers[writers.index(second)] = first
        for producer in second.producers:
            producer.consumers.remove(second)
            if producer is not first:
                producer.consumers.add(first)
                first.producers.add(producer)
        for consumer in second.consumers:
            consumer.producers.remove(second)
            consumer.producers.add(first)
            first.consumers.add(consumer)
        del self._groups[second]
        return True


def _sums_afresh(group: Group) -> bool:
    """Whether it ends in `overlap_add`, which sums into a new buffer in any order, so can fuse."""
    node = group.operations[-1].node
    return node is not None and node.op is overlap_add


def _part_read(group: Group, write: View, read: View) -> View:
    """The part of `write` that is read. A smaller read may be of each row's first element."""
    if AxisKind.REDUCTION not in group.roles or _reach(read) == _reach(write):
        return write
    pairs = zip(group.roles, write.strides, strict=True)
    return replace(
        write, strides=tuple(0 if role is AxisKind.REDUCTION else s for role, s in pairs)
    )


def _reach(view: View) -> Size:
    return sizes.product(n for n, s in zip(view.shape, view.strides, strict=True) if s != 0)


def _merged_position(first: Group, second: Group) -> int | None:
    if all(other.position <= first.position for other in second.producers):
        return first.position
    if all(other.position >= second.position for other in first.consumers):
        return second.position
    return None


def _unite(first: Group, second: Group, edges: list[tuple[View, View]]) -> bool:
    """Reindexes both groups over common axes, in `first`, if every edge is then pointwise."""
    write, read = min(edges, key=lambda edge: edge[0].strides.count(0))
    pieces = _match_axes(first, second, write, read)
    roles = None if pieces is None else _agreed_roles(first, second, pieces)
    if pieces is None or roles is None:
        return False
    shape = tuple(piece.size for piece in pieces)
    from_first = _Reindexing(first.shape, shape, [piece.first for piece in pieces])
    from_second = _Reindexing(second.shape, shape, [piece.second for piece in pieces])
    if any(from_first.view(write) != from_second.view(read) for write, read in edges):
        return False
    operations = from_first.all(first.operations) + from_second.all(second.operations)
    if not _suits_product(shape, roles, operations):
        return False
    first.shape, first.roles, first.operations = shape, roles, operations
    return True


def _match_axes(first: Group, second: Group, write: View, read: View) -> list[_Piece] | None:
    """Pairs the axes that walk the storage, from the outside in, and then those that do not."""
    pieces: list[_Piece] = []
    for walks in (True, False):
        left, right = (
            sorted(
                (axis for axis, stride in enumerate(view.strides) if (stride != 0) == walks),
                key=[-sizes.hint(stride) for stride in view.strides].__getitem__,
            )
            for view in (write, read)
        )
        if not walks and not right and left == first.axes(AxisKind.REDUCTION):
            pieces += [_Piece(first.shape[axis], axis, None) for axis in left]
        elif not walks and not left and right == second.axes(AxisKind.REDUCTION):
            pieces += [_Piece(second.shape[axis], None, axis) for axis in right]
        else:
            common = refine(write.transposed(left).shape, read.transposed(right).shape)
            if common is None:
                return None
            pieces += [_Piece(size, left[a], right[b]) for size, a, b in common]
    if AxisKind.POINTWISE in first.roles and AxisKind.POINTWISE not in second.roles:
        return sorted(pieces, key=lambda piece: piece.second or 0)
    return sorted(pieces, key=lambda piece: len(pieces) if piece.first is None else piece.first)


def _agreed_roles(first: Group, second: Group, pieces: list[_Piece]) -> tuple[AxisKind, ...] | None:
    roles = []
    for piece in pieces:
        sides = ((first, piece.first), (second, piece.second))
        claimed = {group.roles[axis] for group, axis in sides if axis is not None} - {
            AxisKind.POINTWISE
        }
        if len(claimed) > 1:
            return None
        roles.append(claimed.pop() if claimed else AxisKind.POINTWISE)
    return tuple(roles)


def _suits_product(shape: Shape, roles: tuple[AxisKind, ...], operations: list[FusedOp]) -> bool:
    """Whether any matrix product is the only one, and sees one row axis and one column axis."""
    if {AxisKind.BATCH, AxisKind.ROW, AxisKind.COLUMN}.isdisjoint(roles):
        return True
    product, *others = (operation for operation in operations if operation.op is matmul)
    if others:
        return False
    every = [view for operation in operations for view in (*operation.reads, operation.write)]
    if (
        AxisKind.COLUMN in roles
    ):  # The rest goes a row at a time, which would scatter a transposition.
        column = max(axis for axis, role in enumerate(roles) if role is AxisKind.COLUMN)
        rest = (view for view in every if not any(view is read for read in product.reads))
        if any(view.strides[column] not in (0, 1) for view in rest):
            return False
    for role, views in ((AxisKind.ROW, product.reads), (AxisKind.COLUMN, every)):
        axes = [axis for axis, axis_role in enumerate(roles) if axis_role is role]
        if len(axes) > 1:
            strides = [view.transposed(axes).strides for view in views]
            if len(coalesce(tuple(shape[axis] for axis in axes), strides)[0]) > 1:
                return False
    return True


class _Reindexing:
    """Maps views over one group's axes to views over the pieces of those axes."""

    def __init__(self, old: Shape, new: Shape, sources: list[int | None]) -> None:
        self.shape = new
        self.is_identity = old == new and sources == list(range(len(old)))
        inner: dict[int | None, Size] = {}
        self.steps: list[tuple[int | None, Size]] = []
        for size, source in zip(reversed(new), reversed(sources), strict=True):
            self.steps.insert(0, (source, inner.get(source, 1)))
            inner[source] = inner.get(source, 1) * size

    def view(self, view: View) -> View:
        if self.is_identity:
            return view
        strides = tuple(0 if a is None else view.strides[a] * step for a, step in self.steps)
        return View(view.storage, self.shape, strides, view.offset)

    def all(self, operations: list[FusedOp]) -> list[FusedOp]:
        if self.is_identity:
            return operations
        return [
            FusedOp(
                old.op,
                old.node,
                [self.view(view) for view in old.reads],
                self.view(old.write),
                old.attrs,
                old.indexed_operands,
                old.extents,
            )
            for old in operations
        ]
