"""The simplifier: common subexpression elimination, loop-invariant code motion and peepholes."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from oarlock.graph import Block, Builder, Graph, Node, Symbol, TensorType, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import attribute_key, call
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.queries import may_fail, uniform_value
from oarlock.transforms.rewriting import Rewriter, cast_shape
from oarlock.transforms.rules import simpler


def simplify(graph: Graph, keeps_gradients: bool = False) -> Graph:
    """The simplified graph. `keeps_gradients` is for one that is yet to be differentiated."""
    return remove_dead_code(_Simplification(graph, keeps_gradients).run(), keeps_failures=True)


def _may_leave_arm(node: Node) -> bool:
    """Whether it can be hoisted: it is free, and equates no sizes that only the arm knows equal."""
    if node.op is p.reshape:
        return sizes.product(node.inputs[0].shape) == sizes.product(node.output.shape)
    if node.op is p.broadcast:
        pairs = zip(node.inputs[0].shape, node.output.shape, strict=True)
        return all(size in (1, wanted) for size, wanted in pairs)
    return node.op in (p.constant, p.size_value)


@dataclass
class _BlockScope:
    block: Block
    is_loop: bool = False
    known: dict[Hashable, Node] = field(default_factory=dict)
    defined: set[Value | Symbol] = field(default_factory=set)
    has_requirement: bool = False  # What follows it may be valid only for the sizes required.


class _SimplifyingBuilder(Builder):
    """A builder that adds a node only if no rule, and no common subexpression, gives its value."""

    def __init__(self, graph: Graph, keeps_gradients: bool) -> None:
        super().__init__(graph)
        self.keeps_gradients = keeps_gradients
        self.scopes = [_BlockScope(graph.body)]
        self.opens_loop = False

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.scopes.append(
            _BlockScope(block, self.opens_loop, defined={*block.params, *block.binds})
        )
        self.scopes[-1].has_requirement = bool(self.premises.conditions) and not self.opens_loop
        try:
            with super().inside(block):
                yield block
        finally:
            self.scopes.pop()

    def _append(self, node: Node) -> Node:
        op = node.op
        value = simpler(node, self.keeps_gradients) if isinstance(op, p.Primitive) else None
        if value is not None:
            node.outputs = [value]
            return node
        if op is p.check and uniform_value(node.inputs[0]):
            return node
        scope = self._hoisted_scope(node)
        if not (node.blocks or node.binds or (op is call and op.is_ordered(node))):
            key = (op, *node.inputs, attribute_key(node.attrs), *(x.type for x in node.outputs))
            for around in self.scopes:
                if (earlier := around.known.get(key)) is not None:
                    return earlier
            scope.known[key] = node
        scope.has_requirement |= op is p.require
        scope.defined.update(node.outputs, node.binds)
        scope.block.nodes.append(node)
        return node

    def _hoisted_scope(self, node: Node) -> _BlockScope:
        """The outermost block that the node can be hoisted to. A loop runs at least once."""
        depth = len(self.scopes) - 1
        if depth and not may_fail(node):
            symbols = node.used_symbols()
            while depth:
                scope = self.scopes[depth]
                may_leave = scope.is_loop or _may_leave_arm(node)
                if not may_leave or (symbols and scope.has_requirement):
                    break
                if not scope.defined.isdisjoint([*node.inputs, *symbols]):
                    break
                depth -= 1
        return self.scopes[depth]


class _Simplification(Rewriter):
    builder: _SimplifyingBuilder

    def __init__(self, source: Graph, keeps_gradients: bool) -> None:
        super().__init__(source)
        self.builder = _SimplifyingBuilder(self.target, keeps_gradients)
        self.binders = Counter(symbol for node in source.body.walk() for symbol in node.binds)

    def rewrite(self, node: Node) -> Sequence[Value]:
        if not node.blocks:
            return self.copy(node)
        if node.op is p.branch and (results := self._taken_arm(node)) is not None:
            return results
        blocks = []
        for block in node.blocks:
            self.builder.opens_loop = node.op is p.loop
            blocks.append(self.copy_block_of(node, block))
        outputs = self.copy(node, blocks)
        if node.op is not p.branch:
            return outputs
        flag = self.values[node.inputs[0]]
        inner = {value for block in blocks for child in block.nodes for value in child.outputs}
        arms = zip(outputs, blocks[0].results, blocks[1].results, strict=True)
        return [_chosen(flag, output, first, second, inner) for output, first, second in arms]

    def _taken_arm(self, node: Node) -> list[Value] | None:
        flag = uniform_value(self.values[node.inputs[0]])
        if flag is None:
            return None
        arm = node.blocks[0 if flag else 1]
        # A derivative repeats arms with their symbols, and only the branches keep those apart.
        if any(self.binders[symbol] > 1 for child in arm.nodes for symbol in child.binds):
            return None
        pairs = zip(arm.results, node.outputs, strict=True)
        if any(a.type != b.type and not isinstance(a.type, TensorType) for a, b in pairs):
            return None
        return cast_shape(self.inline(arm), node)


def _chosen(flag: Value, output: Value, first: Value, second: Value, inner: set[Value]) -> Value:
    """A branch's result, as a `select` outside it if neither arm computes that result."""
    if first in inner or second in inner or not first.type == second.type == output.type:
        return output
    if first is second:
        return first
    if isinstance(output.type, TensorType) and output.dtype in COMPUTABLE:
        return p.select(flag, first, second)
    return output
