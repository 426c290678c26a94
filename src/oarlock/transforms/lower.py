"""Replaces calls of Paddle's kernels by their formulas."""

from collections.abc import Callable, Sequence

from oarlock.graph import Condition, Graph, Node, Polynomial, Value, sizes
from oarlock.ops.calls import call, call_of
from oarlock.ops.formulas import expand
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.transforms.rewriting import Rewriter, cast_shape


def lower(graph: Graph, keep: Callable[[Node], bool] | None = None) -> Graph:
    """The graph in primitives. A call stays if no formula covers it, or if `keep` says so."""
    return Lowering(graph, keep).run()


class Lowering(Rewriter):
    def __init__(self, source: Graph, keep: Callable[[Node], bool] | None = None) -> None:
        super().__init__(source)
        self.keep = keep

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op is not call or node.op.is_ordered(node) or (self.keep and self.keep(node)):
            return self.copy(node)
        if any(value.dtype not in COMPUTABLE for value in (*node.inputs, *node.outputs)):
            return self.copy(node)
        expansion = expand(call_of(node), self.mapped(node.inputs))
        conditions = expansion and _when_alike(expansion[1], node)
        if expansion is None or conditions is None:
            return self.copy(node)
        nodes, outputs = expansion
        self.builder.block.nodes += nodes
        for condition in conditions:
            self.builder.require(condition)
        return cast_shape(outputs, node)


def _when_alike(values: Sequence[Value], node: Node) -> list[Condition] | None:
    """What must hold for the values to have the types that eager showed. None if they cannot."""
    if [(x.dtype, x.rank) for x in values] != [(x.dtype, x.rank) for x in node.outputs]:
        return None
    conditions = [
        sizes.equal(have, want)
        for value, output in zip(values, node.outputs, strict=True)
        for have, want in zip(value.shape, output.shape, strict=True)
        if have != want and not (isinstance(want, Polynomial) and want.symbol in node.binds)
    ]
    return conditions if all(condition.evaluate() for condition in conditions) else None
