"""Lowers a captured graph so that it can be differentiated."""

from collections.abc import Collection, Sequence

from oarlock.graph import Block, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import gradient, landmark, leaf
from oarlock.ops.calls import call
from oarlock.ops.primitives.elementwise import NUMBERS
from oarlock.ops.taping import integer_edges, is_inexact
from oarlock.ops.traits import traits_of
from oarlock.transforms.differentiate.activity import spread
from oarlock.transforms.differentiate.lists import ListCounting, is_list
from oarlock.transforms.lower import Lowering
from oarlock.transforms.queries import made_by, viewed


def prepare(graph: Graph, sources: Collection[Value]) -> Graph:
    """`sources` are the values that gradients will be wanted for."""
    return ListCounting(_Preparation(graph, spread(graph.body.nodes, set(sources))).run()).run()


class _Preparation(Lowering):
    """A landmark keeps the simplifier from losing what the tape would tell apart."""

    def __init__(self, source: Graph, active: set[Value]) -> None:
        super().__init__(source)
        self.active = active
        self.marked = {
            value
            for node in source.body.walk()
            if node.op is gradient
            for value in (*gradient.operands(node).targets, *gradient.operands(node).stops)
            if not made_by(value, leaf)  # It is as good as one, and must stay known as a leaf.
        }

    def rewrite(self, node: Node) -> Sequence[Value]:
        pairs = zip(node.outputs, self._lowered(node), strict=True)
        return [
            landmark(new) if old in self.marked or self._hides_copy(old, new) else new
            for old, new in pairs
        ]

    def _lowered(self, node: Node) -> Sequence[Value]:
        if node.op is p.branch:
            return self.copy(node, [self._arm(block) for block in node.blocks])
        if integer_edges(node) and not self.active.isdisjoint(node.outputs):
            return self._integer_call(node)
        if node.op is p.detach and not is_inexact(node.output) and node.inputs[0] in self.active:
            return [landmark(leaf(*self.mapped(node.inputs)))]  # The simplifier would drop it.
        return super().rewrite(node)

    def _integer_call(self, node: Node) -> Sequence[Value]:
        """It is lowered only once its gradient has been taken, which follows eager's ops."""
        inputs, types = self.mapped(node.inputs), [x.type for x in node.outputs]
        if any(x.dtype not in NUMBERS for x in node.outputs):
            # Equal calls must not be merged, since their gradients could not be added.
            inputs = list(map(landmark, inputs))
        return self.builder.add(call, inputs, types, node.attrs, binds=node.binds).outputs

    def _arm(self, block: Block) -> Block:
        """A `select` in the place of a branch would give the other side zeros, and not nothing."""
        with self.builder.inside(self.copy_block(block)) as arm:
            pairs = zip(block.results, arm.results, strict=True)
            arm.results = [
                landmark(b) if a in self.active and not is_list(a) else b for a, b in pairs
            ]
        return arm

    def _hides_copy(self, old: Value, new: Value) -> bool:
        """Whether eager has a copy here of an input or a result, safe from later writes to that."""
        if old.node is None or old.node.op is not call:
            return False
        maker = viewed(new).node
        is_exposed = maker is None or maker.op is landmark
        return is_exposed and not traits_of(old.node.attrs["kernel"].name).is_window
