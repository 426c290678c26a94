"""The reverse pass: walks blocks backwards, and adds the nodes that compute their cotangents."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from oarlock.graph import Block, DType, Node, TensorType, Value, current_builder
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, grad_defined, optimization_barrier, snapshot
from oarlock.ops.calls import call
from oarlock.ops.collectives import communicates
from oarlock.ops.primitives.elementwise import COMPUTABLE, NUMBERS
from oarlock.ops.taping import integer_edges, is_inexact
from oarlock.transforms.autodiff import control, host_calls, lists
from oarlock.transforms.autodiff.activity import NotDifferentiable, ancestors, gradient_inputs
from oarlock.transforms.autodiff.cotangents import (
    Cotangent,
    cast_cotangent,
    either,
    total,
    where_reached,
)
from oarlock.transforms.autodiff.lists import is_list
from oarlock.transforms.autodiff.residuals import (
    Rematerialization,
    ResidualTable,
    saved_or_recomputed,
)
from oarlock.transforms.queries import made_by, viewed

Given: TypeAlias = dict[Value, Cotangent]


def _expect(dtypes: Collection[DType], values: Iterable[Value]) -> None:
    """Refuses gradients of other dtypes, which only pass from one host call to the next."""
    for value in values:
        if value.dtype not in dtypes:
            raise NotDifferentiable(f"gradients of {value.dtype} would have to be added")


def _as_read_later(node: Node) -> Node:
    """The node as its gradient reads it. As in eager, that sees what overwrites a parameter."""

    def present(value: Value) -> Value:
        assert value.node is not None
        op, operand = value.node.op, value.node.inputs[0]
        if op is snapshot:
            return operand
        assert isinstance(op, p.Primitive)
        return op.emit(present(operand), **value.node.attrs)

    inputs = [present(x) if made_by(viewed(x), snapshot) else x for x in node.inputs]
    return replace(node, inputs=inputs)


class ReversePass:
    """One reverse pass. Gradients flow through the `active` values, and end at the `stops`.

    Branches and loops are given their residuals in place. Passes over one graph share `tapes`.
    """

    def __init__(
        self, active: set[Value], tapes: ResidualTable, stops: Collection[Value] = ()
    ) -> None:
        self.active, self.tapes, self.stops = active, tapes, stops
        self.terms: dict[Value, list[Cotangent]] = {}
        self.hooked: dict[Value, Value] = {}  # For a value, the result of its last hook.
        self.builder = current_builder()
        self.is_nested = False
        self.last_to_communicate: Node | None = None

    def nested(self, active: set[Value]) -> ReversePass:
        inner = ReversePass(active, self.tapes)
        inner.is_nested = True
        return inner

    def accumulate(self, value: Value, cotangent: Cotangent) -> None:
        if value not in self.active:
            return
        if self.is_nested and not is_inexact(value):
            _expect(COMPUTABLE, [value])
        if isinstance(value.type, TensorType):
            cotangent = cast_cotangent(cotangent, value.type)
        else:
            cotangent = cast_cotangent(cotangent, lists.rows_type(value, cotangent.value.shape[0]))
        self.terms.setdefault(value, []).append(cotangent)

    def total(self, value: Value) -> Cotangent | None:
        terms = self.terms.get(value)
        if terms is None:
            return None
        if len(terms) > 1 or terms[0].reached is not None:
            _expect(NUMBERS if len(terms) > 1 else COMPUTABLE, [value])
        terms[:] = [lists.total_of_rows(value, terms) if is_list(value) else total(terms)]
        return terms[0]

    def run(self, block: Block, nodes: Sequence[Node] | None = None) -> None:
        """Goes back over some nodes of a block, by default all."""
        for node in reversed(list(block.nodes if nodes is None else nodes)):
            outputs = [x for x in node.outputs if x in self.terms and x not in self.stops]
            if not outputs or self.active.isdisjoint(gradient_inputs(node)):
                continue
            self.builder.location = node.location
            given = {x: grad for x in outputs if (grad := self.total(x)) is not None}
            if node.blocks:
                edges = self.active.intersection([*gradient_inputs(node), *node.outputs])
                _expect(NUMBERS, filter(is_inexact, edges))
            if node.op is p.branch:
                control.pull_back_branch(self, node, given)
            elif node.op is p.loop:
                control.pull_back_loop(self, node, block, given)
            elif node.op is call:
                self._host_call(node, given)
            elif node.op is custom_gradient:
                self._custom(node, given)
            else:
                self._primitive(node, given[node.output])

    def _primitive(self, node: Node, given: Cotangent) -> None:
        if node.op is p.select and (mask := made_by(viewed(node.inputs[0]), grad_defined)):
            given = Cotangent(given.value, given.flag & mask.inputs[0])
        sources = self.active.intersection(gradient_inputs(node))
        for position, operand in enumerate(node.inputs):
            if operand not in sources or (node.op is saved_or_recomputed and position):
                continue
            if node.op in (optimization_barrier, snapshot, saved_or_recomputed):
                grad = given.value
            elif isinstance(node.op, p.Primitive):
                grad = node.op.pull_back(self._as_saved(node), given.value, position)
            else:
                grad = lists.pull_back(node, given.value, position)
            self.accumulate(operand, Cotangent(grad, given.reached))

    def _as_saved(self, node: Node) -> Node:
        """What a higher derivative sends to a saved result passes through the result's hooks."""
        return replace(_as_read_later(node), outputs=[self.hooked.get(x, x) for x in node.outputs])

    def _merged(self, given: Given) -> tuple[Given, Value | None]:
        """The gradients of several results under one flag."""
        reached = either(list(given.values()))
        return {
            x: grad if grad.reached is reached else Cotangent(grad.or_zeros(), reached)
            for x, grad in given.items()
        }, reached

    def _host_call(self, node: Node, given: Given) -> None:
        given, reached = self._merged(given)
        grads = {i: given[x].value for i, x in enumerate(node.outputs) if x in given}
        integers = edges.inputs if (edges := integer_edges(node)) else ()
        wanted = [i for i, x in enumerate(node.inputs) if is_inexact(x) or i in integers]
        wanted = [i for i in wanted if node.inputs[i] in self.active]
        results = host_calls.pull_back(self._as_saved(node), grads, wanted)
        for i, grad in zip(wanted, results, strict=True):
            self.accumulate(node.inputs[i], Cotangent(grad, reached))

    def _custom(self, node: Node, given: Given) -> None:
        is_settled = len({grad.reached for grad in given.values()}) == 1
        backward = custom_gradient.backward(node, tuple(x in given for x in node.outputs))
        if backward is None or not (is_settled or node.attrs["fills_zeros"]):
            raise NotDifferentiable("a PyLayer asks which of its results have a gradient")
        given, reached = self._merged(given)
        pairs = zip(node.outputs, backward.given, strict=True)
        grads = [given[x].value if x in given else p.zeros(x.type) for x, takes in pairs if takes]
        copy = Rematerialization(is_backward=True)
        copy.values.update(zip(backward.block.params, [*node.outputs, *grads], strict=True))
        sources = custom_gradient.sources(node)
        if custom_gradient.is_hook(node):
            self.hooked[sources[0]] = self.hooked.get(node.output, node.output)
        if communicates(backward.block.nodes):
            self._expect_eager_order(node)
            source_grads = where_reached(reached, lambda: copy.inline(backward.block))
        else:
            source_grads = copy.inline(backward.block)
        for position, grad in zip(backward.yields, source_grads, strict=True):
            self.accumulate(sources[position], Cotangent(grad, reached))

    def _expect_eager_order(self, node: Node) -> None:
        """Refuses unordered collectives: another rank may follow the order of Paddle's tape."""
        later, self.last_to_communicate = self.last_to_communicate, node
        if later is None or gradient_inputs(later) == gradient_inputs(node):
            return
        if ancestors(gradient_inputs(later)).isdisjoint(node.outputs):
            raise NotDifferentiable("two backwards with collectives may run in either order")
