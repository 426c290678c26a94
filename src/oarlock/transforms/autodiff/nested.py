"""Replaces `paddle.grad` within a program by the nodes that compute it."""

from collections.abc import Sequence

from oarlock.graph import Block, DType, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, grad_defined, gradient, leaf
from oarlock.transforms.autodiff.activity import NotDifferentiable, ancestors, propagate_activity
from oarlock.transforms.autodiff.cotangents import Cotangent
from oarlock.transforms.autodiff.host_calls import is_integer_gradient
from oarlock.transforms.autodiff.preparation import finished, prepare
from oarlock.transforms.autodiff.residuals import ResidualTable, resolve_residuals
from oarlock.transforms.autodiff.reverse_pass import ReversePass
from oarlock.transforms.queries import is_control
from oarlock.transforms.rewriting import Pass, Rewriter
from oarlock.transforms.simplify import simplify


def without_autograd(graph: Graph, expand: Pass) -> Graph:
    """A graph with the same results, and none of the ops of `ops.autograd`.

    A PyLayer leaves its forward. A graph that calls `paddle.grad` is lowered, or else refused
    with NotDifferentiable; any other keeps its calls of Paddle's kernels.
    """
    ops = {node.op for node in graph.body.walk()}
    has_integers = any(map(is_integer_gradient, graph.body.walk()))
    if not has_integers and ops.isdisjoint([gradient, custom_gradient, leaf, grad_defined]):
        return graph
    return finished(expand_gradients(graph, [], expand) if gradient in ops else graph)


def expand_gradients(graph: Graph, sources: Sequence[Value], expand: Pass) -> Graph:
    """The graph lowered and simplified, ready for a reverse pass to the sources.

    `expand` is the target's pass that replaces composites by ops that have gradient rules.
    """
    gradients = [node for node in graph.body.walk() if node.op is gradient]
    for node in gradients:
        _check_targets(graph, node)
    targets = [x for node in gradients for x in gradient.operands(node).targets]
    graph = simplify(expand(prepare(graph, sources, targets)), keeps_gradients=True)
    return (
        simplify(_GradExpansion(graph).run(), keeps_gradients=bool(sources)) if gradients else graph
    )


def _check_targets(graph: Graph, node: Node) -> None:
    """Refuses targets in the earlier trips of an enclosing loop, or among one block's results."""
    outputs, _, targets, _ = gradient.operands(node)
    reached = ancestors(outputs) - set(targets)
    for other in filter(is_control, graph.body.walk()):
        inner = [x for block in other.blocks for child in block.walk() for x in child.outputs]
        params = [x for block in other.blocks for x in block.params]
        for edge in (other.outputs, params):
            if not set(targets).isdisjoint(edge) and not reached.isdisjoint(edge):
                raise NotDifferentiable("`paddle.grad` relates two results of one branch or loop")
        carried, outside = reached.intersection(params), set(targets).difference(inner, params)
        if carried and carried & propagate_activity(graph.body.nodes, outside):
            raise NotDifferentiable("`paddle.grad` reaches back into earlier trips of a loop")


class _GradExpansion(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.open: list[Block] = []
        self.tapes = ResidualTable()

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
        active = propagate_activity((inner for _, nodes in scopes for inner in nodes), set(targets))
        sweep = ReversePass(active, self.tapes, stops)
        for output, seed in zip(outputs, seeds, strict=True):
            sweep.accumulate(output, Cotangent(seed))
        for block, nodes in reversed(scopes):
            sweep.run(block, nodes)
        resolve_residuals(self.builder.block)
        self.builder.location = node.location
        if node.attrs["reports"]:
            absent = p.constant(False, DType.BOOL)
            totals = [sweep.total(x) or Cotangent(p.zeros(x.type), absent) for x in targets]
            return [*(p.detach(g.or_zeros()) for g in totals), *(g.flag for g in totals)]
        if node.attrs["allow_unused"] and any(sweep.total(x) is None for x in targets):
            raise NotDifferentiable("only Paddle can say whether a `paddle.grad` is zeros or None")
        grads = [self._result(sweep.total(target), target) for target in targets]
        return grads if node.attrs["create_graph"] else [p.detach(grad) for grad in grads]

    def _result(self, grad: Cotangent | None, target: Value) -> Value:
        if grad is not None and grad.reached is not None:
            p.check(grad.reached, "an input of `paddle.grad` is unused on this path")
        return p.zeros(target.type) if grad is None else grad.value
