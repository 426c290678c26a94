"""Removes the ops that serve only while a graph is differentiated."""

from collections.abc import Sequence

from oarlock.graph import Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, grad_defined, leaf, optimization_barrier, snapshot
from oarlock.transforms.autodiff import host_calls
from oarlock.transforms.autodiff.activity import NotDifferentiable
from oarlock.transforms.autodiff.lists import counted_append
from oarlock.transforms.autodiff.residuals import unavailable
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.rewriting import Rewriter


def finished(graph: Graph, keeps_gradients: bool = False) -> Graph:
    """Strips autodiff's ops. `keeps_gradients` leaves what a further derivative needs."""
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
        is_final = not self.keeps_gradients and host_calls.is_integer_gradient(node)
        if is_final and (grads := host_calls.in_primitives(node, inputs)) is not None:
            return grads
        is_for_gradients = node.op is custom_gradient or node.op is grad_defined
        if node.op in (optimization_barrier, snapshot) or (
            is_for_gradients and not self.keeps_gradients
        ):
            return inputs[: len(node.outputs)]
        return [p.detach(inputs[0])] if node.op is leaf else self.copy(node)
