"""Replaces `paddle.grad` within a program by the nodes that compute it."""

from collections.abc import Sequence

from oarlock.graph import Block, DType, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, gradient, landmark, leaf, presence
from oarlock.transforms.differentiate.activity import NotDifferentiable, ancestors, spread
from oarlock.transforms.differentiate.lists import counted_append
from oarlock.transforms.differentiate.preparation import prepare
from oarlock.transforms.differentiate.sums import Cotangent
from oarlock.transforms.differentiate.sweep import Sweep
from oarlock.transforms.differentiate.tapes import Tapes, settle, unavailable
from oarlock.transforms.layouts import carry_layouts
from oarlock.transforms.rewriting import Rewriter
from oarlock.transforms.simplify import remove_dead_code, simplify


def without_autograd(graph: Graph) -> Graph:
    """A graph with the same results, and none of the ops of `ops.autograd`.

    A PyLayer leaves its forward. A graph that calls `paddle.grad` is lowered, or else refused
    with NotDifferentiable; any other keeps its calls of Paddle's kernels.
    """
    ops = {node.op for node in graph.body.walk()}
    if ops.isdisjoint([gradient, custom_gradient, leaf, presence]):
        return graph
    return finished(expand_gradients(graph, []) if gradient in ops else graph)


def expand_gradients(graph: Graph, sources: Sequence[Value]) -> Graph:
    """The graph lowered and simplified, in a form in which it can be swept back to the sources."""
    gradients = [node for node in graph.body.walk() if node.op is gradient]
    for node in gradients:
        _check_targets(graph, node)
    targets = [x for node in gradients for x in gradient.operands(node).targets]
    graph = simplify(carry_layouts(prepare(graph, [*sources, *targets])), keeps_gradients=True)
    return simplify(_Expansion(graph).run(), keeps_gradients=bool(sources)) if gradients else graph


def _check_targets(graph: Graph, node: Node) -> None:
    """A sweep enters neither the earlier trips of a loop around it, nor a block from the side."""
    outputs, _, targets, _ = gradient.operands(node)
    reached = ancestors(outputs) - set(targets)
    for other in graph.body.walk():
        if other.op is not p.branch and other.op is not p.loop:
            continue
        inner = [x for block in other.blocks for child in block.walk() for x in child.outputs]
        params = [x for block in other.blocks for x in block.params]
        for edge in (other.outputs, params):
            if not set(targets).isdisjoint(edge) and not reached.isdisjoint(edge):
                raise NotDifferentiable("`paddle.grad` relates two results of one branch or loop")
        carried, outside = reached.intersection(params), set(targets).difference(inner, params)
        if carried and carried & spread(graph.body.nodes, outside):
            raise NotDifferentiable("`paddle.grad` reaches back into earlier trips of a loop")


class _Expansion(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.open: list[Block] = []
        self.tapes = Tapes()

    def inline(self, block: Block) -> list[Value]:
        self.open.append(self.builder.block)
        results = super().inline(block)
        self.open.pop()
        return results

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op is not gradient:
            return self.copy(node)
        outputs, seeds, targets, stops = map(self.mapped, gradient.operands(node))
        scopes = [(block, list(block.nodes)) for block in self.open]
        active = spread((inner for _, nodes in scopes for inner in nodes), set(targets))
        sweep = Sweep(active, self.tapes, stops)
        for output, seed in zip(outputs, seeds, strict=True):
            sweep.give(output, Cotangent(seed))
        for block, nodes in reversed(scopes):
            sweep.run(block, nodes)
        settle(self.builder.block)
        self.builder.location = node.location
        if node.attrs["reports"]:
            absent = p.constant(False, DType.BOOL)
            totals = [sweep.total(x) or Cotangent(p.zeros(x.type), absent) for x in targets]
            return [*(p.detach(own.or_zeros()) for own in totals), *(own.flag for own in totals)]
        if node.attrs["allow_unused"] and any(sweep.total(x) is None for x in targets):
            raise NotDifferentiable("only Paddle can say whether a `paddle.grad` is zeros or None")
        found = [self._result(sweep.total(target), target) for target in targets]
        return found if node.attrs["create_graph"] else [p.detach(grad) for grad in found]

    def _result(self, found: Cotangent | None, target: Value) -> Value:
        if found is not None and found.reached is not None:
            p.check(found.reached, "an input of `paddle.grad` is unused on this path")
        return p.zeros(target.type) if found is None else found.value


def finished(graph: Graph, keeps_gradients: bool = False) -> Graph:
    """Removes the scaffolding. `keeps_gradients` leaves what a further derivative has to see."""
    graph = remove_dead_code(_Finishing(graph, keeps_gradients).run())
    if any(node.op is unavailable for node in graph.body.walk()):
        raise NotDifferentiable("the gradient needs a random draw or a list from within a block")
    return graph


class _Finishing(Rewriter):
    def __init__(self, source: Graph, keeps_gradients: bool) -> None:
        super().__init__(source)
        self.keeps_gradients = keeps_gradients

    def rewrite(self, node: Node) -> Sequence[Value]:
        inputs = self.mapped(node.inputs)
        if node.op is counted_append:
            return self.builder.add(p.list_append, inputs[:2], [node.output.type]).outputs
        is_for_gradients = node.op is custom_gradient or node.op is presence
        if node.op is landmark or (is_for_gradients and not self.keeps_gradients):
            return inputs[: len(node.outputs)]
        return [p.detach(inputs[0])] if node.op is leaf else self.copy(node)
