"""Turns each primitive into a view of its operand, or into operations for the fuser."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise

from oarlock.graph import Block, DType, Node, Shape, Size, Value, sizes
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind, FusedOp
from oarlock.schedule.operands import Packer, fold_batch, overlaps, product_of
from oarlock.schedule.steps import StepCollector
from oarlock.schedule.target import Target
from oarlock.schedule.views import Buffer, BufferKind, View, dense_strides

FEW = 2
"""A product with at most so many rows or columns is better off as dot products."""

_MOST_WAITING = 4  # So many steps before a reduction join it, rather than the kernel before them.
_MOST_RUNS, _SHORTEST_RUN = 16, 16


class Operations:
    """Adds the primitives of one block to its steps."""

    def __init__(self, block: Block, steps: StepCollector, target: Target, pack: Packer) -> None:
        self.steps, self.fuser, self.target, self.pack = steps, steps.fuser, target, pack
        self.only_reduced = _only_reduced(block)
        # Copies of windows, which a product can do without.
        self.unrolled: dict[Buffer, View] = {}
        # Batches of matrices of which a thread writes the same rows of each.
        self.written_by_rows: set[Buffer] = set()

    def add(self, node: Node, operands: list[View]) -> View:
        """Gives the view of the node's result."""
        op, attrs, dtype, shape = node.op, node.attrs, node.output.dtype, node.output.shape
        if 0 in shape:
            return View.literal(dtype, 0, shape)
        if isinstance(op, p.Lanewise):
            result = Buffer(dtype, shape).whole()
            operation = FusedOp(op, node, operands, result, tuple(attrs.items()))
            self.fuser.add(operation, waits=node.output in self.only_reduced)
            return result
        if isinstance(op, p.Reduce):
            return self.reduce(op, node, operands[0], attrs["axes"])
        if isinstance(op, p.Sequential):
            return self.sequential(node, operands)
        match op:
            case p.constant:
                array = attrs["value"]
                if array.size == 1 and dtype in p.elementwise.COMPUTABLE:
                    return View.literal(dtype, array.item(), shape)
                return Buffer(dtype, shape, BufferKind.CONSTANT, array).whole()
            case p.size_value:
                return View.counter((), attrs["size"])
            case p.iota:
                return View.counter(shape, 0)
            case p.unpack_bits:
                return self.unpack_bits(operands[0], shape)
            case p.detach:
                return operands[0]
            case p.reshape:
                return self.reshape(operands[0], shape)
            case p.transpose:
                return operands[0].transposed(attrs["order"])
            case p.broadcast:
                return operands[0].broadcast(shape)
            case p.strided_slice:
                return operands[0].sliced(attrs["starts"], attrs["steps"], shape)
            case p.update_slice:
                result, part = self.steps.writable(operands[0]), operands[1]
                place = result.sliced(attrs["starts"], attrs["steps"], part.shape)
                self.steps.write(part, place, overwrites=True)
                return result
            case p.concat:
                return self.concat(operands, attrs["axis"], Buffer(dtype, shape).whole())
            case p.contiguous:
                return self.contiguous(operands[0])
            case p.pad:
                return self.pad(operands[0], attrs["starts"], shape, attrs["fill"])
            case p.windows:
                return operands[0].windows(shape, attrs["strides"], attrs["dilations"])
            case p.overlap_add:
                return self.overlap_add(node, operands[0])
            case p.winograd_transform:
                return self.winograd_transform(node, self.steps.in_memory(operands[0]))
            case p.gather:
                return self.gather(node, operands[0], operands[1:])
            case p.scatter:
                return self.scatter(node, operands[0], operands[1], operands[2:])
            case p.matmul:
                return self.matmul(node, *operands)
        raise NotImplementedError(f"the primitive {op} has no native code")

    def unpack_bits(self, words: View, shape: Shape) -> View:
        words = self.contiguous(words)
        if words.storage.kind is BufferKind.TEMPORARY:
            self.steps.finish()  # The fuser does not see that readers of the bits need the words.
        return Buffer(DType.BOOL, shape, BufferKind.BITS, words).whole()

    def reshape(self, x: View, shape: Shape) -> View:
        if (reshaped := x.reshaped(shape)) is not None:
            return reshaped
        storage = self.steps.copy(x).storage
        if overlaps(x):
            self.unrolled[storage] = x
        return View(storage, shape, dense_strides(shape))

    def contiguous(self, x: View) -> View:
        steps = [step for size, step in zip(x.shape, x.strides, strict=True) if size != 1]
        return self.steps.in_memory(x) if steps[-1:] in ([], [1]) else self.steps.copy(x)

    def pad(self, x: View, starts: Shape, shape: Shape, fill: float) -> View:
        dtype = x.storage.dtype
        result = inner = Buffer(dtype, shape).whole()
        for axis, (start, size) in enumerate(zip(starts, x.shape, strict=True)):
            before, inner, after = (
                inner.narrowed(axis, first, stop - first)
                for first, stop in pairwise((0, start, start + size, shape[axis]))
            )
            for border in (before, after):
                self.steps.write(View.literal(dtype, fill, border.shape), border)
        self.steps.write(x, inner)
        return result

    def overlap_add(self, node: Node, x: View) -> View:
        result = self.steps.copy(View.literal(node.output.dtype, 0, node.output.shape))
        if not x.is_empty:
            place = result.windows(x.shape, node.attrs["strides"], node.attrs["dilations"])
            operation = FusedOp(p.scatter, node, [x], place, (("accumulate", True),))
            self.fuser.add(operation, overwrites=True)
        return result

    def winograd_transform(self, node: Node, x: View) -> View:
        result = Buffer(node.output.dtype, node.output.shape).whole()
        self.written_by_rows.add(result.storage)
        source, target = node.attrs["source"], node.attrs["target"]
        extents = (*(x.strides[a] for a in source), *(result.strides[a] for a in target))
        attrs = (("matrix", node.attrs["matrix"]),)
        reads, write = [x.without(source)], result.without(target)
        operation = FusedOp(
            p.winograd_transform, node, reads, write, attrs, indexed_operands=1, extents=extents
        )
        self.fuser.add(operation, overwrites=True)
        return result

    def concat(self, parts: list[View], axis: int, result: View) -> View:
        starts: list[Size] = [0] * len(result.shape)
        for part in parts:
            self.steps.write(part, result.sliced(starts, [1] * len(starts), part.shape))
            starts[axis] = starts[axis] + part.shape[axis]
        return result

    def reduce(self, op: p.Reduce, node: Node, x: View, axes: Sequence[int]) -> View:
        dtype = x.storage.dtype
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if x.is_empty:
            return View.literal(dtype, op.identity(dtype), shape)
        if shape == x.shape:
            return x
        is_large = sizes.hint(sizes.product(x.shape)) >= self.target.thresholds.large_sum
        if op is p.reduce_sum and is_large and (runs := _in_runs(x, axes)):
            sums = self.fold(op, node, runs, [axis + 1 for axis in axes])
            return self.fold(op, node, sums, [0]).without([0])
        return self.fold(op, node, x, axes)

    def fold(self, op: p.Reduce, node: Node, x: View, axes: Sequence[int]) -> View:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        result = Buffer(x.storage.dtype, shape).whole()
        roles = [
            AxisKind.REDUCTION if axis in axes else AxisKind.PARALLEL for axis in range(len(shape))
        ]
        self.fuser.add(FusedOp(op, node, [x], result.broadcast(x.shape)), roles)
        return result

    def sequential(self, node: Node, operands: list[View]) -> View:
        """Adds a scan or a sort as an unfused group, whose reduction axis is the one it walks."""
        result, shape = Buffer(node.output.dtype, node.output.shape).whole(), operands[0].shape
        attrs = dict(node.attrs)
        axis, count = attrs.pop("axis", len(shape) - 1), attrs.pop("count", 0)
        if isinstance(node.op, p.Scan) and sizes.hint(operands[-1].strides[axis]) < 0:
            # Its user will turn it round again, and then finds it in order.
            steps = [-1 if i == axis else 1 for i in range(len(shape))]
            starts = [shape[axis] - 1 if i == axis else 0 for i in range(len(shape))]
            result = result.sliced(starts, steps, shape)
        roles = [AxisKind.REDUCTION if i == axis else AxisKind.PARALLEL for i in range(len(shape))]
        write = replace(result, shape=shape)  # Only `count` of each row are written.
        operation = FusedOp(node.op, node, operands, write, (*attrs.items(),), extents=(count,))
        self.fuser.add(operation, roles, overwrites=True)
        return result

    def gather(self, node: Node, table: View, indices: list[View]) -> View:
        result = Buffer(node.output.dtype, node.output.shape).whole()
        rows, spread, extents = _addressing(self.steps.in_memory(table), indices)
        operation = FusedOp(
            p.gather, node, [rows, *spread], result, indexed_operands=1, extents=extents
        )
        self.fuser.add(operation)
        return result

    def scatter(self, node: Node, table: View, updates: View, indices: list[View]) -> View:
        result = self.steps.writable(table)
        if not updates.is_empty:
            if len(indices) < len(table.shape) and updates.strides[-1] != 0:
                updates = self.contiguous(updates)  # Tiles turn it faster than lanes can.
            rows, spread, extents = _addressing(result, indices)
            attrs = (("accumulate", node.attrs["accumulate"]),)
            operation = FusedOp(p.scatter, node, [updates, *spread], rows, attrs, extents=extents)
            self.fuser.add(operation, overwrites=True)
        return result

    def matmul(self, node: Node, a: View, b: View) -> View:
        dtype, shape = node.output.dtype, node.output.shape
        if a.is_empty:
            return View.literal(dtype, 0, shape)
        a, b = fold_batch(self.steps.in_memory(a), self.steps.in_memory(b))
        *batch, m, depth = a.shape
        n, rank = b.shape[-1], len(a.shape)
        if _is_few(n) or depth == 1 or (_is_few(m) and b.strides[-2] == 1):
            left = a.with_axes(rank - 1, (n,))
            right = b.transposed([*range(rank - 2), rank - 1, rank - 2]).with_axes(rank - 2, (m,))
            terms = Buffer(dtype, left.shape).whole()
            self.fuser.add(FusedOp(p.multiply, node, [left, right], terms), waits=depth != 1)
            result = self.reduce(p.reduce_sum, node, terms, [rank])
        else:
            result = Buffer(dtype, (*batch, m, n)).whole()
            windows = self.unrolled.get(a.storage) if a.is_whole else None
            roles = [*[AxisKind.BATCH] * len(batch), AxisKind.ROW, AxisKind.COLUMN]
            by_rows = a.storage in self.written_by_rows and a.strides[-1] == 1
            product = product_of(node, a, b, result, self.pack, windows, by_rows)
            self.fuser.add(product, roles)
        return View(result.storage, shape, dense_strides(shape))


def _only_reduced(block: Block) -> Container[Value]:
    """The values of the last few steps before a reduction that nothing else uses."""
    uses = Counter(value for node in block.walk() for value in set(node.inputs))
    uses.update(block.results)
    distances: dict[Value, int] = {}
    for node in reversed(block.nodes):
        if isinstance(node.op, p.Reduce):
            distance = 1
        elif isinstance(node.op, p.Lanewise) and 0 < distances.get(node.output, 0) < _MOST_WAITING:
            distance = distances[node.output] + 1
        else:
            continue
        distances.update((value, distance) for value in node.inputs if uses[value] == 1)
    return distances


def _in_runs(x: View, axes: Sequence[int]) -> View | None:
    """Splits a large sum over the outermost axis into runs for threads, along a new first axis."""
    spread = [axis for axis, size in enumerate(x.shape) if size != 1]
    outer = max(spread, key=lambda axis: abs(sizes.hint(x.strides[axis])))
    size, terms = x.shape[outer], sizes.hint(sizes.product(x.shape[axis] for axis in axes))
    counts = [n for n in range(_MOST_RUNS, 1, -1) if size % n == 0] if type(size) is int else []
    count = next((n for n in (*counts, size) if sizes.hint(n) * _SHORTEST_RUN <= terms), None)
    if outer not in axes or count is None:
        return None
    length = 1 if count is size else size // count
    run = x.narrowed(outer, 0, length)
    return View(x.storage, (count, *run.shape), (x.strides[outer] * length, *x.strides), x.offset)


def _is_few(size: Size) -> bool:
    return sizes.bounds(size)[1] <= FEW


def _addressing(table: View, indices: list[View]) -> tuple[View, list[View], Shape]:
    """The table's first row and the indices over one shape, and each indexed size and stride."""
    count, outer = len(indices), indices[0].shape
    rows = table.transposed(range(count, len(table.shape))).with_axes(0, outer)
    spread = [index.with_axes(len(outer), table.shape[count:]) for index in indices]
    extents = tuple(n for axis in range(count) for n in (table.shape[axis], table.strides[axis]))
    return rows, spread, extents
