"""Copies a graph node by node, with a chance to put something else in each node's place."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from oarlock.graph import (
    Block,
    Builder,
    Graph,
    Node,
    Polynomial,
    Symbol,
    TensorType,
    Value,
    check_graph,
    is_checked,
)
from oarlock.ops import primitives as p

Pass: TypeAlias = Callable[[Graph], Graph]


def run_passes(graph: Graph, *passes: Pass) -> Graph:
    """Runs the passes. The checked mode verifies the graph first, and after each change."""
    if is_checked():
        check_graph(graph)
    for run in passes:
        before, graph = graph, run(graph)
        if is_checked() and graph is not before:
            check_graph(graph)
    return graph


class Rewriter:
    """A graph-to-graph pass: override `rewrite`. The source is unchanged; symbols are shared."""

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.target = Graph(source.name, Block(), list(source.inputs), list(source.conditions))
        self.builder = Builder(self.target)
        self.values: dict[Value, Value] = {}

    def run(self) -> Graph:
        body = self.target.body
        body.params, body.binds = self.declare(self.source.body.params), self.source.body.binds
        with self.builder:
            self.begin()
            body.results = self.inline(self.source.body)
        return self.target

    def begin(self) -> None:
        """Adds what has to come before the first node."""

    def rewrite(self, node: Node) -> Sequence[Value]:
        """Adds what stands for the node to the builder, and gives the values for its outputs."""
        return self.copy(node)

    def mapped(self, values: Sequence[Value]) -> list[Value]:
        return [self.values[value] for value in values]

    def declare(self, params: Sequence[Value]) -> list[Value]:
        self.values.update((param, Value(param.type, name=param.name)) for param in params)
        return self.mapped(params)

    def visit(self, block: Block) -> None:
        """Rewrites the nodes of a block into the builder's current block."""
        for node in block.nodes:
            self.builder.location = node.location
            for old, new in zip(node.outputs, self.rewrite(node), strict=False):
                self.values[old] = new
                new.name = new.name or old.name

    def inline(self, block: Block) -> list[Value]:
        self.visit(block)
        return self.mapped(block.results)

    def copy_block(self, block: Block) -> Block:
        with self.builder.inside(Block(self.declare(block.params), binds=block.binds)) as new:
            new.results = self.inline(block)
        return new

    def copy_block_of(self, node: Node, block: Block) -> Block:
        """Copies a node's block. In a saved model, under the premises that it was traced with."""
        if "premises" not in node.attrs:
            return self.copy_block(block)
        builder = self.builder
        premises, is_strict = builder.premises, builder.is_strict
        builder.assume(node.attrs["premises"][node.blocks.index(block)])
        builder.is_strict = True
        try:
            return self.copy_block(block)
        finally:
            builder.assume(premises)
            builder.is_strict = is_strict

    def copy(self, node: Node, blocks: Sequence[Block] | None = None) -> list[Value]:
        if blocks is None:
            blocks = [self.copy_block_of(node, block) for block in node.blocks]
        self.builder.location = node.location
        inputs, types = self.mapped(node.inputs), [output.type for output in node.outputs]
        return self.builder.add(node.op, inputs, types, node.attrs, blocks, node.binds).outputs


def cast_shape(values: Sequence[Value], node: Node) -> list[Value]:
    """Casts the values to the shapes of the node's outputs, and binds its symbols from them."""
    unbound: set[Symbol] = set(node.binds)
    pairs = list(zip(values, node.outputs, strict=True))
    for value, output in pairs:
        for have, want in zip(value.type.shape, output.type.shape, strict=True):
            if isinstance(want, Polynomial) and want.symbol in unbound and have is not None:
                assert want.symbol is not None
                unbound.remove(want.symbol)
                p.bind_size(p.size_value(have), want.symbol)
    return [
        p.broadcast.emit(value, shape=output.shape)
        if isinstance(value.type, TensorType) and value.type != output.type
        else value
        for value, output in pairs
    ]
