"""Run-time dependency tracking: which results of branches and loops were computed from which."""

from collections.abc import Sequence
from functools import reduce

from oarlock.graph import Block, Builder, DType, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.transforms.autodiff.activity import gradient_sources
from oarlock.transforms.autodiff.cotangents import INTEGER, integer_vector
from oarlock.transforms.queries import is_control, yielded_values
from oarlock.transforms.rewriting import Rewriter


def with_lineage(graph: Graph, pairs: Sequence[tuple[int, int]]) -> Graph:
    """A copy with one more result: a vector with the `Lineage.order` of each pair of results."""
    graph = Rewriter(graph).run()
    lineage, results = Lineage(graph), graph.body.results
    orders = [lineage.order(results[a], results[b]) for a, b in pairs]
    with Builder(graph):
        results.append(integer_vector(orders))
    return graph


class Lineage:
    """Adds the phis that track dependencies to the graph's branches and loops, in place."""

    def __init__(self, graph: Graph) -> None:
        with Builder(graph) as builder, builder.inside(Block()) as start:
            self.signs = {sign: p.constant(sign, DType.INT64) for sign in (-1, 0, 1)}
        graph.body.nodes[:0] = start.nodes
        self.graph = graph
        self.homes: dict[Node, Block] = {}
        self.orders: dict[tuple[Value, Value], Value] = {}
        self.makers: dict[Value, Node | None] = {}
        self._visit(graph.body, None)
        self.times = {value: time for time, value in enumerate(self.makers)}

    def _visit(self, block: Block, owner: Node | None) -> None:
        self.makers |= dict.fromkeys(block.params, owner)
        for node in block.nodes:
            self.homes[node] = block
            for inner in node.blocks:
                self._visit(inner, node)
            self.makers |= dict.fromkeys(node.outputs, node)

    def order(self, a: Value, b: Value) -> Value:
        """On the path taken: 0 if they are one tensor, 1 if `b` comes from `a`, and else -1."""
        if a is b:
            return self.signs[0]
        last = max(a, b, key=self.times.__getitem__)
        if (node := self.makers[last]) is None or not is_control(node):
            return self._of_later(a, b) if last is b else self.signs[-1]
        if (a, b) not in self.orders:
            (self._add_output if last.node else self._add_param)(node, a, b)
        return self.orders[a, b]

    def _of_later(self, a: Value, b: Value) -> Value:
        """The order, if `b` is an input or the result of an op, and comes after `a`."""
        if b.node is None:
            return self.signs[-1]
        if (a, b) not in self.orders:
            orders = dict.fromkeys(self.order(a, x) for x in self._operands(a, b))
            with Builder(self.graph) as builder, builder.inside(Block()) as added:
                closest = reduce(p.maximum, orders, self.signs[-1])
                self.orders[a, b] = p.select(closest < 0, self.signs[-1], self.signs[1])
            nodes = self.homes[b.node].nodes
            after = nodes.index(b.node) + 1
            nodes[after:after] = added.nodes
        return self.orders[a, b]

    def _operands(self, a: Value, b: Value) -> list[Value]:
        """What `b` is computed from, back to `a`, to older values, or to the edge of a block."""
        pending, seen, ends = [b], {b}, []
        for value in pending:
            if value.node is None or is_control(value.node) or self.times[value] <= self.times[a]:
                ends.append(value)
            else:
                fresh = [x for x in gradient_sources(value) if x not in seen]
                seen.update(fresh)
                pending += fresh
        return ends

    def _add_output(self, node: Node, a: Value, b: Value) -> None:
        for block in node.blocks:
            order = self._of_sources(a, b, node.outputs, yielded_values(node, block))
            block.results.append(order)
        self.orders[a, b] = Value(INTEGER, node)
        node.outputs.append(self.orders[a, b])

    def _add_param(self, node: Node, a: Value, b: Value) -> None:
        (body,), param = node.blocks, Value(INTEGER)
        self.orders[a, b], count = param, len(body.params)
        node.inputs.append(self._of_sources(a, b, body.params, node.inputs))
        body.params.append(param)
        node.outputs.insert(count, Value(INTEGER, node))
        body.results.insert(1 + count, param)  # For now, since what follows may come back here.
        following = self._of_sources(a, b, body.params, yielded_values(node, body))
        body.results[1 + count] = following

    def _of_sources(self, a: Value, b: Value, targets: list[Value], sources: list[Value]) -> Value:
        source_of = dict(zip(targets, sources, strict=False))
        return self.order(source_of.get(a, a), source_of.get(b, b))
