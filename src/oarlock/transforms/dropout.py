"""Splits dropout into a draw of its mask and a pure formula, which fuses.

Nothing fuses across a host call. So each draw moves up, past all that draws no random numbers, and
neighbouring draws become one call. Most graphs are left with a single one, at their start.
"""

from collections.abc import Sequence

from oarlock.graph import Block, DType, Graph, Node, TensorType, Value, sizes
from oarlock.host.kernels import PaddleOp
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, amend_call, call, call_of, called_name
from oarlock.ops.formulas import expand, op_def
from oarlock.ops.primitives.elementwise import FLOATS
from oarlock.ops.primitives.randomness import words_for
from oarlock.transforms.rewriting import Rewriter, cast_shape


def with_drawn_masks(graph: Graph, draw: PaddleOp) -> Graph:
    """Splits each dropout. `draw` takes pairs of a count and a rate, and gives their masks."""
    return _Splitting(graph, draw).run() if any(map(_drops, graph.body.walk())) else graph


def _drops(node: Node) -> bool:
    if not op_def(called_name(node)).dropout_rate or call_of(node).op.is_in_place:
        return False
    return call.is_ordered(node) and node.inputs[0].dtype in FLOATS


def _stops_draws(node: Node) -> bool:
    """Whether a later draw must stay after it, for the order of draws or for its sizes."""
    if node.binds or node.op is p.require:
        return True
    is_random = node.op is call and call_of(node).op.is_ordered
    return is_random or any(_stops_draws(inner) for block in node.blocks for inner in block.nodes)


class _Splitting(Rewriter):
    def __init__(self, source: Graph, draw: PaddleOp) -> None:
        super().__init__(source)
        self.draw = draw
        self.barriers: dict[Block, Node] = {}  # The latest node that a draw cannot move past.

    def rewrite(self, node: Node) -> Sequence[Value]:
        block = self.builder.block
        start = len(block.nodes)
        outputs = self._split(node) if _drops(node) else self.copy(node)
        for added in filter(_stops_draws, block.nodes[start:]):
            self.barriers[block] = added
        return outputs

    def _split(self, node: Node) -> Sequence[Value]:
        count, inputs = sizes.product(node.outputs[0].shape), self.mapped(node.inputs)
        words = Value(TensorType(DType.INT32, (words_for(count),)))
        dropout = call_of(node)
        masked = dropout._replace(kwargs={**dropout.kwargs, "mask": Slot(len(inputs))})
        if (expansion := expand(masked, [*inputs, words])) is None:
            return self.copy(node)
        nodes, outputs = expansion
        if any(inner.op is p.unpack_bits for inner in nodes):
            rate = dropout.arguments[op_def(dropout.op.name).dropout_rate or ""]
            draw = self._open_draw(type(rate) is not Slot or inputs[rate.index].node is None)
            if type(rate) is Slot:
                draw.inputs.append(inputs[rate.index])
                rate = Slot(len(draw.inputs) - 1, is_number=True)
            pairs = (*call_of(draw).args, (count, rate))
            amend_call(draw, args=pairs, results=tuple(range(len(pairs))))
            draw.outputs.append(words)
            words.node = draw
        self.builder.block.nodes += nodes
        return cast_shape(outputs, node)

    def _open_draw(self, may_move: bool) -> Node:
        """The call that the next mask joins."""
        block = self.builder.block
        barrier = self.barriers.get(block)
        if may_move and barrier and barrier.op is call and call_of(barrier).op is self.draw:
            return barrier
        attrs = PaddleCall(self.draw, (), {}).attrs
        self.barriers[block] = draw = Node(call, [], attrs, location=self.builder.location)
        earliest = block.nodes.index(barrier) + 1 if barrier else 0
        block.nodes.insert(earliest if may_move else len(block.nodes), draw)
        return draw
