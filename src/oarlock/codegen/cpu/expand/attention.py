"""Attention tiling: computes scores a block at a time, in a loop, so they stay in the cache.

Scores are the result of a shallow product that only work along its rows leads from, until further
products or reductions use them up. So masks, biases, dropout and the backward pass need no cases.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.graph import Block, DType, Graph, Node, Shape, Size, Symbol, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import swap_last_axes
from oarlock.schedule.target import Target, Thresholds
from oarlock.transforms.queries import is_shallow_product, reads
from oarlock.transforms.rewriting import Rewriter
from oarlock.transforms.simplify import simplify

_LONGEST_MASK = 16  # The elementwise ops in a row that make a mask.


def tile_attention(graph: Graph, target: Target) -> Graph:
    if not any(_makes_scores(node, target.thresholds) for node in graph.body.walk()):
        return graph
    tiling = _AttentionTiling(graph, target.thresholds)
    tiled = tiling.run()
    return simplify(tiled) if tiling.has_changed else graph


def _makes_scores(node: Node, limits: Thresholds) -> bool:
    """Whether it is a shallow product that can fill several blocks."""
    least = 2 * limits.attention_block
    return is_shallow_product(node) and sizes.bounds(sizes.product(node.output.shape))[1] > least


def _swaps_last_axes(node: Node) -> bool:
    rank = node.inputs[0].rank if node.op is p.transpose else 0
    return rank > 1 and tuple(node.attrs["order"]) == (*range(rank - 2), rank - 1, rank - 2)


def _keeps_rows(node: Node) -> bool:
    """Whether each row of its result needs only that row of its operands."""
    if isinstance(node.op, p.Reduce):
        return node.attrs["axes"] == (node.output.rank - 1,)
    if node.op is p.strided_slice:
        is_whole = node.output.shape[:-1] == node.inputs[0].shape[:-1]
        return is_whole and set(node.attrs["steps"][:-1]) == {1}
    if node.op is p.reshape:
        return node.output.rank > 1 and node.output.shape[-2:] == node.inputs[0].shape[-2:]
    return isinstance(node.op, p.Lanewise) or node.op in (p.broadcast, p.detach)


class _AttentionRegion(NamedTuple):
    """The nodes that one loop replaces."""

    shape: Shape  # Of the scores.
    nodes: dict[Node, None]  # In order.
    exits: list[Value]  # What others read of it.
    later: list[Node]  # Those in between that need an exit.


class _Finder:
    def __init__(self, block: Block, limits: Thresholds) -> None:
        self.block, self.results, self.limits = block, set(block.results), limits
        self.positions = {node: position for position, node in enumerate(block.nodes)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in block.nodes:
            for value in reads(node):
                self.users[value].append(node)

    def touching(self, seed: Node) -> set[Node] | None:
        """The nodes that make or use the scores, unless something needs them whole."""
        members, looked, pending = {seed}, set(), [seed.output]
        while pending:
            value = pending.pop()
            is_swapped = value.node is not None and _swaps_last_axes(value.node)
            if value in self.results:
                return None
            for user in (user for user in self.users[value] if user not in members):
                members.add(user)
                if user.op is p.matmul:
                    continue
                if is_swapped or not (_keeps_rows(user) or _swaps_last_axes(user)):
                    return None
                if user.output.shape[-1] != 1:
                    pending.append(user.output)
                sources = [x.node for x in user.inputs]
                for source in sources:  # Other scores that join in, as in a backward pass.
                    if source in members or source in looked or source not in self.positions:
                        continue
                    looked.add(source)
                    is_scores = _makes_scores(source, self.limits)
                    if is_scores and source.output.shape[-2:] == seed.output.shape[-2:]:
                        members.add(source)
                        pending.append(source.output)
                    elif isinstance(source.op, p.Lanewise) or source.op is p.reshape:
                        sources += [x.node for x in source.inputs]
        return members

    def region(self, seed: Node) -> _AttentionRegion | None:
        touching = self.touching(seed)
        if touching is None:
            return None
        places = sorted(map(self.positions.__getitem__, touching))
        after: dict[Node, None] = {}
        for node in self.block.nodes[places[0] : places[-1] + 1]:
            if node in touching or any(x.node in after for x in reads(node)):
                after[node] = None
        inside = set(touching)
        for node in reversed(after):
            if node in inside:
                inside.update(x.node for x in node.inputs if x.node in after)
        nodes = {node: None for node in after if node in inside}
        later = [node for node in after if node not in inside]
        if not all(self.fits(node, inside, touching, seed.output.shape) for node in nodes):
            return None
        if any(node.binds or node.op.is_ordered(node) for node in later):
            return None
        values = [node.output for node in nodes]
        exits = [x for x in values if x in self.results or not inside.issuperset(self.users[x])]
        return _AttentionRegion(seed.output.shape, nodes, exits, later)

    def fits(self, node: Node, inside: set[Node], touching: set[Node], shape: Shape) -> bool:
        """Whether the node can be computed a block of rows at a time."""
        if node.op is not p.matmul:
            if any(x.node in inside and _swaps_last_axes(x.node) for x in node.inputs):
                return False
            is_view = _swaps_last_axes(node) and node in touching
            return is_view or (_keeps_rows(node) and node.output.shape[-2] == shape[-2])
        count = sum(x.node in inside for x in node.inputs)
        is_last = inside.isdisjoint(self.users[node.output])
        return node in touching and (count == 0 or (count == 1 and is_last))


class _Cut(NamedTuple):
    """The tiling of one axis. The last block ends with the axis, so it may overlap."""

    size: Size
    extent: Size
    blocks: Size


def _named(size: Size) -> Size:
    """The size as one symbol, which keeps the sizes that follow from it simple."""
    if isinstance(size, int) or size.symbol:
        return size
    symbol = Symbol(sizes.hint(size), 0, sizes.bounds(size)[1])
    p.bind_size(p.size_value(size), symbol)
    return symbol.size


def _cut(size: Size, most: Size) -> _Cut:
    count = sizes.maximum((size + most - 1) // most, 1)
    return _Cut(size, _named((size + count - 1) // count), _named(count))


def _cuts(region: _AttentionRegion, limits: Thresholds) -> dict[int, _Cut]:
    """The tiling of each axis, keyed from the end, innermost first."""
    *batch, rows, columns = region.shape
    room = limits.attention_block // sizes.maximum(columns, 1)
    cuts = {-2: _cut(rows, sizes.maximum(room, limits.attention_rows))}
    if all(node.output.shape[:-2] == region.shape[:-2] for node in region.nodes):
        for axis, size in zip(range(-3, -3 - len(batch), -1), reversed(batch), strict=True):
            room = _named(room // sizes.maximum(cuts[axis + 1].size, 1))
            cuts[axis] = _cut(size, sizes.maximum(room, 1))
    return {axis: cut for axis, cut in cuts.items() if cut.blocks != 1}


class _Trip:
    """Builds the body of the loop."""

    def __init__(
        self,
        region: _AttentionRegion,
        cuts: dict[int, _Cut],
        number: Size,
        outer: dict[Value, Value],
    ) -> None:
        self.region, self.cuts, self.outer = region, cuts, outer
        self.starts: dict[int, Size] = {}
        self.rows_done: Size = 0
        for axis, cut in cuts.items():
            done, number = _named(number % cut.blocks * cut.extent), number // cut.blocks
            self.starts[axis] = _named(sizes.minimum(done, cut.size - cut.extent))
            self.rows_done = done if axis == -2 else self.rows_done
        self.parts: dict[Value, Value] = {}
        for node in region.nodes:  # In order, or a long chain would recurse as deep.
            if node.op is not p.matmul and not _swaps_last_axes(node):
                self.part(node.output)

    def window(self, shape: Shape, row_axis: int | None) -> tuple[list[Size], list[int], Shape]:
        """The starts, steps and extents of this block. With no `row_axis`, rows are not cut."""
        starts: list[Size] = [0] * len(shape)
        extents = list(shape)
        for cut_axis, cut in self.cuts.items():
            axis = row_axis if cut_axis == -2 else cut_axis
            if axis is not None and shape[axis] != 1:
                starts[axis], extents[axis] = self.starts[cut_axis], cut.extent
        return starts, [1] * len(shape), tuple(extents)

    def sliced(self, value: Value, row_axis: int | None) -> Value:
        return p.strided_slice(self.outer[value], *self.window(value.shape, row_axis))

    def part(self, value: Value, reach: int = _LONGEST_MASK) -> Value:
        if value not in self.parts:
            self.parts[value] = self.computed(value, reach)
        return self.parts[value]

    def computed(self, value: Value, reach: int) -> Value:
        """This block of a value. Masks and the like are tiled too, from `reach` steps back."""
        node = value.node
        is_as_large = value.shape[-2:] == self.region.shape[-2:]
        is_mask = node is not None and is_as_large and isinstance(node.op, p.Lanewise) and reach > 0
        if node is None or not (node in self.region.nodes or is_mask):
            return self.sliced(value, -2)
        if node.op is p.matmul:
            return p.matmul.emit(self.sliced(node.inputs[0], -2), self.sliced(node.inputs[1], None))
        assert isinstance(node.op, p.Primitive)
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = self.window(value.shape, -2)[2]
        return node.op.emit(*(self.part(x, reach - 1) for x in node.inputs), **attrs)

    def updated(self, whole: Value, value: Value) -> Value:
        """`whole`, with this block's share of the exit."""
        node = value.node
        assert node is not None
        row_axis, part = self.product(node) if node.op is p.matmul else (-2, self.part(value))
        window = self.window(value.shape, row_axis)
        if row_axis is None and -2 in self.cuts:
            is_first = p.equal(p.size_value(self.rows_done), 0)
            part = p.select(is_first, part, p.strided_slice(whole, *window) + part)
        return p.update_slice(whole, part, *window[:2])

    def product(self, node: Node) -> tuple[int | None, Value]:
        """This block of a product, and its row axis. With None, it is a term of a sum over rows."""
        is_left = node.inputs[0].node in self.region.nodes
        scores, other = node.inputs if is_left else node.inputs[::-1]
        assert scores.node is not None
        is_swapped = _swaps_last_axes(scores.node)
        tile = swap_last_axes(self.part(scores.node.inputs[0])) if is_swapped else self.part(scores)
        axis = -2 if is_left else -1
        is_sum = is_left == is_swapped
        factor = self.sliced(other, axis if is_sum else None)
        cut = self.cuts.get(-2)
        if is_sum and cut and cut.extent * cut.blocks != cut.size:
            rows = p.iota(cut.extent) + p.size_value(self.starts[-2])
            is_new = p.reshape(rows >= p.size_value(self.rows_done), (cut.extent, *[1] * is_left))
            factor = p.select(is_new, factor, 0)
        operands = (tile, factor) if is_left else (factor, tile)
        return None if is_sum else axis, p.matmul.emit(*operands)


class _AttentionTiling(Rewriter):
    def __init__(self, source: Graph, limits: Thresholds) -> None:
        super().__init__(source)
        self.limits, self.has_changed = limits, False

    def visit(self, block: Block) -> None:
        finder, taken = _Finder(block, self.limits), set[Node]()
        regions: dict[Node, _AttentionRegion] = {}  # By their last node.
        for node in block.nodes:
            is_seed = node not in taken and _makes_scores(node, self.limits)
            region = finder.region(node) if is_seed else None
            if region and taken.isdisjoint([*region.nodes, *region.later]):
                taken.update(region.nodes, region.later)
                regions[next(reversed(region.nodes))] = region
        for node in block.nodes:
            if node in regions:
                self.replace(regions[node])
            elif node not in taken:
                super().visit(Block(nodes=[node]))

    def replace(self, region: _AttentionRegion) -> None:
        self.builder.location = next(iter(region.nodes)).location
        if cuts := _cuts(region, self.limits):
            self.values.update(zip(region.exits, self.loop(region, cuts), strict=True))
            self.has_changed = True
        super().visit(Block(nodes=[*(() if cuts else region.nodes), *region.later]))

    def loop(self, region: _AttentionRegion, cuts: dict[int, _Cut]) -> Sequence[Value]:
        start = [p.constant(0, DType.INT64), *(p.zeros(x.type) for x in region.exits)]
        with self.builder.inside(Block([Value(x.type) for x in start])) as body:
            number, *wholes = body.params
            p.bind_size(number, symbol := Symbol(0))
            trip = _Trip(region, cuts, symbol.size, self.values)
            wholes = list(map(trip.updated, wholes, region.exits))
            count = sizes.product(cut.blocks for cut in cuts.values())
            body.results = [number + 1 < p.size_value(count), number + 1, *wholes]
        return self.builder.add(p.loop, start, [x.type for x in start], blocks=[body]).outputs[1:]
