"""Turns blocks of primitives into steps: fused groups, and actions that the driver takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from oarlock.graph import Block, DType, Graph, Node, Shape, Size, TensorType, Value, sizes
from oarlock.native.kernels.sequences import add_sequential
from oarlock.native.planning.fusion import Fuser, Group, Operation, Role
from oarlock.native.planning.operands import Packer, overlaps, product_of
from oarlock.native.planning.overwriting import overwritten, put_off, store_in_place
from oarlock.native.planning.views import Kind, Storage, View, coalesce, dense_strides
from oarlock.native.target import Target
from oarlock.ops import primitives as p
from oarlock.ops.calls import call
from oarlock.ops.collectives import is_collective

FEW = 2
"""A product with at most so many rows or columns is better off as dot products."""

_LARGE_SUM, _MOST_RUNS, _SHORTEST_RUN = 2**15, 16, 16


@dataclass(eq=False)
class Action:
    """A node that the driver runs itself. Without a node: a private copy of the one input."""

    node: Node | None
    inputs: list[View]
    outputs: list[Storage]
    blocks: list[Schedule] = field(default_factory=list)


@dataclass(eq=False)
class Schedule:
    """Its results, like the inputs of an action, are whole storages. Flags may be any view."""

    block: Block
    params: list[Storage]
    steps: list[Group | Action]
    results: list[View]


def schedule(graph: Graph, target: Target) -> Schedule:
    views: dict[Value, View] = {}
    params = []
    for index, (value, passed) in enumerate(zip(graph.body.params, graph.inputs, strict=True)):
        storage = Storage(value.dtype, value.shape, Kind.INPUT, index)
        strides = dense_strides(value.shape) if passed.strides is None else passed.strides
        views[value] = View(storage, value.shape, tuple(strides))
        storage.tensor_layout = None if passed.is_number else (value.shape, tuple(strides))
        params.append(storage)
    targets, packer, ends = overwritten(graph), Packer(target), graph.body.results
    early, late = put_off(graph.body, targets)
    scheduler = _Scheduler(early, views, packer)
    wholes = {i: scheduler.whole(views[x]) for i, x in enumerate(ends) if i not in targets}
    results = [
        scheduler.private(wholes[i]) if i in wholes else views[targets[i]] for i in range(len(ends))
    ]
    writes = {views[param].storage: ends[i] for i, param in targets.items()}
    steps = scheduler.finish() + _Scheduler(late, views, packer).overwrite(writes)
    return Schedule(graph.body, params, steps, results)


def _only_reduced(block: Block) -> Container[Value]:
    """The last few steps before a reduction, whose results nothing else uses."""
    uses = Counter(value for node in block.walk() for value in set(node.inputs))
    uses.update(block.results)
    distances: dict[Value, int] = {}
    for node in reversed(block.nodes):
        if isinstance(node.op, p.Reduce):
            distance = 1
        elif isinstance(node.op, p.Lanewise) and distances.get(node.output, 4) < 4:
            distance = distances[node.output] + 1
        else:
            continue
        distances.update((value, distance) for value in node.inputs if uses[value] == 1)
    return distances


def _shared(value: Value) -> Storage:
    shape = value.shape if isinstance(value.type, TensorType) else ()
    return Storage(value.dtype, shape, Kind.SHARED)


def _literal(dtype: DType, number: float, shape: Shape) -> View:
    return View(Storage(dtype, (), Kind.LITERAL, number), shape, (0,) * len(shape))


def _counter(shape: Shape, offset: Size) -> View:
    return View(Storage(DType.INT64, (), Kind.COUNTER), shape, dense_strides(shape), offset)


class _Scheduler:
    def __init__(self, block: Block, views: dict[Value, View], packer: Packer) -> None:
        self.views, self.packer = views, packer
        self.unrolled: dict[
            Storage, View
        ] = {}  # Copies of windows, which a product can do without.
        self.squares: set[Storage] = set()  # Results of `sandwich`.
        self.steps: list[Group | Action] = []
        self.fuser = Fuser()
        self.only_reduced = _only_reduced(block)
        for node in block.nodes:
            operands = [views[value] for value in node.inputs]
            if isinstance(node.op, p.Primitive):
                views[node.output] = self.primitive(node, operands)
            elif node.op is p.undefined and isinstance(node.output.type, TensorType):
                views[node.output] = _literal(node.output.dtype, 0, node.output.shape)
                if node.binds:
                    self.finish().append(Action(node, [], []))
            else:
                self.action(node, operands)

    def finish(self) -> list[Group | Action]:
        self.steps += self.fuser.finish()
        return self.steps

    def overwrite(self, writes: dict[Storage, Value]) -> list[Group | Action]:
        """The steps of a block that has only maps, and gives new contents to these inputs."""
        contents = {target: self.copy(self.views[x]) for target, x in writes.items()}
        groups = self.fuser.finish()
        for target in store_in_place(groups, {x: view.storage for x, view in contents.items()}):
            self.write(contents[target], target.whole())
        return [*groups, *self.finish()]

    def action(self, node: Node, operands: list[View]) -> None:
        if is_collective(node):  # It fills the very buffers that it is given.
            writes = node.attrs["writes"]
            operands = [self.writable(x) if i in writes else x for i, x in enumerate(operands)]
        if node.op is call:
            operands = [view if view.is_tensor else self.whole(view) for view in operands]
        elif node.op in (p.loop, p.list_append):
            operands = [self.whole(view) for view in operands]
        outputs = [_shared(value) for value in node.outputs]
        for value, storage in zip(node.outputs, outputs, strict=True):
            self.views[value] = storage.whole()
            if node.op is call:
                storage.tensor_layout = (storage.shape, dense_strides(storage.shape))
        blocks = [self.nested(block, flags=int(node.op is p.loop)) for block in node.blocks]
        self.finish().append(Action(node, operands, outputs, blocks))

    def nested(self, block: Block, flags: int) -> Schedule:
        params = [_shared(value) for value in block.params]
        self.views.update(zip(block.params, map(Storage.whole, params), strict=True))
        inner = _Scheduler(block, self.views, self.packer)
        results = [self.views[value] for value in block.results]
        results[flags:] = map(inner.whole, results[flags:])
        return Schedule(block, params, inner.finish(), results)

    def copy(self, view: View) -> View:
        result = Storage(view.storage.dtype, view.shape).whole()
        self.write(view, result)
        return result

    def write(self, source: View, place: View, overwrites: bool = False) -> None:
        if not place.is_empty:
            self.fuser.add(Operation(p.detach, None, [source], place), overwrites=overwrites)

    def whole(self, view: View) -> View:
        """The elements as a buffer that can be handed on."""
        view = view if view.is_whole else self.copy(view)
        if view.storage.kind is Kind.TEMPORARY:
            view.storage.kind = Kind.SHARED
        return view

    def private(self, view: View) -> View:
        """The elements in a buffer that nothing else holds: their own, if it has no other use."""
        view = self.whole(view)
        storage = Storage(view.storage.dtype, view.shape, Kind.SHARED)
        self.finish().append(Action(None, [view], [storage]))
        return storage.whole()

    def writable(self, view: View) -> View:
        return self.private(view) if view.is_whole and view.storage.is_owned else self.copy(view)

    def in_memory(self, view: View) -> View:
        return self.copy(view) if view.storage.kind in (Kind.LITERAL, Kind.COUNTER) else view

    def primitive(self, node: Node, operands: list[View]) -> View:
        op, attrs, dtype, shape = node.op, node.attrs, node.output.dtype, node.output.shape
        if 0 in shape:
            return _literal(dtype, 0, shape)
        if isinstance(op, p.Lanewise):
            result = Storage(dtype, shape).whole()
            operation = Operation(op, node, operands, result, tuple(attrs.items()))
            self.fuser.add(operation, waits=node.output in self.only_reduced)
            return result
        if isinstance(op, p.Reduce):
            return self.reduce(op, node, operands[0], attrs["axes"])
        if isinstance(op, p.Sequential):
            return add_sequential(self.fuser, node, operands)
        match op:
            case p.constant:
                array = attrs["value"]
                if array.size == 1 and dtype in p.elementwise.COMPUTABLE:
                    return _literal(dtype, array.item(), shape)
                return Storage(dtype, shape, Kind.CONSTANT, array).whole()
            case p.size_value:
                return _counter((), attrs["size"])
            case p.iota:
                return _counter(shape, 0)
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
                result, part = self.writable(operands[0]), operands[1]
                place = result.sliced(attrs["starts"], attrs["steps"], part.shape)
                self.write(part, place, overwrites=True)
                return result
            case p.concat:
                return self.concat(operands, attrs["axis"], Storage(dtype, shape).whole())
            case p.contiguous:
                return self.contiguous(operands[0])
            case p.pad:
                return self.pad(operands[0], attrs["starts"], shape, attrs["fill"])
            case p.windows:
                return operands[0].windows(shape, attrs["steps"], attrs["gaps"])
            case p.overlap_add:
                return self.overlap_add(node, operands[0])
            case p.sandwich:
                return self.sandwich(node, self.in_memory(operands[0]))
            case p.gather:
                return self.gather(node, operands[0], operands[1:])
            case p.scatter:
                return self.scatter(node, operands[0], operands[1], operands[2:])
            case p.matmul:
                return self.matmul(node, *operands)
        raise NotImplementedError(f"the primitive {op} has no native code")

    def reshape(self, x: View, shape: Shape) -> View:
        if (reshaped := x.reshaped(shape)) is not None:
            return reshaped
        storage = self.copy(x).storage
        if overlaps(x):
            self.unrolled[storage] = x
        return View(storage, shape, dense_strides(shape))

    def contiguous(self, x: View) -> View:
        steps = [step for size, step in zip(x.shape, x.strides, strict=True) if size != 1]
        return self.in_memory(x) if steps[-1:] in ([], [1]) else self.copy(x)

    def pad(self, x: View, starts: Shape, shape: Shape, fill: float) -> View:
        dtype = x.storage.dtype
        result = inner = Storage(dtype, shape).whole()
        for axis, (start, size) in enumerate(zip(starts, x.shape, strict=True)):
            before, inner, after = (
                inner.narrowed(axis, first, stop - first)
                for first, stop in pairwise((0, start, start + size, shape[axis]))
            )
            for border in (before, after):
                self.write(_literal(dtype, fill, border.shape), border)
        self.write(x, inner)
        return result

    def overlap_add(self, node: Node, x: View) -> View:
        result = self.copy(_literal(node.output.dtype, 0, node.output.shape))
        if not x.is_empty:
            place = result.windows(x.shape, node.attrs["steps"], node.attrs["gaps"])
            operation = Operation(p.scatter, node, [x], place, (("accumulate", True),))
            self.fuser.add(operation, overwrites=True)
        return result

    def sandwich(self, node: Node, x: View) -> View:
        result = Storage(node.output.dtype, node.output.shape).whole()
        self.squares.add(result.storage)
        source, target = node.attrs["source"], node.attrs["target"]
        extents = (*(x.strides[a] for a in source), *(result.strides[a] for a in target))
        attrs = (("matrix", node.attrs["matrix"]),)
        reads, write = [x.without(source)], result.without(target)
        self.fuser.add(
            Operation(p.sandwich, node, reads, write, attrs, 1, extents), overwrites=True
        )
        return result

    def concat(self, parts: list[View], axis: int, result: View) -> View:
        starts: list[Size] = [0] * len(result.shape)
        for part in parts:
            self.write(part, result.sliced(starts, [1] * len(starts), part.shape))
            starts[axis] = starts[axis] + part.shape[axis]
        return result

    def reduce(self, op: p.Reduce, node: Node, x: View, axes: Sequence[int]) -> View:
        dtype = x.storage.dtype
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if x.is_empty:
            return _literal(dtype, op.identity(dtype), shape)
        if shape == x.shape:
            return x
        if op is p.reduce_sum and (runs := _in_runs(x, axes)):
            sums = self.fold(op, node, runs, [axis + 1 for axis in axes])
            return self.fold(op, node, sums, [0]).without([0])
        return self.fold(op, node, x, axes)

    def fold(self, op: p.Reduce, node: Node, x: View, axes: Sequence[int]) -> View:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        result = Storage(x.storage.dtype, shape).whole()
        roles = [Role.FOLDED if axis in axes else Role.KEPT for axis in range(len(shape))]
        self.fuser.add(Operation(op, node, [x], result.broadcast(x.shape)), roles)
        return result

    def gather(self, node: Node, table: View, indices: list[View]) -> View:
        result = Storage(node.output.dtype, node.output.shape).whole()
        rows, spread, extents = _addressing(self.in_memory(table), indices)
        self.fuser.add(Operation(p.gather, node, [rows, *spread], result, (), 1, extents))
        return result

    def scatter(self, node: Node, table: View, updates: View, indices: list[View]) -> View:
        result = self.writable(table)
        if not updates.is_empty:
            if len(indices) < len(table.shape) and updates.strides[-1] != 0:
                updates = self.contiguous(updates)  # Tiles turn it faster than lanes can.
            rows, spread, extents = _addressing(result, indices)
            attrs = (("accumulate", node.attrs["accumulate"]),)
            operation = Operation(p.scatter, node, [updates, *spread], rows, attrs, 0, extents)
            self.fuser.add(operation, overwrites=True)
        return result

    def matmul(self, node: Node, a: View, b: View) -> View:
        dtype, shape = node.output.dtype, node.output.shape
        if a.is_empty:
            return _literal(dtype, 0, shape)
        a, b = _fold_batch(self.in_memory(a), self.in_memory(b))
        *batch, m, depth = a.shape
        n, rank = b.shape[-1], len(a.shape)
        if _is_few(n) or depth == 1 or (_is_few(m) and b.strides[-2] == 1):
            left = a.with_axes(rank - 1, (n,))
            right = b.transposed([*range(rank - 2), rank - 1, rank - 2]).with_axes(rank - 2, (m,))
            terms = Storage(dtype, left.shape).whole()
            self.fuser.add(Operation(p.multiply, node, [left, right], terms), waits=depth != 1)
            result = self.reduce(p.reduce_sum, node, terms, [rank])
        else:
            result = Storage(dtype, (*batch, m, n)).whole()
            windows = self.unrolled.get(a.storage) if a.is_whole else None
            roles = [*[Role.BATCH] * len(batch), Role.ROW, Role.COLUMN]
            product = product_of(node, a, b, result, windows, self.packer)
            if a.storage in self.squares and a.strides[-1] == 1:
                product.attrs += (("is_written_by_rows", True),)
            self.fuser.add(product, roles)
        return View(result.storage, shape, dense_strides(shape))


def _in_runs(x: View, axes: Sequence[int]) -> View | None:
    """A large sum over the outermost axis, with a new first axis of runs that threads can share."""
    if sizes.hint(sizes.product(x.shape)) < _LARGE_SUM:
        return None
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


def _fold_batch(a: View, b: View) -> tuple[View, View]:
    """Batch axes along which `b` repeats become more rows, where the strides of `a` allow."""
    while len(a.shape) > 2 and (b.strides[-3] == 0 or b.shape[-3] == 1):
        rows, (steps,) = coalesce(a.shape[-3:-1], [a.strides[-3:-1]])
        if len(rows) > 1:
            break
        shape = (*a.shape[:-3], sizes.product(rows), a.shape[-1])
        a = View(a.storage, shape, (*a.strides[:-3], *(steps or (0,)), a.strides[-1]), a.offset)
        b = b.transposed([axis for axis in range(len(b.shape)) if axis != len(b.shape) - 3])
    return a, b


def _addressing(table: View, indices: list[View]) -> tuple[View, list[View], Shape]:
    """The table's first row and the indices over one shape, and each indexed size and stride."""
    count, outer = len(indices), indices[0].shape
    rows = table.transposed(range(count, len(table.shape))).with_axes(0, outer)
    spread = [index.with_axes(len(outer), table.shape[count:]) for index in indices]
    extents = tuple(n for axis in range(count) for n in (table.shape[axis], table.strides[axis]))
    return rows, spread, extents
