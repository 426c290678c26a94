"""Lowers a captured graph so that it can be differentiated, and strips what served only that."""

from collections.abc import Collection, Sequence

from oarlock.graph import Block, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import (
    custom_gradient,
    grad_defined,
    gradient,
    leaf,
    optimization_barrier,
    snapshot,
)
from oarlock.ops.calls import call, call_of, called_name
from oarlock.ops.formulas import op_def
from oarlock.ops.formulas.idioms import instead_of
from oarlock.ops.primitives.elementwise import FLOATS, NUMBERS
from oarlock.ops.taping import integer_edges, is_inexact
from oarlock.transforms.autodiff import host_calls
from oarlock.transforms.autodiff.activity import (
    NotDifferentiable,
    propagate_activity,
    sure_ancestors,
)
from oarlock.transforms.autodiff.lists import ListCounting, counted_append, is_list
from oarlock.transforms.autodiff.products import factors_behind
from oarlock.transforms.autodiff.residuals import unavailable
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.lower import Lowering
from oarlock.transforms.queries import made_by, viewed
from oarlock.transforms.rewriting import Rewriter


def prepare(graph: Graph, sources: Collection[Value], targets: Collection[Value]) -> Graph:
    """The lowered graph. Later backward passes go to `sources`, and its own ones to `targets`."""
    active = propagate_activity(graph.body.nodes, {*sources, *targets})
    return ListCounting(_Preparation(graph, active, bool(sources)).run()).run()


class _Preparation(Lowering):
    """Lowers with optimization barriers, so the simplifier keeps what the tape would tell apart."""

    def __init__(self, source: Graph, active: set[Value], goes_backward_later: bool) -> None:
        super().__init__(source)
        self.active, self.goes_backward_later = active, goes_backward_later
        self.snapshots: dict[Value, Value] = {}
        self.marked = {
            value
            for node in source.body.walk()
            if node.op is gradient
            for value in (*gradient.operands(node).targets, *gradient.operands(node).stops)
            if not made_by(value, leaf)  # It is as good as one, and must stay known as a leaf.
        }

    def begin(self) -> None:
        pairs = zip(self.source.body.params, self.source.inputs, strict=True)
        parameters = [x for x, passed in pairs if passed.is_parameter and self.goes_backward_later]
        self.snapshots = {x: snapshot(self.values[x]) for x in parameters}

    def rewrite(self, node: Node) -> Sequence[Value]:
        pairs = zip(node.outputs, self._lowered(node), strict=True)
        return [
            optimization_barrier(new) if old in self.marked or self._hides_copy(old, new) else new
            for old, new in pairs
        ]

    def _lowered(self, node: Node) -> Sequence[Value]:
        if node.op is p.branch:
            return self.copy(node, [self._arm(block) for block in node.blocks])
        if integer_edges(node) and not self.active.isdisjoint(node.outputs):
            return self._integer_call(node)
        if node.op is p.detach and not is_inexact(node.output) and node.inputs[0] in self.active:
            # The simplifier would drop it.
            return [optimization_barrier(leaf(*self.mapped(node.inputs)))]
        if node.op is gradient:
            return self._tied(node, self._with_present_parameters(node))
        if node.op is custom_gradient or (node.location and node.location.is_recomputed):
            return self._with_present_parameters(node)
        return super().rewrite(node)

    def mapped(self, values: Sequence[Value]) -> list[Value]:
        return [self.snapshots.get(x, self.values[x]) for x in values]

    def _with_present_parameters(self, node: Node) -> Sequence[Value]:
        """Lowers without snapshots a node that runs in a backward pass, or names its parameters."""
        snapshots, self.snapshots = self.snapshots, {}
        outputs = super().rewrite(node)
        self.snapshots = snapshots
        return outputs

    def _tied(self, node: Node, grads: Sequence[Value]) -> Sequence[Value]:
        """The results of a `paddle.grad`, which pass zeros to the factors that eager's do."""
        outputs, _, targets, stops = gradient.operands(node)
        factors = factors_behind(outputs, stops) if node.attrs["create_graph"] else set()
        latest_first = [x for x in reversed(self.values) if x in factors] if factors else []
        tied = list(grads)
        for i, target in enumerate(targets if factors else ()):
            pending = (
                propagate_activity(self.source.body.nodes, {target})
                if target.dtype in FLOATS
                else set()
            )
            for factor in latest_first:
                if factor in pending:
                    pending -= sure_ancestors([factor])  # The zeros go on to these.
                    total = p.reduce_sum(self.mapped([factor])[0], range(factor.rank))
                    tied[i] = instead_of(p.cast(p.reshape(total, ()), target.dtype), tied[i])
        return tied

    def _integer_call(self, node: Node) -> Sequence[Value]:
        """Copies a call unlowered. It is lowered after its gradient, which follows eager's ops."""
        inputs, types = self.mapped(node.inputs), [x.type for x in node.outputs]
        if any(x.dtype not in NUMBERS for x in node.outputs):
            # Equal calls must not be merged, since their gradients could not be added.
            inputs = list(map(optimization_barrier, inputs))
        return call_of(node).emit(inputs, types, node.binds).outputs

    def _arm(self, block: Block) -> Block:
        """Copies an arm with barriers: as a `select`, the other side would get zeros, not none."""
        with self.builder.inside(self.copy_block(block)) as arm:
            pairs = zip(block.results, arm.results, strict=True)
            arm.results = [
                optimization_barrier(b) if a in self.active and not is_list(a) else b
                for a, b in pairs
            ]
        return arm

    def _hides_copy(self, old: Value, new: Value) -> bool:
        """Whether eager has a copy here of an input or a result, safe from later writes to that."""
        if old.node is None or old.node.op is not call:
            return False
        maker = viewed(new).node
        is_exposed = maker is None or maker.op in (optimization_barrier, snapshot)
        return is_exposed and not op_def(called_name(old.node)).is_window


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
